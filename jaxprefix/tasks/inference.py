"""Score and generate for the rows of a file."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxprefix.checkpoints import load_pretrained, model_files
from jaxprefix.data import Row, Tokenizer, checked_prompt, read_rows
from jaxprefix.errors import InputError
from jaxprefix.programs import pad_rows, score
from jaxprefix.tasks.completer import Completer, check_ids

__all__ = ["generate_file", "score_file"]

_ROWS_PER_BATCH = 64


def score_file(source: str, path: Path, token_budget: int | None) -> Iterator[dict[str, Any]]:
    """Give each row's completions their summed log-probabilities. Every row is checked before the first is run."""
    rows = read_rows(path, ["prompt", "completions"])
    model, tokenizer = load_pretrained(source), Tokenizer.load(model_files(source))

    def encode(row: Row) -> tuple[int, list[list[int]]]:
        prompt = tokenizer.encode_prompt(checked_prompt(row.columns["prompt"], row.place), row.place)
        whole = [prompt + tokenizer.encode_completion(prompt, text, row.place) for text in _completions(row)]
        for ids in whole:
            check_ids(model.module.arch, ids, row.place, "the prompt with a completion")
        return len(prompt), whole

    for batch in _batches([encode(row) for row in rows], _ROWS_PER_BATCH):
        starts = np.array([start for start, whole in batch for _ in whole])
        sums: Iterator[float] = iter(())
        if len(starts):
            tokens, mask = pad_rows([ids for _, whole in batch for ids in whole])
            replay = score(
                model, tokens, mask & (np.arange(mask.shape[1]) >= starts[:, None]), token_budget=token_budget
            )
            sums = iter(np.asarray(replay.logprobs).sum(axis=1, dtype=float).tolist())
        for _, whole in batch:
            yield {"logprobs": [next(sums) for _ in whole]}


def generate_file(
    source: str, path: Path, max_new_tokens: int, num_generations: int, stop: Sequence[str], seed: int, **options: Any
) -> Iterator[dict[str, Any]]:
    """Complete each row's prompt, with the `options` of `generate`. Every row is checked before the first is run."""
    rows = read_rows(path, ["prompt"])
    if "" in stop:
        raise InputError("A stop string cannot be empty.")
    model = load_pretrained(source)
    complete = Completer(model.module.arch, Tokenizer.load(model_files(source)), max_new_tokens, stop)
    prompts = [complete.encode(checked_prompt(row.columns["prompt"], row.place), row.place) for row in rows]
    for number, batch in enumerate(_batches(prompts, max(_ROWS_PER_BATCH // num_generations, 1))):
        key = jax.random.fold_in(jax.random.key(seed), number)
        for group in _batches(complete(key, model, batch, num_generations=num_generations, **options), num_generations):
            yield {"completions": [completion.text for completion in group]}


def _completions(row: Row) -> list[str]:
    completions = row.columns["completions"]
    if not isinstance(completions, list) or any(type(text) not in (str, int, float) for text in completions):
        raise InputError(f"{row.place}: completions must be a list of texts, got {completions!r:.80}.")
    return [str(text) for text in completions]


def _batches(items: list, size: int) -> Iterator[list]:
    return (items[start : start + size] for start in range(0, len(items), size))
