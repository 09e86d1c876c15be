"""Reinforcement learning on groups: sample completions, reward them, and score them through their shared prefixes."""

import dataclasses
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxprefix.binding import Gradients, Model
from jaxprefix.data import Example, load_examples
from jaxprefix.objectives import group_advantages, mean_and_std
from jaxprefix.programs import pad_rows
from jaxprefix.tasks import rewards
from jaxprefix.tasks.candidates import CandidateCompiler, CandidateConfig, Question
from jaxprefix.tasks.completer import Completer, Completion
from jaxprefix.tasks.language import LanguageTask
from jaxprefix.tasks.policies import ConstrainedPolicy, FreePolicy, Policy, Scores
from jaxprefix.tasks.rollout_config import RolloutConfig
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
        self._config, self._iterations, self._all_depths, self._regularized = (
            config,
            iterations,
            all_depths,
            regularized,
        )
        self._rewards = rewards.Rewards(config.reward_funcs, config.reward_weights)
        train, held_out = load_examples(config.data, [*self._rewards.columns, *filter(None, [choices.choices_column])])
        self._examples, lists = train + held_out, choices.candidates_of(train + held_out)
        texts = [config.data.target_delimiter, *config.stop_strings, *set().union(*lists)] if lists else []
        super().__init__(config, model_files, train, held_out, texts)
        self._questions, self._policy = self._prepare(lists)
        self._eval = list(range(len(train), len(self._examples)))
        self._rollout: Rollout | None = None
        prompts = [question.ids for question in self._questions[: len(train)]]
        self._schedule(prompts, config.rows_per_step // config.num_generations, iterations)

    def gradients(self, model: Model, step: int) -> tuple[Gradients, Report]:
        report = Report({}, [])
        if self._rollout is None or step % self._iterations == 0:
            self._rollout, report = self._roll_out(model, step)
        grads, metrics = self._learn(model, self._rollout, self._latents(step))
        return grads, report._replace(metrics=report.metrics | metrics | self._totals(step))

    def evaluate(self, model: Model, step: int, progress: Progress) -> Report:
        if not self._eval:
            return Report({}, [])
        config, completions = self._config, list[Completion]()
        for indices in self._eval_batches(self._eval, progress):
            # Identical rows are run once, so filling the last batch costs nothing and saves a compilation.
            filled = indices + indices[-1:] * (config.per_device_eval_batch_size - len(indices))
            questions, options = (
                [self._questions[i] for i in filled],
                {"temperature": 0, "token_budget": config.token_budget},
            )
            completions += self._policy.sample(jax.random.key(0), model, questions, 1, **options)[: len(indices)]
        examples = [self._examples[index] for index in self._eval]
        scores = self._rewards(examples, completions, self._trainer_state(step))
        metrics = {"accuracy": float(np.mean(scores.each[0] >= 1)), **scores.metrics, **_length_metrics(completions)}
        return Report({f"eval/{name}": x for name, x in metrics.items()}, self._rows(examples, completions, scores))

    def state(self, step: int) -> dict[str, Any]:
        unfinished = self._rollout if step % self._iterations else None
        return super().state(step) | {"rollout": unfinished and dataclasses.asdict(unfinished)}

    def restore(self, state: dict[str, Any], model: Model) -> None:
        super().restore(state, model)
        self._rollout = state["rollout"] and Rollout(**state["rollout"])

    def _objective(self, scores: Scores, rollout: Rollout, **constants: Any) -> tuple[dict[str, float], dict]:
        """Call `differentiate` on the loss. `constants` are `reference_logprobs`, `advantages` and `mask`."""
        raise NotImplementedError

    def _prepare(self, lists: list[list[str]] | None) -> tuple[list[Question], Policy]:
        config, examples = self._config, self._examples
        if lists:
            compiler = CandidateCompiler(self._arch, self._tokenizer, config.stop_strings, config.data.target_delimiter)
            questions = [
                compiler(e, texts, **self._template_options(e)) for e, texts in zip(examples, lists, strict=True)
            ]
            return questions, ConstrainedPolicy(questions)
        complete = Completer(self._arch, self._tokenizer, config.max_completion_length, config.stop_strings)
        questions = [
            Question(np.array(complete.encode(e.prompt, e.place, **self._template_options(e)), np.int32))
            for e in examples
        ]
        return questions, FreePolicy(complete, config.max_completion_length, questions)

    def _latents(self, step: int) -> Array | None:
        """The latent's key, or each completion's, the same for a rollout and for every step that learns from it."""
        key, config = self._latent(step // self._iterations), self._config
        if key is None or config.share_latent == "batch":
            return key
        sharers = config.num_generations if config.share_latent == "group" else 1
        return jax.random.split(key, config.rows_per_step)[np.arange(config.rows_per_step) // sharers]

    def _roll_out(self, model: Model, step: int) -> tuple[Rollout, Report]:
        config, group, chosen = self._config, self._config.num_generations, self._batch(step // self._iterations)
        questions = [self._questions[index] for index in chosen]
        key = jax.random.fold_in(jax.random.key(config.seed), step)
        options = config.model_dump(include={"temperature", "token_budget"}) | config.filters
        completions = self._policy.sample(key, model, questions, group, latent=self._latents(step), **options)
        examples = [self._examples[index] for index in chosen for _ in range(group)]
        self._num_tokens += group * sum(len(q.ids) for q in questions) + sum(len(c.ids) for c in completions)
        scores = self._rewards(examples, completions, self._trainer_state(step))
        totals = scores.total.reshape(-1, group)
        advantages = group_advantages(totals, config.scale_rewards).ravel().tolist()
        kept = [[] if c.truncated and config.mask_truncated_completions else c.ids for c in completions]
        metrics = {
            **scores.metrics,
            **_length_metrics(completions),
            "frac_reward_zero_std": float(np.mean(mean_and_std(totals)[1] == 0)),
            "entropy": sum(c.entropy for c in completions) / sum(len(c.ids) for c in completions),
        }
        rows = self._rows(examples[:group], completions, scores)
        samples = [row | {"advantage": advantage} for row, advantage in zip(rows, advantages, strict=False)]
        return Rollout(chosen, kept, advantages), Report(metrics, samples)

    def _learn(self, model: Model, rollout: Rollout, latent: Array | None) -> tuple[Gradients, dict[str, float]]:
        questions = [self._questions[index] for index in rollout.examples]
        # A completion that has no gradient counts in the averages, but is not run.
        needed = [
            ids if a or self._regularized else []
            for ids, a in zip(rollout.completions, rollout.advantages, strict=True)
        ]
        options = self._options(temperature=self._config.temperature, latent=latent)
        if self._config.beta and rollout.reference_logprobs is None:
            # Its replay is let go at once, so that its activations and the actor's are never held together.
            reference = self._policy.score(self._reference(model), questions, needed, **options).read("logprobs")
            rollout.reference_logprobs = reference.tolist()
        scores = self._policy.score(model, questions, needed, all_depths=self._all_depths, **options)
        metrics, cotangents = self._objective(
            scores,
            rollout,
            reference_logprobs=np.array(rollout.reference_logprobs, np.float32) if self._config.beta else None,
            advantages=np.array(rollout.advantages, np.float32),
            mask=pad_rows(rollout.completions, self._policy.length)[1],
        )
        return scores.backward(model, **cotangents), metrics | {"tokens_saved": scores.tokens_saved}

    def _trainer_state(self, step: int) -> SimpleNamespace:
        """The fields of transformers' `TrainerState` that a reward function has use for."""
        return SimpleNamespace(
            global_step=step,
            max_steps=self.max_steps,
            epoch=step / self._steps_per_epoch,
            num_input_tokens_seen=self._num_tokens,
        )

    def _rows(self, examples: list[Example], completions: list[Completion], scores: rewards.Scores) -> list[dict]:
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
