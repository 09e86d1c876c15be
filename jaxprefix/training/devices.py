"""Start a run's processes, and set its mesh."""

import contextlib
import re
from collections.abc import Iterator

import jax
import numpy as np
from jax.experimental import mesh_utils

from jaxprefix.errors import InputError, JaxprefixError
from jaxprefix.sharding import AXES
from jaxprefix.tasks import MeshConfig

__all__ = ["on_mesh"]

# How a collective says that its peer is gone. A silent loss is caught by JAX's heartbeat, which ends the process.
_LOST = re.compile("gloo|nccl", re.IGNORECASE)


@contextlib.contextmanager
def on_mesh(config: MeshConfig) -> Iterator[None]:
    """Join the run's other processes, if it has any, and set the mesh. A single device needs none."""
    if config.distributed and not jax.distributed.is_initialized():
        _join(config)
    mesh = _build(config)
    try:
        with jax.set_mesh(mesh if mesh.size > 1 else None):
            yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if jax.process_count() == 1 or isinstance(error, JaxprefixError) or not _LOST.search(str(error)):
            raise
        cause = f"{' '.join(str(error).split()):.200}"
        raise JaxprefixError(f"Lost contact with another process. Start all again to resume. ({cause})") from error


def _join(config: MeshConfig) -> None:
    try:
        jax.distributed.initialize(
            config.coordinator_address,
            config.num_processes,
            config.process_id,
            heartbeat_timeout_seconds=config.timeout,
            shutdown_timeout_seconds=config.timeout,
        )
    except (RuntimeError, ValueError) as error:
        remedy = "Outside Slurm, Open MPI or a TPU pod, set mesh.coordinator_address, num_processes and process_id."
        raise InputError(f"mesh.distributed: {error} {remedy}") from None


def _build(config: MeshConfig) -> jax.sharding.Mesh:
    count, others = jax.device_count(), config.data * config.tensor
    shape = config.data, config.fsdp or max(count // others, 1), config.tensor
    needed, must_fill = others * shape[1], jax.process_count() > 1 or not config.fsdp
    if needed > count or (must_fill and needed < count):
        sizes = ", ".join(f"{axis}={size}" for axis, size in zip(AXES, shape, strict=True))
        raise InputError(f"mesh: {sizes} takes {needed} devices, and there are {count}.")
    # Over whole slices and hosts, this puts the last axes on the fastest links.
    devices = mesh_utils.create_device_mesh(shape) if needed == count else np.reshape(jax.devices()[:needed], shape)
    return jax.sharding.Mesh(devices, AXES)
