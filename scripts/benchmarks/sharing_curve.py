"""The gradient's speed-up over the dense path, against the share of tokens that sharing saves."""

import argparse
import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from gradients import assert_close, dense, group, shared
from matplotlib.figure import Figure
from shapes import SMOLLM2_135M, random_model
from timing import RACE, print_table, race, rounds

ROWS = 8
LENGTH = 256
SCORED = 8
FIFTH = SMOLLM2_135M | {"num_hidden_layers": 6, "vocab_size": 9830}  # The same proportions, sooner.


def measure(points: list[tuple[float, float]]) -> Iterator[list[str]]:
    model = random_model(FIFTH)
    results = {}
    for prompt in (0, 74, 147, 184, 220, 248):
        tokens, cotangent = group(model.module.arch.vocab_size, prompt, ROWS, LENGTH - prompt)
        cotangent[:, :-SCORED] = 0
        saved = (ROWS - 1) * prompt / (ROWS * (LENGTH - 1))
        ours = functools.partial(shared, model, tokens, cotangent)
        seconds = rounds({"ours": ours, "dense": dense(model, tokens, cotangent)}, 3, results)
        assert_close(results["ours"], results["dense"], 2e-5)
        points.append((saved, np.median(seconds["dense"]) / np.median(seconds["ours"])))
        yield race(f"{prompt} of {LENGTH} tokens in common, {saved:.0%} saved", "Dense", *seconds.values())


def plot(points: list[tuple[float, float]], path: Path) -> None:
    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.subplots()
    saved, speed_ups = np.transpose(points)
    shares = np.linspace(0, saved.max())
    axes.plot(100 * shares, 1 / (1 - shares), "--", color="0.55", label="Ratio of tokens")
    axes.plot(100 * saved, speed_ups, "o-", label="Measured")
    axes.set(xlabel="Tokens saved, %", ylabel="Speed-up of the gradient over dense", ylim=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="0.9")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=120)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path)
    picture = parser.parse_args().picture
    points = []
    print_table(RACE, measure(points))
    plot(points, picture)
