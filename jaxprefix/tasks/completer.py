"""Generate text: sample tokens, and end each completion at an end token or a stop string."""

import bisect
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import jax
import numpy as np
import pydantic
from jaxtyping import PRNGKeyArray

from jaxprefix.binding import Model
from jaxprefix.data import Prompt, Tokenizer
from jaxprefix.errors import InputError
from jaxprefix.models import Architecture
from jaxprefix.programs import Program
from jaxprefix.sampling import generate
from jaxprefix.settings import Section, Several

__all__ = ["Completer", "Completion", "StopConfig", "check_ids"]


class StopConfig(Section):
    stop_strings: Several[Annotated[str, pydantic.Field(min_length=1)]] = ()
    """Text that ends a completion, as the end token does. The first closes each candidate, in that token's place."""


class Completion(NamedTuple):
    """A sampled answer. `ids` include whatever ended it, `text` does not, and `entropy` is summed over `ids`."""

    ids: list[int]
    text: str
    truncated: bool
    entropy: float


def check_ids(arch: Architecture, ids: list[int] | np.ndarray, place: str, what: str, reserve: int = 0) -> None:
    """Refuse the row at `place` if the model cannot run its `ids` and `reserve` more."""
    arch.check_length(len(ids) + reserve, f"{place}: {what}")
    if (largest := np.max(ids)) >= arch.vocab_size:
        raise InputError(f"{place}: the token id {largest} is outside the model's vocabulary of {arch.vocab_size}.")


class Completer:
    """Completes prompts under one tokenizer, length limit and set of stop strings."""

    def __init__(
        self, arch: Architecture, tokenizer: Tokenizer, max_new_tokens: int, stop_strings: Sequence[str] = ()
    ) -> None:
        self._arch, self._tokenizer, self.max_new_tokens = arch, tokenizer, max_new_tokens
        self._stop_strings, self._stop_tokens = stop_strings, tokenizer.stop_tokens(stop_strings)

    def encode(self, prompt: Prompt, place: str, **template_options: Any) -> list[int]:
        """Tokenize a prompt, refusing one that leaves no room for the longest completion."""
        ids = self._tokenizer.encode_prompt(prompt, place, **template_options)
        check_ids(self._arch, ids, place, f"the prompt, with {self.max_new_tokens} new tokens,", self.max_new_tokens)
        return ids

    def __call__(
        self, key: PRNGKeyArray, model: Model, prompts: Program | Sequence[np.ndarray | list[int]], **options: Any
    ) -> list[Completion]:
        """Complete `prompts`, with the `options` of `generate`."""
        drawn = generate(
            key, model, prompts, max_new_tokens=self.max_new_tokens, stop_tokens=self._stop_tokens, **options
        )
        completions = []
        for tokens, length, entropy in zip(*jax.device_get(drawn), strict=True):
            ids, text, stopped = self._cut(tokens[:length].tolist())
            completions.append(Completion(ids, text, not stopped, float(entropy[: len(ids)].sum())))
        return completions

    def _cut(self, ids: list[int]) -> tuple[list[int], str, bool]:
        """The device stops at single tokens; a stop string that spans several is found here."""

        def stops_in(text: str) -> list[int]:
            return [text.index(stop) for stop in self._stop_strings if stop in text]

        text = self._tokenizer.decode(ids)
        if not (found := stops_in(text)):
            return ids, text, ids[-1] in self._stop_tokens
        length = bisect.bisect(range(len(ids)), False, key=lambda n: bool(stops_in(self._tokenizer.decode(ids[:n]))))
        return ids[:length], text[: min(found)], True
