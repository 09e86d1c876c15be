"""Tokenize answers, and mark the assistant's turns in a conversation whatever its chat template."""

import bisect
import contextlib
import itertools
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jaxprefix.data.chat import Chat, Reply
from jaxprefix.data.messages import Message, is_learned
from jaxprefix.data.order import shared_length
from jaxprefix.data.prompts import Prompt, as_messages
from jaxprefix.data.tokenizer import Tokenizer
from jaxprefix.errors import InputError

__all__ = ["Marked", "encode_answer", "encode_conversation"]

# Up to this many assistant turns, rendering the chat again for each turn is as fast as rendering excerpts.
_FEW_TURNS = 4
_OPEN_TURN = (
    "the chat template ends the assistant's turn with no end token, so the model will not learn to stop. Set "
    "chat_template_path to one that does, or set eos_token to the token that this one writes there."
)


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


def encode_answer(
    tokenizer: Tokenizer, prompt: Prompt, answer: Prompt, place: str, max_length: int | None = None, **options: Any
) -> list[Marked]:
    """Tokenize a prompt as sampling would, and then its answer, up to and including the answer's end token.

    An answer that is a list of messages is marked as in `encode_conversation`, and so may need several sequences.
    """
    if isinstance(prompt, str) and isinstance(answer, str):
        prompt_ids = tokenizer.encode_prompt(prompt, place)
        return [Marked.of(prompt_ids, tokenizer.encode_text_answer(prompt_ids, answer, place))]
    history = as_messages(prompt, "user")
    messages = history + as_messages(answer, "assistant")
    return encode_conversation(tokenizer, messages, len(history), place, max_length, **options)


def encode_conversation(
    tokenizer: Tokenizer,
    messages: list[Message],
    first: int,
    place: str,
    max_length: int | None = None,
    **options: Any,
) -> list[Marked]:
    """Tokenize a chat, and mark the assistant's turns from message number `first` on, if `is_learned` allows it.

    The result is usually one sequence, which ends with the last marked turn. Some templates rewrite a turn once others
    follow it, for example to drop its reasoning. Each turn then gets a sequence of its own, in which it appears as it
    would be sampled. The last of those sequences is that of the first turn to begin at `max_length` tokens or later.
    """
    chat = tokenizer.chat(messages, place, **options)
    turns = [turn for turn in range(first, len(messages)) if is_learned(messages[turn], place)]
    if not any(message["role"] == "assistant" for message in messages[first:]):
        raise InputError(f"{place}: the conversation has no assistant turn to learn from.")
    if not turns:
        return [Marked.of(tokenizer.encode(chat.text(chat.messages), place), [])]
    joined = None
    if len(turns) > _FEW_TURNS:
        with contextlib.suppress(InputError):  # A template may accept a chat and still refuse an excerpt of it.
            # A template writes the tools at the start, so the excerpts do without them.
            excerpts = tokenizer.chat(messages, place, **{key: options[key] for key in options if key != "tools"})
            joined = _join_excerpts(tokenizer, chat, excerpts, turns, place)
    sequences = _encode_each_turn(tokenizer, chat, turns, place, max_length) if joined is None else [joined]

    ids, scored = sequences[-1]
    if tokenizer.end_tokens.isdisjoint(reversed(ids[scored])):
        tokenizer.warn_once(place, _OPEN_TURN)
    return sequences


def _encode_each_turn(
    tokenizer: Tokenizer, chat: Chat, turns: list[int], place: str, max_length: int | None
) -> list[Marked]:
    """Tokenize each turn after all the messages before it."""
    sequences: list[Marked] = []
    for turn in turns:
        marked = _encode_reply(tokenizer, chat.reply(chat.messages[: turn + 1]), place)
        turn_start = marked.scored.argmax()
        # A sequence that extends the previous one replaces it, and takes over its marks.
        if sequences and _extends(marked, sequences[-1]):
            earlier = sequences.pop()
            marked.scored[: len(earlier.ids)] = earlier.scored
        sequences.append(marked)
        if max_length and turn_start >= max_length:
            break
    return sequences


def _join_excerpts(tokenizer: Tokenizer, chat: Chat, excerpts: Chat, turns: list[int], place: str) -> Marked | None:
    """Tokenize a long chat in linear time, by finding what each turn adds from only the few messages before it.

    Returns None unless each turn only appends tokens, and the joined tokens equal those of the entire chat.
    """
    messages = chat.messages
    parts = [_encode_reply(tokenizer, chat.reply(messages[: turns[0] + 1]), place)]
    user_turns = [number for number, message in enumerate(messages) if message.role == "user"]
    for previous, turn in itertools.pairwise(turns):
        # An excerpt begins with the user's latest message, since many templates require a chat to begin with one.
        num_asked = bisect.bisect(user_turns, previous)
        question = [messages[user_turns[num_asked - 1]]] if num_asked else []
        before = _encode_reply(tokenizer, excerpts.reply([*question, messages[previous]]), place)
        after = _encode_reply(tokenizer, excerpts.reply([*question, *messages[previous : turn + 1]]), place)
        if not _extends(after, before):
            return None
        start = len(before.ids)
        parts.append(Marked(after.ids[start:], after.scored[start:]))
    ids = np.concatenate([part.ids for part in parts])
    scored = np.concatenate([part.scored for part in parts])
    entire_chat = _encode_reply(tokenizer, chat.reply(messages[: turns[-1] + 1]), place)
    return Marked(ids, scored) if np.array_equal(ids, entire_chat.ids) else None


def _extends(later: Marked, earlier: Marked) -> bool:
    """Return whether the tokens of `earlier` are a prefix of those of `later`."""
    return np.array_equal(earlier.ids, later.ids[: len(earlier.ids)])


def _encode_reply(tokenizer: Tokenizer, reply: Reply, place: str) -> Marked:
    """Tokenize a turn after its prompt, and mark the turn, or the part of it that is in `{% generation %}`."""
    prompt_ids = tokenizer.encode(reply.prompt, place)

    def encode_up_to(end: int) -> list[int]:
        if reply.text.startswith(reply.prompt):
            return prompt_ids + tokenizer.encode_completion(prompt_ids, reply.text[len(reply.prompt) : end], place)
        return tokenizer.encode(reply.text[:end], place)

    turn_end = _end_of_turn(reply, tokenizer.closers.answer)
    ids = np.array(encode_up_to(turn_end), np.int32)
    scored = np.arange(len(ids)) >= shared_length(prompt_ids, ids)
    if reply.generated is None or reply.generated == [(len(reply.prompt), turn_end)]:
        return Marked(ids, scored)
    # As in transformers, a token counts as generated if any of its characters does.
    is_generated = np.zeros(len(ids), bool)
    for start, end in reply.generated:
        through_span = encode_up_to(end)
        num_whole = shared_length(through_span, ids)
        is_generated[shared_length(encode_up_to(start), ids) : num_whole + (num_whole < len(through_span))] = True
    return Marked(ids, scored & is_generated)


def _end_of_turn(reply: Reply, closer: str | None) -> int:
    """Find where a turn's text ends. Some templates go on after the `closer`, for example to open another turn."""
    start = reply.text.rfind(closer, len(reply.prompt)) if closer else -1
    if closer is None or start < 0:
        return len(reply.text)
    return len(reply.text) - len(reply.text[start + len(closer) :].lstrip())
