"""Make the sequences that a run would train on, without loading any weights."""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxprefix.compiling import Compiled, Placeholder, standing_in
from jaxprefix.data import Tokenizer
from jaxprefix.data.turns import Marked
from jaxprefix.errors import UnsupportedError
from jaxprefix.language.config import LanguageConfig
from jaxprefix.training.config import load_config

__all__ = ["Preview", "Stretch", "preview"]


class Stretch(NamedTuple):
    """The text of consecutive tokens of which all are in the loss, or none."""

    text: str
    is_learned: bool


class Preview(NamedTuple):
    """Each training sequence, in the order of the rows, and the sentences that count the rows and the tokens."""

    sequences: Iterator[list[Stretch]]
    counts: list[str]


def preview(config: str | Path | Mapping[str, Any], *overrides: str) -> Preview:
    """Read and check the data as a new run of `config` would. Nothing is written."""
    settings = load_config(config, overrides)
    if not isinstance(settings, LanguageConfig):
        raise UnsupportedError(f"preview shows the tokens of a language task, and task={settings.task} has none.")
    # In a rehearsal no weights are downloaded or read, and those of a teacher or a reward model are blank.
    with standing_in(_blank_results):
        task = settings.code("task")(settings.resolved(None), None)
    tokenizer, sequences = task.training_sequences()
    return Preview((_stretches(tokenizer, sequence) for sequence in sequences), task.data_counts())


def _stretches(tokenizer: Tokenizer, sequence: Marked) -> list[Stretch]:
    ids, scored = sequence
    changes = np.flatnonzero(np.diff(scored)) + 1
    stretches = []
    for start, end in itertools.pairwise([0, *changes, len(ids)]):
        tokens = ids[start:end].tolist()
        text = tokenizer.decode_continuation(tokens) if start else tokenizer.decode(tokens, special=True)
        stretches.append(Stretch(text, bool(scored[start])))
    return stretches


def _blank_results(program: Compiled, arguments: dict[str, Any]) -> Any:
    shapes = program.eval_shape(*arguments.values())
    return jax.tree.map(lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape).view(Placeholder), shapes)
