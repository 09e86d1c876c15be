"""Load, save and export models: hub ids, Hugging Face and PEFT folders, and run folders."""

from jaxprefix.checkpoints.huggingface import read_json, read_module, write_json
from jaxprefix.checkpoints.integrity import CorruptCheckpointError, checksum, digests
from jaxprefix.checkpoints.run import RunFolder
from jaxprefix.checkpoints.saver import Saver
from jaxprefix.checkpoints.sources import (
    copy_companions,
    copy_model_code,
    has_adapter,
    load_pretrained,
    model_files,
    pinned_revision,
    read_base,
    save_adapter,
    save_pretrained,
    unused_folder,
)

__all__ = [
    "CorruptCheckpointError",
    "RunFolder",
    "Saver",
    "checksum",
    "copy_companions",
    "copy_model_code",
    "digests",
    "has_adapter",
    "load_pretrained",
    "model_files",
    "pinned_revision",
    "read_base",
    "read_json",
    "read_module",
    "save_adapter",
    "save_pretrained",
    "unused_folder",
    "write_json",
]
