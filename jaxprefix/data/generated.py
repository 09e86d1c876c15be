"""Tasks whose rows are generated, so that a run needs no file."""

from typing import Any

import numpy as np

from jaxprefix.data import directory
from jaxprefix.errors import InputError

__all__ = ["SCHEME", "generated_rows"]

SCHEME = "generated:"
_NUM_ROWS = 8192
_NUM_EVAL_ROWS = 256
_SPLITS = ("train", "eval")


def generated_rows(name: str) -> list[dict[str, Any]]:
    """Make the rows of `generated:TASK/SPLIT`. The splits have no question in common."""
    task, _, split = name.removeprefix(SCHEME).partition("/")
    if task not in _TASKS or split not in _SPLITS:
        known = [f"{SCHEME}{task}/{split}" for task in _TASKS for split in _SPLITS]
        raise InputError(f"{name} is not a generated data set. Choose one of: {', '.join(known)}.")
    return _TASKS[task](split)


def _most_common_digit(split: str) -> list[dict[str, Any]]:
    """A question has six digits: one occurs three times, and the others once."""
    random = np.random.RandomState(0)
    answers: dict[str, str] = {}
    while len(answers) < _NUM_ROWS:
        common, *others = map(str, random.permutation(10)[:4])
        digits = "".join(random.permutation([common] * 3 + others))
        answers[f"mode of {digits}="] = common
    rows = slice(_NUM_EVAL_ROWS) if split == "eval" else slice(_NUM_EVAL_ROWS, None)
    pairs = list(answers.items())[rows]
    return [{"prompt": question, "answer": answer} for question, answer in pairs]


_TASKS = {"most_common_digit": _most_common_digit, "directory": directory.questions}
