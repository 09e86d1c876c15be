"""How much of a device's memory is left for caches and activations.

Nothing here looks at what is in use at the moment, which would change the compiled shapes from step to step.
"""

import functools
import math

import jax
import numpy as np
from flax import traverse_util
from jaxtyping import PyTree

from jaxprefix.binding import Model, merge_weights
from jaxprefix.models import Depths
from jaxprefix.parameters import param_spec
from jaxprefix.sharding import EXPERT, axis_sizes, broadcast_from_first

__all__ = ["cache_bytes", "kept_slots"]

_MOST_ON_A_CPU = 2**33  # Bytes of activations. Other programs share a CPU's memory.


def cache_bytes(model: Model) -> int:
    """The bytes that a prefix cache may take on each device."""
    total = _total(model)
    spare = total - _training_bytes(model) - _decoding_bytes(model)
    return min(max(spare // 2, total // 16), total // 4)


def kept_slots(model: Model, depths: Depths, checkpointing: bool | None, beside: int = 0) -> int:
    """How many of a lane's slots can keep all their activations at once, `beside` this many bytes of other arrays.

    A caller who asks for `checkpointing` is short of memory, and gets a quarter as many.
    """
    total = _total(model)
    room = (total - _training_bytes(model) - beside) * 2 // 3
    if model.module.arch.platform.is_cpu:
        room = min(room, total // 4, _MOST_ON_A_CPU)
    weights = traverse_util.flatten_dict(merge_weights(model.params, model.frozen))
    linear_maps = [x for path, x in weights.items() if param_spec(path).kind == "linear"]
    outputs = sum(math.prod(x.shape[:-2]) * x.shape[-1] for x in linear_maps)
    router = model.module.arch.router
    if router:
        # Of its experts a token keeps the first product, in tiles of which up to half may be padding.
        first_matrices = [x for path, x in weights.items() if path[-1] == "gate_up_proj"]
        outputs += sum(2 * router.per_token * len(x) * x.shape[-1] for x in first_matrices)
    # Beside its products in float32, a layer keeps about half as much again: its input, keys and attention's output.
    slot_bytes = 6 * outputs * max(depths.backprop_depth, 1) // axis_sizes().get("tensor", 1)
    return max(room, 0) // slot_bytes // (4 if checkpointing else 1)


def _training_bytes(model: Model) -> int:
    """A trained weight has a gradient and two moments."""
    trained = sum(size * itemsize for size, itemsize in _held(model.params))
    frozen = sum(size * itemsize for size, itemsize in _held(model.frozen))
    return (4 * trained + frozen) // (axis_sizes().get("fsdp", 1) * axis_sizes().get("tensor", 1))


def _decoding_bytes(model: Model) -> int:
    """At most, decoding has a copy of every weight that only `tensor` cuts."""
    count = sum(size for size, _ in _held(model.params) + _held(model.frozen))
    return count * (2 if model.module.arch.bf16 else 4) // axis_sizes().get("tensor", 1)


def _held(weights: PyTree) -> list[tuple[int, int]]:
    """For each weight, the number of its values that the mesh's `expert` axis leaves to a device, and their width."""
    held = []
    for path, x in traverse_util.flatten_dict(weights or {}).items():
        shards = axis_sizes().get(EXPERT, 1) if param_spec(path).by_expert else 1
        held.append((x.size // shards, x.dtype.itemsize))
    return held


def _total(model: Model) -> int:
    memory = model.module.arch.platform.memory
    return _in_all_processes(memory) if axis_sizes() and jax.process_count() > 1 else memory


@functools.cache
def _in_all_processes(memory: int) -> int:
    """Processes whose memory differs a little must still compile the same programs."""
    with jax.ensure_compile_time_eval():
        return int(broadcast_from_first(np.array([memory], np.int64))[0])
