"""Walk a planned tree: forward from the root, and backward from the leaves with each node run once."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, PyTree

from jaxprefix.binding import Model
from jaxprefix.programs import passes
from jaxprefix.programs.passes import Boundary
from jaxprefix.programs.plan import Microbatch, Plan
from jaxprefix.programs.pullback import SavedPullback
from jaxprefix.programs.readout import Readout

__all__ = ["Node", "grow", "pull_back"]


class Node(struct.PyTreeNode):
    """A microbatch that has been run.

    Attributes:
        sources: The nodes that hold its ancestors.
        boundary: None if no other node can read it.
        pullback: None if the backward pass must run the node again to get one.
    """

    batch: Microbatch
    sources: tuple[int, ...] = struct.field(pytree_node=False)
    boundary: Boundary | None = None
    pullback: SavedPullback | None = None


def grow(
    model: Model, trunk: Sequence[Node], plan: Plan, temperature: Float[Array, ""], *, keep_open: bool
) -> tuple[tuple[Node, ...], list[Readout]]:
    """Run `plan` below `trunk`, and return all the nodes and the new ones' readouts.

    Only the first new node keeps its activations, so that the token budget bounds them however large the tree is.
    With `keep_open` every boundary is kept, for continuations that are not yet known.
    """
    nodes, readouts = list(trunk), []
    read_later = {source for sources in plan.sources for source in sources}
    for index, (batch, sources) in enumerate(zip(plan.microbatches, plan.sources, strict=True)):
        node = Node(jax.device_put(batch), (*range(len(trunk)), *(len(trunk) + source for source in sources)))
        boundary, readout, pullback = _forward(model, nodes, node, temperature)
        is_read = keep_open or index in read_later
        nodes.append(node.replace(boundary=boundary if is_read else None, pullback=None if index else pullback))
        readouts.append(readout)
        del boundary, pullback
    return tuple(nodes), readouts


def pull_back(model: Model, nodes: Sequence[Node], temperature: Float[Array, ""], cotangents: list[Readout]) -> PyTree:
    """Turn the cotangents of the last nodes' readouts into a gradient, through those nodes and all before them."""
    grads = _zeros_like(model.params)
    owed: dict[int, Boundary] = {}
    readout_cotangents = dict(enumerate(cotangents, start=len(nodes) - len(cotangents)))
    for index, node in reversed(list(enumerate(nodes))):
        pullback = node.pullback or _forward(model, nodes, node, temperature)[2]
        boundaries = [nodes[source].boundary for source in node.sources]
        no_boundary, no_readout = _output_shapes(model, nodes, node, temperature)
        own = (
            owed.pop(index, None) or _zeros_like(no_boundary),
            readout_cotangents.get(index) or _zeros_like(no_readout),
        )
        sums = [owed.get(source) or _zeros_like(nodes[source].boundary) for source in node.sources]
        grads, sums = passes.backward(pullback, (model.params, boundaries), own, (grads, sums))
        owed.update(zip(node.sources, sums, strict=True))
        del pullback, own
    return grads


def _arguments(model: Model, nodes: Sequence[Node], node: Node, temperature: Array) -> tuple:
    sources = [nodes[source] for source in node.sources]
    return (
        model.module,
        model.params,
        [s.boundary for s in sources],
        [s.batch for s in sources],
        node.batch,
        temperature,
    )


def _forward(model: Model, nodes: Sequence[Node], node: Node, temperature: Array) -> tuple:
    return passes.forward(*_arguments(model, nodes, node, temperature))


def _output_shapes(model: Model, nodes: Sequence[Node], node: Node, temperature: Array) -> tuple:
    return passes.forward.eval_shape(*_arguments(model, nodes, node, temperature))[:2]


def _zeros_like(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), tree)
