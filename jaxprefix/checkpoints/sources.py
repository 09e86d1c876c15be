"""Load a model from a hub id, a Hugging Face or PEFT folder or a run folder, and export it."""

import shutil
from collections.abc import Iterable
from pathlib import Path

import jax
from jaxtyping import PyTree

from jaxprefix.binding import Model
from jaxprefix.checkpoints import bases, hub, huggingface, peft
from jaxprefix.checkpoints.run import RunFolder
from jaxprefix.compiling import is_rehearsal
from jaxprefix.errors import InputError
from jaxprefix.models import Decoder, base_model, merge_lora
from jaxprefix.sharding import Place, as_weights
from jaxprefix.text import user_path

__all__ = [
    "copy_companions",
    "copy_model_code",
    "has_adapter",
    "load_pretrained",
    "model_files",
    "pinned_revision",
    "read_base",
    "save_adapter",
    "save_pretrained",
    "unused_folder",
]

_TOKENIZER = (
    "*token*.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "generation_config.json",
)
_SPEECH = ("*processor_config.json", "units.json", "grammar.*.txt")


def load_pretrained(source: str | Path, *, step: int | None = None, bf16: bool = False) -> Model:
    """Load a hub id, a Hugging Face folder or a run folder, in float32, as an actor with a new lineage.

    A hub id may end in `@` and a revision. A LoRA adapter in PEFT's layout is loaded on top of the base that its config
    names. Under a mesh, each weight goes straight to its shards.

    Args:
        step: Which of a run folder's checkpoints; by default the latest.
        bf16: Have a language model multiply matrices in bfloat16, forward and backward. Weights, sums, softmax and
            gradients stay in float32.
    """
    if bf16:
        huggingface.read_module(model_files(source), Decoder)
        model = load_pretrained(source, step=step)
        return model.replace(module=model.module.with_arch(bf16=True))
    found = _find(source)
    if isinstance(found, RunFolder):
        return found.read_model(_step_of(source) if step is None else step)
    if step is not None:
        raise InputError(f"{source} is not a run folder, so it has no step {step}.")
    if base := _base_of(found):
        plain = merge_lora(load_pretrained(base))
        if not is_rehearsal():
            bases.check_base(found, plain, base)
        return peft.read_adapter(found, plain)
    return huggingface.read_model(found)


def pinned_revision(source: str) -> str | None:
    """What `source` stands for at this moment: a hub model's commit, or a run's latest step. A folder has neither."""
    found = _find(source)
    if isinstance(found, RunFolder):
        return str(found.find(None))
    return None if user_path(source).is_dir() else found.name


def has_adapter(source: str | Path) -> bool:
    found = _find(source)
    return found.lora_file.exists() if isinstance(found, RunFolder) else _base_of(found) is not None


def read_base(source: str | Path, place: Place) -> PyTree:
    """A source's weights, without any adapter. A Hugging Face folder's are each placed before the next is read."""
    found = _find(source)
    if not isinstance(found, RunFolder) and not has_adapter(source):
        return huggingface.read_weights(found, place)
    return as_weights(base_model(load_pretrained(source)).params, place)


def save_pretrained(
    model: Model, folder: str | Path, *, tokenizer_from: str | Path | None = None, dtype: str = "float32"
) -> None:
    """Write `model`, with any adapter merged in, to a new or empty folder that transformers loads.

    Among several processes, all must call this, and the first writes.

    Args:
        tokenizer_from: A source, as in `load_pretrained`, whose tokenizer and generation config go with it.
        dtype: For "bfloat16" and "float16", weights are rounded without bias, so a small update survives on average.
    """
    if tokenizer_from is not None:
        model_files(tokenizer_from)  # A wrong one is refused before anything is written.
    tensors = huggingface.model_tensors(merged := merge_lora(model), dtype)
    if jax.process_index():
        return
    huggingface.write_config(merged.module, folder := unused_folder(folder), dtype)
    huggingface.write_tensors(tensors, folder / huggingface.WEIGHTS)
    if tokenizer_from is not None:
        copy_companions(tokenizer_from, folder)


def save_adapter(model: Model, folder: str | Path, base: str | Path, *, dtype: str = "float32") -> None:
    """Write `model`'s LoRA adapter alone to a new or empty folder that PEFT loads on top of `base`.

    The folder records the base's fingerprints, and `load_pretrained` refuses it on another base.
    """
    if model.frozen is None:
        raise InputError("The model has no LoRA adapter to export.")
    tensors = huggingface.model_tensors(model, dtype)
    record = bases.base_record(model)
    if jax.process_index() == 0:
        folder = unused_folder(folder)
        huggingface.write_json(peft.adapter_config(model, base), folder / peft.CONFIG)
        bases.write_base_record(record, folder)
        huggingface.write_tensors(tensors, folder / peft.WEIGHTS)


def model_files(source: str | Path, *, tokenizer: bool = False) -> Path:
    """The local folder with a source's config, or with its `tokenizer`. An adapter may leave either to its base."""
    found = _find(source)
    if isinstance(found, RunFolder):
        return found.model_files
    if tokenizer and (found / "tokenizer.json").exists():
        return found
    return model_files(base, tokenizer=tokenizer) if (base := _base_of(found)) else found


def copy_companions(source: str | Path, folder: Path) -> None:
    """Copy a source's tokenizer, processor and code: all but its config and weights."""
    _copy(["generation_config.json", *_SPEECH], model_files(source), folder)
    _copy(_TOKENIZER, model_files(source, tokenizer=True), folder)
    copy_model_code(model_files(source), folder)


def copy_model_code(source: Path, folder: Path) -> None:
    """Pass on the makers' own modelling code, which transformers needs for a looped model. It is never run here."""
    if "auto_map" in huggingface.read_json(source / "config.json"):
        _copy(["*.py"], source, folder)


def _copy(patterns: Iterable[str], source: Path, folder: Path) -> None:
    for file in (file for pattern in patterns for file in source.glob(pattern)):
        (copy := folder / file.relative_to(source)).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, copy)


def unused_folder(folder: str | Path) -> Path:
    """Refuse a folder to write into, unless it is new or empty."""
    folder = user_path(folder)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists and is not an empty folder. Choose another, or delete it first.")
    return folder


def _base_of(folder: Path) -> str | None:
    if not (folder / peft.CONFIG).exists():
        return None
    if Path(base := peft.base_source(folder / peft.CONFIG)).resolve() == folder.resolve():
        raise InputError(f"{folder / peft.CONFIG} names its own folder as its base. Move the adapter to another.")
    return base


def _step_of(source: str | Path) -> int | None:
    name, revision = peft.split_revision(source)
    if revision and not revision.isdecimal():
        raise InputError(f"{name} is a run folder, so its revision must be the number of a step, not {revision!r}.")
    return int(revision) if revision else None


def _find(source: str | Path) -> Path | RunFolder:
    name, revision = peft.split_revision(source)
    path = user_path(name)
    if RunFolder(path).is_ours():
        return RunFolder(path)
    if path.is_dir() and revision:
        raise InputError(f"{name} is a plain folder, so it has no revision {revision!r}.")
    if path.is_dir():
        return path
    # What is plainly a path is not looked up on the hub.
    if path.exists() or len(path.parts) > 2 or path.is_absolute() or name.startswith((".", "~")):
        raise InputError(f"{source} is not a folder. Give a hub id, a Hugging Face folder or a run folder.")
    return hub.download(name, revision, weights=not is_rehearsal())
