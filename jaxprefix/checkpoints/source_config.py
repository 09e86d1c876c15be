"""The config keys that name a stored model."""

from collections.abc import Mapping
from typing import Any, Self

from jaxprefix.checkpoints.peft import split_revision
from jaxprefix.checkpoints.sources import pinned_revision
from jaxprefix.settings import Section

__all__ = ["SourceConfig"]


class SourceConfig(Section):
    source: str | None = None
    revision: str | None = None
    """A hub model's branch, tag or commit, or a run folder's step. By default a new run fixes it at the latest."""

    @property
    def pinned(self) -> str:
        """The source, as `load_pretrained` takes it; empty if there is none."""
        return f"{self.source}@{self.revision}" if self.source and self.revision else self.source or ""

    def resolved(self, saved: Mapping[str, Any] | None) -> Self:
        if self.revision or not self.source:
            return self
        if saved is not None and saved["source"] == self.source:
            return self.model_copy(update={"revision": saved.get("revision")})
        is_pinned = split_revision(self.source)[1] is not None
        return self if is_pinned else self.model_copy(update={"revision": pinned_revision(self.source)})
