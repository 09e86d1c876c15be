"""The only scan over weights or memory in the decoders, which keeps its operands in the order that JAX needs.

The backward pass adds the gradients of weights and memory in place (see `programs.accumulate`). jax 0.10 computes
those gradients wrongly if a scan lists an activation before them, among its scanned inputs or among the arrays that
its body closes over. `add_pullback` refuses such a scan.
"""

from collections.abc import Callable

from jax import lax
from jaxtyping import PyTree

__all__ = ["ordered_scan"]


def ordered_scan(
    step: Callable[[PyTree, PyTree, PyTree, PyTree], tuple[PyTree, PyTree]],
    carry: PyTree,
    *,
    weights: PyTree = None,
    memory: PyTree = None,
    activations: PyTree = None,
    length: int | None = None,
) -> tuple[PyTree, PyTree]:
    """Run `lax.scan` over the leading axis of `weights`, `memory` and `activations`.

    Args:
        step: Takes the carry and one slice each of `weights`, `memory` and `activations`, and returns the next carry
            and an output. It may close over weights, memory and arrays that have no gradient. An activation that
            every step reads belongs in the carry.
        carry: The first step's carry.
        weights: Stacked parameters, exactly as the model was given them.
        memory: What `Layout.memory` gave, or a slice of it.
        activations: Anything else that is scanned, such as arrays that were computed from weights or memory.
        length: The number of steps, which is needed only if nothing is scanned.

    Returns:
        The last carry, and the outputs of all steps on a leading axis.
    """

    def body(carry: PyTree, slices: tuple[PyTree, PyTree, PyTree]) -> tuple[PyTree, PyTree]:
        return step(carry, *slices)

    return lax.scan(body, carry, (weights, memory, activations), length=length)
