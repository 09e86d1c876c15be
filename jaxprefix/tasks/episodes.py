"""Reinforcement learning on episodes of several turns, whose trees are sampled and differentiated on one cache."""

import abc
import json
import logging
import string
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jaxprefix.binding import Model
from jaxprefix.data import Example, Tokenizer, load_examples
from jaxprefix.data.messages import Message
from jaxprefix.data.turns import Marked
from jaxprefix.errors import InputError, JaxprefixError, UnsupportedError
from jaxprefix.language.candidates import Question
from jaxprefix.language.completer import Completer, Completion, length_metrics
from jaxprefix.language.scorer import Scorer, share_saved
from jaxprefix.models import Conditioning
from jaxprefix.objectives.advantages import branching_advantages, group_advantages, mean_and_std
from jaxprefix.programs import Replay
from jaxprefix.rollouts import trajectories
from jaxprefix.rollouts.agent_config import AgentConfig
from jaxprefix.rollouts.environments import NO_PROMPT, World
from jaxprefix.rollouts.episodes import Played, Player, Setup, start_of
from jaxprefix.rollouts.policies import ScoreCompletions
from jaxprefix.rollouts.rewards import Rewarded
from jaxprefix.rollouts.tree import Leaves, Node
from jaxprefix.sampling.turns import TurnCache, TurnStart
from jaxprefix.tasks.protocol import Progress, Report, State
from jaxprefix.tasks.rollouts import Rollout, RolloutTask

__all__ = ["EpisodeTask"]

logger = logging.getLogger(__name__)

_RETURN = "environment"  # The name under which the sum of a stepping environment's rewards is logged.


class EpisodeTask(RolloutTask, abc.ABC):
    """A `RolloutTask` that plays episodes if its config has tools or an environment, and is left as it is otherwise.

    To the objective, an episode is one completion: all the tokens that were sampled in it, and no others.
    """

    config: AgentConfig

    def __init__(self, config: AgentConfig, model_files: Path | None, **options: Any) -> None:
        if config.plays_episodes and jax.process_count() > 1:
            raise UnsupportedError("Tools and environments run in one process only. It may have several devices.")
        super().__init__(config, model_files, **options)

    def evaluate(self, model: Model, state: State, step: int, progress: Progress) -> Report:
        if not self.config.plays_episodes or not self._eval:
            return super().evaluate(model, state, step, progress)
        size = self.config.per_device_eval_batch_size
        batches = []
        rows = []
        for start in range(0, len(self._eval), size):
            progress(start, len(self._eval))
            examples = [self._examples[index] for index in self._eval[start : start + size]]
            # Training draws odd seeds, so no evaluation plays a game that was trained on.
            seeds = [self._seed_of(example, 2 * number) for number, example in enumerate(examples, start)]
            leaves = self._player.play(None, model, Setup(examples, seeds, (1,), Conditioning())).leaves
            # The next batch reuses the environments, which the reward functions may want to read.
            rewarded = self._reward(leaves, state["num_tokens"], step)
            batches.append((leaves, rewarded))
            rows += [self._row(leaf, rewarded) for leaf in leaves]
        leaves = Leaves.joined([leaves for leaves, _ in batches])
        _check_failures(leaves, "evaluation")
        rewarded = Rewarded.joined([rewarded for _, rewarded in batches])
        # Without reward functions, an episode's one reward is that of whichever environment it played.
        deciding = rewarded.each[0] if self.config.reward_funcs else rewarded.total
        accuracy = float(np.mean(deciding[leaves.owners >= 0] >= 1))
        metrics = {"accuracy": accuracy, **rewarded.metrics, **self._episode_metrics(leaves)}
        return Report({f"eval/{name}": x for name, x in metrics.items()}, rows)

    def training_sequences(self) -> tuple[Tokenizer, list[Marked]]:
        """With an environment, each row's prompt comes from a reset of its own."""
        if not self.config.has_environment:
            return super().training_sequences()
        sequences = []
        for number, example in enumerate(self._examples[: len(self._examples) - len(self._eval)]):
            sequences.append(Marked.of(self._player.first_prompt(example, self._seed_of(example, number)), []))
        return self._tokenizer, sequences

    def data_counts(self, with_causes: bool = True) -> list[str]:
        if self.config.has_environment:
            return ["The environment adds to each prompt, so the tokens are not known beforehand."]
        return super().data_counts(with_causes)

    def _load_examples(self, needed: set[str], optional: set[str]) -> tuple[list[Example], list[Example]]:
        config = self.config
        if not config.plays_episodes:
            return super()._load_examples(needed, optional)
        self._world = World(config, self._finder)
        if config.environment_factory is not None and not self._world.reward_names and not config.reward_funcs:
            raise InputError("Nothing gives a reward. Set reward_funcs, or give the environment a get_reward.")
        data = config.data
        reshape = None
        if config.has_environment:
            needed = needed - {"environments"}
            optional = optional | {"prompt"}
            reshape = _with_prompt
        if isinstance(config.environment_factory, dict):
            needed = needed | {"environment"}
        if data.train is None:
            blank = [{"prompt": NO_PROMPT}]
            held_out = data.eval or blank * (data.max_eval_rows or config.per_device_eval_batch_size)
            data = data.model_copy(update={"train": blank * config.prompts_per_step, "eval": held_out})
        return load_examples(data, needed, optional, reshape)

    def _more_texts(self) -> list[str]:
        """What an environment or a tool will write is not known beforehand."""
        if not self.config.plays_episodes:
            return []
        return [self.config.environment_characters or string.printable, "\n"]

    def _free_policy(self) -> tuple[list[Question], Any]:
        config = self.config
        if not config.plays_episodes:
            return super()._free_policy()
        length = config.max_completion_length
        completer = Completer(self._arch, self._tokenizer, length, config.stop_strings, config.kv_budget)
        context = self._finder.function("context", config.context)
        self._player = Player(
            config,
            self._world,
            context,
            self._tokenizer,
            completer,
            self._examples,
            all_depths=self._all_depths,
        )
        prompts = self._player.known_prompts or [[0]] * len(self._examples)
        return [Question(np.array(prompt, np.int32)) for prompt in prompts], None

    def _roll_out(self, scorer: Scorer, state: State, step: int) -> tuple[Rollout, ScoreCompletions, Report, int]:
        config = self.config
        if not config.plays_episodes:
            return super()._roll_out(scorer, state, step)
        chosen = self._batches.of_step(step)
        examples = [self._examples[index] for index in chosen]
        drawn_seeds = np.random.RandomState([config.seed, step]).randint(2**30, size=len(chosen)).tolist()
        seeds = [self._seed_of(example, 2 * seed + 1) for example, seed in zip(examples, drawn_seeds, strict=True)]
        key = jax.random.fold_in(jax.random.key(config.seed), step)
        setup = Setup(examples, seeds, config.siblings, self._of_rows(chosen, step))
        played = self._player.play(key, scorer.model, setup)
        leaves = played.leaves
        _check_failures(leaves, f"step {step + 1}")

        tokens = sum(len(leaf.transcript.ids) + len(leaf.completion.ids) for leaf in leaves.scorable)
        rewarded = self._reward(leaves, state["num_tokens"] + tokens, step)
        by_turn = self._turn_advantages(rewarded.total)
        rollout = self._as_rollout(chosen, played, by_turn)
        if config.beta:
            reference = self._reference_scorer(scorer.model)
            rollout = rollout._replace(reference_logprobs=self._score_again(reference, rollout, step)[0].logprobs)

        assert played.cache is not None
        scored = self._read(played.cache, scorer.model, rollout)
        spread = mean_and_std(rewarded.total.reshape(len(chosen), -1))[1]
        metrics = rewarded.metrics | self._episode_metrics(leaves)
        metrics["frac_reward_zero_std"] = float(np.mean(spread == 0))
        metrics["rollout/tokens_run"] = int(scored[0].tokens_run)
        first_group = [leaf for leaf in leaves if leaf.rows.start < config.num_generations]
        samples = [self._row(leaf, rewarded) | {"advantage": _advantage(leaf, by_turn)} for leaf in first_group]
        records = self._records(leaves, rollout, rewarded, by_turn, step) if config.log_completions else []
        return rollout, lambda _: scored, Report(metrics, samples, records), tokens

    def _score_again(self, scorer: Scorer, rollout: Rollout, step: int) -> tuple[Replay, float]:
        if not self.config.plays_episodes:
            return super()._score_again(scorer, rollout, step)
        starts = [TurnStart(*start) for start, _ in rollout.turns]
        outputs = [output for _, output in rollout.turns]
        cache = self._player.sampler.follow(scorer.model, starts, outputs, self._of_rows(rollout.examples, step))
        return self._read(cache, scorer.model, rollout)

    def _read(self, cache: TurnCache, model: Model, rollout: Rollout) -> tuple[Replay, float]:
        replay, unshared = cache.replay(model, rollout.paths, self.config.max_completion_length)
        return replay, share_saved(replay, unshared)

    def _of_rows(self, chosen: list[int], step: int) -> Conditioning:
        asked = self._asked(chosen, step)
        return asked.conditioning.at(np.arange(self.config.rows_per_step) // asked.group)

    def _seed_of(self, example: Example, default: int) -> int:
        """A row's `seed` column, if it has one, chooses the game of a stepping environment."""
        seed = example.columns.get("seed") if self.config.environment is not None else None
        if seed is not None and not (str(seed).isdecimal() and int(seed) < 2**32):
            raise InputError(f"{example.place}: seed must be a whole number below 2**32, got {seed!r:.80}.")
        return default if seed is None else int(seed)

    def _reward(self, leaves: Leaves, num_tokens: int, step: int) -> Rewarded:
        """Reward each distinct episode once. One that has failed is shown to no function, and its rows are NaN."""
        scorable = leaves.scorable
        own = {name: [leaf.rewards.get(name) for leaf in scorable] for name in self._world.reward_names}
        if self.config.environment is not None:
            own[_RETURN] = [sum(_turn_reward(node) or 0 for node in leaf.path) for leaf in scorable]
        examples = [leaf.session.example._replace(prompt=leaf.path[0].transcript.messages) for leaf in scorable]
        completions = [leaf.as_completion() for leaf in scorable]
        return self._rewards(examples, completions, self._trainer_state(num_tokens, step), own, leaves.owners)

    def _turn_advantages(self, returns: Float[np.ndarray, " B"]) -> Float[np.ndarray, "B levels"]:
        """Each row's advantage at the turns that branch. Later turns have that of the last."""
        config = self.config
        groups = returns.reshape(-1, config.num_generations)
        if config.branching:
            return branching_advantages(groups, config.branching, config.scale_rewards).reshape(len(returns), -1)
        return group_advantages(groups, config.scale_rewards).reshape(-1, 1)

    def _as_rollout(self, chosen: list[int], played: Played, by_turn: Float[np.ndarray, "B levels"]) -> Rollout:
        completions = []
        paths = []
        advantages = np.zeros((self.config.rows_per_step, self.config.max_completion_length), np.float32)
        for row, leaf in enumerate(played.leaves.by_row()):
            path = leaf.path
            is_cut = self.config.mask_truncated_completions and any(node.completion.truncated for node in path)
            if leaf.failure or is_cut:
                path = []
            ids: list[int] = []
            for node in path:
                advantages[row, len(ids) : len(ids) + len(node.completion.ids)] = _advantage(node, by_turn)
                ids += node.completion.ids
            completions.append(ids)
            paths.append([node.number for node in path])
        turns = [(start_of(node), node.completion.ids) for node in played.turns]
        return Rollout(chosen, completions, advantages, turns=turns, paths=paths)

    def _episode_metrics(self, leaves: Leaves) -> dict[str, float]:
        of_leaf = {leaf: leaf.as_completion() for leaf in leaves.scorable}
        completions: list[Completion] = [of_leaf[leaf] for leaf in leaves.by_row() if leaf in of_leaf]
        entropy = sum(each.entropy for each in completions) / sum(len(each.ids) for each in completions)
        return length_metrics(completions) | leaves.metrics(has_tools=self._player.has_tools) | {"entropy": entropy}

    def _row(self, leaf: Node, rewarded: Rewarded) -> dict[str, Any]:
        """An episode as a line of the samples or the predictions."""
        number = leaf.rows.start
        row = {column: values[number] for column, values in rewarded.extras.items()}
        path = leaf.path
        row["prompt"] = self._tokenizer.decode(path[0].transcript.ids, special=True) if path else ""
        row["completion"] = "\n".join(map(_as_text, leaf.messages[len(path[0].transcript.messages) :] if path else ()))
        row["reward"] = float(rewarded.total[number])
        return row | ({"failure": leaf.failure} if leaf.failure else {})

    def _records(
        self, leaves: Leaves, rollout: Rollout, rewarded: Rewarded, by_turn: Float[np.ndarray, "B levels"], step: int
    ) -> list[dict[str, Any]]:
        """The lines of `trajectories.jsonl`. A turn's weight is the number of rows that learn from it."""
        group = self.config.num_generations
        is_learned = np.array([bool(path) for path in rollout.paths])
        lines = []
        for leaf in leaves:
            turns = [
                trajectories.Turn(
                    prompt_ids=node.transcript.ids,
                    output_ids=node.completion.ids,
                    logprobs=node.logprobs,  # type: ignore[arg-type]
                    reward=_turn_reward(node),
                    advantage=_advantage(node, by_turn),
                    weight=float(is_learned[node.rows.start : node.rows.stop].sum()),
                    node=node.depth * group + node.rows.start % group,
                )
                for node in leaf.path
            ]
            reward = float(rewarded.total[leaf.rows.start])
            episode = trajectories.Episode(
                step=step + 1,
                group=leaf.rows.start // group,
                reward=None if np.isnan(reward) else reward,
                messages=leaf.messages,
                turns=turns,
                failure=leaf.failure,
            )
            lines.append(episode.as_json())
        return lines


def _with_prompt(_: str, columns: dict[str, Any]) -> dict[str, Any]:
    return columns | {"prompt": NO_PROMPT} if columns.get("prompt") in (None, "") else columns


def _advantage(node: Node, by_turn: Float[np.ndarray, "B levels"]) -> float:
    return float(by_turn[node.rows.start, min(node.depth, by_turn.shape[1] - 1)])


def _turn_reward(node: Node) -> float | None:
    return node.answer.reward if node.answer else None


def _as_text(message: Message) -> str:
    """The assistant's words stand as they are, and those of others after their role."""
    if message["role"] != "assistant":
        return f"{message['role']}: {message['content']}"
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
    return "\n".join(filter(None, [message["content"], *calls]))


def _check_failures(leaves: Leaves, when: str) -> None:
    """Log the first failure, and stop the run if most episodes have failed."""
    failed = [leaf for leaf in leaves.by_row() if leaf.failure]
    if not failed:
        return
    count = f"In {when}, {len(failed)} of {len(leaves.owners)} episodes failed"
    if 2 * len(failed) > len(leaves.owners):
        raise JaxprefixError(f"{count}, so the run stops. The first: {failed[0].failure}")
    logger.warning("%s, and have no reward. The first: %s", count, failed[0].failure)
