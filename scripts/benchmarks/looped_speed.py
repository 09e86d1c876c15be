"""Looped models' shared-prefix gradients against the dense path, and their memory and compile time by depth."""

import functools
import time
from collections.abc import Iterator

import jax
from gradients import assert_close, dense, group, shared
from shapes import random_model
from timing import median_seconds, print_table

import jaxprefix as jp
from jaxprefix.models import resized

FAMILIES = ("ouro", "nanbeige", "huginn")
SIZES = {
    "vocab_size": 1024,
    "hidden_size": 256,
    "intermediate_size": 704,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


def looped(family: str, depth: int) -> jp.Model:
    return random_model(resized({"model_type": family}, depth, **SIZES))


def speed_ups() -> Iterator[list[str]]:
    for shape in ((256, 32, 8), (24, 32, 4), (4, 32, 16), (4, 1, 16)):
        batch = group(SIZES["vocab_size"], *shape)
        cells = []
        for model in (looped(family, depth=4) for family in FAMILIES):
            results: dict[str, object] = {}
            contenders = {"shared": functools.partial(shared, model, *batch), "dense": dense(model, *batch)}
            seconds = median_seconds(contenders, max(2, min(40, 4000 // batch[0].size)), results)
            assert_close(results["shared"], results["dense"], 2e-5)
            cells.append(f"{seconds['dense'] / seconds['shared']:.2f} ({1000 * seconds['shared']:.0f} ms)")
        yield ["{}, {} of {}".format(*shape), *cells]


def by_depth() -> Iterator[list[str]]:
    tokens, cotangent = group(SIZES["vocab_size"], 256, 32, 8)
    for family in FAMILIES:
        scratch = []
        seconds = []
        for depth in (4, 32):
            model = looped(family, depth)
            started = time.perf_counter()
            compiled = jax.jit(lambda model: shared(model, tokens, cotangent)).lower(model).compile()
            seconds.append(time.perf_counter() - started)
            scratch.append(compiled.memory_analysis().temp_size_in_bytes / 1e6)
        # 28 more loops over the layers, each with keys, values and an input for 512 slots.
        needed = 28 * SIZES["num_hidden_layers"] * 3 * SIZES["hidden_size"] * 512 * 4 / 1e6
        yield [family, *(f"{x:.1f}" for x in (*scratch, scratch[1] - scratch[0], needed, *seconds))]


if __name__ == "__main__":
    print_table(["Prompt, completions", *FAMILIES], speed_ups())
    header = ["Family", "MB, 4 loops", "MB, 32", "Added", "Caches and inputs", "Compile, s, 4", "Compile, s, 32"]
    print_table(header, by_depth())
