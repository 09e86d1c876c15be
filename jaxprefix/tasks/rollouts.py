"""Reinforcement learning on groups: sample completions, reward them, and score them through their shared prefixes."""

import abc
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jaxprefix.binding import Gradients, Model
from jaxprefix.data import Example, load_examples
from jaxprefix.data.prompts import as_messages
from jaxprefix.language.candidates import CandidateCompiler, CandidateConfig, Question, largest_sizes
from jaxprefix.language.completer import Completer, Completion, length_metrics
from jaxprefix.language.order import Batches
from jaxprefix.language.scorer import Scorer
from jaxprefix.models import Conditioning
from jaxprefix.objectives import group_advantages
from jaxprefix.objectives.advantages import mean_and_std
from jaxprefix.plugins import Finder
from jaxprefix.programs import Replay, pad_rows
from jaxprefix.rollouts.config import RolloutConfig
from jaxprefix.rollouts.policies import Asked, ConstrainedPolicy, FreePolicy, ScoreCompletions
from jaxprefix.rollouts.rewards import Rewarded, Rewards
from jaxprefix.rollouts.sampler import RolloutSampler
from jaxprefix.rollouts.trajectories import Episode, Turn
from jaxprefix.tasks.language import LanguageTask
from jaxprefix.tasks.protocol import Progress, Report, State

__all__ = ["Rollout", "RolloutTask"]


class Rollout(NamedTuple):
    """A batch's completions. A checkpoint between two iterations holds them as lists, under these names.

    Attributes:
        examples: The training example of each group.
        completions: Their ids; none for one that is masked out of the loss.
        advantages: One for each completion, or in episodes, one for each token.
        old_logprobs: Under the model that drew them. The first iteration fills them in.
        turns, paths: In episodes, each turn's start and sampled ids, and the numbers of each completion's turns.
    """

    examples: list[int]
    completions: list[list[int]]
    advantages: Any
    old_logprobs: Any = None
    reference_logprobs: Any = None
    turns: Any = None
    paths: Any = None

    def as_json(self) -> dict[str, Any]:
        return {name: x.tolist() if isinstance(x, np.ndarray) else x for name, x in self._asdict().items()}


class RolloutTask(LanguageTask, abc.ABC):
    """The base of a task that learns from rewards. A subclass supplies `_objective`.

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
        self.config = config
        self._finder = Finder("reward_funcs")
        self._iterations = iterations
        self._all_depths = all_depths
        self._regularized = regularized
        self._rewards = Rewards(
            config.reward_funcs,
            config.reward_weights,
            config.reward_timeout,
            bf16=config.uses_bf16,
            chat_template_kwargs=config.chat_template_kwargs,
            finder=self._finder,
        )

        needed = self._rewards.columns(required=True)
        if choices.choices_column:
            needed.add(choices.choices_column)
        train, held_out = self._load_examples(needed, self._rewards.columns(required=False))
        self._examples = train + held_out
        self._eval = list(range(len(train), len(self._examples)))
        lists = choices.candidates_of(self._examples)
        texts = [config.data.target_delimiter, *config.stop_strings, *set().union(*lists)] if lists else []
        super().__init__(config, model_files, train, held_out, [*texts, *self._more_texts()])

        self._policy: FreePolicy | ConstrainedPolicy
        self._questions, self._policy = self._constrained_policy(lists) if lists else self._free_policy()
        self._length = self._policy.length if lists else config.max_completion_length
        prompts = [question.ids for question in self._questions]
        size = config.prompts_per_step
        self._batches = Batches(config, prompts[: len(train)], prompts, size, repeats=iterations, full_only=True)

    def initial_state(self) -> State:
        return super().initial_state() | {"rollout": None}

    def without_unfinished_work(self, state: State) -> State:
        return state | {"rollout": None}

    def step(self, model: Model, state: State, step: int) -> tuple[Gradients, State, Report]:
        scorer = self._scorer(model, all_depths=self._all_depths, **self._distribution)
        if state["rollout"]:
            rollout = Rollout(**state["rollout"])
            replay, saved = self._score_again(scorer, rollout, step)
            report = Report({}, [])
            tokens = 0
        else:
            rollout, score, report, tokens = self._roll_out(scorer, state, step)
            replay, saved = score(self._with_gradient(rollout))
            rollout = rollout._replace(old_logprobs=replay.logprobs)

        metrics, cotangents = self._objective(
            replay,
            old_logprobs=np.asarray(rollout.old_logprobs, np.float32),
            reference_logprobs=np.asarray(rollout.reference_logprobs, np.float32) if self.config.beta else None,
            advantages=np.array(rollout.advantages, np.float32),
            mask=pad_rows(rollout.completions, self._length)[1],
        )
        grads, balancing = self._backward(replay, model, cotangents.pop("logprobs"), **cotangents)
        metrics |= balancing

        state, totals = self._counted(state, tokens, step)
        is_used_up = (step + 1) % self._iterations == 0
        state |= {"rollout": None if is_used_up else rollout.as_json()}
        return grads, state, report._replace(metrics=report.metrics | metrics | {"tokens_saved": saved} | totals)

    def evaluate(self, model: Model, state: State, step: int, progress: Progress) -> Report:
        if not self._eval:
            return Report({}, [])
        completions = self._likeliest_completions(model, progress)
        examples = [self._examples[index] for index in self._eval]
        rewarded = self._rewards(examples, completions, self._trainer_state(state["num_tokens"], step))
        metrics = {"accuracy": float(np.mean(rewarded.each[0] >= 1)), **rewarded.metrics, **length_metrics(completions)}
        return Report({f"eval/{name}": x for name, x in metrics.items()}, self._rows(examples, completions, rewarded))

    @abc.abstractmethod
    def _objective(self, replay: Replay, **constants: Any) -> tuple[dict[str, float], dict]:
        """Call `differentiate` on the loss, given `old_logprobs`, `reference_logprobs`, `advantages` and `mask`."""

    def _advantages(
        self, rewards: Float[np.ndarray, "groups n"], rollout: Rollout, score: ScoreCompletions
    ) -> tuple[Float[np.ndarray, "groups n"], dict[str, float]]:
        """Each completion's advantage, and any metrics of them. The `rollout` has no advantages yet."""
        metrics = {"frac_reward_zero_std": float(np.mean(mean_and_std(rewards)[1] == 0))}
        return group_advantages(rewards, self.config.scale_rewards), metrics

    @property
    def _uses_reference(self) -> bool:
        return self.config.beta > 0

    @property
    def _distribution(self) -> dict[str, Any]:
        """The options under which completions are drawn, and so are scored."""
        return {"temperature": self.config.temperature, **self.config.filters}

    def _load_examples(self, needed: set[str], optional: set[str]) -> tuple[list[Example], list[Example]]:
        return load_examples(self.config.data, needed, optional)

    def _more_texts(self) -> list[str]:
        """Any texts besides the examples' that a new character tokenizer must be able to write."""
        return []

    def _free_policy(self) -> tuple[list[Question], FreePolicy]:
        config = self.config
        length = config.max_completion_length
        completer = Completer(self._arch, self._tokenizer, length, config.stop_strings, config.kv_budget)
        prompts = []
        for example in self._examples:
            ids = completer.encode(example.prompt, example.place, **self._template_options(example))
            prompts.append(np.array(ids, np.int32))
        sampler = RolloutSampler(config, completer, prompts, self._all_depths)
        return [Question(prompt) for prompt in prompts], FreePolicy(sampler)

    def _constrained_policy(self, lists: list[list[str]]) -> tuple[list[Question], ConstrainedPolicy]:
        config = self.config
        compiler = CandidateCompiler(self._arch, self._tokenizer, config.stop_strings, config.data.target_delimiter)
        pairs = zip(self._examples, lists, strict=True)
        questions = [compiler(example, texts, **self._template_options(example)) for example, texts in pairs]
        return questions, ConstrainedPolicy(largest_sizes(questions))

    def _asked(self, chosen: list[int], step: int) -> Asked:
        """A rollout, and every step that learns from it, are conditioned alike."""
        questions = [self._questions[index] for index in chosen]
        group = self.config.num_generations
        conditioning = self._conditioning(step // self._iterations)
        if conditioning.is_empty or self.config.share_latent == "batch":
            return Asked(questions, group, conditioning)
        if self.config.share_latent == "group":
            return Asked(questions, group, conditioning.split(len(questions)))
        each_alone = [question for question in questions for _ in range(group)]
        return Asked(each_alone, 1, conditioning.split(len(each_alone)))

    def _roll_out(self, scorer: Scorer, state: State, step: int) -> tuple[Rollout, ScoreCompletions, Report, int]:
        """Sample and reward a batch. Also give the way to score it, its report, and its number of tokens."""
        config = self.config
        group = config.num_generations
        chosen = self._batches.of_step(step)
        asked = self._asked(chosen, step)
        completions, score = self._policy.sample(jax.random.fold_in(jax.random.key(config.seed), step), scorer, asked)
        tokens = asked.group * sum(map(len, asked.prompts)) + sum(len(each.ids) for each in completions)

        examples = [self._examples[index] for index in chosen for _ in range(group)]
        rewarded = self._rewards(examples, completions, self._trainer_state(state["num_tokens"] + tokens, step))

        kept = [[] if each.truncated and config.mask_truncated_completions else each.ids for each in completions]
        rollout = Rollout(chosen, kept, advantages=[])
        if config.beta:
            reference = self._reference_scorer(scorer.model, **self._distribution)
            rollout = rollout._replace(reference_logprobs=self._policy.score(reference, asked, kept)[0].logprobs)
        advantages, metrics = self._advantages(rewarded.total.reshape(-1, group), rollout, score)
        rollout = rollout._replace(advantages=advantages.ravel().tolist())

        metrics = rewarded.metrics | length_metrics(completions) | metrics
        metrics["entropy"] = sum(each.entropy for each in completions) / sum(len(each.ids) for each in completions)
        first_group = self._rows(examples[:group], completions, rewarded)
        samples = [row | {"advantage": rollout.advantages[number]} for number, row in enumerate(first_group)]
        is_logged = config.log_completions and isinstance(self._policy, FreePolicy)
        lines = self._trajectories(rollout, completions, score, rewarded, step) if is_logged else []
        return rollout, score, Report(metrics, samples, lines), tokens

    def _score_again(self, scorer: Scorer, rollout: Rollout, step: int) -> tuple[Replay, float]:
        """Score a rollout that an earlier step has sampled."""
        return self._policy.score(scorer, self._asked(rollout.examples, step), self._with_gradient(rollout))

    def _trajectories(
        self, rollout: Rollout, completions: list[Completion], score: ScoreCompletions, rewarded: Rewarded, step: int
    ) -> list[dict[str, Any]]:
        """Each completion as an episode of one turn."""
        replay, _ = score([completion.ids for completion in completions])
        logprobs = np.asarray(replay.logprobs[-1] if self._all_depths else replay.logprobs)
        lines = []
        for row, completion in enumerate(completions):
            group = row // self.config.num_generations
            index = rollout.examples[group]
            turn = Turn(
                prompt_ids=self._questions[index].ids.tolist(),
                output_ids=completion.ids,
                logprobs=logprobs[row, : len(completion.ids)].tolist(),
                advantage=rollout.advantages[row],
                weight=float(bool(rollout.completions[row])),
            )
            reward = None if np.isnan(rewarded.total[row]) else float(rewarded.total[row])
            messages = [*as_messages(self._examples[index].prompt, "user"), *completion.as_messages]
            lines.append(Episode(step=step + 1, group=group, reward=reward, messages=messages, turns=[turn]).as_json())
        return lines

    def _with_gradient(self, rollout: Rollout) -> list[list[int]]:
        """A completion that has no gradient counts in the averages, but is left out of the backward pass."""
        if self._regularized or self._balancing_weight:
            return rollout.completions
        pairs = zip(rollout.completions, rollout.advantages, strict=True)
        return [ids if np.any(advantage) else [] for ids, advantage in pairs]

    def _likeliest_completions(self, model: Model, progress: Progress) -> list[Completion]:
        policy = self._policy
        if isinstance(policy, FreePolicy):
            return policy.sampler.complete_greedily(model, [self._questions[i].ids for i in self._eval], progress)
        size = self.config.per_device_eval_batch_size
        completions = []
        for scorer, indices in self._eval_batches(model, self._eval, progress):
            # Identical rows are run once, so filling the last batch costs nothing and saves a compilation.
            filled = indices + indices[-1:] * (size - len(indices))
            asked = Asked([self._questions[index] for index in filled], 1, Conditioning())
            completions += policy.sample(jax.random.key(0), scorer, asked, greedily=True)[0][: len(indices)]
        return completions

    def _trainer_state(self, num_tokens: int, step: int) -> SimpleNamespace:
        """The fields of transformers' `TrainerState` that a reward function has use for."""
        return SimpleNamespace(
            global_step=step,
            max_steps=self.max_steps,
            epoch=step / self._batches.steps_per_epoch,
            num_input_tokens_seen=num_tokens,
        )

    def _rows(self, examples: list[Example], completions: list[Completion], rewarded: Rewarded) -> list[dict]:
        rows = []
        for number, example in enumerate(examples):
            row = {column: values[number] for column, values in rewarded.extras.items() if number < len(values)}
            row["prompt"] = self._prompt_text(example)
            row["completion"] = completions[number].text
            row["reward"] = float(rewarded.total[number])
            rows.append(row)
        return rows
