"""One microbatch of a prefix cache's backward pass, on the device."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int, PyTree

from jaxprefix.binding import merge_weights
from jaxprefix.compiling import compiled
from jaxprefix.kernels.attention import Attended, AttentionSpec, KeysValues
from jaxprefix.kernels.delta_rule import DeltaInputs, Writes
from jaxprefix.kernels.products import Arithmetic, widened
from jaxprefix.kernels.readout import Readout, Targets
from jaxprefix.kernels.slots import take_visit
from jaxprefix.models import Conditioning, Decoder
from jaxprefix.models.layout import Products
from jaxprefix.programs import passes
from jaxprefix.programs.accumulate import add_pullback
from jaxprefix.programs.boundary import Boundary, placed, put, take
from jaxprefix.programs.passes import PassOptions, TreeLayout
from jaxprefix.programs.plan import Microbatch
from jaxprefix.sampling.pool import NORMALISER, OUTPUT, Pool, Visit
from jaxprefix.sharding import LANES, lane_count, per_lane

__all__ = ["Piece", "pull_piece"]


class Piece(NamedTuple):
    """A run of a tree's tokens in depth-first order, lane after lane.

    All their ancestors outside the run lie on one path, that of its first token, which is `batch`'s only source.

    Attributes:
        path: The slot of the path's token at each position; -1 past its end.
        slots: The slots that hold the tokens' own activations; None if any of them has none.
        kinds: The row whose conditioning each token has.
        continued: The position of each token that is on the path of the next piece; -1 for the others.
        temperatures, floors: Those of the batch's targets.
        cotangent: That of the targets' readouts, or of the states that predict the targets.
        routes: The experts that sampling sent each token to, if the model has any.
        of_router: The cotangent of the routers' probabilities, which is set whenever `routes` is.
    """

    batch: Microbatch
    path: Int[Array, " P"]
    slots: Int[Array, " T"] | None
    kinds: Int[Array, " T"]
    continued: Int[Array, " T"]
    temperatures: Float[Array, " T"]
    floors: Float[Array, " T"]
    cotangent: Readout | Float[Array, "D T"]
    routes: Int[Array, "layers k T"] | None = None
    of_router: Float[Array, "E T"] | None = None


@dataclasses.dataclass(frozen=True)
class _RecalledLayout(TreeLayout):
    """A microbatch whose activations are read from the pool, so that its forward pass is all but empty."""

    pool: Pool
    slots: Int[Array, " T"]

    def saved_names(self, is_looped: bool) -> list[str]:
        return []

    def memory(self, stage: str) -> tuple[list[KeysValues], Visit | None]:
        return super().memory(stage), self.pool.visits(stage)

    def recall(self, memory: tuple[list[KeysValues], Visit]) -> Products:
        _, visit = memory
        names = self.pool.activations[visit.stage].keys() - {OUTPUT, NORMALISER}
        return {name: self._read(visit, name) for name in sorted(names)}

    def attend(
        self, q: Array, k: Array, v: Array, memory: PyTree, spec: AttentionSpec, known: Attended | None = None
    ) -> tuple[Array, KeysValues]:
        sources, visit = memory
        if OUTPUT in self.pool.activations[visit.stage]:
            known = Attended(self._read(visit, OUTPUT).reshape(q.shape), self._read(visit, NORMALISER)[..., None])
        return super().attend(q, k, v, sources, spec, known)

    def preceding(self, x: Array, reach: int, memory: PyTree, arithmetic: Arithmetic) -> tuple[list[Array], Array]:
        sources, _ = memory
        return super().preceding(x, reach, sources, arithmetic)

    def recur(self, inputs: DeltaInputs, memory: PyTree, arithmetic: Arithmetic) -> tuple[Array, Writes]:
        sources, _ = memory
        return super().recur(inputs, sources, arithmetic)

    def _read(self, visit: Visit, name: str) -> Float[Array, "T _"]:
        stored = self.pool.activations[visit.stage][name]
        by_visit = stored.reshape(-1, *stored.shape[-2:])
        return per_lane(take_visit, (P(None, LANES), P(), P(LANES)), P(LANES))(by_visit, visit.number, self.slots)


@compiled(static=["module", "pass_options"], donated=["grads", "pending"], gives=("gradient", "activations"))
def pull_piece(
    module: Decoder,
    pass_options: PassOptions,
    params: PyTree,
    frozen: PyTree,
    pool: Pool,
    piece: Piece,
    conditioning: Conditioning,
    grads: PyTree,
    pending: Boundary,
) -> tuple[PyTree, Boundary]:
    """Add a piece's share to `grads`. The pieces of a tree are taken from the last to the first.

    Args:
        pending: By position, the cotangent that later pieces have sent to the path of the next piece. The one that is
            returned is that of this piece's path.
    """
    batch = piece.batch
    path = placed(jax.tree.map(widened, take(pool.boundary, piece.path)))
    path_ends = jnp.where(piece.path < 0, 0, len(piece.path) // lane_count())
    masks = passes.masks_of(batch, [path_ends], module.arch.platform, pass_options.short)
    targets = Targets(batch.targets, piece.temperatures, piece.floors)

    def differentiated(params: PyTree, boundaries: list[Boundary]) -> tuple[Boundary, PyTree, Array | None]:
        layout = TreeLayout(module, pass_options, batch, boundaries, masks, routes=piece.routes)
        if piece.slots is not None:
            layout = _RecalledLayout(
                module, pass_options, batch, boundaries, masks, pool, piece.slots, routes=piece.routes
            )
        weights = merge_weights(params, frozen)
        read: PyTree
        if isinstance(piece.cotangent, Readout):
            boundary, read, routing = passes.run(layout, weights, conditioning.at(piece.kinds), targets)
        else:
            boundary, routing = passes.run_tokens(layout, weights, conditioning.at(piece.kinds))
            read = passes.parents_of_targets(layout, boundary)[-1].T
        return boundary, read, routing.probabilities if routing else None

    # What later pieces sent to this piece's own tokens is used up here. The rest goes on to the earlier pieces.
    own = take(pending, piece.continued)
    pending = put(pending, piece.continued, jax.tree.map(jnp.zeros_like, own))
    _, pullback = jax.vjp(differentiated, params, [path])
    grads, (pending,) = add_pullback(pullback, (own, piece.cotangent, piece.of_router), (grads, [pending]))
    return grads, pending
