"""A run folder's checkpoints."""

import dataclasses
import functools
import logging
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import jax
import optax
import orbax.checkpoint as ocp
from jaxtyping import PyTree

from jaxprefix.binding import Model, fingerprints, leaf_names
from jaxprefix.checkpoints import huggingface, peft
from jaxprefix.errors import InputError, UnsupportedError
from jaxprefix.models import base_model, init_adapter, with_lora

__all__ = ["RunFolder", "Saver", "digests"]

FORMAT = 1

logger = logging.getLogger(__name__)


def digests(tree: PyTree) -> dict[str, str]:
    """Each leaf's fingerprint in hexadecimal, by name."""
    words = fingerprints(tree).tolist() if jax.tree.leaves(tree) else []
    return {name: f"{high:08x}{low:08x}" for name, (high, low) in zip(leaf_names(tree), words, strict=True)}


@dataclasses.dataclass(frozen=True)
class RunFolder:
    """Reads `checkpoints/<step>/`, which holds the Orbax items `params`, `optimizer` and `record`."""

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

    def adapter_base(self) -> str:
        """The model that the run's adapter belongs on."""
        if not self.lora_file.exists():
            raise InputError(f"{self.path} was trained without LoRA, so it has no adapter.")
        return peft.base_source(self.lora_file)

    def write_model_files(self, model: Model, source: str | None) -> None:
        """Write what stays the same at every step. `source` is a hub id or folder that holds the frozen weights."""
        self.lora_file.unlink(missing_ok=True)
        if model.frozen is None:
            huggingface.write_config(model.module, self.model_files)
        else:
            huggingface.write_model(base_model(model), self.model_files)
            huggingface.write_json(peft.adapter_config(model, source or self.model_files), self.lora_file)

    def steps(self) -> list[int]:
        """The steps whose save finished, in order. Orbax gives a step its bare number only then."""
        return sorted(int(entry.name) for entry in self.checkpoints.glob("*") if entry.name.isdecimal())

    def record(self, step: int) -> dict[str, Any]:
        """Read a step's format, versions, fingerprints and the trainer's own state."""
        record = huggingface.read_json(self.checkpoints / str(step) / "record" / "metadata")
        if record.get("format") != FORMAT:
            raise UnsupportedError(
                f"{self.path} has the format {record.get('format')}, and this release reads format {FORMAT}. "
                "Upgrade jaxprefix."
            )
        return record

    def read_model(self, step: int | None = None) -> Model:
        """Load a step's parameters and versions, by default the latest's, as a new lineage."""
        steps = self.steps()
        if not steps or step not in (None, *steps):
            raise InputError(
                f"{self.path} has no checkpoint{'' if step is None else f' {step}'}; its steps are {steps}."
            )
        step = steps[-1] if step is None else step
        if self.lora_file.exists():
            base = huggingface.read_model(self.model_files)
            module, frozen = with_lora(base.module, peft.read_lora(self.lora_file)), base.params
            if digests(frozen) != self.record(step)["fingerprints"]["frozen"]:
                raise InputError(f"The frozen weights in {self.model_files} are not those that were trained on.")
            init = functools.partial(init_adapter, module)
        else:
            module, frozen = huggingface.read_module(self.model_files), None
            init = functools.partial(module.init_params)
        params = self._read(step, "params", jax.eval_shape(init, jax.random.key(0)))
        versions = map(self.record(step)["versions"].get, leaf_names(params))
        return Model.create(module, params, jax.tree.unflatten(jax.tree.structure(params), versions), frozen)

    def read_optimizer(self, step: int, shapes: optax.OptState) -> optax.OptState:
        return self._read(step, "optimizer", shapes)

    def _read(self, step: int, item: str, shapes: PyTree) -> PyTree:
        folder, saved = self.checkpoints / str(step), self.record(step)["fingerprints"][item]
        remedy = f"Move {folder} away to use the step before."
        device = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
        target = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=device), shapes)
        try:
            with ocp.StandardCheckpointer() as checkpointer:
                tree = checkpointer.restore((folder / item).resolve(), target)
        except Exception as error:  # Orbax raises a bare Exception for a failed read.
            raise InputError(f"{folder / item} cannot be read: {str(error)[:200]}. {remedy}") from None
        for name, digest in digests(tree).items():
            if digest != saved.get(name):
                raise InputError(f"{folder / item}: {name} does not match its fingerprint. {remedy}")
        return tree


class Saver:
    """Writes checkpoints in the background. An old step is deleted only once a newer one is whole."""

    def __init__(self, run: RunFolder, keep: int | None, model: Model, opt_state: optax.OptState) -> None:
        # Hashing the first state compiles now what every save needs.
        *_, self._frozen = map(digests, (model.params, opt_state, model.frozen))
        for unfinished in run.checkpoints.glob("*orbax-checkpoint-tmp*"):
            logger.warning("Discarding %s, whose save did not finish.", unfinished)
        options = ocp.CheckpointManagerOptions(max_to_keep=keep, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(run.checkpoints.resolve(), options=options)

    def save(self, step: int, model: Model, opt_state: optax.OptState, trainer: dict[str, Any]) -> None:
        """Start to save a step. `trainer` is whatever else a resume needs, as JSON."""
        arrays = {"params": model.params, "optimizer": opt_state}
        record = {
            "format": FORMAT,
            "versions": dict(zip(leaf_names(model.versions), map(int, jax.tree.leaves(model.versions)), strict=True)),
            "fingerprints": {item: digests(tree) for item, tree in arrays.items()} | {"frozen": self._frozen},
            "trainer": trainer,
        }
        items = {item: ocp.args.StandardSave(tree) for item, tree in arrays.items()}
        if not self._manager.save(step, args=ocp.args.Composite(record=ocp.args.JsonSave(record), **items)):
            raise InputError(f"Step {step} was not saved: {self._manager.directory} already has it or a later one.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._manager.close()
