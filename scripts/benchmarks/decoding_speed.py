"""Decoding on a prefix cache, against transformers, against the memory's bandwidth, and with rows of unequal length."""

import argparse
import functools
import itertools
import statistics
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from prefix_speed import torch_peer
from timing import RACE, print_table, race, rounds

import jaxprefix as jp

PROMPT = 512
LENGTH = 32
GENERATE = "`generate`, prompt cache reused"
Rows = Iterator[list[str]]

# Every call has a new key. With the same one it would draw the same tokens, and find them in the cache.
KEYS = map(jax.random.key, itertools.count())


def prompt_for(model: jp.Model, length: int = PROMPT) -> np.ndarray:
    return np.random.default_rng(0).integers(10, model.module.arch.vocab_size, length)


def decoder(
    model: jp.Model, limits: np.ndarray, kv_budget: int | None = None, prompt_length: int = PROMPT
) -> Callable[[], None]:
    """A function that samples one row for each of `limits`, after a prompt that has been run."""
    cache = jp.prefix_cache(model, [prompt_for(model, prompt_length)], kv_budget)

    def decode() -> None:
        nonlocal cache
        # The first row sits the turn out, and so keeps the bare prompt for the next call.
        forks = cache.select([0] * (1 + len(limits)))
        cache, turn = forks.generate(next(KEYS), model, max_new_tokens=[0, *limits])
        assert turn.lengths.sum() == limits.sum()

    return decode


def bandwidth(size: int) -> float:
    """The bytes a second of the faster of two ways to read `size` bytes: a sum, and a product with a vector."""
    matrix = jnp.ones((size // 4096, 1024))
    ways = {"sum": matrix.sum, "product": functools.partial(jnp.matmul, matrix, matrix[0])}
    return matrix.nbytes / min(map(statistics.median, rounds(ways).values()))


def equal_rows(source: str, repeats: int) -> Rows:
    """Both sides start from a prompt that has been run, and sample from the whole distribution."""
    model = jp.load_pretrained(source)
    peer = torch_peer(source)
    prompt = prompt_for(model)
    for rows in (1, 8, 32, 64):
        contenders = {"ours": decoder(model, np.full(rows, LENGTH))}
        if peer:
            contenders["theirs"] = functools.partial(peer.generate, prompt, peer.prefill(prompt, rows), rows, LENGTH)
        if rows == 8:
            program = jp.prefix_program(model, prompt)
            options = {"max_new_tokens": LENGTH, "num_generations": rows}
            contenders["program"] = functools.partial(jp.generate, next(KEYS), model, program, **options)
        seconds = rounds(contenders, repeats)
        theirs = seconds.get("theirs", [np.nan] * repeats)
        yield race(f"{rows} x {LENGTH} tokens in float32", GENERATE, seconds["ours"], theirs)
        if rows == 8:
            yield race("The same, by `jp.generate` from a program", GENERATE, seconds["program"], theirs)
            size = sum(x.nbytes for x in jax.tree.leaves(model.params))
            rate = bandwidth(size)
            limit = [LENGTH * size / rate] * repeats
            yield race("The same, on a cache", f"Reading the weights at {rate / 1e9:.0f} GB/s", seconds["ours"], limit)


def bfloat16(source: str, repeats: int) -> Rows:
    exact = jp.load_pretrained(source)
    rounded = jp.load_pretrained(source, bf16=True)
    peer = torch_peer(source, "bfloat16")
    prompt = prompt_for(exact)
    for rows in (8, 32):
        limits = np.full(rows, LENGTH)
        contenders = {"ours": decoder(rounded, limits), "Ours in float32": decoder(exact, limits)}
        if peer and rows == 8:
            contenders[GENERATE] = functools.partial(peer.generate, prompt, peer.prefill(prompt, rows), rows, LENGTH)
        seconds = rounds(contenders, repeats)
        ours = seconds.pop("ours")
        for name, theirs in seconds.items():
            yield race(f"{rows} x {LENGTH} tokens in bfloat16", name, ours, theirs)


def unequal_rows(source: str, repeats: int) -> Rows:
    """Both have room for 32 rows of 256 tokens. The equal rows are as long as the unequal ones are on average."""
    model = jp.load_pretrained(source)
    unequal = np.random.default_rng(0).integers(8, 257, 128)
    equal = np.full(32, round(unequal.mean()))
    room = PROMPT + 32 * 256
    seconds = rounds({"unequal": decoder(model, unequal, room), "equal": decoder(model, equal, room)}, repeats=1)
    scaled = np.multiply(seconds["equal"], unequal.sum() / equal.sum())
    work = "128 rows of 8 to 256 tokens, through room for 32"
    yield race(work, "As many tokens in batches of 32 equal rows", seconds["unequal"], scaled)


if __name__ == "__main__":
    benchmarks = {f.__name__: f for f in (equal_rows, bfloat16, unequal_rows)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="A hub id or a folder.")
    parser.add_argument("names", nargs="*", default=list(benchmarks), help=", ".join(benchmarks))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print_table(RACE, (row for name in arguments.names for row in benchmarks[name](arguments.model, arguments.repeats)))
