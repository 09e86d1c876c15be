"""Load a model from a hub id, a Hugging Face folder or a run folder, and export it."""

import shutil
from pathlib import Path

from jaxprefix.binding import Model
from jaxprefix.checkpoints import huggingface
from jaxprefix.checkpoints.run import RunFolder
from jaxprefix.errors import InputError

__all__ = ["load_pretrained", "model_files", "save_pretrained"]

_COMPANIONS = (
    "*token*.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "generation_config.json",
)


def load_pretrained(source: str | Path, *, step: int | None = None) -> Model:
    """Load a hub id, a Hugging Face folder or a run folder, in float32, as an actor with a new lineage.

    Args:
        step: Which of a run folder's checkpoints; by default the latest.
    """
    found = _find(source)
    if isinstance(found, RunFolder):
        return found.read_model(step)
    if step is not None:
        raise InputError(f"{source} is not a run folder, so it has no step {step}.")
    return huggingface.read_model(found)


def save_pretrained(model: Model, folder: str | Path, *, tokenizer_from: str | Path | None = None) -> None:
    """Write `model` to a new or empty folder that transformers loads.

    Args:
        tokenizer_from: A source, as in `load_pretrained`, whose tokenizer and generation config go with it.
    """
    folder = Path(folder).expanduser()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists and is not an empty folder. Choose another, or delete it first.")
    companions = [] if tokenizer_from is None else list(model_files(tokenizer_from).iterdir())
    huggingface.write_model(model, folder)
    for file in companions:
        if any(map(file.match, _COMPANIONS)):
            shutil.copyfile(file, folder / file.name)


def model_files(source: str | Path) -> Path:
    """The local folder with a source's config and tokenizer."""
    found = _find(source)
    return found.model_files if isinstance(found, RunFolder) else found


def _find(source: str | Path) -> Path | RunFolder:
    path = Path(source).expanduser()
    if path.is_dir():
        run = RunFolder(path)
        return run if run.checkpoints.is_dir() and run.model_files.is_dir() else path
    # What is plainly a path is not looked up on the hub.
    if path.exists() or len(path.parts) > 2 or path.is_absolute() or str(source).startswith((".", "~")):
        raise InputError(f"{source} is not a folder. Give a hub id, a Hugging Face folder or a run folder.")
    return huggingface.download(str(source))
