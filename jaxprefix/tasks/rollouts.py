"""Reinforcement learning on groups: sample completions, reward them, and score them through their shared prefixes."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

from jaxprefix.binding import Gradients, Model
from jaxprefix.data import Example, load_examples
from jaxprefix.language.candidates import CandidateCompiler, CandidateConfig, Question, largest_sizes
from jaxprefix.language.completer import Completer, Completion
from jaxprefix.language.scorer import Scorer
from jaxprefix.objectives import group_advantages, mean_and_std
from jaxprefix.programs import pad_rows
from jaxprefix.rollouts import rewards
from jaxprefix.rollouts.config import RolloutConfig
from jaxprefix.rollouts.policies import ConstrainedPolicy, FreePolicy, Policy, Scores
from jaxprefix.rollouts.sampler import RolloutSampler
from jaxprefix.tasks.language import LanguageTask
from jaxprefix.tasks.task import Progress, Report

__all__ = ["Rollout", "RolloutTask"]


@dataclasses.dataclass
class Rollout:
    """A batch's completions, in lists so that a checkpoint between two iterations can hold them.

    Attributes:
        examples: The training example of each group.
        completions: Their ids; none for one that is masked out of the loss.
        old_logprobs, reference_logprobs: Filled in by the first iteration.
    """

    examples: list[int]
    completions: list[list[int]]
    advantages: list[float]
    old_logprobs: list[list[float]] | None = None
    reference_logprobs: list[list[float]] | None = None


class RolloutTask(LanguageTask):
    """The base of a `Task` that learns from rewards. A subclass supplies `_objective`.

    Args:
        iterations: Optimizer steps on each rollout.
        choices: Says whether the answers are kept within a set of candidates.
        all_depths: Whether the objective reads every depth.
        regularized: Whether a completion of no advantage has a gradient all the same.
    """

    def __init__(
        self,
        config: RolloutConfig,
        model_files: Path | None,
        *,
        iterations: int = 1,
        choices: CandidateConfig = CandidateConfig(),  # noqa: B008
        all_depths: bool = False,
        regularized: bool,
    ) -> None:
        self._config, self._iterations = config, iterations
        self._all_depths, self._regularized = all_depths, regularized
        self._rewards = rewards.Rewards(config.reward_funcs, config.reward_weights, config.reward_timeout)
        needed = [*self._rewards.columns(required=True), *filter(None, [choices.choices_column])]
        train, held_out = load_examples(config.data, needed, self._rewards.columns(required=False))
        self._examples, lists = train + held_out, choices.candidates_of(train + held_out)
        texts = [config.data.target_delimiter, *config.stop_strings, *set().union(*lists)] if lists else []
        super().__init__(config, model_files, train, held_out, texts)
        self._sampler: RolloutSampler | None = None  # None if the answers are kept within candidates.
        self._questions, self._length, self._policy_for = self._prepare(lists)
        self._eval = list(range(len(train), len(self._examples)))
        self._rollout: Rollout | None = None
        prompts = [question.ids for question in self._questions]
        self._schedule(prompts[: len(train)], prompts, config.rows_per_step // config.num_generations, iterations)

    def gradients(self, model: Model, step: int) -> tuple[Gradients, Report]:
        scorer = self._scorer(model, all_depths=self._all_depths, **self._distribution)
        if self._rollout and step % self._iterations:
            rollout, report = self._rollout, Report({}, [])
            scores = self._policy(scorer, rollout.examples, step).score(self._with_gradient(rollout))
        else:
            rollout, scores, report = self._roll_out(scorer, step)
        self._rollout = rollout
        grads, metrics = self._learn(model, rollout, scores, step)
        return grads, report._replace(metrics=report.metrics | metrics | self._totals(step))

    def evaluate(self, model: Model, step: int, progress: Progress) -> Report:
        if not self._eval:
            return Report({}, [])
        completions = self._likeliest_completions(model, progress)
        examples = [self._examples[index] for index in self._eval]
        scores = self._rewards(examples, completions, self._trainer_state(step))
        metrics = {"accuracy": float(np.mean(scores.each[0] >= 1)), **scores.metrics, **_length_metrics(completions)}
        return Report({f"eval/{name}": x for name, x in metrics.items()}, self._rows(examples, completions, scores))

    def state(self, step: int) -> dict[str, Any]:
        unfinished = self._rollout if step % self._iterations else None
        return super().state(step) | {"rollout": unfinished and dataclasses.asdict(unfinished)}

    def restore(self, state: dict[str, Any], model: Model) -> Model:
        self._rollout = state["rollout"] and Rollout(**state["rollout"])
        return super().restore(state, model)

    def drop_unfinished_work(self) -> None:
        self._rollout = None

    def _objective(self, scores: Scores, rollout: Rollout, **constants: Any) -> tuple[dict[str, float], dict]:
        """Call `differentiate` on the loss. `constants` are `reference_logprobs`, `advantages` and `mask`."""
        raise NotImplementedError

    @property
    def _distribution(self) -> dict[str, Any]:
        """The options under which completions are drawn, and so are scored."""
        return {"temperature": self._config.temperature, **self._config.filters}

    def _likeliest_completions(self, model: Model, progress: Progress) -> list[Completion]:
        if self._sampler:
            return self._sampler.complete_greedily(model, [self._questions[i].ids for i in self._eval], progress)
        size = self._config.per_device_eval_batch_size
        completions = []
        for scorer, indices in self._eval_batches(model, self._eval, progress):
            # Identical rows are run once, so filling the last batch costs nothing and saves a compilation.
            questions = [self._questions[index] for index in indices + indices[-1:] * (size - len(indices))]
            policy = self._policy_for(scorer, questions, 1, None)
            completions += policy.sample(jax.random.key(0), greedily=True)[: len(indices)]
        return completions

    def _prepare(self, lists: list[list[str]] | None) -> tuple[list[Question], int, Callable[..., Any]]:
        """Every example's question, the most tokens in an answer, and the way to a batch's policy."""
        config, examples = self._config, self._examples
        if lists:
            compiler = CandidateCompiler(self._arch, self._tokenizer, config.stop_strings, config.data.target_delimiter)
            questions = [
                compiler(e, texts, **self._template_options(e)) for e, texts in zip(examples, lists, strict=True)
            ]
            sizes = largest_sizes(questions)
            return questions, sizes["length"], functools.partial(ConstrainedPolicy, sizes)
        length = config.max_completion_length
        completer = Completer(self._arch, self._tokenizer, length, config.stop_strings, config.kv_budget)
        questions = [
            Question(np.array(completer.encode(e.prompt, e.place, **self._template_options(e)), np.int32))
            for e in examples
        ]
        self._sampler = RolloutSampler(config, completer, [question.ids for question in questions], self._all_depths)
        return questions, length, functools.partial(FreePolicy, self._sampler)

    def _policy(self, scorer: Scorer, chosen: list[int], step: int) -> Policy:
        """The latent is the same for a rollout and for every step that learns from it."""
        config, group, key = self._config, self._config.num_generations, self._latent(step // self._iterations)
        if key is not None and config.share_latent == "none":
            chosen, group = [index for index in chosen for _ in range(group)], 1
        latent = key if key is None or config.share_latent == "batch" else jax.random.split(key, len(chosen))
        return self._policy_for(scorer, [self._questions[index] for index in chosen], group, latent)

    def _roll_out(self, scorer: Scorer, step: int) -> tuple[Rollout, Scores, Report]:
        """Sample, reward and score a batch, from one run of its prompts."""
        config, chosen = self._config, self._batch(step // self._iterations)
        policy = self._policy(scorer, chosen, step)
        completions = policy.sample(jax.random.fold_in(jax.random.key(config.seed), step))
        kept = [[] if c.truncated and config.mask_truncated_completions else c.ids for c in completions]
        advantages, report = self._judge(chosen, completions, step)
        rollout = Rollout(chosen, kept, advantages)
        return rollout, policy.score(self._with_gradient(rollout)), report

    def _with_gradient(self, rollout: Rollout) -> list[list[int]]:
        """A completion that has no gradient counts in the averages, but is left out of the backward pass."""
        pairs = zip(rollout.completions, rollout.advantages, strict=True)
        return [ids if advantage or self._regularized else [] for ids, advantage in pairs]

    def _learn(self, model: Model, rollout: Rollout, scores: Scores, step: int) -> tuple[Gradients, dict[str, float]]:
        config = self._config
        if config.beta and rollout.reference_logprobs is None:
            reference = self._policy(self._frozen_scorer(model, **self._distribution), rollout.examples, step)
            rollout.reference_logprobs = reference.score(rollout.completions).read("logprobs").tolist()
        metrics, cotangents = self._objective(
            scores,
            rollout,
            reference_logprobs=np.array(rollout.reference_logprobs, np.float32) if config.beta else None,
            advantages=np.array(rollout.advantages, np.float32),
            mask=pad_rows(rollout.completions, self._length)[1],
        )
        grads = scores.backward(model, cotangents.pop("logprobs"), **cotangents)
        return grads, metrics | {"tokens_saved": scores.tokens_saved}

    def _judge(self, chosen: list[int], completions: list[Completion], step: int) -> tuple[list[float], Report]:
        """Each completion's advantage, and the rollout's metrics with its first group."""
        group = self._config.num_generations
        examples = [self._examples[index] for index in chosen for _ in range(group)]
        self._num_tokens += group * sum(len(self._questions[i].ids) for i in chosen) + sum(
            len(c.ids) for c in completions
        )
        scores = self._rewards(examples, completions, self._trainer_state(step))
        totals = scores.total.reshape(-1, group)
        advantages = group_advantages(totals, self._config.scale_rewards).ravel().tolist()
        metrics = {
            **scores.metrics,
            **_length_metrics(completions),
            "frac_reward_zero_std": float(np.mean(mean_and_std(totals)[1] == 0)),
            "entropy": sum(c.entropy for c in completions) / sum(len(c.ids) for c in completions),
        }
        rows = self._rows(examples[:group], completions, scores)
        samples = [row | {"advantage": advantage} for row, advantage in zip(rows, advantages, strict=False)]
        return advantages, Report(metrics, samples)

    def _trainer_state(self, step: int) -> SimpleNamespace:
        """The fields of transformers' `TrainerState` that a reward function has use for."""
        return SimpleNamespace(
            global_step=step,
            max_steps=self.max_steps,
            epoch=step / self._steps_per_epoch,
            num_input_tokens_seen=self._num_tokens,
        )

    def _rows(self, examples: list[Example], completions: list[Completion], scores: rewards.Rewarded) -> list[dict]:
        return [
            {
                **{column: values[row] for column, values in scores.extras.items() if row < len(values)},
                "prompt": self._tokenizer.render(e.prompt, e.place, **self._template_options(e)),
                "completion": completions[row].text,
                "reward": float(scores.total[row]),
            }
            for row, e in enumerate(examples)
        ]


def _length_metrics(completions: list[Completion]) -> dict[str, float]:
    lengths = [len(completion.ids) for completion in completions]
    return {
        "completions/mean_length": float(np.mean(lengths)),
        "completions/min_length": min(lengths),
        "completions/max_length": max(lengths),
        "completions/clipped_ratio": float(np.mean([completion.truncated for completion in completions])),
    }
