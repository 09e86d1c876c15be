"""Supervised fine-tuning on text, on prompts with completions, and on conversations."""

import functools
import logging
from collections.abc import Iterable
from typing import Literal

from jaxtyping import Array, Float
from pydantic import NonNegativeFloat

from jaxprefix.data import Example, load_examples
from jaxprefix.data.messages import Message, is_learned
from jaxprefix.data.pretokenized import read_tokens
from jaxprefix.data.prompts import as_messages
from jaxprefix.data.shapes import DEMONSTRATION_COLUMNS, PRETOKENIZED, as_demonstration
from jaxprefix.data.turns import Marked, encode_conversation
from jaxprefix.errors import InputError
from jaxprefix.language.loss_inputs import Batch
from jaxprefix.programs import Replay
from jaxprefix.tasks.task import Encoded, Task, TaskConfig

__all__ = ["SFT"]

logger = logging.getLogger(__name__)


class SFTConfig(TaskConfig):
    task: Literal["sft"] = "sft"
    """What to train."""
    learning_rate: NonNegativeFloat = 2e-5
    """The peak learning rate."""
    assistant_only_loss: bool = True
    """In `messages`, learn only the assistant's turns."""
    completion_only_loss: bool | None = True
    """In a row with a prompt and a completion, learn only the completion. As in TRL, null means true."""


class SFT(Task):
    """The loss is the mean negative log-probability of all the step's learned tokens."""

    Config = SFTConfig

    def rows(self, example: Example) -> list[Marked]:
        place, prompt, columns = example
        completion = columns["completion"]
        if PRETOKENIZED in columns:
            return [self._given_tokens(example)]
        if completion is None:
            only_answers = self.config.assistant_only_loss
        else:
            only_answers = self.config.completion_only_loss is not False

        if isinstance(prompt, str) and completion is None:
            return [_learned_whole(self._tokenizer.closed(self._tokenizer.encode_prompt(prompt, place)))]
        if isinstance(prompt, str) and isinstance(completion, str):
            row = self.encode(example, completion)
            return [row if only_answers else _learned_whole(row.ids.tolist())]
        messages = as_messages(prompt, "user")
        if completion is None:
            # Few-shot examples stand before the row's own turns, and are not learned.
            own = columns.get("messages") or [{"role": "user"}]
            first = len(messages) - len(own) + (own[0]["role"] == "system")
        else:
            first = len(messages)
            messages = messages + as_messages(completion, "assistant")
        if not only_answers:
            return [self._whole_chat(example, messages, first)]
        options = self._template_options(example)
        return encode_conversation(self._tokenizer, messages, first, place, self.config.max_length, **options)

    def loss(self, replay: Replay, batch: Batch) -> tuple[Float[Array, ""], dict[str, Float[Array, ""]]]:
        count = batch.lengths.sum()
        metrics = {"entropy": replay.entropy.sum() / count, "mean_token_accuracy": replay.accuracy.sum() / count}
        return -replay.logprobs.sum() / count, metrics

    def _whole_chat(self, example: Example, messages: list[Message], first: int) -> Marked:
        """The one sequence that the template makes of a chat, all of which is learned."""
        place = example.place
        if any(message["role"] == "assistant" and not is_learned(message, place) for message in messages):
            raise InputError(
                f"{place}: a message has weight 0 or train false, but the config asks to learn every token. "
                "Leave assistant_only_loss and completion_only_loss at true."
            )
        options = self._template_options(example)
        last_turn = encode_conversation(self._tokenizer, messages, first, place, **options)[-1]
        ids = last_turn.ids.tolist()
        if any(message["role"] == "assistant" for message in messages[:-1]):
            text = self._tokenizer.chat(messages, place, **options).whole_text()
            if messages[-1]["role"] != "assistant":
                ids = self._tokenizer.encode(text, place)
        return _learned_whole(ids)

    def _given_tokens(self, example: Example) -> Marked:
        data = self.config.data
        if data.instruction or data.few_shot or data.chat:
            raise InputError(
                f"{example.place}: the row has input_ids, to which data.instruction, data.few_shot and data.chat "
                "cannot apply. Remove those keys, or that column."
            )
        masks = ["loss_mask"]
        if self.config.assistant_only_loss:
            masks.append("assistant_masks")
        if self.config.completion_only_loss is not False:
            masks.append("completion_mask")
        return read_tokens(example.columns, masks, example.place)

    def _load_examples(self) -> tuple[list[Example], list[Example]]:
        reshape = functools.partial(as_demonstration, templated=bool(self.config.data.answer))
        train, held_out = load_examples(self.config.data, optional=DEMONSTRATION_COLUMNS, reshape=reshape)
        _warn_of_second_layout([*train, *held_out])
        return train, held_out

    def _is_usable(self, has_answers: Iterable[object]) -> bool:
        """A conversation whose later turns are cut off still teaches its earlier ones."""
        return any(has_answers)

    def _eval_weight(self, examples: list[Encoded]) -> int:
        return sum(int(row.scored.sum()) for _, rows in examples for row in rows)


def _warn_of_second_layout(examples: Iterable[Example]) -> None:
    """Warn of the first row whose `input_ids` or `conversations` are passed over in favour of its other columns."""
    for place, _, columns in examples:
        if PRETOKENIZED in columns:
            continue
        if columns.get("input_ids") is not None:
            unread = "input_ids"
        elif columns.get("conversations") is not None and columns.get("messages") is None:
            unread = "conversations"
        else:
            continue
        message = "%s: the column %s is not read, as the row also has text to learn. To read it, remove that text."
        logger.warning(message, place, unread)
        return


def _learned_whole(ids: list[int]) -> Marked:
    return Marked.of(ids[:1], ids[1:])
