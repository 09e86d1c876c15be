"""Start a run's processes, and set its mesh."""

import contextlib
import logging
import math
import os
import re
from collections.abc import Iterator

import jax
import numpy as np
from jax._src.xla_bridge import backends_are_initialized
from jax.experimental import mesh_utils

from jaxprefix.errors import InputError, JaxprefixError
from jaxprefix.kernels.platform import Platform
from jaxprefix.run_config import MeshConfig
from jaxprefix.sharding import AXES, axis_sizes

__all__ = ["make_deterministic", "mesh_shape", "on_mesh"]

logger = logging.getLogger(__name__)

# How a collective says that its peer is gone. A silent loss is caught by JAX's heartbeat, which ends the process.
_LOST = re.compile("gloo|nccl", re.IGNORECASE)
_DETERMINISTIC = "--xla_gpu_deterministic_ops=true"


def make_deterministic() -> None:
    """Have XLA choose a GPU's kernels without timing them, and use none that adds in a changing order."""
    flags = os.environ.get("XLA_FLAGS", "")
    if {_DETERMINISTIC, _DETERMINISTIC.removesuffix("=true")} & set(flags.split()):
        return
    if not backends_are_initialized():
        os.environ["XLA_FLAGS"] = f"{flags} {_DETERMINISTIC}".strip()
    elif Platform.current().name == "gpu":
        raise InputError(
            "full_determinism cannot be switched on once JAX has used the GPU. "
            f"Call jp.train first, or set XLA_FLAGS={_DETERMINISTIC} before Python starts."
        )


@contextlib.contextmanager
def on_mesh(config: MeshConfig) -> Iterator[None]:
    """Join the run's other processes, if it has any, and set the mesh. A single device needs none."""
    if config.distributed and not jax.distributed.is_initialized():
        _join(config)
    mesh = _build(config)
    axis_sizes()  # This refuses a caller's mesh that has other axes.
    outer = jax.sharding.get_abstract_mesh()
    if outer.size > 1 and outer.shape != mesh.shape:
        logger.warning(
            "The run takes the mesh %s from the config's mesh keys, in place of the mesh %s that jax.set_mesh has set.",
            dict(mesh.shape),
            dict(outer.shape),
        )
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


def mesh_shape(config: MeshConfig, count: int) -> tuple[int, int, int]:
    """The sizes of `AXES` on `count` devices."""
    others = config.data * config.tensor
    shape = config.data, config.fsdp or max(count // others, 1), config.tensor
    needed = math.prod(shape)
    must_fill = jax.process_count() > 1 or not config.fsdp
    if needed > count or (must_fill and needed < count):
        sizes = ", ".join(f"{axis}={size}" for axis, size in zip(AXES, shape, strict=True))
        raise InputError(f"mesh: {sizes} takes {needed} devices, and there are {count}.")
    return shape


def _build(config: MeshConfig) -> jax.sharding.Mesh:
    shape = mesh_shape(config, jax.device_count())
    if math.prod(shape) < jax.device_count():
        return jax.sharding.Mesh(np.reshape(jax.devices()[: math.prod(shape)], shape), AXES)
    # Over whole slices and hosts, this puts the last axes on the fastest links.
    return jax.sharding.Mesh(mesh_utils.create_device_mesh(shape), AXES)
