"""Tokenize answers, and mark the assistant's turns in a conversation whatever its chat template."""

import re
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jaxprefix.data.order import shared_length
from jaxprefix.data.prompts import Prompt, as_messages
from jaxprefix.data.tokenizer import Tokenizer
from jaxprefix.errors import InputError

__all__ = ["Marked", "encode_answer", "encode_conversation"]

Messages = list[dict[str, Any]]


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
    tokenizer: Tokenizer, messages: Messages, first: int, place: str, **options: Any
) -> list[Marked]:
    """Mark the assistant's turns from message `first` on.

    This gives one sequence, unless the template writes a turn differently once others follow it. Then each turn is
    learned as it would be sampled, in a sequence of its own, and the tree shares what they have in common.
    """
    turns = [turn for turn in range(first, len(messages)) if messages[turn]["role"] == "assistant"]
    if not turns:
        raise InputError(f"{place}: the conversation has no assistant turn to learn from.")
    sequences: list[Marked] = []
    for turn in turns:
        marked = encode_answer(tokenizer, messages[:turn], messages[turn : turn + 1], place, **options)
        if re.search(r"\{%[-+]?\s*generation", tokenizer.template(place, options.get("tools"))):
            marked = _by_template_marks(tokenizer, messages[: turn + 1], marked, place, **options)
        if sequences and shared_length(sequences[-1].ids, marked.ids) == (length := len(sequences[-1].ids)):
            marked.scored[:length] = sequences.pop().scored
        sequences.append(marked)
    return sequences


def _by_template_marks(
    tokenizer: Tokenizer, messages: Messages, last_turn: Marked, place: str, **options: Any
) -> Marked:
    """Narrow the last turn to what the template puts in `{% generation %}`."""
    marks = tokenizer.apply_template(messages, place, tokenize=True, return_assistant_tokens_mask=True, **options)
    ids = np.array(marks["input_ids"], np.int32)
    start = shared_length(ids, last_turn.ids[~last_turn.scored])
    return Marked(ids, np.array(marks["assistant_masks"], bool) & (np.arange(len(ids)) >= start))
