"""Read a run folder, checking all that is read against what its save recorded."""

import dataclasses
import functools
import hashlib
import json
import math
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from jaxtyping import Array, PyTree

from jaxprefix.binding import Model, fingerprints, leaf_names
from jaxprefix.checkpoints import huggingface, ownership, peft
from jaxprefix.compiling import is_rehearsal
from jaxprefix.errors import ChangedInputError, InputError, UnsupportedError, is_out_of_memory
from jaxprefix.models import init_adapter
from jaxprefix.sharding import Place, blank_weights, place_weight, weight_sharding

__all__ = [
    "FORMAT",
    "DamageError",
    "RunFolder",
    "by_name",
    "checksum",
    "describe",
    "digests",
    "file_checksum",
    "write_checksums",
]

FORMAT = 2
_CHECKSUMS = "checksums.json"
_EVALUATION = "evaluation.json"
_BYTES_AT_ONCE = 2**30  # Of a step that is only being checked.


class DamageError(InputError):
    """A checkpoint is not what was saved."""


def by_name(tree: PyTree) -> dict[str, Any]:
    """The leaves under the names that they are stored by."""
    return dict(zip((name.replace("/", ".") for name in leaf_names(tree)), jax.tree.leaves(tree), strict=True))


def digests(tree: PyTree) -> dict[str, str]:
    """Each leaf's fingerprint in hexadecimal, by name. A rehearsal has no values to hash, and gets none.

    One program is compiled for each shape. It serves a weight, its moments, and the same arrays when they are read
    back, so that no save stops to compile.
    """
    if is_rehearsal():
        return {}
    words = {name: fingerprints(_committed(leaf)) for name, leaf in by_name(tree).items()}
    return {name: "{:08x}{:08x}".format(*each.tolist()[0]) for name, each in words.items()}


def _committed(x: Array | np.ndarray) -> Array | np.ndarray:
    """JAX compiles anew for an array that is committed to its devices, as a restored one is. This copies nothing."""
    return jax.device_put(x, x.sharding) if isinstance(x, jax.Array) else x


def describe(tree: PyTree) -> dict[str, dict[str, Any]]:
    hashes = digests(tree)
    return {
        n: {"shape": list(x.shape), "dtype": x.dtype.name, "fingerprint": hashes[n]} for n, x in by_name(tree).items()
    }


def checksum(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()


def file_checksum(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_checksums(folder: Path) -> None:
    """Record the files of a step's items, also those that Orbax writes and never reads, but for its commit markers."""
    files = (file for file in sorted(folder.glob("*/**/*")) if file.is_file() and file.name != "commit_success.txt")
    huggingface.write_json({f.relative_to(folder).as_posix(): file_checksum(f) for f in files}, folder / _CHECKSUMS)


def _read_json(file: Path) -> dict[str, Any]:
    try:
        return huggingface.read_json(file)
    except InputError as error:
        raise DamageError(error) from None


def _in_parts(leaves: Mapping[str, Any]) -> Iterator[list[str]]:
    """Group the leaves' names, so that a device which holds a run has room to read one group beside it."""
    part: list[str] = []
    size = 0
    for name, leaf in leaves.items():
        own = math.prod(leaf["shape"]) * np.dtype(leaf["dtype"]).itemsize
        if part and size + own > _BYTES_AT_ONCE:
            yield part
            part = []
            size = 0
        part.append(name)
        size += own
    yield part


@dataclasses.dataclass(frozen=True)
class RunFolder:
    """Each `checkpoints/<step>/` holds the Orbax items `params`, `optimizer` and `record`."""

    path: Path

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def model_files(self) -> Path:
        """The Hugging Face config and tokenizer; under LoRA also the frozen weights, which no checkpoint repeats."""
        return self.path / "model"

    @property
    def lora_file(self) -> Path:
        """The adapter's config, under a name that does not make `model_files` look like an adapter."""
        return self.model_files / "lora.json"

    @property
    def replaced_files(self) -> Path:
        """What `model_files` held before a deliberate change of a template or a grammar."""
        return self.path / "replaced"

    def is_ours(self) -> bool:
        return ownership.is_run_folder(self.path)

    def claim(self) -> None:
        """Mark the folder as a run's, before anything else is written into it."""
        if not (self.path / ownership.MARK).exists():
            huggingface.write_json({"written_by": "jaxprefix"}, self.path / ownership.MARK)
        self.checkpoints.mkdir(exist_ok=True)

    def adapter_base(self) -> str:
        """The model that the run's adapter belongs on."""
        if not self.lora_file.exists():
            raise InputError(f"{self.path} was trained without LoRA, so it has no adapter.")
        named = huggingface.read_json(self.lora_file).get("base_model_name_or_path")
        # Format 1 names the run's own copy by the path that it had then.
        was_own = (
            named and Path(named).name == "model" and (not Path(named).exists() or Path(named, "lora.json").exists())
        )
        if not named or (was_own and Path(named).is_absolute()):
            return str(self.model_files)
        return peft.base_source(self.lora_file)

    def write_model_files(self, model: Model, source: str | None) -> None:
        """Write what stays the same at every step. `source` is a hub id or folder that holds the frozen weights."""
        self.lora_file.unlink(missing_ok=True)
        if model.frozen is None:
            huggingface.write_config(model.module, self.model_files)
        else:
            base = model.replace(module=model.module.with_arch(lora=None), params=model.frozen, frozen=None)
            huggingface.write_config(base.module, self.model_files)
            huggingface.write_tensors(huggingface.model_tensors(base), self.model_files / huggingface.WEIGHTS)
            huggingface.write_json(peft.adapter_config(model, source), self.lora_file)

    def steps(self) -> list[int]:
        """The steps whose save finished, in order. Orbax gives a step its bare number only then."""
        return sorted(int(entry.name) for entry in self.checkpoints.glob("*") if entry.name.isdecimal())

    def find(self, step: int | None) -> int:
        """Check that the run has `step`, or give its latest."""
        steps = self.steps()
        if not steps or step not in (None, *steps):
            raise InputError(
                f"{self.path} has no checkpoint{'' if step is None else f' {step}'}; its steps are {steps}."
            )
        return steps[-1] if step is None else step

    def record(self, step: int) -> dict[str, Any]:
        """Read what a step says of itself, without its arrays."""
        file = self.checkpoints / str(step) / "record" / "metadata"
        record = _read_json(file)
        if isinstance(record.get("format"), int) and record["format"] > FORMAT:
            reads = f"and this release reads format {FORMAT}. Upgrade jaxprefix."
            raise UnsupportedError(f"{self.path} has the format {record['format']}, {reads}")
        if record.pop("checksum", None) != checksum(record):
            raise DamageError(f"{file} does not match its checksum.")
        return record

    def metrics(self, step: int) -> dict[str, float]:
        """What the step logged. It is saved before it is evaluated, so an evaluation has a file of its own."""
        file = self.checkpoints / str(step) / _EVALUATION
        return self.record(step)["trainer"]["metrics"] | (_read_json(file) if file.exists() else {})

    def awaits_evaluation(self, step: int) -> bool:
        is_due = self.record(step)["trainer"].get("awaits_evaluation", False)
        return is_due and not (self.checkpoints / str(step) / _EVALUATION).exists()

    def write_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        file = self.checkpoints / str(step) / _EVALUATION
        huggingface.write_json(metrics, file.with_suffix(".part"))
        file.with_suffix(".part").replace(file)

    def changed_files(self, step: int, *names: str) -> list[Path]:
        """Those of the model's files, or of the named ones, that are no longer as the step saw them."""
        saved = {name: digest for name, digest in self.record(step)["files"].items() if name in (names or [name])}
        changed = [name for name in saved if file_checksum(self.model_files / name) != saved[name]]
        return [self.model_files / name for name in changed if not self._was_amended(name, saved[name])]

    def _was_amended(self, name: str, digest: str) -> bool:
        """Whether a resume replaced this version of a file, and kept it."""
        is_amendable = name not in ("config.json", "lora.json")
        return is_amendable and file_checksum(self.replaced_files / digest) == digest

    def check(self, step: int) -> None:
        """Raise `DamageError` unless the step is whole."""
        leaves = self.record(step)["leaves"]
        folder = self.checkpoints / str(step)
        for name, digest in _read_json(folder / _CHECKSUMS).items():
            if file_checksum(folder / name) != digest:
                raise DamageError(f"{folder / name} is changed or missing.")
        for item in ("params", "optimizer"):
            for names in _in_parts(leaves[item]):
                self.read(step, item, names)

    def read_model(self, step: int | None = None, place_frozen: Place = place_weight) -> Model:
        """Load a step's parameters and versions, by default the latest's, as a new lineage."""
        step = self.find(step)
        for file in self.changed_files(step, "config.json", "lora.json", "model.safetensors"):
            raise ChangedInputError(f"{file} is not the file that step {step} was trained with.")
        if self.lora_file.exists():
            module = huggingface.read_module(self.model_files).with_arch(lora=peft.read_lora(self.lora_file))
            frozen = huggingface.read_weights(self.model_files, place_frozen)
            init = functools.partial(init_adapter, module)
        else:
            module, frozen = huggingface.read_module(self.model_files), None
            init = module.init_params
        params = self.read_like(step, "params", jax.eval_shape(init, jax.random.key(0)))
        versions = map(self.record(step)["versions"].get, by_name(params))
        return Model.create(module, params, jax.tree.unflatten(jax.tree.structure(params), versions), frozen)

    def read_like(self, step: int, item: str, shapes: PyTree) -> PyTree:
        """Read an item into the structure of `shapes`, casting nothing and leaving nothing out."""
        if is_rehearsal():
            return blank_weights(shapes)
        arrays, wanted = self.read(step, item), by_name(shapes)
        stored, needed = ({(name, x.shape, x.dtype.name) for name, x in side.items()} for side in (arrays, wanted))
        for name, *_ in sorted(stored ^ needed):
            raise InputError(f"{self.checkpoints / str(step) / item} does not fit this run: it differs at {name}.")
        return jax.tree.unflatten(jax.tree.structure(shapes), map(arrays.get, wanted))

    def read(self, step: int, item: str, names: Collection[str] | None = None) -> dict[str, Array]:
        """Read "params" or "optimizer" by name, or only some of their leaves, and check every fingerprint."""
        folder = self.checkpoints / str(step) / item
        saved = {name: x for name, x in self.record(step)["leaves"][item].items() if names is None or name in names}
        target = {
            name: jax.ShapeDtypeStruct(x["shape"], x["dtype"], sharding=weight_sharding(name, x["shape"]))
            for name, x in saved.items()
        }
        try:
            how = ocp.checkpoint_utils.construct_restore_args(target)
            with ocp.PyTreeCheckpointer() as checkpointer:
                arrays = checkpointer.restore(
                    folder.resolve(), ocp.args.PyTreeRestore(target, how, partial_restore=True)
                )
            found = digests(arrays)
        except Exception as error:  # Orbax raises a bare Exception for a failed read.
            if is_out_of_memory(error):
                raise
            raise DamageError(f"{folder} cannot be read: {' '.join(str(error).split()):.200}") from None
        for name in (name for name in saved if found.get(name) != saved[name]["fingerprint"]):
            raise DamageError(f"{folder}: {name} does not match its fingerprint.")
        return arrays
