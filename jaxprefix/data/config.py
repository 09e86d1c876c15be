"""The config keys that say where a language task's rows are, and how they become prompts."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jinja2
import pydantic

from jaxprefix.data.files import table_records
from jaxprefix.data.prompts import template_columns
from jaxprefix.settings import Section, Several

__all__ = ["DataConfig"]


class DataConfig(Section):
    train: Any
    """The training rows: a JSONL, JSON, CSV, TSV or Parquet file, a `generated:` task, a list or a `Dataset`."""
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
    def _is_a_file_or_rows(cls, source: Any, field: pydantic.ValidationInfo) -> Any:
        if isinstance(source, str | Path):
            return str(source)
        if isinstance(source, Iterable) and not isinstance(source, Mapping):
            is_dataset = hasattr(source, "features")
            return table_records(source) if is_dataset else list(source)
        if source is None and field.field_name == "eval":
            return None
        raise ValueError(f"expected a file's path or a list of rows, got {source!r:.80}.")

    @pydantic.field_serializer("train", "eval")
    def _count_rows(self, source: Any) -> str | None:
        return f"<passed in Python: {len(source)} rows>" if isinstance(source, list) else source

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
