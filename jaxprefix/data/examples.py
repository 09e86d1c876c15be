"""Turn rows into examples: filter them, fill the templates, and put few-shot examples in front."""

import collections
import json
import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jinja2

from jaxprefix.data.columns import Row, spellings
from jaxprefix.data.config import DataConfig
from jaxprefix.data.messages import as_text, content_text
from jaxprefix.data.prompts import TEMPLATES, Prompt, as_messages, checked_prompt, delimited, template_columns
from jaxprefix.data.sources import read_source
from jaxprefix.errors import InputError
from jaxprefix.settings import suggest

__all__ = ["Example", "load_examples", "warn_of_unused_columns"]

logger = logging.getLogger(__name__)

# Takes a row's place and columns, and returns columns that include a `prompt`.
Reshape = Callable[[str, dict[str, Any]], dict[str, Any]]

_PROMPT_COLUMNS = {
    "system": "make it the first message, or use it in data.prompt",
    "functions": "give it as tools",
}


class Example(NamedTuple):
    """One row of a data set, with its prompt ready to be tokenized.

    Attributes:
        place: Where the row came from, such as a file and line. Error messages about the row begin with this text.
        prompt: Text or a list of chat messages, including any instruction and few-shot examples.
        columns: The row's other columns, by name.

    Example:
        >>> example = jp.Example("sums.jsonl:1", "2 + 3 =", {"answer": "5"})
        >>> example.prompt, example.columns["answer"]
        ('2 + 3 =', '5')
    """

    place: str
    prompt: Prompt
    columns: dict[str, Any]

    def template_options(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """Return the chat template's options for this row.

        As in TRL, the row's columns `chat_template_kwargs` and `tools` override `defaults`.
        """
        tools = self._chat_column("tools")
        row_options = self._chat_column("chat_template_kwargs")
        options = dict(defaults)
        if isinstance(row_options, dict):
            options.update(row_options)
        elif row_options and not isinstance(self.prompt, str):
            raise InputError(f"{self.place}: chat_template_kwargs must be an object; got {as_text(row_options):.80}.")
        if tools:
            options["tools"] = tools
        return options

    def _chat_column(self, name: str) -> Any:
        """Return a column's value. If the prompt is a chat, a value that is text is parsed as JSON."""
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
    """Read the training examples and the evaluation examples.

    Args:
        config: The `data` section of a run's config.
        needed: The columns that every example must have, either from its row or from a template.
        optional: Further columns that are found however their names are typed.
        reshape: Finds the prompt among a row's `optional` columns, for a task whose rows need no `prompt` column.
    """
    sources = {"prompt": config.prompt, "answer": config.answer}
    template_texts = {name: text for name, text in sources.items() if text}
    columns = _columns_to_read(config, needed, template_texts, needs_prompt=reshape is None)
    templates = {name: TEMPLATES.from_string(text) for name, text in template_texts.items()}

    def load(split: str, required: set[str]) -> list[Example]:
        rows = _read_split(config, split, required, optional)
        return [_to_example(row, templates, reshape) for row in rows]

    train_columns = set(columns)
    if config.few_shot_per:
        train_columns.add(config.few_shot_per)
    train = load("train", train_columns)

    if config.eval is not None:
        held_out = load("eval", columns)
    else:
        num_train = len(train) - config.hold_out
        if num_train <= 0:
            raise InputError(f"data.hold_out={config.hold_out} leaves none of the {len(train)} rows to train on.")
        held_out = train[num_train:]
        train = train[:num_train]

    shots, train = _split_shots(train, config)
    train = [_with_context(example, shots, config) for example in train]
    held_out = [_with_context(example, shots, config) for example in held_out[: config.max_eval_rows]]
    warn_of_unused_columns([*train, *held_out], used=columns)
    return train, held_out


def warn_of_unused_columns(examples: Sequence[Example], used: Collection[str] = ()) -> None:
    """Warn of the first example whose `system` or `functions` column the model will not see, unless that is `used`.

    Other services' formats put a part of the prompt there. It is no error, since the column may be meant for a reward.
    """
    for name, remedy in _PROMPT_COLUMNS.items():
        unused = (example.place for example in examples if name not in used and _lacks_column(example, name))
        place = next(unused, None)
        if place:
            logger.warning("%s: the column %s is not a part of the prompt. If it should be, %s.", place, name, remedy)


def _lacks_column(example: Example, name: str) -> bool:
    value = example.columns.get(name)
    if not value:
        return False
    if name == "functions":
        return not isinstance(example.prompt, str) and not example.columns.get("tools")
    if isinstance(example.prompt, str):
        return as_text(value).strip() not in example.prompt
    return example.prompt[0]["role"] not in ("system", "developer")


def _columns_to_read(
    config: DataConfig, needed: Collection[str], templates: Mapping[str, str], *, needs_prompt: bool
) -> set[str]:
    """Return the columns that a row must have before the templates are filled."""
    columns = set(needed)
    if config.few_shot:
        columns.add("answer")
    if needs_prompt:
        columns.add("prompt")
    # A column that a template makes need not be in the row, unless a template or the filter also reads it.
    columns -= templates.keys()
    columns.update(config.keep)
    for template in templates.values():
        columns.update(template_columns(template))
    return columns


def _read_split(config: DataConfig, split: str, needed: set[str], optional: Collection[str]) -> list[Row]:
    """Read the rows of "train" or "eval" that pass the filter `data.keep`."""
    rows = read_source(getattr(config, split), f"data.{split}", needed, optional, config.origin)
    for name, values in config.keep.items():
        if split == "train":
            _warn_of_absent_values(name, values, rows)
        wanted = _all_spellings(values)
        rows = [row for row in rows if spellings(row.columns[name]) & wanted]
    if not rows:
        raise InputError(f"data.{split}: no row is left after data.keep.")
    return rows


def _all_spellings(values: Iterable[object]) -> set[str]:
    return {spelling for value in values for spelling in spellings(value)}


def _warn_of_absent_values(name: str, values: Collection[str], rows: list[Row]) -> None:
    """Warn of each value of `data.keep` that no row has, since a mistyped value would silently drop its rows."""
    present = _all_spellings(row.columns[name] for row in rows)
    for value in values:
        if not spellings(value) & present:
            logger.warning("data.keep: no training row has the %s %r.%s", name, value, suggest(value, sorted(present)))


def _to_example(row: Row, templates: dict[str, jinja2.Template], reshape: Reshape | None) -> Example:
    columns = dict(row.columns)
    for name, template in templates.items():
        # A null is left undefined, so that a template can test for it but never prints it as "None".
        variables = {key: value for key, value in row.columns.items() if value is not None}
        try:
            columns[name] = template.render(variables)
        except (jinja2.TemplateError, ArithmeticError, TypeError, ValueError) as error:
            raise InputError(f"{row.place}: the template data.{name} failed: {error}.") from None
    if reshape is not None:
        columns = reshape(row.place, columns)
    prompt = checked_prompt(columns.pop("prompt"), row.place)
    return Example(row.place, prompt, columns)


def _split_shots(examples: list[Example], config: DataConfig) -> tuple[list[Example], list[Example]]:
    """Split the examples into the few-shot examples, in the order in which they are shown, and the rest."""
    # Round n holds the n-th example of each value of the column `few_shot_per`, so that the values take turns.
    rounds: dict[int, list[Example]] = collections.defaultdict(list)
    seen: collections.Counter[str] = collections.Counter()
    rest = []
    for example in examples:
        value = str(example.columns[config.few_shot_per]) if config.few_shot_per else ""
        if seen[value] < config.few_shot:
            rounds[seen[value]].append(example)
        else:
            rest.append(example)
        seen[value] += 1
    if not rest:
        raise InputError(f"data.few_shot={config.few_shot} leaves no row to train on.")
    shots = [example for number in sorted(rounds) for example in rounds[number]]
    return shots, rest


def _shown_answer(shot: Example) -> str:
    """Return the answer that a few-shot example shows. If several answers are accepted, it shows the first."""
    answer = shot.columns["answer"]
    if answer in (None, "", []):
        raise InputError(f"{shot.place}: data.few_shot shows this row, but it has no answer.")
    return as_text(answer[0] if isinstance(answer, list) else answer)


def _with_context(example: Example, shots: list[Example], config: DataConfig) -> Example:
    """Put the instruction and the few-shot examples in front of an example's prompt."""
    is_all_text = all(isinstance(each.prompt, str) for each in (*shots, example))
    if is_all_text and not config.chat:
        return example._replace(prompt=_text_with_context(example, shots, config))
    return example._replace(prompt=_chat_with_context(example, shots, config))


def _text_with_context(example: Example, shots: list[Example], config: DataConfig) -> str:
    parts = [config.instruction] if config.instruction else []
    for shot in shots:
        answer = delimited(shot.prompt, _shown_answer(shot), config.target_delimiter)
        parts.append(f"{shot.prompt}{answer}")
    parts.append(str(example.prompt))
    return config.separator.join(parts)


def _chat_with_context(example: Example, shots: list[Example], config: DataConfig) -> list[dict[str, Any]]:
    messages = as_messages(example.prompt, "user")
    # The row's own system message stays in front of the few-shot turns, and the instruction is merged into it.
    num_system = 1 if messages[0]["role"] == "system" else 0
    context = messages[:num_system]
    if config.instruction:
        texts = [config.instruction] + [content_text(message["content"], example.place) for message in context]
        context = as_messages(config.separator.join(texts), "system")
    for shot in shots:
        context += [message for message in as_messages(shot.prompt, "user") if message["role"] != "system"]
        context.append({"role": "assistant", "content": _shown_answer(shot)})
    return context + messages[num_system:]
