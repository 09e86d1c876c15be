"""Read a row that is already tokenized."""

from collections.abc import Collection
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from jaxprefix.data.messages import as_text
from jaxprefix.data.turns import Marked
from jaxprefix.errors import InputError

__all__ = ["read_tokens"]

_IGNORED_LABEL = -100


def read_tokens(columns: dict[str, Any], masks: Collection[str], place: str) -> Marked:
    """Return a row's `input_ids`, without the padding that its `attention_mask` marks.

    A token is scored unless the row's `labels` or one of the columns `masks` excludes it. The first token never is.
    """
    ids = _numbers(columns, "input_ids", place)
    if ids.min() < 0 or ids.max() >= 2**31:
        raise InputError(f"{place}: input_ids holds a number that is no token's id.")
    scored = np.ones(len(ids), bool)
    for name in masks:
        scored &= _mask(columns, name, place)
    is_token = _mask(columns, "attention_mask", place)
    if columns.get("labels") is not None:
        labels = _numbers(columns, "labels", place)
        scored &= labels != _IGNORED_LABEL
        if (labels != ids)[scored & is_token].any():
            raise InputError(f"{place}: each of the labels must be -100, or the input id at the same position.")
    if not is_token.any():
        raise InputError(f"{place}: attention_mask leaves no token.")
    marked = Marked(ids[is_token].astype(np.int32), scored[is_token])
    marked.scored[0] = False
    return marked


def _mask(columns: dict[str, Any], name: str, place: str) -> Bool[np.ndarray, " S"]:
    """Return a column of zeros and ones. If the row lacks that column, it excludes no token."""
    if columns.get(name) is None:
        return np.ones(len(columns["input_ids"]), bool)
    mask = _numbers(columns, name, place)
    if mask.min() < 0 or mask.max() > 1:
        raise InputError(f"{place}: {name} must hold only 0 and 1.")
    return mask.astype(bool)


def _numbers(columns: dict[str, Any], name: str, place: str) -> Int[np.ndarray, " S"]:
    values = columns[name]
    is_list = isinstance(values, list | tuple | np.ndarray) and len(values) > 0
    if not is_list or not all(isinstance(value, int | np.integer | np.bool_) for value in values):
        raise InputError(f"{place}: {name} must be a list of whole numbers; got {as_text(values):.80}.")
    if len(values) != len(columns["input_ids"]):
        raise InputError(f"{place}: {name} has {len(values)} entries, and input_ids has {len(columns['input_ids'])}.")
    return np.asarray(values)
