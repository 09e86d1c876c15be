"""Turn rows into examples: filter them, fill the templates, and put few-shot examples in front."""

import collections
import json
import logging
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jinja2

from jaxprefix.data.columns import Row, spellings
from jaxprefix.data.config import DataConfig
from jaxprefix.data.files import check_exists, read_rows, rows_of
from jaxprefix.data.generated import SCHEME, generated_rows
from jaxprefix.data.prompts import TEMPLATES, Prompt, as_messages, checked_prompt, delimited, template_columns
from jaxprefix.errors import InputError
from jaxprefix.settings import suggest

__all__ = ["Example", "load_examples"]

logger = logging.getLogger(__name__)

Reshape = Callable[[str, dict[str, Any]], dict[str, Any]]


class Example(NamedTuple):
    """A whole prompt, with the columns and place of the row that it came from."""

    place: str
    prompt: Prompt
    columns: dict[str, Any]

    def template_options(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """The chat template's options: `defaults`, then the row's own and its tools, as TRL reads them."""
        tools, own = self._chat_column("tools"), self._chat_column("chat_template_kwargs")
        return {**defaults, **(own if isinstance(own, dict) else {}), **({"tools": tools} if tools else {})}

    def _chat_column(self, name: str) -> Any:
        """A column's value, which for a chat may be written as JSON text."""
        value = self.columns.get(name)
        if isinstance(self.prompt, str) or not value or not isinstance(value, str):
            return value
        try:
            return json.loads(value)
        except json.JSONDecodeError as error:
            raise InputError(f"{self.place}: {name} must be JSON: {error.msg}.") from None


def load_examples(
    config: DataConfig, needed: Collection[str] = (), optional: Collection[str] = (), reshape: Reshape | None = None
) -> tuple[list[Example], list[Example]]:
    """Read the training and evaluation examples, each of which must end up with the `needed` columns.

    Args:
        reshape: Finds the prompt among a row's `optional` columns, for a task whose rows need no `prompt` column.
    """
    needed = {*needed, *(["answer"] if config.few_shot else []), *([] if reshape else ["prompt"])}
    templates = {name: text for name in ("prompt", "answer") if (text := getattr(config, name))}
    needed = (needed - templates.keys()).union(config.keep, *map(template_columns, templates.values()))
    compiled = {name: TEMPLATES.from_string(text) for name, text in templates.items()}

    def load(split: str, *more: str) -> list[Example]:
        return [_fill(row, compiled, reshape) for row in _rows(config, split, needed.union(more), optional)]

    train = load("train", *filter(None, [config.few_shot_per]))
    if config.eval is not None:
        held_out = load("eval")
    elif config.hold_out < len(train):
        train, held_out = train[: len(train) - config.hold_out], train[len(train) - config.hold_out :]
    else:
        raise InputError(f"data.hold_out={config.hold_out} leaves none of the {len(train)} rows to train on.")
    shots, train = _split_shots(train, config)
    held_out = held_out[: config.max_eval_rows]
    return [_with_context(e, shots, config) for e in train], [_with_context(e, shots, config) for e in held_out]


def _rows(config: DataConfig, split: str, needed: set[str], optional: Collection[str]) -> list[Row]:
    source = getattr(config, split)
    if isinstance(source, list):
        rows = rows_of(f"data.{split}", source, needed, optional)
    elif source.startswith(SCHEME):
        rows = rows_of(source, generated_rows(source), needed)
    else:
        rows = read_rows(check_exists(source, f"data.{split}", config.origin), needed, optional)
    for name, values in config.keep.items():
        if split == "train":
            _warn_of_unused(name, values, rows)
        wanted = set().union(*map(spellings, values))
        rows = [row for row in rows if spellings(row.columns[name]) & wanted]
    if not rows:
        raise InputError(f"data.{split}: no row is left after data.keep.")
    return rows


def _warn_of_unused(name: str, values: Collection[str], rows: list[Row]) -> None:
    """A mistyped value would lose its rows."""
    present = set().union(*(spellings(row.columns[name]) for row in rows))
    for value in values:
        if not spellings(value) & present:
            logger.warning("data.keep: no training row has the %s %r.%s", name, value, suggest(value, sorted(present)))


def _fill(row: Row, templates: dict[str, jinja2.Template], reshape: Reshape | None) -> Example:
    columns = dict(row.columns)
    for name, template in templates.items():
        try:
            # A null is left undefined, so that a template can test for it but never prints it as "None".
            columns[name] = template.render({key: value for key, value in row.columns.items() if value is not None})
        except (jinja2.TemplateError, ArithmeticError, TypeError, ValueError) as error:
            raise InputError(f"{row.place}: the template data.{name} failed: {error}.") from None
    columns = reshape(row.place, columns) if reshape else columns
    return Example(row.place, checked_prompt(columns.pop("prompt"), row.place), columns)


def _split_shots(examples: list[Example], config: DataConfig) -> tuple[list[Example], list[Example]]:
    seen: collections.Counter[str] = collections.Counter()
    turns = []
    for example in examples:
        value = str(example.columns[config.few_shot_per]) if config.few_shot_per else ""
        turns.append((seen[value], example))
        seen[value] += 1
    rest = [example for turn, example in turns if turn >= config.few_shot]
    if not rest:
        raise InputError(f"data.few_shot={config.few_shot} leaves no row to train on.")
    return [example for turn, example in sorted(turns, key=lambda pair: pair[0]) if turn < config.few_shot], rest


def _shown_answer(shot: Example) -> str:
    """Of several accepted answers, the first."""
    answer = shot.columns["answer"]
    if answer in (None, "", []):
        raise InputError(f"{shot.place}: data.few_shot shows this row, but it has no answer.")
    return str(answer[0] if isinstance(answer, list) else answer)


def _with_context(example: Example, shots: list[Example], config: DataConfig) -> Example:
    instruction = [config.instruction] if config.instruction else []
    if not config.chat and all(isinstance(e.prompt, str) for e in (*shots, example)):
        solved = [f"{s.prompt}{delimited(s.prompt, _shown_answer(s), config.target_delimiter)}" for s in shots]
        return example._replace(prompt=config.separator.join([*instruction, *solved, str(example.prompt)]))

    own = as_messages(example.prompt, "user")
    system = [m for m in own[:1] if m["role"] == "system"]
    joined = config.separator.join([*instruction, *(str(m["content"]) for m in system)])
    chat = as_messages(joined, "system") if instruction else list(system)
    for shot in shots:
        chat += [m for m in as_messages(shot.prompt, "user") if m["role"] != "system"]
        chat.append({"role": "assistant", "content": _shown_answer(shot)})
    return example._replace(prompt=chat + own[len(system) :])
