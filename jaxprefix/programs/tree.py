"""Walk a planned tree: forward from the root, and backward from the leaves with each node run once."""

from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, PyTree

from jaxprefix.binding import Model
from jaxprefix.models import Depths, Latent, is_key
from jaxprefix.programs import passes
from jaxprefix.programs.passes import Boundary
from jaxprefix.programs.plan import Microbatch, Plan
from jaxprefix.programs.pullback import SavedPullback
from jaxprefix.programs.readout import Readout

__all__ = ["Node", "Tree"]

_SHORT = 64  # Tokens. It is judged by shapes alone, which stay the same from step to step.


class Node(struct.PyTreeNode):
    """A microbatch that has been run.

    Attributes:
        sources: The nodes that hold its ancestors.
        short: Whether all sequences through it are short.
        boundary: None if no other node can read it.
        pullback: None if the backward pass must run the node again to get one.
    """

    batch: Microbatch
    latent: Latent
    sources: tuple[int, ...] = struct.field(pytree_node=False)
    short: bool = struct.field(pytree_node=False)
    boundary: Boundary | None = None
    pullback: SavedPullback | None = None


class Tree(struct.PyTreeNode):
    """The nodes that have been run, each after its sources. Nothing here checks the model: `Program` does."""

    depths: Depths = struct.field(pytree_node=False)
    temperature: Float[Array, ""]
    nodes: tuple[Node, ...] = ()

    def grow(self, model: Model, plan: Plan, latent: Latent, *, keep_open: bool) -> tuple[Self, list[Readout]]:
        """Run `plan` below the present nodes, which must be a single sequence, and return the new nodes' readouts.

        Only the first new node keeps its activations, so that the token budget bounds them however large the tree is.
        With `keep_open` every boundary is kept, for continuations that are not yet known.
        """
        nodes, trunk, readouts = list(self.nodes), len(self.nodes), []
        short = plan.results.shape[1] + sum(len(node.batch.tokens) for node in nodes) <= _SHORT
        read_later = {source for sources in plan.sources for source in sources}
        for index, (batch, sources, origin) in enumerate(
            zip(plan.microbatches, plan.sources, plan.origins, strict=True)
        ):
            own = latent if latent is None or not latent.ndim else latent[origin[0], 0 if is_key(latent) else origin[1]]
            node = Node(jax.device_put(batch), own, (*range(trunk), *(trunk + source for source in sources)), short)
            boundary, readout, pullback = passes.forward(*self._arguments(model, nodes, node))
            is_read = keep_open or index in read_later
            nodes.append(node.replace(boundary=boundary if is_read else None, pullback=None if index else pullback))
            readouts.append(readout)
            del boundary, pullback
        return self.replace(nodes=tuple(nodes)), readouts

    def pull_back(self, model: Model, cotangents: list[Readout]) -> PyTree:
        """Turn the cotangents of the last nodes' readouts into a gradient, through those nodes and all before them."""
        nodes, grads = self.nodes, _zeros_like(model.params)
        owed: dict[int, Boundary] = {}
        readout_cotangents = dict(enumerate(cotangents, start=len(nodes) - len(cotangents)))
        for index, node in reversed(list(enumerate(nodes))):
            arguments = self._arguments(model, nodes, node)
            pullback = node.pullback or passes.forward(*arguments)[2]
            boundaries = [nodes[source].boundary for source in node.sources]
            no_boundary, no_readout, _ = passes.forward.eval_shape(*arguments)
            own = (
                owed.pop(index, None) or _zeros_like(no_boundary),
                readout_cotangents.get(index) or _zeros_like(no_readout),
            )
            sums = [owed.get(source) or _zeros_like(nodes[source].boundary) for source in node.sources]
            grads, sums = passes.backward(pullback, (model.params, model.frozen, boundaries), own, (grads, sums))
            owed.update(zip(node.sources, sums, strict=True))
            del pullback, own
        return grads

    def _arguments(self, model: Model, nodes: Sequence[Node], node: Node) -> tuple:
        boundaries, batches = [nodes[i].boundary for i in node.sources], [nodes[i].batch for i in node.sources]
        weights = model.params, model.frozen
        return (
            model.module,
            self.depths,
            node.short,
            *weights,
            boundaries,
            batches,
            node.batch,
            node.latent,
            self.temperature,
        )


def _zeros_like(tree: PyTree) -> PyTree:
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, _zeros(tuple((x.shape, x.dtype) for x in leaves)))


@jax.jit(static_argnums=0)
def _zeros(shapes: tuple) -> list[Array]:
    return [jnp.zeros(*shape) for shape in shapes]
