"""What a run shows on standard error: a progress bar with the time left, evaluations and samples."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich import progress
from rich.console import Console
from rich.table import Column, Table

from jaxprefix.text import printable

__all__ = ["Display"]

_SHOWN_METRICS = ("loss", "reward", "accuracy", "tokens_saved", "eval/reward", "eval/accuracy", "eval/loss", "eval/wer")
_PROMPT_CHARACTERS = 200  # Only the end of a longer prompt is shown.


class Display:
    """Draws a progress bar on a terminal. Without a terminal, it prints a line once in `every` steps."""

    def __init__(self, step: int, max_steps: int, every: int, *, quiet: bool = False) -> None:
        self._console = Console(stderr=True, quiet=quiet, highlight=False, markup=False, emoji=False)
        self._every = every
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=20),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("left  {task.description}", markup=False),
            console=self._console,
            speed_estimate_period=600,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("compiling", total=max_steps, completed=step)
        self._bar.start()

    def evaluating(self, done: int, total: int) -> None:
        self._bar.update(self._task, description=f"evaluating {done}/{total}")

    def step(self, step: int, metrics: Mapping[str, float]) -> None:
        """Show a finished step. A step that was evaluated always gets a line of its own."""
        summary = "  ".join(f"{name} {metrics[name]:.3f}" for name in _SHOWN_METRICS if name in metrics)
        self._bar.update(self._task, completed=step, description=summary)
        was_evaluated = any(name.startswith("eval/") for name in metrics)
        is_line_due = self._bar.disable and step % self._every == 0
        if summary and (was_evaluated or is_line_due):
            task = self._bar.tasks[0]
            left = f"  {task.time_remaining:.0f} s left" if task.time_remaining else ""
            self._console.print(f"step {step}/{task.total}  {summary}{left}", soft_wrap=True)

    def samples(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """Show the completions of one prompt, with their rewards and advantages."""
        table = Table(Column("completion", overflow="fold"), "reward", "advantage")
        for row in rows:
            table.add_row(printable(row["completion"]), f"{row['reward']:.3g}", f"{row['advantage']:.3g}")
        prompt = rows[0]["prompt"][-_PROMPT_CHARACTERS:]
        self._console.print(printable(prompt), table, sep="\n")

    def close(self) -> None:
        self._bar.stop()
