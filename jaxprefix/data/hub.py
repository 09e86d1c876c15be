"""Load a data set from the Hugging Face hub, or from a folder that `save_to_disk` wrote, through `datasets`."""

from pathlib import Path
from typing import Any

from jaxprefix.data.files import table_records
from jaxprefix.errors import InputError
from jaxprefix.extras import datasets_library

__all__ = ["hub_records", "is_saved_dataset", "saved_records"]


def is_saved_dataset(folder: Path) -> bool:
    """Return whether `save_to_disk` wrote this folder, for a `Dataset` or a `DatasetDict`."""
    holds_one_split = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return holds_one_split or (folder / "dataset_dict.json").is_file()


def saved_records(folder: Path, split: str, *, is_chosen: bool) -> list[dict[str, Any]]:
    """Read a saved `Dataset`, or one split of a saved `DatasetDict`. `is_chosen` says that the user named the split."""
    datasets = datasets_library(f"The saved data set {folder}")
    try:
        saved = datasets.load_from_disk(str(folder))
    except (OSError, ValueError, LookupError) as error:
        raise InputError(f"{folder}: this cannot be read as a saved data set: {error}") from None
    if not isinstance(saved, datasets.DatasetDict):
        if is_chosen:
            raise InputError(f"{folder}: this data set has no splits, so leave out :{split}.")
        return table_records(saved.with_format(None))
    if split not in saved:
        raise InputError(f"{folder}: there is no split {split!r} among {list(saved)}. Choose one as {folder}:SPLIT.")
    return table_records(saved[split].with_format(None))


def hub_records(hub_id: str, split: str) -> list[dict[str, Any]]:
    """Fetch one split. `hub_id` may end in `@` and a revision, and `split` may begin with a subset and `/`."""
    datasets = datasets_library(f"{hub_id} is not a file or a folder, and as a hub id it")
    name, _, revision = hub_id.partition("@")
    subset, _, split = split.rpartition("/")
    try:
        dataset = datasets.load_dataset(name, subset or None, split=split, revision=revision or None)
    except Exception as error:  # The errors of the library, the hub and the HTTP client have no base class in common.
        cause = " ".join(str(error).split())
        raise InputError(
            f"{hub_id} is not a file or a folder, and its split {split!r} could not be loaded from the hub. A split is "
            f"chosen as {hub_id}:SPLIT, or with a subset as {hub_id}:SUBSET/SPLIT. ({cause})"
        ) from None
    return table_records(dataset)
