"""Read Parquet, whose size on disk says little of its size in memory."""

from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from jaxprefix.errors import InputError, UnsupportedError
from jaxprefix.text import file_within

__all__ = ["parquet_rows"]

_ROWS_AT_ONCE = 32
_BYTES_OF_A_VALUE = 8  # At least, once it is a Python object.


def parquet_rows(path: str | Path, max_bytes: int) -> list[dict[str, Any]]:
    """Read a file or a folder of files, unless its values would take more than `max_bytes`."""
    try:
        dataset = pyarrow.parquet.ParquetDataset(file_within(path, max_bytes))
        files = [pyarrow.parquet.ParquetFile(name) for name in dataset.files]
        if _stated_size(files) > max_bytes or _exceeds(files, max_bytes):
            raise UnsupportedError(
                f"{path}: uncompressed it has more than the limit of {max_bytes:,} bytes. Split the file, or move "
                "text that every row repeats to data.instruction."
            )
        return dataset.read().to_pylist()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path}: this cannot be read as Parquet: {error}") from None


def _stated_size(files: list[pyarrow.parquet.ParquetFile]) -> int:
    """A lower bound, from the files' footers. They count a repeated text only once."""
    groups = [file.metadata.row_group(number) for file in files for number in range(file.num_row_groups)]
    columns = [group.column(number) for group in groups for number in range(group.num_columns)]
    return sum(max(column.total_uncompressed_size, _BYTES_OF_A_VALUE * column.num_values) for column in columns)


def _exceeds(files: list[pyarrow.parquet.ParquetFile], max_bytes: int) -> bool:
    """Decode a few rows at a time, and keep none."""
    size = 0
    for file in files:
        for batch in file.iter_batches(_ROWS_AT_ONCE, use_threads=False):
            size += sum(map(_decoded_size, batch.columns))
            if size > max_bytes:
                return True
    return False


def _decoded_size(array: pa.Array) -> int:
    if isinstance(array, pa.DictionaryArray):
        return array.dictionary_decode().nbytes
    if isinstance(array, pa.StructArray):
        return sum(map(_decoded_size, array.flatten()))
    if pa.types.is_list(array.type) or pa.types.is_large_list(array.type):
        return _decoded_size(array.flatten())
    return array.nbytes
