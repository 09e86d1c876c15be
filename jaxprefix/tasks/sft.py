"""Supervised fine-tuning on text, on prompts with completions, and on conversations."""

import functools
from collections.abc import Iterable
from typing import Literal

from jaxtyping import Array, Float
from pydantic import NonNegativeFloat

from jaxprefix.data import Example, load_examples
from jaxprefix.data.prompts import as_messages
from jaxprefix.data.shapes import DEMONSTRATION_COLUMNS, as_demonstration
from jaxprefix.data.turns import Marked, encode_conversation
from jaxprefix.language.loss_inputs import Batch
from jaxprefix.programs import Replay
from jaxprefix.tasks.task import Encoded, Task, TaskConfig

__all__ = ["SFT"]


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
        if example.columns["completion"] is None:
            only_answers = self.config.assistant_only_loss
        else:
            only_answers = self.config.completion_only_loss is not False
        rows = self._answers(example, self.config.max_length if only_answers else None)
        return rows if only_answers else [_learned_whole(rows[-1].ids.tolist())]

    def loss(self, replay: Replay, batch: Batch) -> tuple[Float[Array, ""], dict[str, Float[Array, ""]]]:
        count = batch.lengths.sum()
        metrics = {"entropy": replay.entropy.sum() / count, "mean_token_accuracy": replay.accuracy.sum() / count}
        return -replay.logprobs.sum() / count, metrics

    def _answers(self, example: Example, limit: int | None) -> list[Marked]:
        """The example's sequences, with the answers marked. Plain text is all answer."""
        place, prompt, columns = example
        completion = columns["completion"]
        if isinstance(prompt, str) and completion is None:
            return [_learned_whole(self._tokenizer.closed(self._tokenizer.encode_prompt(prompt, place)))]
        if isinstance(prompt, str) and isinstance(completion, str):
            return [self.encode(example, completion)]

        messages = as_messages(prompt, "user")
        if completion is None:
            # Few-shot examples stand before the row's own turns, and are not learned.
            own = columns.get("messages") or [{"role": "user"}]
            first = len(messages) - len(own) + (own[0]["role"] == "system")
        else:
            first = len(messages)
            messages = messages + as_messages(completion, "assistant")
        return encode_conversation(self._tokenizer, messages, first, place, limit, **self._template_options(example))

    def _load_examples(self) -> tuple[list[Example], list[Example]]:
        reshape = functools.partial(as_demonstration, templated=bool(self.config.data.answer))
        return load_examples(self.config.data, optional=DEMONSTRATION_COLUMNS, reshape=reshape)

    def _is_usable(self, has_answers: Iterable[object]) -> bool:
        """A conversation whose later turns are cut off still teaches its earlier ones."""
        return any(has_answers)

    def _eval_weight(self, examples: list[Encoded]) -> int:
        return sum(int(row.scored.sum()) for _, rows in examples for row in rows)


def _learned_whole(ids: list[int]) -> Marked:
    return Marked.of(ids[:1], ids[1:])
