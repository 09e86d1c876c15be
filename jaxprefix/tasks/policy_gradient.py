"""The policy gradient on recorded episodes, which this trainer or any other sampler has made."""

import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pydantic
from pydantic import Field, NonNegativeFloat, PositiveFloat

from jaxprefix.compiling import is_rehearsal
from jaxprefix.data import DataConfig, Example, load_examples
from jaxprefix.data.messages import Message, is_learned
from jaxprefix.data.turns import Marked, encode_conversation
from jaxprefix.errors import InputError
from jaxprefix.kernels.readout import Readout
from jaxprefix.language.cotangents import differentiate
from jaxprefix.language.limits import pad_marked
from jaxprefix.language.scorer import Scorer, tokens_saved
from jaxprefix.models import Conditioning
from jaxprefix.objectives import PolicyLoss
from jaxprefix.objectives.advantages import RewardScale
from jaxprefix.plugins import Finder, code_fingerprint, passed_in_python
from jaxprefix.programs import Replay
from jaxprefix.rollouts.recorded import Lesson, LossInputs, joined, lessons_of
from jaxprefix.rollouts.trajectories import Episode
from jaxprefix.rollouts.transcripts import shown_by
from jaxprefix.settings import fields_from
from jaxprefix.tasks.protocol import State
from jaxprefix.tasks.task import Encoded, Task, TaskConfig

__all__ = ["PolicyGradient"]

logger = logging.getLogger(__name__)

_KEYS_THAT_MAKE_PROMPTS = ("prompt", "answer", "instruction", "few_shot")
_OPTIONAL_COLUMNS = ("step", "messages", "turns", "failure")
_GAP = "sampling/sampling_logp_difference/mean"
_SUSPICIOUS_GAP = 1.0  # Nats for each token.


class PolicyGradientConfig(TaskConfig):
    task: Literal["policy_gradient"] = "policy_gradient"
    """What to train."""
    group_column: str = "group"
    """The column that names an episode's group. Episodes of different values of `step` are never in one group."""
    context: str | Callable[..., Any] | None = None
    """For episodes that have only `messages`: a function from the messages so far to those that the model was shown."""
    max_length: int | None = Field(default=None, ge=2)
    """Keep this many tokens from the start of a sequence. Episodes that are cut, or lose every turn, are counted."""
    temperature: PositiveFloat = 1.0
    """The logits are divided by this. Use the temperature that the episodes were sampled at."""
    scale_rewards: RewardScale = "group"
    """Divide advantages by the group's standard deviation, by that of all episodes (`batch`), or by nothing."""
    loss_type: Literal["grpo", "dapo", "cispo"] = "dapo"
    """Average within episodes first, or over all tokens. `cispo` averages over all tokens, and caps each one's weight
    in place of clipping its gradient away."""
    importance_sampling_level: Literal["token", "sequence"] = "token"
    """Clip each token's ratio to its recorded probability, or the geometric mean of those ratios over the episode."""
    epsilon: NonNegativeFloat = 0.2
    """Clip probability ratios below `1 - epsilon`."""
    epsilon_high: NonNegativeFloat | None = None
    """Clip probability ratios above `1 + epsilon_high`; by default `epsilon`. `cispo` caps them at this, or at 5."""
    beta: NonNegativeFloat = 0.0
    """The weight of the KL divergence from the frozen starting model. At 0 no reference is loaded."""
    use_bias_correction_kl: bool = True
    """Weight each token's KL estimate by its probability ratio."""

    def fingerprints(self) -> dict[str, str | None]:
        return super().fingerprints() | {"context": code_fingerprint(self.context)}

    @pydantic.field_serializer("context")
    def _name_the_context(self, context: object) -> object:
        return passed_in_python(context) if callable(context) else context

    @pydantic.model_validator(mode="after")
    def _episodes_stay_as_recorded(self) -> Self:
        for key in _KEYS_THAT_MAKE_PROMPTS:
            if getattr(self.data, key) != DataConfig.model_fields[key].default:
                raise ValueError(f"data.{key} cannot be set: an episode is learned after the prompt that it had.")
        return self


class PolicyGradient(Task):
    """Each example is an episode. Its advantage is settled as the data is read, so a batch need not hold its group."""

    Config = PolicyGradientConfig

    def __init__(self, config: PolicyGradientConfig, model_files: Path | None) -> None:
        self._context = Finder("context")(config.context) if isinstance(config.context, str) else config.context
        self._loss = fields_from(PolicyLoss, config)
        super().__init__(config, model_files)
        self._most_learned = max(self._eval_weight([episode]) for episode in self._train + self._eval)

    def rows(self, example: Example) -> list[Marked]:
        lesson: Lesson = example.columns["lesson"]
        if lesson.turns:
            return joined(Marked.of(list(turn.prompt_ids), list(turn.output_ids)) for turn in lesson.turns)

        messages: list[Message] = example.prompt  # type: ignore[assignment]
        place = example.place
        options = self._template_options(example)
        turns = [number for number, message in enumerate(messages) if is_learned(message, place)]
        if self._context is None or not turns:
            return encode_conversation(self._tokenizer, messages, 0, place, self.config.max_length, **options)
        rows = []
        for turn in turns:
            shown = shown_by(self._context, messages[:turn], place)
            rows += encode_conversation(self._tokenizer, [*shown, messages[turn]], len(shown), place, **options)
        return joined(rows)

    @property
    def _uses_reference(self) -> bool:
        return self.config.beta > 0

    @property
    def _score_options(self) -> dict[str, Any]:
        return super()._score_options | {"temperature": self.config.temperature}

    def _load_examples(self) -> tuple[list[Example], list[Example]]:
        needed = ("reward", self.config.group_column)
        train, held_out = load_examples(self.config.data, needed, _OPTIONAL_COLUMNS, self._as_episode)
        train = self._with_lessons("train", train)
        if not any(example.columns["lesson"].has_advantage for example in train):
            raise InputError(
                "data.train: no episode has an advantage, so there is nothing to learn. Episodes with the same "
                f"{self.config.group_column} and step are compared with each other, and some must differ in reward."
            )
        return train, self._with_lessons("eval", held_out) if held_out else []

    def _as_episode(self, place: str, columns: dict[str, Any]) -> dict[str, Any]:
        episode = Episode.from_json(columns | {"group": columns[self.config.group_column]}, place)
        if episode.turns or episode.reward is None:
            if episode.turns and self._context:
                raise InputError(f"{place}: this episode's turns hold what the model was shown, so remove context.")
            return {"prompt": "The episode's tokens are recorded.", "episode": episode}
        if not episode.messages:
            raise InputError(f"{place}: an episode needs turns or messages.")
        return columns | {"prompt": list(episode.messages), "episode": episode}

    def _with_lessons(self, split: str, examples: list[Example]) -> list[Example]:
        episodes = [example.columns.pop("episode") for example in examples]
        lessons = lessons_of(episodes, [example.place for example in examples], self.config.scale_rewards)
        kept = []
        left_out = []
        for example, lesson in zip(examples, lessons, strict=True):
            if lesson is None:
                left_out.append(example.place)
            else:
                kept.append(example._replace(columns=example.columns | {"lesson": lesson}))
        if left_out:
            message = "data.%s: %d of %d episodes have no reward or no turn to learn, and were left out, such as %s."
            logger.warning(message, split, len(left_out), len(examples), left_out[0])
        uncorrected = [example.place for example in kept if not example.columns["lesson"].has_logprobs]
        if uncorrected:
            message = "data.%s: %d of %d episodes lack logprobs, and count as the model's own samples, such as %s."
            logger.warning(message, split, len(uncorrected), len(kept), uncorrected[0])
        return kept

    def _batch_groups(self) -> np.ndarray:
        """A group's advantages sum to 0, so a batch that holds all of them has the least noise."""
        groups = [example.columns["lesson"].group for example, _ in self._train]
        return np.unique(groups, return_inverse=True)[1]

    def _is_usable(self, has_answers: Iterable[object]) -> bool:
        """An episode whose later turns are cut off still teaches its earlier ones."""
        return any(has_answers)

    def _eval_weight(self, examples: list[Encoded]) -> int:
        return sum(int(row.scored.sum()) for _, rows in examples for row in rows)

    def _run(
        self, scorer: Scorer, examples: list[Encoded], state: State, step: int, conditioning: Conditioning
    ) -> tuple[Replay, dict[str, float], Readout]:
        """The loss has one row for each episode. That row holds the marked tokens of all its sequences, in order."""
        lessons = [example.columns["lesson"] for example, _ in examples]
        lengths = [self._eval_weight([episode]) for episode in examples]
        inputs = LossInputs.of(lessons, lengths, self._most_learned, self.config.max_length)
        tokens, marked = pad_marked([rows for _, rows in examples], self._width)

        # A token that has no gradient counts in the averages, but is not scored. An estimate leaves out no work.
        has_advantage = inputs.advantages != 0
        if self.config.importance_sampling_level == "sequence":  # Every token is then part of its episode's ratio.
            has_advantage = has_advantage.any(axis=1, keepdims=True)
        needs_all = self._uses_reference or self._balancing_weight > 0 or is_rehearsal()
        has_gradient = inputs.mask & (has_advantage | needs_all)
        scored = np.zeros_like(marked)
        scored[marked] = has_gradient[inputs.mask]

        def by_episode(readout: Any) -> np.ndarray:
            values = np.zeros(inputs.mask.shape, np.float32)
            values[inputs.mask] = np.asarray(readout)[marked]
            return values

        replay = scorer.score(tokens, scored, conditioning)
        logprobs = by_episode(replay.logprobs)
        reference_logprobs = None
        if self._uses_reference:
            reference = self._reference_scorer(scorer.model)
            reference_logprobs = by_episode(reference.score(tokens, scored, conditioning).logprobs)
        is_corrected = has_gradient & ~np.isnan(inputs.old_logprobs)
        constants = inputs._replace(old_logprobs=np.where(is_corrected, inputs.old_logprobs, logprobs))._asdict()
        metrics, cotangents = differentiate(
            self._loss, {"logprobs": logprobs}, reference_logprobs=reference_logprobs, **constants
        )

        metrics["weighted_logps"] = float(np.average(inputs.advantages * logprobs, weights=inputs.weights))
        metrics["entropy"] = _mean(by_episode(replay.entropy)[has_gradient])
        metrics[_GAP] = _mean(np.abs(logprobs - inputs.old_logprobs)[is_corrected])
        metrics["tokens_saved"] = tokens_saved(replay, scored)
        if step == 0 and metrics[_GAP] > _SUSPICIOUS_GAP:
            logger.warning(
                "The model's log-probabilities are %.1f nats a token from the recorded ones. Check that the episodes "
                "were sampled with this tokenizer and temperature, by a model close to this one.",
                metrics[_GAP],
            )
        cotangent = np.zeros(marked.shape, np.float32)
        cotangent[marked] = cotangents["logprobs"][inputs.mask]
        return replay, metrics, Readout(cotangent, None, None)  # type: ignore[arg-type]


def _mean(values: np.ndarray) -> float:
    return float(values.mean()) if values.size else 0.0
