"""The ids that a model sees at each turn of a conversation. What it sampled is kept, and is not encoded again."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxprefix.data import Tokenizer
from jaxprefix.data.messages import Message
from jaxprefix.data.prompts import checked_prompt
from jaxprefix.errors import InputError
from jaxprefix.plugins import describe_error
from jaxprefix.rollouts.calls import Refusal

__all__ = ["Scribe", "Transcript", "shown_by"]

Context = Callable[[list[Message]], list[Message]]


class _Prefix(NamedTuple):
    """A beginning of a chat's text, and the ids that stand for it."""

    text: str
    ids: list[int]


@dataclasses.dataclass(frozen=True, eq=False)
class Transcript:
    """A conversation, up to where the assistant begins a turn.

    Attributes:
        place: Where its first messages came from, for error messages.
        options: The chat template's options.
        shown: The messages that `context` has chosen, which `text` and `ids` stand for.
        prefixes: The beginnings of `text` whose ids are settled, from the shortest to the whole.
        is_rewritten: Whether the ids do not go on from those of the previous turn.
    """

    place: str
    options: Mapping[str, Any]
    messages: list[Message]
    shown: list[Message]
    prefixes: tuple[_Prefix, ...]
    is_rewritten: bool = False

    @property
    def text(self) -> str:
        return self.prefixes[-1].text

    @property
    def ids(self) -> list[int]:
        return self.prefixes[-1].ids


class Scribe:
    """Writes transcripts under one tokenizer and one `context` function."""

    def __init__(self, tokenizer: Tokenizer, context: Context | None) -> None:
        self._tokenizer = tokenizer
        self._context = context

    def begin(self, messages: list[Message], place: str, options: Mapping[str, Any]) -> Transcript:
        shown = shown_by(self._context, messages, place)
        text = self._tokenizer.apply_template(shown, place, add_generation_prompt=True, **options)
        ids = self._tokenizer.encode(text, place)
        if not ids:
            raise InputError(f"{place}: the prompt has no tokens.")
        return Transcript(place, options, messages, shown, (_Prefix(text, ids),))

    def extend(self, earlier: Transcript, sampled: list[int], reply: Message, answers: Sequence[Message]) -> Transcript:
        """The transcript after a turn, whose `sampled` ids were read as `reply`, and after its `answers`.

        The whole chat is rendered again, and only the text that is new is encoded. Where the template or `context` has
        changed earlier text, the ids are kept up to the last turn's edge before the change.
        """
        tokenizer = self._tokenizer
        messages = [*earlier.messages, reply, *answers]
        shown = shown_by(self._context, messages, earlier.place)
        text = tokenizer.apply_template(shown, earlier.place, add_generation_prompt=True, **earlier.options)

        as_sampled = earlier.text + tokenizer.decode_continuation(sampled)
        if not text.startswith(as_sampled):
            as_sampled = self._as_the_template_writes(earlier, sampled, reply, text) or as_sampled
        candidates = (*earlier.prefixes, _Prefix(as_sampled, earlier.ids + sampled))
        prefixes = [prefix for prefix in candidates if text.startswith(prefix.text)]
        if prefixes:
            kept = prefixes[-1]
            ids = kept.ids + tokenizer.encode_completion(kept.ids, text[len(kept.text) :], earlier.place)
        else:
            ids = tokenizer.encode(text, earlier.place)
        is_rewritten = not text.startswith(as_sampled)
        return Transcript(
            earlier.place, earlier.options, messages, shown, (*prefixes, _Prefix(text, ids)), is_rewritten
        )

    def _as_the_template_writes(self, earlier: Transcript, sampled: list[int], reply: Message, text: str) -> str | None:
        """The beginning of `text` that the `sampled` ids stand for, if the template has only spelled them its own way.

        It may trim a reply, or space a call's JSON differently. That is no reason to train on other ids.
        """
        tokenizer = self._tokenizer
        chat = tokenizer.chat([*earlier.shown, reply], earlier.place, **earlier.options)
        with_reply = chat.text(chat.messages)
        if not with_reply.startswith(earlier.text):
            return None
        turn = with_reply[len(earlier.text) :]
        if any(piece not in turn for kind, piece in chat.messages[-1].texts if kind != "tool calls"):
            return None
        closer = tokenizer.closers.calls if "tool_calls" in reply else tokenizer.closers.answer
        if not closer or closer not in turn:
            return None
        through_closer = earlier.text + turn.rpartition(closer)[0] + closer
        if not text.startswith(through_closer):
            return None
        return through_closer if sampled[-1] in tokenizer.end_tokens else through_closer.removesuffix(closer)


def shown_by(context: Context | None, messages: list[Message], place: str) -> list[Message]:
    """The messages that a user's `context` function chooses for the model to see. Without one, all are shown."""
    if context is None:
        return messages
    try:
        shown = context(copy.deepcopy(messages))
    except Exception as error:
        raise Refusal(f"{place}: context raised {describe_error(error)}") from error
    if not isinstance(shown, list) or not shown:
        raise Refusal(f"{place}: context must return a list of messages, but it returned {shown!r:.80}.")
    return checked_prompt(shown, place, "what context returns")  # type: ignore[return-value]
