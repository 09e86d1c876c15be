"""Walk a planned tree depth first, holding only the nodes on the way from its root to the one being run."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
from flax import struct
from jaxtyping import Array, Float, PyTree

from jaxprefix.binding import Model
from jaxprefix.compiling import is_traced
from jaxprefix.kernels.filters import Filters
from jaxprefix.kernels.readout import Readout
from jaxprefix.models import Architecture, Conditioning, Depths
from jaxprefix.models.routing import Routing
from jaxprefix.programs import passes
from jaxprefix.programs.boundary import Boundary, with_capacity, zero_boundary
from jaxprefix.programs.context import Context
from jaxprefix.programs.memory import kept_slots
from jaxprefix.programs.passes import PassOptions
from jaxprefix.programs.plan import Microbatch, Plan
from jaxprefix.programs.prompt_ends import PromptEnds
from jaxprefix.programs.pullback import SavedPullback
from jaxprefix.programs.sizing import Sizing

__all__ = ["SHORT", "Node", "Options", "Tree"]

SHORT = 64  # Tokens. It is judged by the width of the rows, and not by the tree, which changes more often.


@dataclasses.dataclass(frozen=True)
class Options:
    """A caller's static choices; see `score`."""

    depths: Depths
    filters: Filters
    token_budget: int | None
    checkpointing: bool | None

    def sizing(self, arch: Architecture) -> Sizing:
        return Sizing(
            arch.platform, self.token_budget, in_blocks=_recomputes_in_blocks(arch) and bool(self.checkpointing)
        )


def _recomputes_in_blocks(arch: Architecture) -> bool:
    """A block would give each expert too few rows for a product, and would add a gradient of all experts."""
    return arch.platform.is_cpu and arch.router is None


class Node(struct.PyTreeNode):
    """A microbatch that has been run.

    Attributes:
        sources: The nodes that hold its ancestors.
        context: If there is one, the node reads its first `packed` sources through it, as if they were one.
        boundary, pullback: None if they were let go; the backward pass then runs the node again.
        routing: That of a model with experts. It is never let go, so every run of the node takes the same routes.
    """

    batch: Microbatch
    conditioning: Conditioning
    sources: tuple[int, ...] = struct.field(pytree_node=False)
    pass_options: PassOptions = struct.field(pytree_node=False)
    context: Context | None = None
    packed: int = struct.field(pytree_node=False, default=0)
    boundary: Boundary | None = None
    pullback: SavedPullback | None = None
    routing: Routing | None = None


Nodes = Sequence[Node] | Mapping[int, Node]


class Tree(struct.PyTreeNode):
    """The nodes that have been run, each after its sources. Nothing here checks the model: `Program` does.

    Attributes:
        is_nested: Whether the nodes come from several calls of `grow`.
    """

    options: Options = struct.field(pytree_node=False)
    temperature: Float[Array, ""]
    nodes: tuple[Node, ...] = ()
    is_nested: bool = struct.field(pytree_node=False, default=False)

    def grow(
        self, model: Model, plan: Plan, prompt_ends: PromptEnds, conditioning: Conditioning, *, read: bool
    ) -> tuple[Self, list[Readout]]:
        """Run `plan` with each row below its prompt, and return the new nodes' readouts.

        Only the new nodes on the way to the first leaf keep their activations. Without `read`, all keep their
        boundaries, for continuations that are not yet known.
        """
        nodes = list(self.nodes)
        first = len(nodes)
        short = plan.width <= SHORT and all(node.pass_options.short for node in nodes)
        checkpointing = self._must_recompute(model, plan)
        in_blocks = checkpointing and _recomputes_in_blocks(model.module.arch)

        # A pass is compiled for the number of buffers that it reads. So the nodes of a program that has been extended
        # are read as one packed buffer, or every further turn would compile again.
        ends: list[np.ndarray | Array] = [node.batch.ends for node in nodes]
        context = None
        if self.is_nested and not is_traced(prompt_ends, ends):
            context, prompt_ends = Context.of(prompt_ends, ends)
            ends = [context.ends]
        capacities = [len(each) // len(prompt_ends.lanes) for each in ends]

        last_reader = {source: index for index, sources in enumerate(plan.sources) for source in sources}
        readouts = []
        for index, batch in enumerate(plan.microbatches):
            sources = plan.sources[index]
            rows, positions = plan.origins[index]
            pass_options = PassOptions(
                self.options.depths, plan.sizes[index], checkpointing, in_blocks, self.options.filters, short, read
            )
            # The plan knows only the new rows. Grafting makes its roots attend to the ends of their prompts.
            node = Node(
                batch=prompt_ends.graft(batch, rows, capacities),
                conditioning=conditioning.at(rows, positions),
                sources=(*range(first), *(first + source for source in sources)),
                pass_options=pass_options,
                context=context,
                packed=first if context else 0,
            )
            node, readout = self._run(model, nodes, node)
            readouts.append(readout)

            # Memory may hold the activations of one path. The first is kept, because the backward pass begins there.
            is_on_first_path = len(sources) == index and (not index or nodes[-1].pullback is not None)
            nodes.append(node if is_on_first_path else node.replace(pullback=None))
            del node  # Its activations must go before the next node's are made.

            # Keys and values go once their last reader has run. But a node that keeps its activations is not run again,
            # so it keeps them too, for the second run of its readers.
            finished = [each for each in (*sources, index) if read and last_reader.get(each, each) == index]
            for each in finished:
                if nodes[first + each].pullback is None or each not in last_reader:
                    nodes[first + each] = nodes[first + each].replace(boundary=None)
        return self.replace(nodes=tuple(nodes), is_nested=first > 0), readouts

    def pull_back(self, model: Model, cotangents: list[Readout], of_routers: Sequence[np.ndarray] = ()) -> PyTree:
        """Turn the cotangents of the last nodes' readouts into a gradient, through those nodes and all before them.

        A node's output is read by the loss and by its descendants. Backpropagation is linear, so their cotangents can
        be summed first, and the node pulled back once for all of them. That is what sharing a gradient means.

        Args:
            of_routers: For every node, the cotangent of its routing's probabilities, if the loss reads those.
        """
        from_loss = dict(enumerate(cotangents, start=len(self.nodes) - len(cotangents)))
        from_readers: dict[int, Boundary] = {}  # The sum so far of the cotangents of each node's boundary.
        readers_left = collections.Counter(source for node in self.nodes for source in node.sources)
        path: dict[int, Node] = {}  # The nodes that have been reached, and not yet pulled back.
        grads = passes.zero_weights(model.params)
        room = kept_slots(model, self.options.depths, self.options.checkpointing) - _kept(self.nodes)

        for index, node in enumerate(self.nodes):
            # On the way down, a node's descendants need its keys and values again.
            if readers_left[index] and node.boundary is None:
                node = self._run_again(model, path, node, room)
            path[index] = node

            # On the way up, a node is ready when no reader is left. Pulling it back may make its parent ready.
            while any(not readers_left[each] for each in path):
                ready = max(each for each in path if not readers_left[each])
                node = path.pop(ready)
                if node.pullback is None:
                    node = self._run_again(model, path, node, room)
                sums = [from_readers.get(source) or zero_boundary(path[source].boundary) for source in node.sources]
                of_router = of_routers[ready] if of_routers else None
                own_cotangents = from_readers.pop(ready, None), from_loss.get(ready), of_router
                grads, sums = self._pull_node(model, path, node, own_cotangents, grads, sums)
                from_readers.update(zip(node.sources, sums, strict=True))
                readers_left.subtract(node.sources)
                del node, own_cotangents, sums  # They must go before the next node is run again.
        return grads

    def _must_recompute(self, model: Model, plan: Plan) -> bool:
        """By default, the deepest path may take half of the room for activations. `pull_back` needs the rest."""
        if self.options.checkpointing is not None:
            return self.options.checkpointing
        paths = [(*sources, index) for index, sources in enumerate(plan.sources)]
        deepest = max((sum(plan.sizes[index].slots for index in path) for path in paths), default=0)
        earlier = sum(node.pass_options.size.slots for node in self.nodes)
        return 2 * (earlier + deepest) > kept_slots(model, self.options.depths, checkpointing=None)

    def _run_again(self, model: Model, path: Mapping[int, Node], node: Node, room: int) -> Node:
        """Run a node that was let go. While there is `room` it keeps its products, or it would need a third pass."""
        run_again = [above for index, above in path.items() if self.nodes[index].pullback is None]
        if _kept(run_again) + node.pass_options.size.slots <= room:
            node = node.replace(
                pass_options=dataclasses.replace(node.pass_options, checkpointing=False, in_blocks=False)
            )
        return self._run(model, path, node)[0]

    def _pull_node(
        self, model: Model, nodes: Nodes, node: Node, cotangents: tuple, grads: PyTree, sums: list[Boundary]
    ) -> tuple[PyTree, list[Boundary]]:
        """Add the node's share to `grads`, and to `sums`, the cotangents of its sources' boundaries."""
        pullback = node.pullback
        inputs = model.params, model.frozen, _boundaries(nodes, node)
        if node.context is None:
            return passes.backward(pullback, inputs, *cotangents, (grads, sums))
        as_read = [with_capacity(sums[0], len(node.context.ends)), *sums[node.packed :]]
        grads, (of_context, *of_others) = passes.backward(pullback, inputs, *cotangents, (grads, as_read))
        return grads, [*node.context.unpack(of_context, sums[: node.packed]), *of_others]

    def _run(self, model: Model, nodes: Nodes, node: Node) -> tuple[Node, Readout]:
        ends = [nodes[source].batch.ends for source in node.sources[node.packed :]]
        routes = node.routing.routes if node.routing else None
        if model.module.arch.router and routes is None:
            routes = passes.unknown_routes(model.module.arch, len(node.batch.tokens))
        boundary, readout, routing, pullback = passes.forward(
            model.module,
            node.pass_options,
            model.params,
            model.frozen,
            _boundaries(nodes, node),
            [node.context.ends, *ends] if node.context else ends,
            node.batch,
            node.conditioning,
            self.temperature,
            routes,
        )
        return node.replace(boundary=boundary, pullback=pullback, routing=routing), readout


def _kept(nodes: Sequence[Node]) -> int:
    """How many of the nodes' slots hold all their activations."""
    return sum(node.pass_options.size.slots for node in nodes if node.pullback and not node.pass_options.checkpointing)


def _boundaries(nodes: Nodes, node: Node) -> list:
    """The boundaries of a node's sources, as it reads them."""
    boundaries: list = [nodes[source].boundary for source in node.sources]
    if node.context is None:
        return boundaries
    return [node.context.pack(boundaries[: node.packed]), *boundaries[node.packed :]]
