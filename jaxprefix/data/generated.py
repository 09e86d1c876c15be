"""Tasks whose rows are generated, so that a run needs no file."""

import numpy as np

from jaxprefix.errors import InputError

__all__ = ["SCHEME", "generated_rows"]

SCHEME = "generated:"
_NUM_ROWS = 8192
_NUM_EVAL_ROWS = 256
_SPLITS = {"train": slice(_NUM_EVAL_ROWS, None), "eval": slice(_NUM_EVAL_ROWS)}


def generated_rows(name: str) -> list[dict[str, str]]:
    """Make the rows of `generated:TASK/SPLIT`. The splits have no question in common."""
    task, _, split = name.removeprefix(SCHEME).partition("/")
    if task not in _TASKS or split not in _SPLITS:
        known = [f"{SCHEME}{task}/{split}" for task in _TASKS for split in _SPLITS]
        raise InputError(f"{name} is not a generated data set. Choose one of: {', '.join(known)}.")
    answers = _TASKS[task](np.random.RandomState(0))
    pairs = list(answers.items())[_SPLITS[split]]
    return [{"prompt": question, "answer": answer} for question, answer in pairs]


def _most_common_digit(random: np.random.RandomState) -> dict[str, str]:
    """Map each question to its answer. A question has six digits: one occurs three times, and the others once."""
    answers: dict[str, str] = {}
    while len(answers) < _NUM_ROWS:
        common, *others = map(str, random.permutation(10)[:4])
        digits = "".join(random.permutation([common] * 3 + others))
        answers[f"mode of {digits}="] = common
    return answers


_TASKS = {"most_common_digit": _most_common_digit}
