"""The weights as a decoding step takes them: rounded, gathered and laid out once for all the steps of a rollout."""

from jaxtyping import PyTree

from jaxprefix.binding import Model, merge_weights
from jaxprefix.compiling import compiled
from jaxprefix.models import is_unrounded_matrix, place_in_bf16
from jaxprefix.sharding import as_weights, axis_sizes, gathered, place_weight

__all__ = ["decoding_weights"]


def decoding_weights(model: Model) -> PyTree:
    """Copy the weights where that spares a copy at every step."""
    arch = model.module.arch
    weights = merge_weights(model.params, model.frozen)
    if axis_sizes().get("fsdp", 1) > 1:
        weights = _gathered(weights, arch.bf16)
    is_rounded = not (arch.bf16 and is_unrounded_matrix("head", model.module.head(weights).matrix))
    # The kernels that multiply by one layer where it lies in its stack came to accelerators with bfloat16.
    return weights if is_rounded and arch.platform.has_bf16 else model.module.for_decoding(weights)


@compiled(static=["bf16"], gives="weights for decoding")
def _gathered(weights: PyTree, bf16: bool) -> PyTree:
    rounded = as_weights(weights, place_in_bf16 if bf16 else place_weight)
    return as_weights(as_weights(rounded), gathered)
