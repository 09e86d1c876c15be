"""Read Parquet files, and limit their size in memory, which can be far larger than their size on disk."""

from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from jaxprefix.errors import InputError, UnsupportedError
from jaxprefix.text import file_within

__all__ = ["parquet_rows"]

_ROWS_AT_ONCE = 32
_MIN_BYTES_PER_VALUE = 8  # As a Python object, a value takes at least a pointer.


def parquet_rows(path: str | Path, max_bytes: int) -> list[dict[str, Any]]:
    """Read a file or a folder of files, unless its values would take more than `max_bytes`."""
    try:
        dataset = pyarrow.parquet.ParquetDataset(file_within(path, max_bytes))
        files = [pyarrow.parquet.ParquetFile(name) for name in dataset.files]
        if _size_from_footers(files) > max_bytes or _exceeds_when_decoded(files, max_bytes):
            raise UnsupportedError(
                f"{path}: uncompressed it has more than the limit of {max_bytes:,} bytes. Split the file, or move "
                "text that every row repeats to data.instruction."
            )
        return dataset.read().to_pylist()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path}: this cannot be read as Parquet: {error}") from None


def _size_from_footers(files: list[pyarrow.parquet.ParquetFile]) -> int:
    """Return a lower bound on the decoded size. It is only a bound because a footer counts a repeated text once."""
    size = 0
    for file in files:
        for group_index in range(file.num_row_groups):
            group = file.metadata.row_group(group_index)
            for column_index in range(group.num_columns):
                column = group.column(column_index)
                size += max(column.total_uncompressed_size, _MIN_BYTES_PER_VALUE * column.num_values)
    return size


def _exceeds_when_decoded(files: list[pyarrow.parquet.ParquetFile], max_bytes: int) -> bool:
    """Measure the files by decoding a few rows at a time, so that measuring them takes little memory."""
    size = 0
    for file in files:
        for batch in file.iter_batches(_ROWS_AT_ONCE, use_threads=False):
            size += sum(_decoded_size(column) for column in batch.columns)
            if size > max_bytes:
                return True
    return False


def _decoded_size(array: pa.Array) -> int:
    """Count an array's bytes, with a dictionary's entry counted each time that it occurs."""
    if isinstance(array, pa.DictionaryArray):
        return array.dictionary_decode().nbytes
    if isinstance(array, pa.StructArray):
        return sum(_decoded_size(field) for field in array.flatten())
    if pa.types.is_list(array.type) or pa.types.is_large_list(array.type):
        return _decoded_size(array.flatten())
    return array.nbytes
