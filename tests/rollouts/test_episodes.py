"""Stepping environments, branching, and environments that are slow or fail. The model samples for itself."""

import collections
import copy
import functools
import itertools
import math
import random
import threading
import time

import chex
import numpy as np
import pytest

import jaxprefix as jp
from jaxprefix.objectives import branching_advantages, leave_one_out_advantages
from jaxprefix.programs import pad_rows
from jaxprefix.rollouts.games import GuessNumber
from jaxprefix.training.evaluation import evaluate
from jaxprefix.training.preview import preview
from tests.agents import Walk, agent_config, documented, first_step, save_agent, script
from tests.marks import long
from tests.models.families import tiny_config
from tests.runs import evaluation_of, read_lines, task_of
from tests.tiny import dense_gradient, dense_readout, relative_error


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_agent(tmp_path_factory.mktemp("agent"))


def playing(source, environment=Walk, **keys):
    return agent_config(source, **{"environment": environment, "max_turns": 3, "max_turn_length": 2, **keys})


def contents(line, role):
    return [message["content"] for message in line["messages"] if message["role"] == role]


def check_against_a_fresh_game(line, make, seeds):
    """An episode's answers and rewards must be those of its own actions, whatever its siblings did."""
    first, *answers = contents(line, "user")
    game = make()
    assert any(game.reset(seed=seed)[0] == first for seed in seeds)  # This leaves the game at the seed that fits.
    steps = [game.step(action) for action in contents(line, "assistant")]
    assert [text for text, *_ in steps[:-1]] == answers
    assert [reward for _, reward, *_ in steps] == [turn["reward"] for turn in line["turns"]]
    assert line["reward"] == pytest.approx(sum(turn["reward"] for turn in line["turns"]))


def distinct_turns(lines):
    return list({(line["group"], turn["node"]): turn for line in lines for turn in line["turns"]}.values())


def dense_rows(turns):
    """Each turn as a row of its own, in one shape for all tests."""
    rows = [turn["prompt_ids"] + turn["output_ids"] for turn in turns]
    tokens, filled = pad_rows(rows + [[0]] * (24 - len(rows)), 64)
    starts = np.array([len(turn["prompt_ids"]) for turn in turns] + [1] * (24 - len(rows)))
    return tokens, filled & (np.arange(64) >= starts[:, None])


def check_against_dense_turns(grads, report, model, keys):
    """A step's gradient and log-probabilities must be those of its turns as dense rows, with no prefix run twice."""
    turns = distinct_turns(report.trajectories)
    tokens, scored = dense_rows(turns)
    weights = np.zeros(scored.shape, np.float32)
    advantages = np.zeros(scored.shape, np.float32)
    for row, turn in enumerate(turns):
        weights[row] = turn["weight"] * scored[row]
        advantages[row] = turn["advantage"]
    shares = weights / weights.sum()
    options = {key: keys[key] for key in ("temperature", "top_k") if key in keys}
    bonus = -np.float32(keys.get("entropy_coef", 0)) * shares
    wanted = dense_gradient(model, tokens, scored, -advantages * shares, bonus, **options)
    assert relative_error(grads.params, wanted) < 1e-4
    logprobs = np.asarray(dense_readout(model, tokens, scored, **options)[0])[scored]
    np.testing.assert_allclose(np.concatenate([turn["logprobs"] for turn in turns]), logprobs, atol=1e-4)
    rows = [turn["prompt_ids"] + turn["output_ids"] for turn in turns]
    assert report.metrics["rollout/tokens_run"] == len({tuple(row[:n]) for row in rows for n in range(1, len(row))})


def last_two(messages):
    return messages[:1] + messages[1:][-2:]


@pytest.mark.parametrize(
    "keys",
    [
        {"branching": [2, 2]},
        {"branching": [2, 2], "context": last_two},
        {"branching": [4], "entropy_coef": 0.1},
        long({"branching": [2, 1, 2], "kv_budget": 64, "max_completion_length": 50}),
        long({"branching": [2, 2], "temperature": 0.7, "top_k": 5}),
    ],
    ids="-".join,
)
def test_the_gradient_of_a_tree_equals_dense_replay_of_each_turn(source, keys):
    """M2, with `context`: each turn is scored under the very ids that it was sampled under."""
    grads, report, model = first_step(playing(source, **keys))
    lines = report.trajectories
    assert (report.metrics["rollout/fork_frac"] > 0) == ("context" in keys)

    # The weights and advantages are worked out again from the rewards, turn by turn.
    siblings = [*keys["branching"], 1, 1, 1]
    children = collections.defaultdict(dict)
    for line in lines:
        names = [(line["group"], None), *((line["group"], turn["node"]) for turn in line["turns"])]
        for (parent, child), turn in zip(itertools.pairwise(names), line["turns"], strict=True):
            children[parent][child] = turn

    def value(name, turn):
        return turn["reward"] + np.mean([value(*child) for child in children[name].items()] or [0])

    def check(name, depth, weight, inherited):
        values = {child: value(child, turn) for child, turn in children[name].items()}
        assert len(values) in (0, siblings[depth])
        for child, turn in children[name].items():
            others = [x for other, x in values.items() if other != child]
            advantage = values[child] - np.mean(others) if others else inherited
            assert (turn["advantage"], turn["weight"]) == pytest.approx((advantage, weight / len(values)), abs=1e-6)
            check(child, depth + 1, weight / len(values), advantage)

    for group in (0, 1):
        check((group, None), 0, 4, None)
    check_against_dense_turns(grads, report, model, keys)


@pytest.mark.long
@pytest.mark.parametrize("family", ["qwen3_5_text", "gpt_oss"])
def test_states_and_routes_follow_turns_that_branch_and_are_evicted(family, tmp_path):
    config = tiny_config(family) | {"num_hidden_layers": 2, "router_aux_loss_coef": 0.0}
    del config["vocab_size"], config["max_position_embeddings"]
    keys = {"branching": [2, 2], "context": last_two, "kv_budget": 64, "max_completion_length": 50}
    grads, report, model = first_step(playing(save_agent(tmp_path, **config), **keys))
    assert report.metrics["rollout/tokens_run"] > keys["kv_budget"]
    check_against_dense_turns(grads, report, model, keys)


@pytest.mark.parametrize("siblings", [[2, 2], [4], [1, 3], [3, 2]])
@pytest.mark.parametrize("may_end_early", [False, True])
def test_the_mean_of_the_estimator_over_every_tree_is_the_true_gradient(siblings, may_end_early):
    """Two binary decisions. The logits are those of the first, and of the second after each first."""
    p = np.array([0.3, 0.5, 0.8])
    returns = np.array([[0.2, 0.2] if may_end_early else [0, 1], [1, 0.5]])
    after = returns[:, 0] + p[1:] * (returns[:, 1] - returns[:, 0])
    slopes = [after[1] - after[0], (1 - p[0]) * np.diff(returns[0])[0], p[0] * np.diff(returns[1])[0]]
    true = p * (1 - p) * slopes

    first_count, second_count = [*siblings, 1][:2]
    draws = np.array(list(itertools.product([0, 1], repeat=first_count * (1 + second_count))))
    first = draws[:, :first_count].repeat(second_count, axis=1)
    second = draws[:, first_count:]
    chances = np.where(draws[:, :first_count], p[0], 1 - p[0]).prod(axis=1)
    chances *= np.where(second, p[1 + first], 1 - p[1 + first]).prod(axis=1)
    advantages = branching_advantages(returns[first, second], siblings)
    estimates = [advantages[..., 0] * (first - p[0])]
    for action in (0, 1):
        is_taken = (first == action) & (action == 1 or not may_end_early)
        estimates.append(advantages[..., -1] * is_taken * (second - p[1 + action]))
    np.testing.assert_allclose(np.mean(estimates, axis=-1) @ chances, true, atol=1e-6)


def test_one_level_of_branching_is_rloo_and_a_failed_leaf_is_no_baseline():
    returns = [[1.0, 0.0, np.nan, 3.0]]
    np.testing.assert_array_equal(branching_advantages(returns, [4])[..., 0], leave_one_out_advantages(returns))
    assert branching_advantages(returns, [2, 2]).tolist() == [[[-2.5, 1], [-2.5, -1], [2.5, 0], [2.5, 0]]]


class GlobalWalk:
    """As GEM's games do, this seeds the global generator, and draws from it in its steps."""

    def reset(self, seed):
        random.seed(seed)
        time.sleep(0.001)
        return f"at {random.randrange(100)}", {}

    def step(self, action):
        time.sleep(0.001)
        position = (random.randrange(100) + sum(action.encode())) % 100
        return f"at {position}", position / 100, False, False, {}


class CopiedWalk(Walk):
    resets = 0

    def reset(self, seed):
        CopiedWalk.resets += 1
        return super().reset(seed)

    def __deepcopy__(self, memo):
        fork = copy.copy(self)
        fork.random = copy.deepcopy(self.random)
        return fork


class AsyncWalk(Walk):
    async def step(self, action):
        return super().step(action)


@pytest.mark.parametrize("shape", [{}, {"branching": [2, 2]}], ids=str)
@pytest.mark.parametrize("game", [Walk, GlobalWalk, CopiedWalk, AsyncWalk])
def test_each_episode_has_a_game_of_its_own_from_its_groups_seed(source, game, shape):
    CopiedWalk.resets = 0
    data = {"train": [{"seed": 1}, {"seed": 2}]}
    lines = first_step(playing(source, game, data=data, shuffle_dataset=False, **shape))[1].trajectories
    assert CopiedWalk.resets == (game is CopiedWalk) * (4 if shape else 8)
    for line in lines:
        check_against_a_fresh_game(line, GlobalWalk if game is GlobalWalk else Walk, [line["group"] + 1])


@pytest.mark.long
@pytest.mark.parametrize(
    ("library", "name", "guess"), [("gem", "gem_game", "\\boxed{N}"), ("textarena", "TextArenaGame", "[N]")]
)
def test_the_games_of_other_libraries_branch_as_the_docs_give_them(source, monkeypatch, library, name, guess):
    pytest.importorskip(library)
    make = documented()[name]
    script(monkeypatch, lambda row, turn: guess.replace("N", str(1 + (row + 3 * turn) % 10)))
    keys = {"data": {"train": [{"seed": 1}, {"seed": 2}]}, "shuffle_dataset": False, "max_turn_length": None}
    lines = first_step(playing(source, make, branching=[2, 2], max_completion_length=400, **keys))[1].trajectories
    assert max(len(line["turns"]) for line in lines) == 3
    for line in lines:
        game = make()
        results = [game.reset(seed=line["group"] + 1), *map(game.step, contents(line, "assistant"))]
        assert all(map(str.startswith, contents(line, "user"), [result[0] for result in results]))
        assert [turn["reward"] for turn in line["turns"]] == [result[1] for result in results[1:]]


def test_an_environment_that_does_not_repeat_itself_cannot_branch(source):
    steps = itertools.count()

    class Drifting(Walk):
        def step(self, action):
            return f"step {next(steps)}", 0, False, False, {}

    with pytest.raises(jp.InputError, match="does not repeat itself: the answer to turn 1 was 'step"):
        first_step(playing(source, Drifting, branching=[2, 2]))


def test_groups_and_steps_have_other_seeds_than_each_other_and_than_an_evaluation(source):
    seeds = []

    class Noting(Walk):
        def reset(self, seed):
            seeds.append(seed)
            return "hello", {"suffix": "Go."}

        def step(self, action):
            return "", 0.5, True, False, {}

    config = playing(source, Noting, data={"instruction": "Play.", "max_eval_rows": 12})
    task = task_of(config)
    model = task.initial_model()
    reports = [task.step(model, task.initial_state(), step)[2] for step in (0, 1)]
    assert sorted(collections.Counter(seeds).values()) == [4] * 4
    opening = [{"role": "system", "content": "Play."}, {"role": "user", "content": "hello\nGo."}]
    assert reports[0].trajectories[0]["messages"][:-1] == opening
    evaluation = evaluation_of(task, model)
    assert (evaluation.metrics["eval/reward"], len(evaluation.rows), len(set(seeds))) == (0.5, 12, 16)
    assert evaluate(source, config) == evaluation.metrics


def test_preview_shows_the_prompts_that_an_environment_makes(source):
    shown = [stretches[0].text for stretches in preview(playing(source)).sequences]
    assert shown == [f"[u]{Walk().reset(seed)[0]}<end>\n[a]" for seed in (0, 1)]


def troubled(trouble, count=1):
    """A game whose first `count` instances call `trouble` at their second step."""
    numbers = itertools.count()

    class Troubled(Walk):
        def __init__(self):
            self.is_troubled = next(numbers) < count

        def reset(self, seed):
            self.steps = 0
            return super().reset(seed)

        def step(self, action):
            self.steps += 1
            text, reward, *_ = super().step(action)
            if self.is_troubled and self.steps == 2:
                reward = trouble() or reward
            return text, reward + 1, False, False, {}

    return Troubled


def crash():
    raise OSError("the server is gone")


@pytest.mark.parametrize(
    ("trouble", "keys", "cause"),
    [
        (crash, {}, "raised OSError: the server is gone"),
        (exit, {}, "raised SystemExit"),
        (lambda: math.inf, {}, "a reward must be a finite number"),
        (threading.Event().wait, {"environment_timeout": 1.5}, "environment_timeout=1.5"),
        (threading.Event().wait, {"environment_timeout": 1, "environment_threads": False}, "environment_timeout=1"),
    ],
)
def test_a_crash_or_a_time_out_ends_one_episode_and_is_no_reward(source, trouble, keys, cause):
    def bonus(completions, **_):
        return [len(completions)] * len(completions)

    _, report, _ = first_step(playing(source, troubled(trouble), reward_funcs=[bonus], **keys))
    failed, *others = report.trajectories
    assert cause in failed["failure"]
    assert (failed["reward"], [turn["weight"] for turn in failed["turns"]]) == (None, [0, 0])
    assert all(len(line["turns"]) == 3 and "failure" not in line for line in others)
    assert report.metrics["reward"] == pytest.approx(np.mean([line["reward"] for line in others]))
    assert sum(line["turns"][0]["advantage"] for line in others[:3]) == pytest.approx(0, abs=1e-4)
    assert (report.metrics["rewards/bonus/mean"], report.metrics["rollout/failure_frac"]) == (7, 1 / 8)
    assert report.metrics["rollout/timeout_frac"] == bool(keys) / 8


def test_a_waiting_episode_holds_no_other_up_and_changes_no_bit_of_the_step(source):
    others_are_done = threading.Semaphore(0)

    class Waiting(troubled(lambda: not all(others_are_done.acquire(timeout=300) for _ in range(7)))):
        def step(self, action):
            result = super().step(action)
            if self.steps == 3:
                others_are_done.release()
            return result

    late_grads, late, _ = first_step(playing(source, Waiting))
    grads, prompt, _ = first_step(playing(source, troubled(None, count=0)))
    assert (late.trajectories, late.metrics) == (prompt.trajectories, prompt.metrics)
    chex.assert_trees_all_equal(late_grads.params, grads.params)


def logs_of(folder):
    metrics = [line | {"step_time": 0, "compilations": 0} for line in read_lines(folder / "metrics.jsonl")]
    return metrics, read_lines(folder / "trajectories.jsonl")


def test_a_run_whose_episodes_mostly_fail_saves_and_stops_and_then_resumes_exactly(source, tmp_path):
    is_down = threading.Event()

    class Remote(Walk):
        def step(self, action):
            return crash() if is_down.is_set() else super().step(action)

    keys = {"branching": [2, 2], "num_iterations": 2, "beta": 0.1, "max_steps": 5, "learning_rate": 0.01}
    train = functools.partial(jp.train, playing(source, Remote, report_to="none", **keys))
    straight = train(output_dir=tmp_path / "straight")
    with pytest.raises(jp.JaxprefixError, match=r"In step 3, 8 of 8 episodes failed, so the run stops.*server is gone"):
        train(output_dir=tmp_path / "run", callbacks=[lambda *_: is_down.set()])
    assert (tmp_path / "run/checkpoints/2").is_dir()
    is_down.clear()
    train(output_dir=tmp_path / "run", callbacks=[lambda *_: True])  # This stops between two iterations.
    with (tmp_path / "run/trajectories.jsonl").open("a") as file:
        file.write('{"step": 5, "group": 0}\n{"st')
    resumed = train(output_dir=tmp_path / "run")
    chex.assert_trees_all_equal(resumed.params, straight.params)
    assert logs_of(tmp_path / "run") == logs_of(tmp_path / "straight")
    second_iteration = logs_of(tmp_path / "run")[0][2]
    assert second_iteration["kl"] > 0


@pytest.mark.long
@pytest.mark.parametrize(("family", "keys"), [("ouro", {"task": "rltt"}), ("huginn", {"share_latent": "group"})])
def test_a_looped_model_learns_from_a_tree(tmp_path, family, keys):
    model = {"family": family, "depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    jp.train(playing(None, model=model, branching=[2, 2], beta=0.1, max_steps=1, **keys), output_dir=tmp_path)
    metrics = read_lines(tmp_path / "metrics.jsonl")[1]
    assert metrics["grad_norm"] > 0
    assert metrics["kl"] == pytest.approx(0, abs=1e-6)


@pytest.mark.long
def test_the_guess_number_recipe_wins(tmp_path):
    jp.train("guess_number", output_dir=tmp_path)
    lines = read_lines(tmp_path / "metrics.jsonl")
    assert lines[0]["eval/reward"] < 0.4
    assert lines[-1]["eval/reward"] >= 0.95


def test_guess_number_is_won_by_following_the_hints():
    def wins(seed, follows_hints):
        game = GuessNumber()
        game.reset(seed)
        left = list(range(10))
        while True:
            guess = left.pop(len(left) // 2)
            hint, reward, is_won, is_lost, _ = game.step(str(guess))
            if is_won or is_lost:
                return reward
            if follows_hints:
                left = [digit for digit in left if (digit > guess) == (hint == "+")]

    assert np.mean([wins(seed, True) for seed in range(2000)]) == 1
    assert np.mean([wins(seed, False) for seed in range(2000)]) == pytest.approx(0.4, abs=0.03)
