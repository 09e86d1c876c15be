"""The text side of sampling: encode prompts, and end each completion at an end token or a stop string."""

import bisect
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import jax
import numpy as np
import pydantic

from jaxprefix.compiling import is_rehearsal
from jaxprefix.data import Prompt, Tokenizer
from jaxprefix.errors import InputError
from jaxprefix.models import Architecture
from jaxprefix.sampling import Completions, Turn
from jaxprefix.sampling.sizes import Budgets
from jaxprefix.sampling.stops import Stops
from jaxprefix.settings import Section, Several

__all__ = ["Completer", "Completion", "StopConfig", "check_ids", "length_metrics"]


class StopConfig(Section):
    stop_strings: Several[Annotated[str, pydantic.Field(min_length=1)]] = ()
    """Text that ends a completion, as the end token does. The first closes each candidate, in that token's place."""


class Completion(NamedTuple):
    """A sampled answer. `ids` include whatever ended it, and `entropy` is summed over them.

    `text` is how the answer reads after its prompt. It has the special tokens, but not what ended the answer. An
    episode of several turns also has the `messages` that followed its prompt, and its `environment`, if any.
    """

    ids: list[int]
    text: str
    truncated: bool
    entropy: float
    messages: list[dict[str, Any]] | None = None
    environment: Any = None

    @property
    def as_messages(self) -> list[dict[str, Any]]:
        return self.messages or [{"role": "assistant", "content": self.text}]


def length_metrics(completions: Sequence[Completion]) -> dict[str, float]:
    """The completions' lengths, under the names that TRL logs."""
    lengths = [len(completion.ids) for completion in completions]
    return {
        "completions/mean_length": float(np.mean(lengths)),
        "completions/min_length": min(lengths),
        "completions/max_length": max(lengths),
        "completions/clipped_ratio": float(np.mean([completion.truncated for completion in completions])),
    }


def check_ids(arch: Architecture, ids: list[int] | np.ndarray, place: str, what: str, reserve: int = 0) -> None:
    """Refuse the row at `place` if the model cannot run its `ids` and `reserve` more."""
    arch.check_length(len(ids) + reserve, f"{place}: {what}")
    largest = np.max(ids)
    if largest >= arch.vocab_size:
        raise InputError(f"{place}: the token id {largest} is outside the model's vocabulary of {arch.vocab_size}.")


class Completer:
    """Holds one tokenizer, length limit and set of stop strings.

    Attributes:
        stops: What to give the sampler, so that it ends each row as soon as the row's text does.
    """

    def __init__(
        self,
        arch: Architecture,
        tokenizer: Tokenizer,
        max_new_tokens: int,
        stop_strings: Sequence[str] = (),
        kv_budget: int | None = None,
    ) -> None:
        self.max_new_tokens = max_new_tokens
        end_tokens = tokenizer.end_tokens
        if is_rehearsal():  # Every completion then reaches its limit.
            end_tokens = frozenset()
            stop_strings = ()
        self.stops = Stops(end_tokens, test=self._has_just_stopped if stop_strings else None)
        self._arch = arch
        self._tokenizer = tokenizer
        self._budgets = Budgets(kv_budget)
        self._stop_strings = stop_strings
        # A token has at least one byte, and the first of a stretch may decode differently on its own.
        self._tail = 1 + max((len(stop.encode(errors="replace")) for stop in stop_strings), default=0)

    def encode(self, prompt: Prompt, place: str, **template_options: Any) -> list[int]:
        """Tokenize a prompt, refusing one that leaves no room for the longest completion."""
        ids = self._tokenizer.encode_prompt(prompt, place, **template_options)
        self.check(ids, place)
        return ids

    def check(self, ids: list[int], place: str) -> None:
        what = f"the prompt, with {self.max_new_tokens} new tokens,"
        check_ids(self._arch, ids, place, what, self.max_new_tokens)
        self._budgets.check_length(len(ids) + self.max_new_tokens, f"{place}: {what}")

    def read(self, drawn: Completions | Turn) -> list[Completion]:
        """Turn what was sampled under `stops` into text."""
        completions = []
        for tokens, length, entropy in zip(*jax.device_get((drawn.tokens, drawn.lengths, drawn.entropy)), strict=True):
            ids, text, stopped = self._cut(tokens[:length].tolist())
            completions.append(Completion(ids, text, not stopped, float(entropy[: len(ids)].sum())))
        return completions

    def _cut(self, ids: list[int]) -> tuple[list[int], str, bool]:
        """The ids up to the first stop, the text before it, and whether there was one."""
        text = self._before_stop(ids)
        if text is None:
            return ids, self._tokenizer.decode_completion(ids), ids[-1] in self.stops.tokens
        length = bisect.bisect(range(len(ids)), False, key=lambda count: self._before_stop(ids[:count]) is not None)
        return ids[:length], text, True

    def _has_just_stopped(self, ids: list[int]) -> bool:
        """This is asked at every token, so it decodes all of them only when the last few hold a stop string."""
        return self._before_stop(ids[-self._tail :]) is not None and self._before_stop(ids) is not None

    def _before_stop(self, ids: list[int]) -> str | None:
        """The text before the first stop string, or None if there is none."""
        if not self._stop_strings:
            return None
        text = self._tokenizer.decode_continuation(ids)
        starts = [text.index(stop) for stop in self._stop_strings if stop in text]
        return text[: min(starts)] if starts else None
