"""The config keys that all tasks share."""

import math
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from jaxprefix.settings import Section, flatten
from jaxprefix.sharding import place_weight
from jaxprefix.text import text_fingerprint

__all__ = ["MeshConfig", "RunConfig"]


_TEXT_FILES = ("data.eval", "choices_file", "lexicon", "denominator", "decode.words", "decode.arpa", "decode.graph")


class MeshConfig(Section):
    data: PositiveInt = 1
    """Copies of the model, each of which takes its share of a step's rows."""
    fsdp: PositiveInt | None = None
    """Devices that share the rows too, and hold a part each of the weights and optimizer. By default, all the rest."""
    tensor: PositiveInt = 1
    """Devices that work on the same rows, each with a part of the heads and of the MLP."""
    distributed: bool = Field(default=False, exclude=True)
    """Join other processes through `jax.distributed`, which finds them under Slurm, Open MPI or on a TPU pod."""
    coordinator_address: str | None = Field(default=None, exclude=True)
    """Elsewhere, the first process's `host:port`."""
    num_processes: PositiveInt | None = Field(default=None, exclude=True)
    """Elsewhere, how many processes there are."""
    process_id: NonNegativeInt | None = Field(default=None, exclude=True)
    """Elsewhere, which of them this is, from 0."""
    timeout: int = Field(default=100, ge=10)
    """The seconds of silence after which another process counts as lost."""

    @model_validator(mode="after")
    def _processes_are_switched_on(self) -> Self:
        if not self.distributed and (self.coordinator_address or self.num_processes or self.process_id):
            raise ValueError("coordinator_address, num_processes and process_id need mesh.distributed=true.")
        return self


class RunConfig(Section):
    task: str
    """What to train."""
    output_dir: str
    """The run folder. If it already holds a checkpoint, the run resumes from the latest."""
    seed: int = Field(default=42, ge=0, lt=2**32)
    """Seeds random weights, the order of the data and sampling."""
    max_steps: NonNegativeInt | None = None
    """The number of optimizer steps. By default, as many as `num_train_epochs` takes."""
    num_train_epochs: PositiveFloat = 3.0
    """Passes over the data, if `max_steps` is not set."""
    save_steps: PositiveInt = 500
    """Save every this many steps, and at the end."""
    save_total_limit: PositiveInt | None = None
    """Keep only this many of the latest checkpoints, and the one that evaluated best."""
    eval_steps: PositiveInt | None = None
    """Evaluate every this many steps, as well as at step 0 and at the end."""
    logging_steps: PositiveInt = 10
    """Keep sample completions every this many steps. Metrics are written at every step."""
    log_completions: bool = False
    """Also show those samples in the terminal."""
    learning_rate: NonNegativeFloat = 1e-6
    """AdamW's peak learning rate."""
    lr_scheduler_type: Literal["linear", "cosine", "constant", "constant_with_warmup"] = "linear"
    """How the rate falls to 0 at the last step. `constant` has no warm-up."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the rate rises from 0."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled weight decay, on all but biases and norms."""
    adam_beta1: float = Field(default=0.9, ge=0, lt=1)
    """The decay of Adam's first moment."""
    adam_beta2: float = Field(default=0.999, ge=0, lt=1)
    """The decay of Adam's second moment."""
    adam_epsilon: PositiveFloat = 1e-8
    """Added to Adam's denominator."""
    max_grad_norm: NonNegativeFloat = 1.0
    """Clip the gradient to this L2 norm; 0 does not clip."""
    full_determinism: bool = False
    """On a GPU, use only kernels that repeat their results bit for bit, so that a resumed run does. They are slower."""
    mesh: MeshConfig = MeshConfig()

    def steps(self, steps_per_epoch: float) -> int:
        return math.ceil(self.num_train_epochs * steps_per_epoch) if self.max_steps is None else self.max_steps

    def resolved(self, saved: Mapping[str, Any] | None) -> Self:
        """Settle the keys that depend on the device or the moment: anew for a new run, else as they were `saved`."""
        return self.model_copy(update={"model": dict(self)["model"].resolved(saved and saved["model"])})

    def fingerprints(self) -> dict[str, str | None]:
        """By key, those of the text files that the config names. A file that is gone has None."""
        values = flatten(self.model_dump())
        return {key: text_fingerprint(values.get(key)) for key in _TEXT_FILES}

    def at_its_heaviest(self) -> Self:
        """The config that a rehearsal walks, under which no work is left out."""
        return self

    def memory_keys(self) -> list[str]:
        """The keys to lower when the device runs out of memory."""
        return ["per_device_train_batch_size"]

    def place_frozen(self, name: str, x: Any) -> Any:
        """Put a weight that is never trained on the device, as this run holds it."""
        return place_weight(name, x)

    def decays(self, name: str) -> bool:
        """Whether weight decay acts on the parameter of this name."""
        return not name.endswith(("bias", "scale"))
