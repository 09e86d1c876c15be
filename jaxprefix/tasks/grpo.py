"""GRPO: sample groups of completions, reward them, and follow the gradient through their shared prefixes."""

import dataclasses
import functools
import math
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxprefix.binding import Gradients, Model
from jaxprefix.checkpoints import digests
from jaxprefix.data import batch_indices, load_examples
from jaxprefix.errors import BindingError
from jaxprefix.objectives import PolicyLoss, group_advantages, mean_and_std
from jaxprefix.programs import Replay, pad_rows, score
from jaxprefix.tasks.completer import Completer, Completion
from jaxprefix.tasks.grpo_config import GRPOConfig
from jaxprefix.tasks.language import StartingPoint
from jaxprefix.tasks.rewards import Rewards, Scores
from jaxprefix.tasks.task import Report, RunConfig

__all__ = ["GRPO"]


@dataclasses.dataclass
class _Rollout:
    """A step's completions, in lists so that a checkpoint between two iterations can hold them.

    Attributes:
        examples: The training example of each completion.
        completions: Their ids; none for one that is masked out of the loss.
        old_logprobs, reference_logprobs: Filled in by the first iteration.
    """

    examples: list[int]
    completions: list[list[int]]
    advantages: list[float]
    old_logprobs: list[list[float]] | None = None
    reference_logprobs: list[list[float]] | None = None


class GRPO:
    """Group-relative policy optimisation; see `Task`."""

    Config: type[RunConfig] = GRPOConfig

    def __init__(self, config: GRPOConfig, model_files: Path | None) -> None:
        self._config = config
        self._rewards = Rewards(config.reward_funcs, config.reward_weights)
        self._train, self._eval = load_examples(config.data, self._rewards.columns)
        texts = (f"{e.prompt}{e.columns.get('answer', '')}" for e in self._train + self._eval)
        self._start = start = StartingPoint.open(config.model, config.seed, model_files, texts)
        self._complete = Completer(
            start.module.arch, start.tokenizer, config.max_completion_length, config.stop_strings
        )
        self._train_ids, self._eval_ids = (
            [
                np.array(self._complete.encode(e.prompt, e.place, **config.chat_template_kwargs), np.int32)
                for e in examples
            ]
            for examples in (self._train, self._eval)
        )
        # One width for the whole run, so that no batch brings a new shape.
        self._width = max(map(len, self._train_ids)) + config.max_completion_length
        self._loss = PolicyLoss(**{field.name: getattr(config, field.name) for field in dataclasses.fields(PolicyLoss)})
        self._reference = start.model().with_role("reference") if config.beta else None
        self._steps_per_epoch = len(self._train) / config.prompts_per_step * config.num_iterations
        epochs_steps = math.ceil(config.num_train_epochs * self._steps_per_epoch)
        self.max_steps = epochs_steps if config.max_steps is None else config.max_steps
        self._rollout: _Rollout | None = None
        self._num_tokens = 0

    def initial_model(self) -> Model:
        return self._start.model()

    def save_model_files(self, folder: Path) -> None:
        self._start.save(folder)

    def gradients(self, model: Model, step: int) -> tuple[Gradients, Report]:
        report = Report({}, [])
        if self._rollout is None or step % self._config.num_iterations == 0:
            self._rollout, report = self._roll_out(model, step)
        grads, metrics = self._learn(model, self._rollout)
        totals = {"num_tokens": self._num_tokens, "epoch": (step + 1) / self._steps_per_epoch}
        return grads, report._replace(metrics=report.metrics | metrics | totals)

    def evaluate(self, model: Model, step: int, progress: Callable[[int, int], None]) -> Report:
        if not self._eval:
            return Report({}, [])
        size, completions = self._config.per_device_eval_batch_size, list[Completion]()
        for start in range(0, len(self._eval), size):
            progress(start, len(self._eval))
            prompts = self._eval_ids[start : start + size]
            # Identical rows are decoded once, so filling the last batch costs nothing and saves a compilation.
            filled = prompts + prompts[-1:] * (size - len(prompts))
            greedy = self._complete(
                jax.random.key(0), model, filled, temperature=0, token_budget=self._config.token_budget
            )
            completions += greedy[: len(prompts)]
        scores = self._rewards(self._eval, completions, self._trainer_state(step))
        metrics = {"accuracy": float(np.mean(scores.each[0] >= 1)), **scores.metrics, **_length_metrics(completions)}
        return Report(
            {f"eval/{name}": value for name, value in metrics.items()}, self._rows(self._eval, completions, scores)
        )

    def state(self, step: int) -> dict[str, Any]:
        unfinished = self._rollout if step % self._config.num_iterations else None
        return {
            "num_tokens": self._num_tokens,
            "rollout": unfinished and dataclasses.asdict(unfinished),
            "reference": self._reference and digests(self._reference.params),
        }

    def restore(self, state: dict[str, Any]) -> None:
        if self._reference and digests(self._reference.params) != state["reference"]:
            raise BindingError("The weights of model.source have changed since this run took them as its reference.")
        self._num_tokens = state["num_tokens"]
        self._rollout = state["rollout"] and _Rollout(**state["rollout"])

    def _roll_out(self, model: Model, step: int) -> tuple[_Rollout, Report]:
        config, group = self._config, self._config.num_generations
        seed = config.seed if config.shuffle_dataset else None
        chosen = batch_indices(len(self._train), config.prompts_per_step, step // config.num_iterations, seed)
        completions = self._complete(
            jax.random.fold_in(jax.random.key(config.seed), step),
            model,
            [self._train_ids[index] for index in chosen],
            min_p=config.min_p or 0.0,
            **config.model_dump(include={"num_generations", "temperature", "top_k", "top_p", "token_budget"}),
        )
        indices = np.repeat(chosen, group).tolist()
        examples = [self._train[index] for index in indices]
        self._num_tokens += sum(len(self._train_ids[i]) + len(c.ids) for i, c in zip(indices, completions, strict=True))
        scores = self._rewards(examples, completions, self._trainer_state(step))
        rewards = scores.total.reshape(-1, group)
        advantages = group_advantages(rewards, config.scale_rewards).ravel().tolist()
        kept = [[] if c.truncated and config.mask_truncated_completions else c.ids for c in completions]
        metrics = {
            **scores.metrics,
            **_length_metrics(completions),
            "frac_reward_zero_std": float(np.mean(mean_and_std(rewards)[1] == 0)),
            "entropy": sum(c.entropy for c in completions) / sum(len(c.ids) for c in completions),
        }
        rows = self._rows(examples[:group], completions, scores)
        samples = [row | {"advantage": advantage} for row, advantage in zip(rows, advantages, strict=False)]
        return _Rollout(indices, kept, advantages), Report(metrics, samples)

    def _learn(self, model: Model, rollout: _Rollout) -> tuple[Gradients, dict[str, float]]:
        config = self._config
        prompts = [self._train_ids[index] for index in rollout.examples]
        tokens, _ = pad_rows([[*p, *c] for p, c in zip(prompts, rollout.completions, strict=True)], self._width)
        _, mask = pad_rows(rollout.completions, config.max_completion_length)
        advantages = np.array(rollout.advantages, np.float32)
        # Without KL, a completion of no advantage has no gradient: it counts in the averages, but is not run.
        needed = mask & ((advantages != 0) | bool(config.beta))[:, None]
        places = np.array([len(p) for p in prompts])[:, None] + np.arange(config.max_completion_length)

        def spread(values: np.ndarray) -> np.ndarray:
            whole = np.zeros(tokens.shape, values.dtype)
            np.put_along_axis(whole, places, values, axis=1)
            return whole

        def replay_of(policy: Model) -> tuple[Replay, np.ndarray]:
            replay = score(
                policy, tokens, spread(needed), temperature=config.temperature, token_budget=config.token_budget
            )
            return replay, np.take_along_axis(np.asarray(replay.logprobs), places, axis=1)

        if self._reference and rollout.reference_logprobs is None:
            rollout.reference_logprobs = replay_of(self._reference)[1].tolist()
        replay, logprobs = replay_of(model)
        rollout.old_logprobs = rollout.old_logprobs or logprobs.tolist()
        reference = np.array(rollout.reference_logprobs, np.float32) if self._reference else None
        old = np.array(rollout.old_logprobs, np.float32)
        metrics, cotangent = _differentiate(self._loss, logprobs, old, reference, advantages, mask)
        dense = np.where(needed, places, 0).max(axis=1).sum()
        metrics["tokens_saved"] = 1 - int(replay.tokens_run) / dense if dense else 0
        return replay.backward(model, spread(np.asarray(cotangent))), {name: float(x) for name, x in metrics.items()}

    def _trainer_state(self, step: int) -> SimpleNamespace:
        """The fields of transformers' `TrainerState` that a reward function has use for."""
        return SimpleNamespace(
            global_step=step,
            max_steps=self.max_steps,
            epoch=step / self._steps_per_epoch,
            num_input_tokens_seen=self._num_tokens,
        )

    def _rows(self, examples: list, completions: list[Completion], scores: Scores) -> list[dict[str, Any]]:
        return [
            {
                **{column: values[row] for column, values in scores.extras.items() if row < len(values)},
                "prompt": self._start.tokenizer.render(e.prompt, e.place, **self._config.chat_template_kwargs),
                "completion": completions[row].text,
                "reward": float(scores.total[row]),
            }
            for row, e in enumerate(examples)
        ]


@functools.partial(jax.jit, static_argnums=0)
def _differentiate(
    loss: PolicyLoss, logprobs: Float[Array, "B R"], *constants: Float[Array, "..."] | Bool[Array, "B R"] | None
) -> tuple[dict[str, Any], Float[Array, "B R"]]:
    (value, metrics), cotangent = jax.value_and_grad(loss, has_aux=True)(logprobs, *constants)
    return {"loss": value, **metrics}, cotangent


def _length_metrics(completions: list[Completion]) -> dict[str, float]:
    lengths = [len(completion.ids) for completion in completions]
    return {
        "completions/mean_length": float(np.mean(lengths)),
        "completions/min_length": min(lengths),
        "completions/max_length": max(lengths),
        "completions/clipped_ratio": float(np.mean([completion.truncated for completion in completions])),
    }
