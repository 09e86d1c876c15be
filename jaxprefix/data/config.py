"""The config keys that say where a language task's rows are, and how they become prompts."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jinja2
import pydantic

from jaxprefix.data.files import table_records
from jaxprefix.data.prompts import template_columns
from jaxprefix.settings import Section, Several

__all__ = ["DataConfig"]


class DataConfig(Section):
    train: Any
    """A JSONL, JSON, CSV, TSV or Parquet file, a `generated:` task or, in Python, a list of dicts or a `Dataset`."""
    eval: Any = None
    """Held-out rows, likewise."""
    hold_out: pydantic.NonNegativeInt = 0
    """Without `data.eval`, evaluate on this many of the last training rows, and do not train on them."""
    max_eval_rows: pydantic.PositiveInt | None = None
    """Evaluate only this many of them, from the top."""
    origin: str | None = None
    """Where to get the files; shown when one is missing."""
    keep: dict[str, Several[str]] = pydantic.Field(default={})
    """For each column named here, keep only the rows that have one of the listed values."""
    prompt: str | None = None
    """A Jinja template over the columns. By default the `prompt` column is used: text, or a list of messages."""
    answer: str | None = None
    """A Jinja template for the `answer` column, which few-shot examples show and the shipped rewards compare with."""
    instruction: str | None = None
    """Text before every prompt and its few-shot examples; in a chat, the system message."""
    chat: bool = False
    """Make each text prompt a user message, and apply the tokenizer's chat template."""
    few_shot: pydantic.NonNegativeInt = 0
    """Show this many of the first training rows, with their answers, before every prompt. They are not trained on."""
    few_shot_per: str | None = None
    """A column: show `few_shot` rows for each of its values, the values taking turns."""
    separator: str = "\n\n"
    """What follows the instruction and each few-shot example in a text prompt."""
    target_delimiter: str = " "
    """What goes between a text prompt and a few-shot answer or a candidate, unless there is a space already."""

    @pydantic.field_validator("train", "eval")
    @classmethod
    def _is_a_file_or_rows(cls, source: Any, field: pydantic.ValidationInfo) -> Any:
        if isinstance(source, str | Path):
            return str(source)
        if isinstance(source, Iterable) and not isinstance(source, Mapping):
            return table_records(source) if hasattr(source, "features") else list(source)
        if source is None and field.field_name == "eval":
            return None
        raise ValueError(f"expected a file's path or a list of rows, got {source!r:.80}.")

    @pydantic.field_serializer("train", "eval")
    def _count_rows(self, source: Any) -> str | None:
        return f"<passed in Python: {len(source)} rows>" if isinstance(source, list) else source

    @pydantic.field_validator("prompt", "answer")
    @classmethod
    def _names_a_column(cls, template: str | None) -> str | None:
        try:
            if template is not None and not template_columns(template):
                raise ValueError("the template uses no column. Write one in double braces, as in {{ question }}.")
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(f"the template is not valid Jinja: {error.message}.") from None
        return template
