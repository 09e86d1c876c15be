"""From files to examples, token ids and batches."""

from jaxprefix.data.files import Row, read_choices, read_rows
from jaxprefix.data.order import batch_indices, prefix_groups
from jaxprefix.data.prompts import DataConfig, Example, Prompt, checked_prompt, delimited, load_examples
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
