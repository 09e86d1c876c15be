"""Learning curves with and without branching, against the tokens that are run.

The runs are those of the guess_number recipe on a smaller game, which is learned sooner.
"""

import argparse
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from timing import print_table

import jaxprefix as jp
from jaxprefix.rollouts.games import GuessNumber

# Both shapes have 8 episodes in a group, and both scale their advantages as the recipe does.
SHAPES = {"Chains": None, "branching: [4, 2]": [4, 2]}
SEEDS = (0, 1, 2)
BINS = 12
KEYS = {"scale_rewards": "group", "learning_rate": 2e-3, "entropy_coef": 0.02, "max_steps": 10**6, "eval_steps": None}


class Curve(NamedTuple):
    """For each step of a run, the tokens that it ran and the share of its games that were won."""

    tokens: list[int]
    wins: list[float]

    def binned(self, budget: int) -> np.ndarray:
        """The mean share of wins in each of `BINS` equal parts of the first `budget` tokens."""
        parts = np.cumsum(self.tokens) * BINS // budget
        return np.array([np.mean(np.array(self.wins)[parts == part]) for part in range(BINS)])


def small_game() -> GuessNumber:
    """A player who ignores the hints wins at most 3 games in 5."""
    return GuessNumber(digits=5, tries=3)


def train(branching: list[int] | None, seed: int, budget: int) -> Curve:
    curve = Curve([], [])

    def record(step: int, metrics: dict[str, float]) -> bool:
        if "reward" in metrics:
            curve.tokens.append(int(metrics["rollout/tokens_run"]))
            curve.wins.append(metrics["reward"])
        return sum(curve.tokens) >= budget

    keys = KEYS | {"environment": small_game, "branching": branching, "seed": seed}
    with tempfile.TemporaryDirectory() as folder:
        jp.train("guess_number", output_dir=folder, callbacks=[record], **keys)
    return curve


def report(curves: dict[str, list[Curve]], budget: int, picture: Path) -> None:
    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.subplots()
    thousands = (np.arange(BINS) + 0.5) * budget / BINS / 1000
    rows = []
    for number, (name, runs) in enumerate(curves.items()):
        wins = np.array([curve.binned(budget) for curve in runs])
        axes.plot(thousands, wins.T, color=f"C{number}", linewidth=0.8, alpha=0.45)
        axes.plot(thousands, wins.mean(axis=0), color=f"C{number}", linewidth=2.2, label=name)
        steps = [np.searchsorted(np.cumsum(curve.tokens), budget) + 1 for curve in runs]
        rows.append([name, ", ".join(map(str, steps)), ", ".join(f"{share:.2f}" for share in wins[:, -1])])
    axes.set(xlabel="Tokens run, thousands", ylabel="Games won while sampling", ylim=(0, 1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="0.9")
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(picture, dpi=120)
    print_table(["Shape", "Steps, by seed", "Games won at the end, by seed"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--tokens", type=int, default=25_000, help="Each run stops when it has run this many.")
    arguments = parser.parse_args()
    curves = {name: [train(shape, seed, arguments.tokens) for seed in SEEDS] for name, shape in SHAPES.items()}
    report(curves, arguments.tokens, arguments.picture)
