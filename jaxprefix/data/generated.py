"""Tasks whose rows are generated, so that a run needs no file."""

import numpy as np

from jaxprefix.errors import InputError

__all__ = ["SCHEME", "generated_rows"]

SCHEME = "generated:"
_SPLITS = {"train": slice(256, None), "eval": slice(256)}


def generated_rows(name: str) -> list[dict[str, str]]:
    """Make the rows of `generated:TASK/SPLIT`. The splits have no question in common."""
    task, _, split = name.removeprefix(SCHEME).partition("/")
    if task not in _TASKS or split not in _SPLITS:
        known = [f"{SCHEME}{task}/{split}" for task in _TASKS for split in _SPLITS]
        raise InputError(f"{name} is not generated here; these are: {', '.join(known)}.")
    pairs = list(_TASKS[task](np.random.RandomState(0)).items())[_SPLITS[split]]
    return [{"prompt": question, "answer": answer} for question, answer in pairs]


def _most_common_digit(random: np.random.RandomState) -> dict[str, str]:
    """Six digits, of which one stands three times and no other twice."""
    answers: dict[str, str] = {}
    while len(answers) < 8192:
        common, *others = map(str, random.permutation(10)[:4])
        answers[f"mode of {''.join(random.permutation([common] * 3 + others))}="] = common
    return answers


_TASKS = {"most_common_digit": _most_common_digit}
