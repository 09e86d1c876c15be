"""Turn data files into examples, token ids and batches."""

from jaxprefix.data.columns import Row
from jaxprefix.data.config import DataConfig
from jaxprefix.data.examples import Example, load_examples
from jaxprefix.data.files import read_choices, read_rows
from jaxprefix.data.order import batch_indices, prefix_groups
from jaxprefix.data.prompts import Prompt, checked_prompt, delimited
from jaxprefix.data.tokenizer import Tokenizer

__all__ = [
    "DataConfig",
    "Example",
    "Prompt",
    "Row",
    "Tokenizer",
    "batch_indices",
    "checked_prompt",
    "delimited",
    "load_examples",
    "prefix_groups",
    "read_choices",
    "read_rows",
]
