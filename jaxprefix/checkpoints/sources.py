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
from jaxprefix.models.nested import TextModel, adapter_name_on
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

_TOKENIZER_FILES = (
    "*token*.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "generation_config.json",
)
_SPEECH_FILES = ("*processor_config.json", "units.json", "grammar.*.txt", "grammar.json")


def load_pretrained(source: str | Path, *, step: int | None = None, bf16: bool = False) -> Model:
    """Load a model in float32 from the Hugging Face hub, a Hugging Face folder, a PEFT folder or a run folder.

    A LoRA adapter in PEFT's layout is loaded on top of the base that its config names. Under a mesh, each weight goes
    straight to its shards. The model starts a new lineage, so it is refused by work that was saved with another model.

    Args:
        source: A folder or a hub id. A hub id may end in `@` and a revision, and a run folder in `@` and a step.
        step: The step of a run folder to load. By default, the latest step is loaded.
        bf16: Whether a language model multiplies matrices in bfloat16, forward and backward. Weights, sums, softmax
            and gradients stay in float32.

    Example:
        >>> jp.save_pretrained(actor, "my-model")
        >>> loaded = jp.load_pretrained("my-model")
        >>> np.array_equal(loaded.params["embedding"], actor.params["embedding"])
        True
    """
    if bf16:
        huggingface.read_module(model_files(source), Decoder)  # This refuses a speech model before any weight is read.
        model = load_pretrained(source, step=step)
        return model.replace(module=model.module.with_arch(bf16=True))

    folder = _locate(source)
    if isinstance(folder, RunFolder):
        return folder.read_model(_step_of(source) if step is None else step)
    if step is not None:
        raise InputError(f"{source} is not a run folder, so it has no step {step}.")
    base_source = _base_of(folder)
    if base_source is None:
        return huggingface.read_model(folder)

    base = merge_lora(load_pretrained(base_source))  # The base may have an adapter of its own.
    if not is_rehearsal():
        bases.check_base(folder, base, base_source)
    return peft.read_adapter(folder, base)


def pinned_revision(source: str) -> str | None:
    """Return a hub model's current commit or a run's latest step. A plain folder has no revision, and gives None."""
    folder = _locate(source)
    if isinstance(folder, RunFolder):
        return str(folder.find(None))
    if user_path(source).is_dir():
        return None
    return folder.name  # The hub's cache names the folder after the commit.


def has_adapter(source: str | Path) -> bool:
    """Return whether `source` is a PEFT folder or a run that was trained with LoRA."""
    folder = _locate(source)
    if isinstance(folder, RunFolder):
        return folder.lora_file.exists()
    return _base_of(folder) is not None


def read_base(source: str | Path, place: Place) -> PyTree:
    """Read a source's weights without any adapter.

    From a Hugging Face folder, each weight goes through `place` before the next one is read, which saves memory.
    """
    folder = _locate(source)
    if not isinstance(folder, RunFolder) and not has_adapter(source):
        return huggingface.read_weights(folder, place)
    base = base_model(load_pretrained(source))
    return as_weights(base.params, place)


def save_pretrained(
    model: Model, folder: str | Path, *, tokenizer_from: str | Path | None = None, dtype: str = "float32"
) -> None:
    """Write a model to a folder that transformers loads.

    If there are several processes, all of them must call this, and the first one writes the files.

    Args:
        model: The model to write. If it has a LoRA adapter, the adapter is merged into the weights.
        folder: A new or empty folder.
        tokenizer_from: A source, as in `load_pretrained`, whose tokenizer and generation config are copied to `folder`.
        dtype: The type of the stored weights. For "bfloat16" and "float16" they are rounded without bias, so that a
            small update survives on average.

    Example:
        >>> jp.save_pretrained(actor, "exported")
        >>> sorted(file.name for file in Path("exported").iterdir())
        ['config.json', 'model.safetensors']
    """
    if tokenizer_from is not None:
        model_files(tokenizer_from)  # This refuses a wrong source before anything is written.
    merged = merge_lora(model)
    tensors = huggingface.model_tensors(merged, dtype)
    if jax.process_index() != 0:
        return
    folder = unused_folder(folder)
    huggingface.write_config(merged.module, folder, dtype)
    huggingface.write_tensors(tensors, folder / huggingface.WEIGHTS)
    if tokenizer_from is not None:
        copy_companions(tokenizer_from, folder)


def save_adapter(model: Model, folder: str | Path, base: str | Path, *, dtype: str = "float32") -> None:
    """Write a model's LoRA adapter alone to a folder that PEFT loads.

    The folder records the fingerprints of the frozen weights, so `load_pretrained` refuses to put the adapter on
    another base. If there are several processes, all of them must call this, and the first one writes the files.

    Args:
        model: A model with a LoRA adapter.
        folder: A new or empty folder.
        base: The folder or hub id that holds the frozen weights. A hub id may end in `@` and a revision.
        dtype: The type of the stored weights, as in `save_pretrained`.

    Example:
        >>> jp.save_pretrained(actor, "base")
        >>> jp.save_adapter(jp.add_lora(jax.random.key(0), actor), "adapter", base="base")
        >>> sorted(file.name for file in Path("adapter").iterdir())
        ['adapter_config.json', 'adapter_model.safetensors', 'jaxprefix-base.json']
    """
    if model.frozen is None:
        raise InputError("The model has no LoRA adapter to export. Use save_pretrained to write all of its weights.")
    tensors = huggingface.model_tensors(model, dtype)
    if isinstance(model.module, TextModel):
        base_config = huggingface.read_json(model_files(base) / "config.json")
        tensors = {adapter_name_on(base_config, name): tensor for name, tensor in tensors.items()}
    record = bases.base_record(model)
    if jax.process_index() != 0:
        return
    folder = unused_folder(folder)
    huggingface.write_json(peft.adapter_config(model, base), folder / peft.CONFIG)
    bases.write_base_record(record, folder)
    huggingface.write_tensors(tensors, folder / peft.WEIGHTS)


def model_files(source: str | Path, *, tokenizer: bool = False) -> Path:
    """Return the local folder that holds a source's model config or, with `tokenizer`, its tokenizer.

    An adapter takes the model config from its base, and also the tokenizer unless it has one of its own.
    """
    folder = _locate(source)
    if isinstance(folder, RunFolder):
        return folder.model_files
    if tokenizer and (folder / "tokenizer.json").exists():
        return folder
    base_source = _base_of(folder)
    if base_source is None:
        return folder
    return model_files(base_source, tokenizer=tokenizer)


def copy_companions(source: str | Path, folder: Path) -> None:
    """Copy a source's tokenizer, processor and code, which is everything but its model config and weights."""
    _copy(["generation_config.json", *_SPEECH_FILES], model_files(source), folder)
    _copy(_TOKENIZER_FILES, model_files(source, tokenizer=True), folder)
    copy_model_code(model_files(source), folder)


def copy_model_code(source: Path, folder: Path) -> None:
    """Copy the model's own Python files, which transformers needs for a looped model. jaxprefix never runs them."""
    if "auto_map" in huggingface.read_json(source / "config.json"):
        _copy(["*.py"], source, folder)


def _copy(patterns: Iterable[str], source: Path, folder: Path) -> None:
    for pattern in patterns:
        for file in source.glob(pattern):
            copy = folder / file.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)


def unused_folder(folder: str | Path) -> Path:
    """Return the path of a folder to write into. Raise `InputError` unless the folder is new or empty."""
    folder = user_path(folder)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists and is not an empty folder. Choose another, or delete it first.")
    return folder


def _base_of(folder: Path) -> str | None:
    """Return the source of the base model if `folder` holds a PEFT adapter, and otherwise None."""
    config_file = folder / peft.CONFIG
    if not config_file.exists():
        return None
    base_source = peft.base_source(config_file)
    if Path(base_source).resolve() == folder.resolve():
        raise InputError(f"{config_file} names its own folder as its base. Move the adapter to another folder.")
    return base_source


def _refuse_two_bases(folder: Path) -> None:
    """transformers puts a local adapter on the model beside it, and PEFT on the one that its config names."""
    holds_model = (folder / "config.json").exists() and any(folder.glob("model*.safetensors"))
    if holds_model and (folder / peft.CONFIG).exists():
        raise InputError(
            f"{folder} holds both a model and an adapter, so the adapter's base is ambiguous. Move the adapter's files "
            f"to a folder of their own, and set base_model_name_or_path in {peft.CONFIG} to the base that you mean."
        )


def _step_of(source: str | Path) -> int | None:
    """Return the step in `run@step`, or None if `source` names no step."""
    name, revision = peft.split_revision(source)
    if not revision:
        return None
    if not revision.isdecimal():
        raise InputError(f"{name} is a run folder, so its revision must be the number of a step, not {revision!r}.")
    return int(revision)


def _locate(source: str | Path) -> Path | RunFolder:
    """Return the local folder of a source, downloading it first if it is a hub id."""
    name, revision = peft.split_revision(source)
    path = user_path(name)
    run = RunFolder(path)
    if run.is_ours():
        return run
    if path.is_dir():
        if revision:
            raise InputError(f"{name} is a plain folder, so it has no revision {revision!r}.")
        _refuse_two_bases(path)
        return path
    is_clearly_a_path = path.exists() or len(path.parts) > 2 or path.is_absolute() or name.startswith((".", "~"))
    if is_clearly_a_path:
        raise InputError(f"{source} is not a folder. Give a hub id, a Hugging Face folder or a run folder.")
    return hub.download(name, revision, weights=not is_rehearsal())
