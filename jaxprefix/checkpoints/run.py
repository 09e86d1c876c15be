"""Read a run folder, and check everything that is read against what was recorded when it was saved."""

import dataclasses
import functools
import math
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from jaxtyping import Array, PyTree

from jaxprefix.binding import Model
from jaxprefix.checkpoints import huggingface, ownership, peft
from jaxprefix.checkpoints.integrity import CorruptCheckpointError, by_name, checksum, digests, file_checksum
from jaxprefix.compiling import is_rehearsal
from jaxprefix.errors import ChangedInputError, InputError, UnsupportedError, is_out_of_memory
from jaxprefix.models import init_adapter
from jaxprefix.sharding import Place, blank_weights, check_contact, place_weight, weight_sharding

__all__ = ["COMMIT_MARKER", "FORMAT", "RunFolder", "brief", "file_checksum", "write_checksums"]

FORMAT = 2
COMMIT_MARKER = "commit_success.txt"  # Orbax writes this file into each folder that it finishes.
_CHECKSUMS = "checksums.json"
_EVALUATION = "evaluation.json"
_BYTES_AT_ONCE = 2**30  # A step that is only being checked is read in parts of this size.


def write_checksums(folder: Path) -> None:
    """Record the checksum of every file in a step's items, except the commit markers.

    Fingerprints alone would miss the corruption of a file that Orbax writes and never reads.
    """
    checksums = {}
    for file in sorted(folder.glob("*/**/*")):
        if file.is_file() and file.name != COMMIT_MARKER:
            checksums[file.relative_to(folder).as_posix()] = file_checksum(file)
    huggingface.write_json(checksums, folder / _CHECKSUMS)


def brief(error: Exception) -> str:
    """Shorten a library's error message, which may fill a screen, to one line."""
    one_line = " ".join(str(error).split())
    return one_line[:200]


@dataclasses.dataclass(frozen=True)
class RunFolder:
    """The output folder of a training run.

    Each `checkpoints/<step>/` holds the Orbax items `params`, `optimizer` and `record`. The record is JSON that
    describes the arrays of the other two items. docs/runs.md lists its keys.
    """

    path: Path

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def model_files(self) -> Path:
        """The folder of the Hugging Face config and tokenizer. Under LoRA, the frozen weights are stored here, once."""
        return self.path / "model"

    @property
    def lora_file(self) -> Path:
        """The adapter's config. PEFT's own file name would make `model_files` look like an adapter's folder."""
        return self.model_files / "lora.json"

    @property
    def replaced_files(self) -> Path:
        """The folder that keeps what `model_files` held before a deliberate change of a template or a grammar."""
        return self.path / "replaced"

    def step_folder(self, step: int) -> Path:
        return self.checkpoints / str(step)

    def is_ours(self) -> bool:
        """Return whether jaxprefix wrote this folder."""
        return ownership.is_run_folder(self.path)

    def claim(self) -> None:
        """Mark the folder as a run folder. Call this before anything else is written into it."""
        marker = self.path / ownership.MARK
        if not marker.exists():
            huggingface.write_json({"written_by": "jaxprefix"}, marker)
        self.checkpoints.mkdir(exist_ok=True)

    def adapter_base(self) -> str:
        """Return the source of the base model that the run's adapter belongs on."""
        if not self.lora_file.exists():
            raise InputError(f"{self.path} was trained without LoRA, so it has no adapter.")
        base = huggingface.read_json(self.lora_file).get("base_model_name_or_path")
        if not base or _is_own_copy_in_format_1(Path(base)):
            return str(self.model_files)
        return peft.base_source(self.lora_file)

    def write_model_files(self, model: Model, source: str | None) -> None:
        """Write what stays the same at every step. `source` is a hub id or folder that holds the frozen weights."""
        self.lora_file.unlink(missing_ok=True)
        if model.frozen is None:
            huggingface.write_config(model.module, self.model_files)
            return
        base = model.replace(module=model.module.with_arch(lora=None), params=model.frozen, frozen=None)
        huggingface.write_config(base.module, self.model_files)
        huggingface.write_tensors(huggingface.model_tensors(base), self.model_files / huggingface.WEIGHTS)
        huggingface.write_json(peft.adapter_config(model, source), self.lora_file)

    def steps(self) -> list[int]:
        """Return the steps whose save finished, in order. Until then, the name of a step's folder has a suffix."""
        return sorted(int(entry.name) for entry in self.checkpoints.glob("*") if entry.name.isdecimal())

    def find(self, step: int | None) -> int:
        """Return `step`, or the latest step if that is None. Raise `InputError` if the run has no such checkpoint."""
        steps = self.steps()
        if step is None:
            if not steps:
                raise InputError(f"{self.path} has no checkpoint.")
            return steps[-1]
        if step not in steps:
            raise InputError(f"{self.path} has no checkpoint {step}; its steps are {steps}.")
        return step

    def record(self, step: int) -> dict[str, Any]:
        """Read and check a step's record, without its arrays."""
        file = self.step_folder(step) / "record" / "metadata"
        record = _read_json(file)
        # The format is checked first, since a newer format may compute its checksum in another way.
        stored_format = record.get("format")
        if isinstance(stored_format, int) and stored_format > FORMAT:
            raise UnsupportedError(
                f"{self.path} has the format {stored_format}, and this release reads format {FORMAT}. "
                "Upgrade jaxprefix."
            )
        stored_checksum = record.pop("checksum", None)
        if stored_checksum != checksum(record):
            raise CorruptCheckpointError(f"{file} does not match its checksum.")
        return record

    def metrics(self, step: int) -> dict[str, float]:
        """Return what the step logged. A step is saved before it is evaluated, so its evaluation is a separate file."""
        metrics = self.record(step)["trainer"]["metrics"]
        evaluation = self.step_folder(step) / _EVALUATION
        if evaluation.exists():
            metrics.update(_read_json(evaluation))
        return metrics

    def awaits_evaluation(self, step: int) -> bool:
        """Return whether the run stopped after it saved this step and before it finished the step's evaluation."""
        was_due = self.record(step)["trainer"].get("awaits_evaluation", False)
        return was_due and not (self.step_folder(step) / _EVALUATION).exists()

    def write_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        """Add an evaluation to a saved step. The file is renamed into place, so a kill cannot leave half of it."""
        file = self.step_folder(step) / _EVALUATION
        temporary = file.with_suffix(".part")
        huggingface.write_json(metrics, temporary)
        temporary.replace(file)

    def changed_files(self, step: int, *names: str) -> list[Path]:
        """Return the model files that have changed since `step` was saved, other than by an amendment.

        If `names` are given, only those files are checked.
        """
        changed = []
        for name, digest in self.record(step)["files"].items():
            if names and name not in names:
                continue
            file = self.model_files / name
            if file_checksum(file) != digest and not self._was_amended(name, digest):
                changed.append(file)
        return changed

    def _was_amended(self, name: str, digest: str) -> bool:
        """Return whether a resume replaced this version of a file, and kept a copy of it."""
        is_amendable = name not in ("config.json", "lora.json")
        return is_amendable and file_checksum(self.replaced_files / digest) == digest

    def check(self, step: int) -> None:
        """Raise `CorruptCheckpointError` unless the step is intact."""
        leaves = self.record(step)["leaves"]
        folder = self.step_folder(step)
        for name, digest in _read_json(folder / _CHECKSUMS).items():
            if file_checksum(folder / name) != digest:
                raise CorruptCheckpointError(f"{folder / name} has changed or is missing.")
        for item in ("params", "optimizer"):
            for names in _in_parts(leaves[item]):
                self.read(step, item, names)

    def read_model(self, step: int | None = None, place_frozen: Place = place_weight) -> Model:
        """Load the parameters and versions of `step`, or of the latest step, as a model with a new lineage."""
        step = self.find(step)
        changed = self.changed_files(step, "config.json", "lora.json", "model.safetensors")
        if changed:
            raise ChangedInputError(f"{changed[0]} is not the file that step {step} was trained with.")

        module = huggingface.read_module(self.model_files)
        if self.lora_file.exists():
            module = module.with_arch(lora=peft.read_lora(self.lora_file))
            frozen = huggingface.read_weights(self.model_files, place_frozen)
            init = functools.partial(init_adapter, module)
        else:
            frozen = None
            init = module.init_params
        params = self.read_like(step, "params", jax.eval_shape(init, jax.random.key(0)))

        stored_versions = self.record(step)["versions"]
        versions = [stored_versions.get(name) for name in by_name(params)]
        return Model.create(module, params, jax.tree.unflatten(jax.tree.structure(params), versions), frozen)

    def read_like(self, step: int, item: str, shapes: PyTree) -> PyTree:
        """Read an item into the structure of `shapes`. The leaves' names, shapes and dtypes must match exactly."""
        if is_rehearsal():
            return blank_weights(shapes)
        arrays = self.read(step, item)
        wanted = by_name(shapes)
        differences = _signatures(arrays) ^ _signatures(wanted)
        if differences:
            name, _, _ = min(differences)
            raise InputError(f"{self.step_folder(step) / item} does not fit this run: it differs at {name}.")
        return jax.tree.unflatten(jax.tree.structure(shapes), [arrays[name] for name in wanted])

    def read(self, step: int, item: str, names: Collection[str] | None = None) -> dict[str, Array]:
        """Read the leaves of "params" or "optimizer", or only those in `names`, and check each one's fingerprint."""
        folder = self.step_folder(step) / item
        recorded = self.record(step)["leaves"][item]
        if names is not None:
            recorded = {name: leaf for name, leaf in recorded.items() if name in names}
        target = {
            name: jax.ShapeDtypeStruct(leaf["shape"], leaf["dtype"], sharding=weight_sharding(name, leaf["shape"]))
            for name, leaf in recorded.items()
        }
        try:
            restore_args = ocp.checkpoint_utils.construct_restore_args(target)
            request = ocp.args.PyTreeRestore(target, restore_args, partial_restore=True)
            with ocp.PyTreeCheckpointer() as checkpointer:
                arrays = checkpointer.restore(folder.resolve(), request)
            found = digests(arrays)
        except Exception as error:  # Orbax raises a bare Exception for a failed read.
            check_contact(error)
            if is_out_of_memory(error):
                raise
            raise CorruptCheckpointError(f"{folder} cannot be read: {brief(error)}") from None
        for name, leaf in recorded.items():
            if found.get(name) != leaf["fingerprint"]:
                raise CorruptCheckpointError(f"{folder}: {name} does not match its fingerprint.")
        return arrays


def _read_json(file: Path) -> dict[str, Any]:
    try:
        return huggingface.read_json(file)
    except InputError as error:
        raise CorruptCheckpointError(error) from None


def _is_own_copy_in_format_1(base: Path) -> bool:
    """Format 1 names a run's own `model/` by its absolute path, which is out of date if the run was moved or copied."""
    if not base.is_absolute() or base.name != "model":
        return False
    return not base.exists() or (base / "lora.json").exists()


def _signatures(leaves: Mapping[str, Any]) -> set[tuple[str, tuple[int, ...], str]]:
    return {(name, leaf.shape, leaf.dtype.name) for name, leaf in leaves.items()}


def _in_parts(leaves: Mapping[str, Any]) -> Iterator[list[str]]:
    """Split the leaves' names into parts that are small enough to read on a device that already holds a run."""
    part: list[str] = []
    part_bytes = 0
    for name, leaf in leaves.items():
        leaf_bytes = math.prod(leaf["shape"]) * np.dtype(leaf["dtype"]).itemsize
        if part and part_bytes + leaf_bytes > _BYTES_AT_ONCE:
            yield part
            part = []
            part_bytes = 0
        part.append(name)
        part_bytes += leaf_bytes
    yield part
