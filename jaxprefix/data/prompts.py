"""Turn rows into prompts: filter them, fill a template, and put few-shot examples in front."""

import collections
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import jinja2.meta
import jinja2.sandbox
import pydantic

from jaxprefix.data.files import Row, read_rows
from jaxprefix.data.generated import SCHEME, generated_rows
from jaxprefix.errors import InputError
from jaxprefix.settings import Section, Several

__all__ = ["DataConfig", "Example", "Prompt", "checked_prompt", "load_examples"]

Prompt = str | list[dict[str, Any]]

_JINJA = jinja2.sandbox.SandboxedEnvironment(undefined=jinja2.StrictUndefined, keep_trailing_newline=True)


class DataConfig(Section):
    train: str
    """The training rows: a JSONL, CSV or TSV file, or a `generated:` task."""
    eval: str | None = None
    """Held-out rows, likewise. Without them nothing is evaluated."""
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


def load_examples(config: DataConfig, needed: Collection[str] = ()) -> tuple[list[Example], list[Example]]:
    """Read the training and evaluation examples, each of which must end up with the `needed` columns."""
    needed = {*needed, *(["answer"] if config.few_shot else [])}
    for column, template in (("prompt", config.prompt), ("answer", config.answer)):
        needed -= {column} if template else set()
    needed |= _columns_of(config.prompt or "{{ prompt }}") | _columns_of(config.answer or "") | set(config.keep)
    shots, train = _split_shots(_load(config, "train", needed | ({config.few_shot_per or ""} - {""})), config)
    held_out = _load(config, "eval", needed)[: config.max_eval_rows] if config.eval else []
    return [_with_context(e, shots, config) for e in train], [_with_context(e, shots, config) for e in held_out]


def checked_prompt(prompt: object, place: str) -> Prompt:
    """Accept text, a number as its text, or a list of messages."""
    if isinstance(prompt, str | int | float) and prompt != "":
        return str(prompt)
    if (
        isinstance(prompt, list)
        and prompt
        and all(isinstance(m, dict) and {"role", "content"} <= set(m) for m in prompt)
    ):
        return prompt
    raise InputError(
        f"{place}: a prompt must be text, or a list of messages with role and content; got {prompt!r:.80}."
    )


def _columns_of(template: str) -> set[str]:
    return jinja2.meta.find_undeclared_variables(_JINJA.parse(template))


def _load(config: DataConfig, split: str, needed: set[str]) -> list[Example]:
    path = getattr(config, split)
    if path.startswith(SCHEME):
        rows = generated_rows(path)
        for column in needed - set(rows[0].columns):
            raise InputError(f"{path} has no column {column!r}.")
    elif Path(path).expanduser().exists():
        rows = read_rows(path, needed)
    else:
        origin = f" Get it from {config.origin}, and set data.{split} to its path." if config.origin else ""
        raise InputError(f"data.{split}: there is no file {path}.{origin}")
    rows = [row for row in rows if all(str(row.columns[name]) in kept for name, kept in config.keep.items())]
    if not rows:
        raise InputError(f"{path}: no row is left after data.keep.")
    templates = {name: _JINJA.from_string(text) for name in ("prompt", "answer") if (text := getattr(config, name))}
    return [_fill(row, templates) for row in rows]


def _fill(row: Row, templates: dict[str, jinja2.Template]) -> Example:
    columns = dict(row.columns)
    for name, template in templates.items():
        try:
            # A null is left undefined, so that a template can test for it but never prints it as "None".
            columns[name] = template.render({key: value for key, value in row.columns.items() if value is not None})
        except (jinja2.TemplateError, ArithmeticError, TypeError, ValueError) as error:
            raise InputError(f"{row.place}: the template data.{name} failed: {error}.") from None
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
        raise InputError(f"{config.train}: data.few_shot={config.few_shot} leaves no row to train on.")
    return [example for turn, example in sorted(turns, key=lambda pair: pair[0]) if turn < config.few_shot], rest


def _with_context(example: Example, shots: list[Example], config: DataConfig) -> Example:
    instruction = [config.instruction] if config.instruction else []
    if not config.chat and all(isinstance(e.prompt, str) for e in (*shots, example)):
        solved = [f"{s.prompt}{'' if str(s.prompt)[-1].isspace() else ' '}{s.columns['answer']}" for s in shots]
        return example._replace(prompt=config.separator.join([*instruction, *solved, str(example.prompt)]))

    def messages(prompt: Prompt) -> list[dict[str, Any]]:
        return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt

    own = messages(example.prompt)
    system = [m for m in own[:1] if m["role"] == "system"]
    chat = [{"role": "system", "content": text} for text in instruction] + system
    for shot in shots:
        chat += [m for m in messages(shot.prompt) if m["role"] != "system"]
        chat.append({"role": "assistant", "content": str(shot.columns["answer"])})
    return example._replace(prompt=chat + own[len(system) :])
