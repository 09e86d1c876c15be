"""On-policy distillation: the student samples, and learns what a frozen teacher would have predicted at each token."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import jax
import numpy as np
import pydantic
from jaxtyping import Bool, PRNGKeyArray
from pydantic import Field, NonNegativeFloat

from jaxprefix.binding import Gradients, Model
from jaxprefix.checkpoints import model_files as files_of
from jaxprefix.checkpoints import read_module
from jaxprefix.checkpoints.source_config import SourceConfig
from jaxprefix.compiling import is_rehearsal
from jaxprefix.data import Tokenizer, load_examples
from jaxprefix.errors import InputError
from jaxprefix.kernels.filters import Filters
from jaxprefix.language.completer import Completer, Completion, check_ids, length_metrics
from jaxprefix.language.cotangents import differentiate
from jaxprefix.language.order import Batches
from jaxprefix.language.scorer import tokens_saved
from jaxprefix.language.start import load_frozen
from jaxprefix.language.teacher import Comparison, compare
from jaxprefix.models import Conditioning, Decoder
from jaxprefix.objectives import sampled_token_loss
from jaxprefix.rollouts.config import SamplingConfig
from jaxprefix.rollouts.sampler import RolloutSampler
from jaxprefix.sampling import PrefixCache
from jaxprefix.sampling.cache import expert_load, with_given_turn
from jaxprefix.sampling.states import backward_from_states, states_at
from jaxprefix.tasks.language import LanguageTask, eval_means
from jaxprefix.tasks.protocol import Progress, Report, State

__all__ = ["Distill"]

_TEACHER = "teacher_model_name_or_path"
_EVALUATION = 2**32 - 2  # Folded into the run's key, so that every evaluation draws the same random numbers.


class DistillConfig(SamplingConfig):
    task: Literal["distill"] = "distill"
    """What to train."""
    teacher_model_name_or_path: str
    """The teacher: a hub id, or a Hugging Face, PEFT or run folder. It must have the student's vocabulary."""
    teacher_model_revision: str | None = None
    """The teacher's branch, tag, commit or step. By default a new run fixes it at the latest."""
    loss_type: Literal["vocabulary", "sampled_token"] = "vocabulary"
    """Compare the two models over the whole vocabulary, or estimate the reverse KL from the sampled tokens alone."""
    beta: float = Field(default=1.0, ge=0, le=1)
    """The divergence: 1 is the reverse KL, 0 the forward KL, and a value between them a generalised Jensen-Shannon."""
    router_aux_loss_coef: NonNegativeFloat | None = 0.0
    """The weight of the loss that spreads tokens evenly over the student's experts. With null, the model's own."""

    @property
    def teacher(self) -> SourceConfig:
        return SourceConfig(source=self.teacher_model_name_or_path, revision=self.teacher_model_revision)

    def resolved(self, saved: Mapping[str, Any] | None) -> Self:
        earlier = saved and {"source": saved.get(_TEACHER), "revision": saved.get("teacher_model_revision")}
        revision = self.teacher.resolved(earlier).revision
        return super().resolved(saved).model_copy(update={"teacher_model_revision": revision})

    @pydantic.model_validator(mode="after")
    def _beta_applies(self) -> Self:
        if self.loss_type == "sampled_token" and self.beta != 1:
            raise ValueError("loss_type=sampled_token estimates only the reverse KL, so it needs beta=1.")
        return self


class _Sampled(NamedTuple):
    """The student's completions of some prompts, and the cache that holds them."""

    prompts: list[np.ndarray]
    cache: PrefixCache
    completions: list[Completion]

    @property
    def learned(self) -> Bool[np.ndarray, "R S"]:
        """The completions' positions in the cache's rows."""
        return self.cache.sampled


class Distill(LanguageTask):
    """The student's cache serves its gradient, and the teacher runs each distinct prefix once too."""

    Config = DistillConfig

    def __init__(self, config: DistillConfig, model_files: Path | None) -> None:
        train, held_out = load_examples(config.data)
        super().__init__(config, model_files, train, held_out)
        teacher_arch = read_module(files_of(config.teacher.pinned), Decoder).arch
        self._check_vocabulary(teacher_arch.vocab_size)

        self._examples = train + held_out
        self._eval = list(range(len(train), len(self._examples)))
        length = config.max_completion_length
        completer = Completer(self._arch, self._tokenizer, length, config.stop_strings, config.kv_budget)
        self._prompts = []
        for example in self._examples:
            ids = completer.encode(example.prompt, example.place, **self._template_options(example))
            check_ids(teacher_arch, ids, example.place, f"for the teacher, the prompt with {length} new tokens", length)
            self._prompts.append(np.array(ids, np.int32))
        self._sampler = RolloutSampler(config, completer, self._prompts, all_depths=False)
        size = config.prompts_per_step
        self._batches = Batches(config, self._prompts[: len(train)], self._prompts, size, full_only=True)
        self._teacher, self.fingerprints[_TEACHER] = load_frozen(config, config.teacher.pinned, "teacher")

    def step(self, model: Model, state: State, step: int) -> tuple[Gradients, State, Report]:
        chosen = self._batches.of_step(step)
        key = jax.random.fold_in(jax.random.key(self.config.seed), step)
        sampled = self._sample(key, model, chosen, self._conditioning(step))
        learn = self._by_vocabulary if self.config.loss_type == "vocabulary" else self._by_sampled_token
        grads, metrics = learn(model, sampled)

        completions = sampled.completions
        state, totals = self._counted(state, sampled.cache.lengths.sum(), step)
        metrics |= length_metrics(completions) | totals
        metrics["entropy"] = sum(each.entropy for each in completions) / int(sampled.learned.sum())
        metrics["tokens_saved"] = tokens_saved(sampled.cache.replay(model), sampled.cache.sampled)
        return grads, state, Report(metrics, self._rows(chosen[:1], completions))

    def evaluate(self, model: Model, state: State, step: int, progress: Progress) -> Report:
        """The mean divergence over the whole vocabulary, on the student's own samples for the held-out prompts."""
        size = self.config.prompts_per_step
        key = jax.random.fold_in(jax.random.key(self.config.seed), _EVALUATION)
        batches = []
        rows = []
        for start in range(0, len(self._eval), size):
            progress(start, len(self._eval))
            chosen = self._eval[start : start + size]
            sampled = self._sample(jax.random.fold_in(key, start), model, chosen, Conditioning())
            divergences = self._compare(model, sampled, differentiated=False).divergences
            batches.append((len(divergences), {"loss": float(divergences.mean())}))
            rows += self._rows(chosen, sampled.completions)[:: self.config.num_generations]
        return Report(eval_means(batches), rows)

    def _check_vocabulary(self, teacher_size: int) -> None:
        """The teacher reads the student's token ids, so each id must mean the same to both."""
        source = self.config.teacher.pinned
        if teacher_size != self._arch.vocab_size:
            raise InputError(
                f"{_TEACHER}: the teacher's vocabulary has {teacher_size} entries and the student's has "
                f"{self._arch.vocab_size}. Distillation needs the same vocabulary in both."
            )
        if not is_rehearsal() and Tokenizer.load(source).backend.get_vocab() != self._tokenizer.backend.get_vocab():
            raise InputError(
                f"{_TEACHER}: the tokenizer of {source} gives other ids to some tokens than the student's does. "
                "Distillation needs the same vocabulary in both."
            )

    def _sample(self, key: PRNGKeyArray, model: Model, chosen: list[int], conditioning: Conditioning) -> _Sampled:
        prompts = [self._prompts[index] for index in chosen]
        cache, completions = self._sampler.roll_out(key, model, prompts, self.config.num_generations, conditioning)
        return _Sampled(prompts, cache, completions)

    def _teacher_cache(self, sampled: _Sampled) -> PrefixCache:
        """The teacher's cache for the prompts. It has run nothing but their common prefix."""
        group = self.config.num_generations
        return self._sampler.open_for_frozen(self._teacher, sampled.prompts, group, Conditioning())

    def _compare(self, model: Model, sampled: _Sampled, *, differentiated: bool) -> Comparison:
        predicting = np.roll(sampled.learned, -1, axis=1)
        teacher_cache = self._teacher_cache(sampled).append(self._teacher, _drawn_tokens(sampled.cache))
        return compare(
            model,
            states_at(sampled.cache, model, predicting),
            self._teacher,
            states_at(teacher_cache, self._teacher, predicting),
            beta=self.config.beta,
            temperature=self.config.temperature,
            differentiated=differentiated,
        )

    def _by_vocabulary(self, model: Model, sampled: _Sampled) -> tuple[Gradients, dict[str, float]]:
        comparison = self._compare(model, sampled, differentiated=True)
        metrics = {"loss": float(comparison.divergences.mean())}
        slope = None
        if self._balancing_weight:
            load = expert_load(sampled.cache)
            metrics["aux_loss"] = load.loss
            slope = self._balancing_weight * load.slope
        grads = backward_from_states(sampled.cache, model, sampled.learned, comparison.cotangent, slope)
        return comparison.with_head(grads), metrics

    def _by_sampled_token(self, model: Model, sampled: _Sampled) -> tuple[Gradients, dict[str, float]]:
        teacher_cache = with_given_turn(self._teacher_cache(sampled), _drawn_tokens(sampled.cache), Filters())
        replay = sampled.cache.replay(model)

        # The rows' width changes from step to step, so the loss gets only the drawn tokens, in a buffer of one size.
        count = int(sampled.learned.sum())
        mask = np.arange(self.config.rows_per_step * self.config.max_completion_length) < count
        student, teacher = np.zeros((2, len(mask)), np.float32)
        student[mask] = np.asarray(replay.logprobs)[sampled.learned]
        teacher[mask] = np.asarray(teacher_cache.replay(self._teacher).logprobs)[sampled.learned]
        metrics, of_loss = differentiate(_with_no_metrics, {"logprobs": student}, teacher_logprobs=teacher, mask=mask)

        cotangent = np.zeros(sampled.learned.shape, np.float32)
        cotangent[sampled.learned] = of_loss["logprobs"][mask]
        grads, balancing = self._backward(replay, model, cotangent)
        return grads, metrics | balancing

    def _rows(self, chosen: list[int], completions: list[Completion]) -> list[dict[str, str]]:
        """The completions of the `chosen` examples, which come first, with their prompts."""
        group = self.config.num_generations
        prompts = [self._prompt_text(self._examples[index]) for index in chosen for _ in range(group)]
        return [{"prompt": prompt, "completion": each.text} for prompt, each in zip(prompts, completions, strict=False)]


def _drawn_tokens(cache: PrefixCache) -> list[list[int]]:
    return [tokens[is_sampled].tolist() for tokens, is_sampled in zip(cache.tokens, cache.sampled, strict=True)]


def _with_no_metrics(**arguments: Any) -> tuple[jax.Array, dict]:
    return sampled_token_loss(**arguments), {}
