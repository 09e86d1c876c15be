"""The config keys that say where a language task's rows are, and how they become prompts."""

from typing import Any

import jinja2
import pydantic

from jaxprefix.data.prompts import template_columns
from jaxprefix.data.sources import Source, as_source, as_stored
from jaxprefix.settings import Section, Several

__all__ = ["DataConfig"]


class DataConfig(Section):
    train: Any
    """The training rows: a JSONL, JSON, CSV, TSV or Parquet file, a folder or glob of them, a hub id, a `generated:`
    task, or a list of these. In Python, also any sequence of rows, a `Dataset` or a data frame."""
    eval: Any = None
    """The evaluation rows, in any of the forms that `data.train` takes."""
    hold_out: pydantic.NonNegativeInt = 0
    """The number of rows at the end of `data.train` that are evaluated and not trained on, if `data.eval` is unset."""
    max_eval_rows: pydantic.PositiveInt | None = None
    """The most rows to evaluate, counted from the first evaluation row. By default, all of them are evaluated."""
    origin: str | None = None
    """Where to get the data files, such as a URL. The error message for a missing file shows this text."""
    keep: dict[str, Several[str]] = pydantic.Field(default={})
    """A mapping from columns to lists of values. A row is used only if each of those columns has a listed value."""
    prompt: str | None = None
    """A Jinja template that makes the prompt from a row's columns. By default, the `prompt` column is used."""
    answer: str | None = None
    """A Jinja template that makes the `answer` column, which few-shot examples show and the built-in rewards check."""
    instruction: str | None = None
    """Text that goes before every prompt and its few-shot examples. In a chat, this text is the system message."""
    chat: bool = False
    """Whether to make each text prompt a user message and apply the tokenizer's chat template."""
    few_shot: pydantic.NonNegativeInt = 0
    """How many of the first training rows are shown with their answers before every prompt, and not trained on."""
    few_shot_per: str | None = None
    """The name of a column. If it is set, `data.few_shot` rows are shown for each of the column's values, in turns."""
    separator: str = "\n\n"
    """The text that follows the instruction and each few-shot example in a text prompt."""
    target_delimiter: str = " "
    """The text between a text prompt and a few-shot answer or a candidate. It is omitted if a space separates them."""

    @pydantic.field_validator("train", "eval")
    @classmethod
    def _is_a_source(cls, given: Any, field: pydantic.ValidationInfo) -> Source | None:
        if given is None and field.field_name == "eval":
            return None
        return as_source(given)

    @pydantic.field_serializer("train", "eval")
    def _store_the_source(self, source: Source | None) -> str | list[str] | None:
        return None if source is None else as_stored(source)

    @pydantic.field_validator("prompt", "answer")
    @classmethod
    def _names_a_column(cls, template: str | None) -> str | None:
        if template is None:
            return None
        try:
            columns = template_columns(template)
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(f"the template is not valid Jinja: {error.message}.") from None
        if not columns:
            raise ValueError("the template uses no column. Write one in double braces, as in {{ question }}.")
        return template
