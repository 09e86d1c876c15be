"""Time and peak memory of gradients over a long prefix and over many leaves, each in a process of its own."""

import time
from collections.abc import Iterator

import jax
from gradients import group, shared
from shapes import SMOLLM2_135M, random_model
from timing import alone, device_bytes, print_table


def measure(prompt: int, completions: int, length: int, budget: int, warm_up: int) -> tuple[float, float]:
    """Seconds, and the GB at the peak beyond the weights. With `warm_up` completions, compiling is left out."""
    model = jax.block_until_ready(random_model(SMOLLM2_135M | {"max_position_embeddings": 16_384}))
    before = device_bytes()
    vocabulary = model.module.arch.vocab_size
    if warm_up:
        jax.block_until_ready(shared(model, *group(vocabulary, prompt, warm_up, length), token_budget=budget))
    started = time.perf_counter()
    jax.block_until_ready(shared(model, *group(vocabulary, prompt, completions, length), token_budget=budget))
    return time.perf_counter() - started, (device_bytes(peak=True) - before) / 1e9


def rows() -> Iterator[list[str]]:
    for shape in ((512, 24, 32, 512, 24), (512, 240, 32, 512, 24), (8192, 16, 64, 2048, 0)):
        yield [
            "Prompt {:,}, {} completions of {}".format(*shape),
            f"{shape[3]:,}",
            *map("{:.2f}".format, alone(measure, *shape)),
        ]


if __name__ == "__main__":
    print_table(["Gradient", "Token budget", "Seconds", "Peak beyond the weights, GB"], rows())
