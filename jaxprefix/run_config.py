"""The config keys that all tasks share."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from jaxprefix.parameters import param_spec
from jaxprefix.plugins import Found, passed_in_python
from jaxprefix.schedules import ScheduleConfig, StepsOrShare
from jaxprefix.settings import Section, Several, flatten
from jaxprefix.sharding import place_weight
from jaxprefix.text import text_fingerprint

__all__ = ["MeshConfig", "RunConfig"]

_TEXT_FILES = ("data.eval", "choices_file", "lexicon", "denominator", "decode.words", "decode.arpa", "decode.graph")

Interval = Annotated[StepsOrShare, Field(gt=0)]


class MeshConfig(Section):
    data: PositiveInt = 1
    """The number of copies of the model, each of which takes its share of a step's rows."""
    fsdp: PositiveInt | None = None
    """The devices that share the rows too, and each hold a part of the weights. By default, all that are left."""
    tensor: PositiveInt = 1
    """The devices that work on the same rows, each with a part of the heads and of the MLP."""
    expert: PositiveInt = 1
    """The devices that work on the same rows, each with a part of a model's experts and all of its other weights."""
    distributed: bool = Field(default=False, exclude=True)
    """Join other processes through `jax.distributed`, which finds them under Slurm, Open MPI or on a TPU pod."""
    coordinator_address: str | None = Field(default=None, exclude=True)
    """The first process's `host:port`. It is needed only outside Slurm, Open MPI and TPU pods."""
    num_processes: PositiveInt | None = Field(default=None, exclude=True)
    """The number of processes. It is needed only outside Slurm, Open MPI and TPU pods."""
    process_id: NonNegativeInt | None = Field(default=None, exclude=True)
    """This process's number, from 0. It is needed only outside Slurm, Open MPI and TPU pods."""
    timeout: int = Field(default=100, ge=10)
    """The seconds of silence after which another process counts as lost."""

    @pydantic.model_validator(mode="after")
    def _processes_are_switched_on(self) -> Self:
        if not self.distributed and (self.coordinator_address or self.num_processes or self.process_id):
            raise ValueError("coordinator_address, num_processes and process_id need mesh.distributed=true.")
        return self


class RunConfig(ScheduleConfig):
    task: str
    """What to train."""
    output_dir: str
    """The run folder. If it already holds a checkpoint, the run resumes from the latest."""
    seed: int = Field(default=42, ge=0, lt=2**32)
    """The seed of random weights, of the order of the data and of sampling."""
    max_steps: NonNegativeInt | None = None
    """The number of optimizer steps. By default, or at -1, as many as `num_train_epochs` takes."""
    num_train_epochs: PositiveFloat = 3.0
    """The number of passes over the data, if `max_steps` is not set."""
    save_steps: Interval = 500
    """Save every this many steps, and at the end. A value below 1 is a share of the run."""
    save_total_limit: PositiveInt | None = None
    """Keep only this many of the latest checkpoints, and the one that evaluated best."""
    eval_steps: Interval | None = None
    """Evaluate every this many steps, as well as at step 0 and at the end. A value below 1 is a share of the run."""
    logging_steps: Interval = 10
    """Keep sample completions every this many steps, or share of the run. Metrics are written at every step."""
    log_completions: bool = False
    """Show the sample completions in the terminal too, and write every episode to `trajectories.jsonl`."""
    report_to: Several[Literal["tensorboard", "wandb", "none"]] = ("tensorboard",)
    """Where metrics go besides `metrics.jsonl`: `tensorboard`, `wandb`, both, or `none`."""
    run_name: str | None = None
    """The run's name in Weights & Biases. By default it is the name of `output_dir`."""
    optimizer: Any = None
    """An optax optimizer in place of AdamW and its clipping: `file.py:name`, an import path or, in Python, the object.
    A function, such as `optax.lion`, is called with the learning rate's schedule."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's decoupled weight decay, which acts on all but biases and norms."""
    adam_beta1: float = Field(default=0.9, ge=0, lt=1)
    """The decay of AdamW's first moment."""
    adam_beta2: float = Field(default=0.999, ge=0, lt=1)
    """The decay of AdamW's second moment."""
    adam_epsilon: PositiveFloat = 1e-8
    """The constant in AdamW's denominator."""
    max_grad_norm: NonNegativeFloat = 1.0
    """Clip the gradient to this L2 norm before AdamW. At 0 it is not clipped."""
    full_determinism: bool = False
    """On a GPU, use only kernels that repeat their results bit for bit, so that a resumed run does. They are slower."""
    mesh: MeshConfig = MeshConfig()

    _code: dict[str, Found] = pydantic.PrivateAttr(default_factory=dict)

    def with_code(self, **code: Found) -> Self:
        """Attach the objects that the keys `task` and `optimizer` name."""
        config = self.model_copy()
        config._code = code
        return config

    def code(self, key: str) -> Any:
        """The object that `with_code` attached for `key`."""
        return self._code[key].value

    def steps(self, steps_per_epoch: float) -> int:
        """The length of the run."""
        if self.max_steps is not None:
            return self.max_steps
        return math.ceil(self.num_train_epochs * steps_per_epoch)

    def resolved(self, saved: Mapping[str, Any] | None) -> Self:
        """Settle the keys that depend on the device or the moment: anew for a new run, else as they were `saved`."""
        model = dict(self)["model"].resolved(saved and saved["model"])
        return self.model_copy(update={"model": model})

    def fingerprints(self) -> dict[str, str | None]:
        """The fingerprint of each text file that the config names, by its key. A file that is gone has None."""
        values = flatten(self.model_dump())
        texts = {key: text_fingerprint(values[key]) for key in _TEXT_FILES if isinstance(values.get(key), str)}
        return texts | {key: found.fingerprint for key, found in self._code.items()}

    def at_its_heaviest(self) -> Self:
        """The config that an estimate walks, under which no work is left out."""
        return self

    def memory_keys(self) -> list[str]:
        """The keys to lower when the device runs out of memory."""
        return ["per_device_train_batch_size"]

    def place_frozen(self, name: str, x: Any) -> Any:
        """Put a weight that is never trained on the device, as this run holds it."""
        return place_weight(name, x)

    def decays(self, name: str) -> bool:
        """Whether weight decay acts on the parameter of this name."""
        return param_spec(name).decays

    @pydantic.field_validator("max_steps", mode="before")
    @classmethod
    def _minus_one_is_unset(cls, value: object) -> object:
        return None if value in (-1, "-1") else value

    @pydantic.field_serializer("optimizer")
    def _name_the_optimizer(self, optimizer: object) -> str | None:
        if optimizer is None or isinstance(optimizer, str):
            return optimizer
        return passed_in_python(optimizer)
