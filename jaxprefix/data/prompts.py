"""Turn rows into prompts: filter them, fill a template, and put few-shot examples in front."""

import collections
import json
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import jinja2.meta
import jinja2.sandbox
import pydantic

from jaxprefix.data.files import Row, check_exists, read_rows, rows_of, table_records
from jaxprefix.data.generated import SCHEME, generated_rows
from jaxprefix.errors import InputError
from jaxprefix.settings import Section, Several

__all__ = ["DataConfig", "Example", "Prompt", "as_messages", "checked_prompt", "delimited", "load_examples"]

Prompt = str | list[dict[str, Any]]
Reshape = Callable[[str, dict[str, Any]], dict[str, Any]]

_JINJA = jinja2.sandbox.SandboxedEnvironment(undefined=jinja2.StrictUndefined, keep_trailing_newline=True)


class DataConfig(Section):
    train: Any
    """A JSONL, JSON, CSV, TSV or Parquet file, a `generated:` task or, in Python, a list of dicts or a `Dataset`."""
    eval: Any = None
    """Held-out rows, likewise."""
    hold_out: pydantic.NonNegativeInt = 0
    """Without `data.eval`, evaluate on this many of the last training rows, and do not train on them."""
    max_eval_rows: pydantic.PositiveInt | None = None
    """Evaluate only this many of them, from the top."""
    origin: str | None = None
    """Where to get the files; shown when one is missing."""
    keep: dict[str, Several[str]] = pydantic.Field(default={})
    """For each column named here, keep only the rows that have one of the listed values."""
    prompt: str | None = None
    """A Jinja template over the columns. By default the `prompt` column is used: text, or a list of messages."""
    answer: str | None = None
    """A Jinja template for the `answer` column, which few-shot examples show and the shipped rewards compare with."""
    instruction: str | None = None
    """Text before every prompt and its few-shot examples; in a chat, the system message."""
    chat: bool = False
    """Make each text prompt a user message, and apply the tokenizer's chat template."""
    few_shot: pydantic.NonNegativeInt = 0
    """Show this many of the first training rows, with their answers, before every prompt. They are not trained on."""
    few_shot_per: str | None = None
    """A column: show `few_shot` rows for each of its values, the values taking turns."""
    separator: str = "\n\n"
    """What follows the instruction and each few-shot example in a text prompt."""
    target_delimiter: str = " "
    """What goes between a text prompt and a few-shot answer or a candidate, unless there is a space already."""

    @pydantic.field_validator("train", "eval")
    @classmethod
    def _is_a_file_or_rows(cls, source: Any, field: pydantic.ValidationInfo) -> Any:
        if isinstance(source, str | Path):
            return str(source)
        if isinstance(source, Iterable) and not isinstance(source, Mapping):
            return table_records(source) if hasattr(source, "features") else list(source)
        if source is None and field.field_name == "eval":
            return None
        raise ValueError(f"expected a file's path or a list of rows, got {source!r:.80}.")

    @pydantic.field_serializer("train", "eval")
    def _count_rows(self, source: Any) -> str | None:
        return f"<passed in Python: {len(source)} rows>" if isinstance(source, list) else source

    @pydantic.field_validator("prompt", "answer")
    @classmethod
    def _names_a_column(cls, template: str | None) -> str | None:
        try:
            if template is not None and not _columns_of(template):
                raise ValueError("the template uses no column. Write one in double braces, as in {{ question }}.")
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(f"the template is not valid Jinja: {error.message}.") from None
        return template


class Example(NamedTuple):
    """A whole prompt, with the columns and place of the row that it came from."""

    place: str
    prompt: Prompt
    columns: dict[str, Any]

    def template_options(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """The chat template's options: `defaults`, then the row's own and its tools, as TRL reads them."""
        try:
            tools, own = (
                json.loads(value) if value and isinstance(value, str) and not isinstance(self.prompt, str) else value
                for value in map(self.columns.get, ("tools", "chat_template_kwargs"))
            )
        except json.JSONDecodeError as error:
            raise InputError(f"{self.place}: tools and chat_template_kwargs must be JSON: {error.msg}.") from None
        return {**defaults, **(own if isinstance(own, dict) else {}), **({"tools": tools} if tools else {})}


def load_examples(
    config: DataConfig, needed: Collection[str] = (), optional: Collection[str] = (), reshape: Reshape | None = None
) -> tuple[list[Example], list[Example]]:
    """Read the training and evaluation examples, each of which must end up with the `needed` columns.

    Args:
        reshape: Finds the prompt among a row's `optional` columns, for a task whose rows need no `prompt` column.
    """
    needed = {*needed, *(["answer"] if config.few_shot else []), *([] if reshape else ["prompt"])}
    templates = {name: text for name in ("prompt", "answer") if (text := getattr(config, name))}
    needed = (needed - templates.keys()).union(config.keep, *map(_columns_of, templates.values()))
    compiled = {name: _JINJA.from_string(text) for name, text in templates.items()}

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


def checked_prompt(prompt: object, place: str, name: str = "a prompt") -> Prompt:
    """Accept text, a number as its text, or a list of messages, from which the nulls that tables add are dropped."""
    if isinstance(prompt, str | int | float) and prompt != "":
        return str(prompt)
    if isinstance(prompt, list) and prompt and all(isinstance(message, dict) for message in prompt):
        messages = [{key: value for key, value in message.items() if value is not None} for message in prompt]
        if all("role" in message and message.keys() & {"content", "tool_calls"} for message in messages):
            return [
                m if isinstance(m.get("content"), list) else m | {"content": str(m.get("content", ""))}
                for m in messages
            ]
    raise InputError(f"{place}: {name} must be text, or a list of messages with role and content; got {prompt!r:.80}.")


def as_messages(text: Prompt, role: str) -> list[dict[str, Any]]:
    return [{"role": role, "content": text}] if isinstance(text, str) else text


def delimited(prompt: Prompt, answer: str, delimiter: str) -> str:
    """An answer as it follows `prompt`: after `delimiter`, if the prompt is text and no space parts them."""
    return answer if not isinstance(prompt, str) or prompt[-1].isspace() or answer[:1].isspace() else delimiter + answer


def _columns_of(template: str) -> set[str]:
    return jinja2.meta.find_undeclared_variables(_JINJA.parse(template))


def _rows(config: DataConfig, split: str, needed: set[str], optional: Collection[str]) -> list[Row]:
    source = getattr(config, split)
    if isinstance(source, list):
        rows = rows_of(f"data.{split}", source, needed, optional)
    elif source.startswith(SCHEME):
        rows = rows_of(source, generated_rows(source), needed)
    else:
        rows = read_rows(check_exists(source, f"data.{split}", config.origin), needed, optional)
    rows = [row for row in rows if all(str(row.columns[name]) in kept for name, kept in config.keep.items())]
    if not rows:
        raise InputError(f"data.{split}: no row is left after data.keep.")
    return rows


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
    return str(answer[0] if isinstance(answer, list) and answer else answer)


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
