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

# Up to this many assistant turns, rendering the chat again for each turn is as fast as rendering excerpts.
_FEW_TURNS = 4
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation")


class Marked(NamedTuple):
    """A sequence of tokens, with a mask of those that the loss is computed on.

    Attributes:
        ids: The token ids.
        scored: True for each token that is trained on, and False for each token that is only context.

    Example:
        >>> marked = jp.Marked.of(prompt=[1, 9], answer=[4, 2])
        >>> marked.ids.tolist(), marked.scored.tolist()
        ([1, 9, 4, 2], [False, False, True, True])
    """

    ids: Int[np.ndarray, " S"]
    scored: Bool[np.ndarray, " S"]

    @classmethod
    def of(cls, prompt: list[int], answer: list[int]) -> "Marked":
        """Join the ids of a prompt and an answer, and mark the answer's tokens as scored."""
        ids = np.array([*prompt, *answer], np.int32)
        return cls(ids, np.arange(len(ids)) >= len(prompt))


def encode_answer(tokenizer: Tokenizer, prompt: Prompt, answer: Prompt, place: str, **options: Any) -> Marked:
    """Tokenize a prompt as sampling would, and then its answer, up to and including the answer's end token."""
    if isinstance(prompt, str) and isinstance(answer, str):
        prompt_ids = tokenizer.encode_prompt(prompt, place)
        answer_ids = tokenizer.encode_completion(prompt_ids, answer, place)
        return Marked.of(prompt_ids, tokenizer.closed(answer_ids))

    history = as_messages(prompt, "user")
    chat_text = tokenizer.apply_template(history + as_messages(answer, "assistant"), place, **options)
    prompt_text = _text_before_reply(tokenizer, history, place, **options)
    prompt_ids = tokenizer.encode(prompt_text, place)
    if chat_text.startswith(prompt_text):
        answer_ids = tokenizer.encode_completion(prompt_ids, chat_text[len(prompt_text) :], place)
        return Marked.of(prompt_ids, answer_ids)
    # The template writes the prompt differently once a reply follows, so the answer begins where the tokens diverge.
    chat_ids = tokenizer.encode(chat_text, place)
    start = shared_length(prompt_ids, chat_ids)
    return Marked.of(chat_ids[:start], chat_ids[start:])


def _text_before_reply(tokenizer: Tokenizer, history: Messages, place: str, **options: Any) -> str:
    if history:
        return tokenizer.apply_template(history, place, add_generation_prompt=True, **options)
    # A template cannot render an empty chat, so it renders a placeholder reply, and the text is cut there.
    placeholder = "\0"
    text = tokenizer.apply_template(as_messages(placeholder, "assistant"), place, **options)
    return text.partition(placeholder)[0]


def encode_conversation(
    tokenizer: Tokenizer, messages: Messages, first: int, place: str, max_length: int | None = None, **options: Any
) -> list[Marked]:
    """Tokenize a chat, and mark the assistant's turns from message number `first` on.

    The result is usually one sequence. Some templates rewrite a turn once others follow it, for example to drop its
    reasoning. Each turn then gets a sequence of its own, in which it appears as it would be sampled. The last of those
    sequences is that of the first turn to begin at `max_length` tokens or later.
    """
    turns = [turn for turn in range(first, len(messages)) if messages[turn]["role"] == "assistant"]
    if not turns:
        raise InputError(f"{place}: the conversation has no assistant turn to learn from.")
    encode_last = functools.partial(_encode_last_turn, tokenizer, place=place, options=options)
    if len(turns) > _FEW_TURNS:
        with contextlib.suppress(InputError):  # A template may accept a chat and still refuse an excerpt of it.
            joined = _join_excerpts(encode_last, messages, turns)
            if joined is not None:
                return [joined]

    sequences: list[Marked] = []
    for turn in turns:
        marked = encode_last(messages[: turn + 1])
        turn_start = marked.scored.argmax()
        # A sequence that extends the previous one replaces it, and takes over its marks.
        if sequences and _extends(marked, sequences[-1]):
            earlier = sequences.pop()
            marked.scored[: len(earlier.ids)] = earlier.scored
        sequences.append(marked)
        if max_length and turn_start >= max_length:
            break
    return sequences


def _join_excerpts(encode_last: Callable[[Messages], Marked], messages: Messages, turns: list[int]) -> Marked | None:
    """Tokenize a long chat in linear time, by finding what each turn adds from only the few messages before it.

    Returns None unless each turn only appends tokens, and the joined tokens equal those of the entire chat.
    """
    parts = [encode_last(messages[: turns[0] + 1])]
    user_turns = [number for number, message in enumerate(messages) if message["role"] == "user"]
    for previous, turn in itertools.pairwise(turns):
        # An excerpt begins with the user's latest message, since many templates require a chat to begin with one.
        num_asked = bisect.bisect(user_turns, previous)
        question = [messages[user_turns[num_asked - 1]]] if num_asked else []
        before = encode_last([*question, messages[previous]])
        after = encode_last([*question, *messages[previous : turn + 1]])
        if not _extends(after, before):
            return None
        start = len(before.ids)
        parts.append(Marked(after.ids[start:], after.scored[start:]))
    ids = np.concatenate([part.ids for part in parts])
    scored = np.concatenate([part.scored for part in parts])
    entire_chat = encode_last(messages[: turns[-1] + 1])
    return Marked(ids, scored) if np.array_equal(ids, entire_chat.ids) else None


def _extends(later: Marked, earlier: Marked) -> bool:
    """Return whether the tokens of `earlier` are a prefix of those of `later`."""
    return shared_length(earlier.ids, later.ids) == len(earlier.ids)


def _encode_last_turn(tokenizer: Tokenizer, messages: Messages, place: str, options: dict[str, Any]) -> Marked:
    """Tokenize a chat, and mark only its last message."""
    marked = encode_answer(tokenizer, messages[:-1], messages[-1:], place, **options)
    if _GENERATION_TAG.search(tokenizer.template(place, options.get("tools"))):
        return _narrow_to_generation_tags(tokenizer, messages, marked, place, **options)
    return marked


def _narrow_to_generation_tags(
    tokenizer: Tokenizer, messages: Messages, last_turn: Marked, place: str, **options: Any
) -> Marked:
    """Mark only the part of the last turn that the template puts in `{% generation %}`."""
    encoded = tokenizer.apply_template(messages, place, tokenize=True, return_assistant_tokens_mask=True, **options)
    ids = np.array(encoded["input_ids"], np.int32)
    is_generated = np.array(encoded["assistant_masks"], bool)
    prompt_ids = last_turn.ids[~last_turn.scored]
    is_in_last_turn = np.arange(len(ids)) >= shared_length(ids, prompt_ids)
    return Marked(ids, is_generated & is_in_last_turn)
