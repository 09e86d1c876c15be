import json

import numpy as np
import pytest

from jaxprefix.errors import InputError
from jaxprefix.rollouts.trajectories import Episode, Turn, grouped

TURN = {"prompt_ids": [1, 2], "output_ids": [3], "logprobs": [-0.5], "reward": 0.0}
LINE = {"step": 1, "group": 0, "reward": 1.0, "messages": [], "turns": [TURN]}


def test_an_episode_of_arrays_is_written_as_the_documented_line():
    turn = Turn(prompt_ids=np.int32([1, 2]), output_ids=(3,), logprobs=np.float32([-0.5]), reward=np.float32(0))
    episode = Episode(step=1, group=np.int64(0), reward=np.float32(1), turns=[turn])
    assert json.loads(json.dumps(episode.as_json())) == LINE


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"group": "airline-7", "reward": None, "failure": "The environment timed out."},
        {"turns": [TURN | {"advantage": -0.25, "weight": 0.5, "node": 3}]},
    ],
)
def test_a_line_that_is_read_is_written_back_unchanged(changes):
    assert Episode.from_json(LINE | changes, "a.jsonl:1").as_json() == LINE | changes


def test_numbers_are_read_as_table_libraries_write_them():
    line = LINE | {"step": 1.0, "group": 0.0, "reward": True, "turns": [TURN | {"output_ids": [3.0]}]}
    assert json.dumps(Episode.from_json(line, "a.jsonl:1").as_json()) == json.dumps(LINE)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reward": "good"}, "reward: Input should be a valid number"),
        ({"reward": float("inf")}, "reward: Input should be a finite number"),
        ({"group": [1]}, "group must be a whole number or text"),
        ({"turns": [{"output_ids": [3]}]}, "turns[0].prompt_ids is missing"),
        ({"turns": [TURN | {"prompt_ids": []}]}, "turns[0].prompt_ids: "),
        ({"turns": [TURN, TURN | {"output_ids": [-100]}]}, "turns[1].output_ids[0]: "),
        ({"turns": [TURN | {"output_ids": "3"}]}, "turns[0].output_ids: "),
        ({"turns": [TURN | {"logprobs": [0.6]}]}, "turns[0].logprobs[0]: "),
        ({"turns": [TURN | {"logprobs": []}]}, "turns[0] has 1 output_ids but 0 logprobs"),
        ({"turns": [TURN | {"weight": -1}]}, "turns[0].weight: "),
    ],
)
def test_a_malformed_line_is_refused_with_its_place_and_field(changes, message):
    with pytest.raises(InputError) as refusal:
        Episode.from_json(LINE | changes, "a.jsonl:7")
    assert str(refusal.value).startswith(f"a.jsonl:7: {message}")


def test_groups_of_the_same_name_in_different_steps_are_apart():
    names = [(1, 0), (1, 1), (2, 0), (1, 0)]
    assert grouped(Episode(step=step, group=group, reward=0) for step, group in names) == [[0, 3], [1], [2]]
