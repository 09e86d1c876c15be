"""Read a run's logs, and fill the page's template with them."""

import json
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from jaxprefix.checkpoints import RunFolder
from jaxprefix.data import Tokenizer
from jaxprefix.errors import InputError
from jaxprefix.rollouts.trajectories import TRAJECTORIES, Episode, grouped
from jaxprefix.text import printable, read_text, user_path
from jaxprefix.viewing.curves import curves_of
from jaxprefix.viewing.trees import Branch, tree_of

__all__ = ["write_page"]

_MAX_STEPS = 8
_MAX_PREDICTIONS = 100
_MAX_CONFIG_BYTES = 2**26


class Excerpt(NamedTuple):
    """The lines of a log from a few of its steps, each with its place, and the number of steps that the log has."""

    by_step: dict[int, list[tuple[str, dict[str, Any]]]]
    num_steps: int


class Group(NamedTuple):
    name: int | str
    size: int
    mean_reward: float | None
    tree: Branch


def write_page(folder: Path, output: Path | None = None, steps: Sequence[int] = ()) -> Path:
    """Write a page that holds all that it shows, and no script, and return its path. The run may still be training.

    Args:
        folder: A run folder.
        output: The file to write. By default it is `view.html` in the run folder.
        steps: The steps whose episodes or sample completions are shown. By default, a few that are evenly spread.
    """
    run = RunFolder(user_path(folder))
    if not run.is_ours():
        raise InputError(f"{folder} is not a run folder. Give the output_dir of a run.")
    episodes = _excerpt(run.path / TRAJECTORIES, steps)
    samples = episodes if episodes.num_steps else _excerpt(run.path / "completions.jsonl", steps)
    missing = sorted(set(steps) - set(samples.by_step))
    if missing:
        raise InputError(f"{run.path} logged no episode or completion at step {missing[0]}.")
    predictions = [line for _, line in _lines(run.path / "predictions.jsonl")]

    page = _template().render(
        name=run.path.resolve().name,
        curves=curves_of(line for _, line in _stepped_lines(run.path / "metrics.jsonl")),
        groups=_groups(episodes, run),
        samples=samples,
        predictions=predictions[:_MAX_PREDICTIONS],
        num_predictions=len(predictions),
        config=read_text(run.path / "config.yaml", _MAX_CONFIG_BYTES),
    )
    file = user_path(output) if output else run.path / "view.html"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(page, encoding="utf-8")
    return file


def _lines(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """The place and the object of each line of a log, if it exists. A last line that is unfinished is left out."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, text in enumerate(file, start=1):
            try:
                line = json.loads(text)
            except ValueError:
                if not text.strip() or not text.endswith(b"\n"):
                    continue
                line = None
            if not isinstance(line, dict):
                raise InputError(f"{path}:{number}: expected a JSON object on each line.")
            yield f"{path}:{number}", line


def _stepped_lines(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    for place, line in _lines(path):
        if not isinstance(line.get("step"), int):
            raise InputError(f"{place}: the line has no step.")
        yield place, line


def _excerpt(path: Path, steps: Sequence[int]) -> Excerpt:
    """The log is read twice, so that only the lines that are shown are held in memory."""
    logged = sorted({line["step"] for _, line in _stepped_lines(path)})
    evenly_spread = np.linspace(len(logged) - 1, 0, min(len(logged), _MAX_STEPS)).round().astype(int)
    wanted = set(steps) or {logged[index] for index in evenly_spread}
    by_step: dict[int, list[tuple[str, dict[str, Any]]]] = {step: [] for step in logged if step in wanted}
    for place, line in _stepped_lines(path):
        if line["step"] in by_step:
            by_step[line["step"]].append((place, line))
    return Excerpt(by_step, len(logged))


def _groups(excerpt: Excerpt, run: RunFolder) -> dict[int, list[Group]]:
    if not excerpt.by_step:
        return {}
    tokenizer = Tokenizer.load(run.model_files)
    groups: dict[int, list[Group]] = {}
    for step, lines in excerpt.by_step.items():
        episodes = [Episode.from_json(line, place) for place, line in lines]
        groups[step] = []
        for numbers in grouped(episodes):
            members = [episodes[number] for number in numbers]
            rewards = [episode.reward for episode in members if episode.reward is not None]
            mean_reward = statistics.fmean(rewards) if rewards else None
            groups[step].append(Group(members[0].group, len(members), mean_reward, tree_of(members, tokenizer)))
    return groups


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxprefix.viewing", "."),
        autoescape=True,
        finalize=_visible,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["cell"] = _cell
    return environment.get_template("page.html.jinja")


def _visible(value: Any) -> Any:
    """Spell out the control codes in all that the page prints, so that none can hide or reorder the text near it."""
    if hasattr(value, "__html__"):  # This is the output of a macro, whose own values have passed through here.
        return value
    return "\t".join(printable(part) for part in str(value).split("\t"))


def _cell(value: Any) -> str:
    """A logged value as text. A number keeps four digits, unless it is whole."""
    if isinstance(value, float):
        is_a_count = value.is_integer() and abs(value) < 1e12
        return f"{int(value):,}" if is_a_count else f"{value:.4g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
