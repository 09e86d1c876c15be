"""Walk a planned tree depth first, holding only the nodes on the way from its root to the one being run."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Self

from flax import struct
from jaxtyping import Array, Float, PyTree

from jaxprefix.binding import Model
from jaxprefix.models import Latent, latent_at
from jaxprefix.programs import passes
from jaxprefix.programs.passes import Boundary, Method
from jaxprefix.programs.plan import Microbatch, Plan
from jaxprefix.programs.pullback import SavedPullback
from jaxprefix.programs.readout import Readout
from jaxprefix.programs.trunk import Trunk

__all__ = ["Node", "Tree"]

_SHORT = 64  # Tokens. It is judged by the width of the rows, and not by the tree, which changes more often.


class Node(struct.PyTreeNode):
    """A microbatch that has been run.

    Attributes:
        sources: The nodes that hold its ancestors.
        boundary, pullback: None if they were let go; the backward pass then runs the node again.
    """

    batch: Microbatch
    latent: Latent
    sources: tuple[int, ...] = struct.field(pytree_node=False)
    method: Method = struct.field(pytree_node=False)
    boundary: Boundary | None = None
    pullback: SavedPullback | None = None


class Tree(struct.PyTreeNode):
    """The nodes that have been run, each after its sources. Nothing here checks the model: `Program` does."""

    method: Method = struct.field(pytree_node=False)
    temperature: Float[Array, ""]
    nodes: tuple[Node, ...] = ()

    def grow(self, model: Model, plan: Plan, trunk: Trunk, latent: Latent, *, read: bool) -> tuple[Self, list[Readout]]:
        """Run `plan` with each row below its prompt in `trunk`, and return the new nodes' readouts.

        Only the new nodes on the way to the first leaf keep their activations. Without `read`, all keep their
        boundaries, for continuations that are not yet known.
        """
        nodes, first, readouts = list(self.nodes), len(self.nodes), []
        short = plan.results.shape[1] <= _SHORT and all(node.method.short for node in nodes)
        method = dataclasses.replace(self.method, short=short, reads=read)
        capacities = [len(node.batch.tokens) // len(trunk.lanes) for node in nodes]
        last_reader = {source: index for index, sources in enumerate(plan.sources) for source in sources}
        for index, (batch, sources, (rows, positions)) in enumerate(
            zip(plan.microbatches, plan.sources, plan.origins, strict=True)
        ):
            own_sources = (*range(first), *(first + source for source in sources))
            node = Node(trunk.graft(batch, rows, capacities), latent_at(latent, rows, positions), own_sources, method)
            node, readout = self._run(model, nodes, node)
            on_first_path = len(sources) == index and (not index or nodes[-1].pullback is not None)
            nodes.append(node if on_first_path else node.replace(pullback=None))
            readouts.append(readout)
            del node
            for done in (i for i in (*sources, index) if read and last_reader.get(i, i) == index):
                # A node that keeps its pullback is not run again, so its readers will need this boundary.
                if nodes[first + done].pullback is None or done not in last_reader:
                    nodes[first + done] = nodes[first + done].replace(boundary=None)
        return self.replace(nodes=tuple(nodes)), readouts

    def pull_back(self, model: Model, cotangents: list[Readout]) -> PyTree:
        """Turn the cotangents of the last nodes' readouts into a gradient, through those nodes and all before them.

        Each node is pulled back once, as soon as all that read it have been.
        """
        given = dict(enumerate(cotangents, start=len(self.nodes) - len(cotangents)))
        readers = collections.Counter(source for node in self.nodes for source in node.sources)
        grads, path, owed = passes.zero_weights(model.params), dict[int, Node](), dict[int, Boundary]()
        for index, node in enumerate(self.nodes):
            path[index] = self._run(model, path, node)[0] if readers[index] and node.boundary is None else node
            while finished := [i for i in path if not readers[i]]:
                node = path.pop(done := finished[-1])
                pullback = node.pullback or self._run(model, path, node)[0].pullback
                inputs = model.params, model.frozen, [path[source].boundary for source in node.sources]
                sums = [owed.get(source) or passes.zero_boundary(path[source].boundary) for source in node.sources]
                grads, sums = passes.backward(pullback, inputs, owed.pop(done, None), given.get(done), (grads, sums))
                owed.update(zip(node.sources, sums, strict=True))
                readers.subtract(node.sources)
                del node, pullback, inputs, sums
        return grads

    def _run(self, model: Model, nodes: Sequence[Node] | Mapping[int, Node], node: Node) -> tuple[Node, Readout]:
        sources = [nodes[source] for source in node.sources]
        boundary, readout, pullback = passes.forward(
            model.module,
            node.method,
            model.params,
            model.frozen,
            [source.boundary for source in sources],
            [source.batch.ends for source in sources],
            node.batch,
            node.latent,
            self.temperature,
        )
        return node.replace(boundary=boundary, pullback=pullback), readout
