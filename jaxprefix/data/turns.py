"""Tokenize answers, and mark the assistant's turns in a conversation whatever its chat template."""

import bisect
import contextlib
import functools
import itertools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jaxprefix.data.order import shared_length
from jaxprefix.data.prompts import Prompt, as_messages
from jaxprefix.data.tokenizer import Tokenizer
from jaxprefix.errors import InputError

__all__ = ["Marked", "encode_answer", "encode_conversation"]

Messages = list[dict[str, Any]]

_FEW_TURNS = 4  # Up to this many, it is as quick to render the whole chat again for each.


class Marked(NamedTuple):
    """A sequence, and which of its tokens are learned."""

    ids: Int[np.ndarray, " S"]
    scored: Bool[np.ndarray, " S"]

    @classmethod
    def of(cls, prompt: list[int], answer: list[int]) -> "Marked":
        ids = np.array(prompt + answer, np.int32)
        return cls(ids, np.arange(len(ids)) >= len(prompt))


def encode_answer(tokenizer: Tokenizer, prompt: Prompt, answer: Prompt, place: str, **options: Any) -> Marked:
    """The prompt's ids as sampling would see them, then the answer's, up to and including its end."""
    if isinstance(prompt, str) and isinstance(answer, str):
        ids = tokenizer.encode_prompt(prompt, place)
        return Marked.of(ids, tokenizer.closed(tokenizer.encode_completion(ids, answer, place)))
    history, reply = as_messages(prompt, "user"), as_messages(answer, "assistant")
    whole = tokenizer.apply_template(history + reply, place, **options)
    if history:
        opening = tokenizer.apply_template(history, place, add_generation_prompt=True, **options)
    else:  # A template cannot render no messages.
        opening = tokenizer.apply_template(as_messages("\0", "assistant"), place, **options).partition("\0")[0]
    ids = tokenizer.encode(opening, place)
    if whole.startswith(opening):
        return Marked.of(ids, tokenizer.encode_completion(ids, whole[len(opening) :], place))
    joint = tokenizer.encode(whole, place)
    start = shared_length(ids, joint)
    return Marked.of(joint[:start], joint[start:])


def encode_conversation(
    tokenizer: Tokenizer, messages: Messages, first: int, place: str, max_length: int | None = None, **options: Any
) -> list[Marked]:
    """Mark the assistant's turns from message `first` on.

    This gives one sequence, unless the template writes a turn differently once others follow it. Then each turn is
    learned as it would be sampled, in a sequence of its own, and the tree shares what they have in common. Those end
    with the first turn that begins past `max_length`.
    """
    turns = [turn for turn in range(first, len(messages)) if messages[turn]["role"] == "assistant"]
    if not turns:
        raise InputError(f"{place}: the conversation has no assistant turn to learn from.")
    encode_last = functools.partial(_encode_last_turn, tokenizer, place=place, options=options)
    if len(turns) > _FEW_TURNS:
        with contextlib.suppress(InputError):  # A template may refuse an excerpt of a chat that it accepts.
            joined = _join_excerpts(encode_last, messages, turns)
            if joined:
                return [joined]
    sequences: list[Marked] = []
    for turn in turns:
        marked = encode_last(messages[: turn + 1])
        is_past_the_limit = max_length and marked.scored.argmax() >= max_length
        if sequences and _continues(marked, sequences[-1]):
            earlier = sequences.pop()
            marked.scored[: len(earlier.ids)] = earlier.scored
        sequences.append(marked)
        if is_past_the_limit:
            break
    return sequences


def _join_excerpts(encode_last: Callable[[Messages], Marked], messages: Messages, turns: list[int]) -> Marked | None:
    """Find what each turn adds from the few messages before it, so that the work grows only as the chat does.

    The result is None unless each turn only adds to the one before, and together they are the whole chat's tokens.
    """
    parts = [encode_last(messages[: turns[0] + 1])]
    questions = [number for number, message in enumerate(messages) if message["role"] == "user"]
    for previous, turn in itertools.pairwise(turns):
        asked = bisect.bisect(questions, previous)
        question = [messages[questions[asked - 1]]] if asked else []
        before = encode_last([*question, messages[previous]])
        after = encode_last([*question, *messages[previous : turn + 1]])
        if not _continues(after, before):
            return None
        parts.append(Marked(after.ids[len(before.ids) :], after.scored[len(before.ids) :]))
    joined = Marked(*map(np.concatenate, zip(*parts, strict=True)))
    return joined if np.array_equal(joined.ids, encode_last(messages[: turns[-1] + 1]).ids) else None


def _continues(later: Marked, earlier: Marked) -> bool:
    return shared_length(earlier.ids, later.ids) == len(earlier.ids)


def _encode_last_turn(tokenizer: Tokenizer, messages: Messages, place: str, options: dict[str, Any]) -> Marked:
    marked = encode_answer(tokenizer, messages[:-1], messages[-1:], place, **options)
    if re.search(r"\{%[-+]?\s*generation", tokenizer.template(place, options.get("tools"))):
        return _by_template_marks(tokenizer, messages, marked, place, **options)
    return marked


def _by_template_marks(
    tokenizer: Tokenizer, messages: Messages, last_turn: Marked, place: str, **options: Any
) -> Marked:
    """Narrow the last turn to what the template puts in `{% generation %}`."""
    marks = tokenizer.apply_template(messages, place, tokenize=True, return_assistant_tokens_mask=True, **options)
    ids = np.array(marks["input_ids"], np.int32)
    start = shared_length(ids, last_turn.ids[~last_turn.scored])
    return Marked(ids, np.array(marks["assistant_masks"], bool) & (np.arange(len(ids)) >= start))
