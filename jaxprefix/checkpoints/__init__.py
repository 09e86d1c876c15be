"""Load, save and export: hub ids, Hugging Face folders and run folders."""

from jaxprefix.checkpoints.huggingface import read_json, read_module, write_config
from jaxprefix.checkpoints.run import RunFolder, Saver, digests
from jaxprefix.checkpoints.sources import load_pretrained, model_files, save_pretrained

__all__ = [
    "RunFolder",
    "Saver",
    "digests",
    "load_pretrained",
    "model_files",
    "read_json",
    "read_module",
    "save_pretrained",
    "write_config",
]
