"""Connect a run's processes, and set its device mesh."""

import contextlib
import logging
import math
import os
from collections.abc import Iterator

import jax
import numpy as np
from jax._src.xla_bridge import backends_are_initialized
from jax.experimental import mesh_utils

from jaxprefix.errors import InputError
from jaxprefix.kernels.platform import Platform
from jaxprefix.run_config import MeshConfig
from jaxprefix.sharding import AXES, EXPERT, axis_sizes, check_contact

__all__ = ["make_deterministic", "mesh_shape", "on_mesh"]

logger = logging.getLogger(__name__)

_DETERMINISTIC = "--xla_gpu_deterministic_ops=true"


def make_deterministic() -> None:
    """Make XLA choose its GPU kernels without timing them, and avoid those that sum in a varying order."""
    flags = os.environ.get("XLA_FLAGS", "")
    spellings = (_DETERMINISTIC, _DETERMINISTIC.removesuffix("=true"))
    if any(flag in spellings for flag in flags.split()):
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
    """Join the run's other processes, if it has any, and set the mesh. On a single device, no mesh is set."""
    if config.distributed and not jax.distributed.is_initialized():
        _join(config)
    mesh = _build_mesh(config)
    axis_sizes()  # This raises if the caller has set a mesh with other axes.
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
        check_contact(error)
        raise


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


def mesh_shape(config: MeshConfig, count: int) -> dict[str, int]:
    """Return the size of each of the mesh's axes, given `count` devices."""
    fsdp = config.fsdp or max(count // (config.data * config.tensor * config.expert), 1)
    shape = dict(zip(AXES, (config.data, fsdp, config.tensor), strict=True))
    if config.expert > 1:
        shape[EXPERT] = config.expert
    needed = math.prod(shape.values())
    # Devices may stay idle only in a single process, and only if the config asks for that by setting `fsdp`.
    must_use_all = jax.process_count() > 1 or not config.fsdp
    if needed > count or (must_use_all and needed < count):
        sizes = ", ".join(f"{axis}={size}" for axis, size in shape.items())
        raise InputError(f"mesh: {sizes} takes {needed} devices, and there are {count}.")
    return shape


def _build_mesh(config: MeshConfig) -> jax.sharding.Mesh:
    axes, shape = zip(*mesh_shape(config, jax.device_count()).items(), strict=True)
    needed = math.prod(shape)
    if needed < jax.device_count():
        return jax.sharding.Mesh(np.reshape(jax.devices()[:needed], shape), axes)
    # `create_device_mesh` puts the last axes on the fastest links, but it needs all the devices.
    return jax.sharding.Mesh(mesh_utils.create_device_mesh(shape), axes)
