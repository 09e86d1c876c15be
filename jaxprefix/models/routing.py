"""Which experts each token goes to, and how that leaves the layers so that a later pass can take the same routes.

Two passes over the same token may round differently, and near a tie they would then choose different experts. So a pass
reports its routes, and any pass that repeats it is given them and computes only their weights anew.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from jaxprefix.errors import InputError
from jaxprefix.models.config_keys import positive

__all__ = ["PROBABILITIES", "ROUTES", "UNKNOWN", "Routed", "Router", "Routing", "split_routing"]

# The names of a router's two results among a layer's products. The first is also a `checkpoint_name`.
ROUTES = "routes"
PROBABILITIES = "router_probabilities"

UNKNOWN = -1
"""In place of an expert's number: the router is to choose, or the layer has no experts."""


@dataclasses.dataclass(frozen=True)
class Router:
    """What all of a model's routers have in common.

    Attributes:
        experts, per_token: How many experts a layer has, and to how many of them a token goes.
        aux_loss_coef: The config's weight of the balancing loss.
    """

    experts: int
    per_token: int
    aux_loss_coef: float

    @classmethod
    def from_config(cls, config: Mapping[str, Any], *, experts: int, per_token: int) -> Self:
        """Read a config whose family has these defaults. transformers takes two names for the number of experts."""
        names = [name for name in ("num_local_experts", "num_experts") if name in config]
        counts = {positive(config, name) for name in names} or {experts}
        if len(counts) > 1:
            raise InputError("num_experts and num_local_experts are one setting, but they differ. Remove one of them.")
        (experts,) = counts
        per_token = positive({"num_experts_per_tok": per_token, **config}, "num_experts_per_tok")
        if per_token > experts:
            raise InputError(f"num_experts_per_tok ({per_token}) is more than the number of experts ({experts}).")
        return cls(experts, per_token, float(config.get("router_aux_loss_coef", 0.001)))


class Routing(NamedTuple):
    """What the routers made of some tokens, which are on the last axis, lane after lane.

    Attributes:
        routes: The experts that each layer chose.
        probabilities: The routers' softmax over all experts, averaged over the layers that have any.
    """

    routes: Int[Array, "layers k T"]
    probabilities: Float[Array, "E T"]


class Routed(NamedTuple):
    """What a layout keeps of a visit to a layer with experts, beside the layer's number and its router's results."""

    kept: PyTree
    layer: Int[Array, "*visits"]
    routes: Int[Array, "*visits T k"]
    probabilities: Float[Array, "*visits T E"]


def split_routing(
    stages: dict[str, PyTree], given: Int[Array, "layers k T"] | None
) -> tuple[dict[str, PyTree], Routing | None]:
    """Take the routing out of what `Decoder.states` has kept. There is none unless the layout had routes `given`."""
    if given is None:
        return stages, None
    kept = dict(stages)
    routes = given
    by_stage = []
    for name, stage in stages.items():
        if isinstance(stage, Routed):
            kept[name] = stage.kept
            routes = routes.at[stage.layer].set(stage.routes.mT.astype(routes.dtype))
            by_stage.append(stage.probabilities.reshape(-1, *stage.probabilities.shape[-2:]))
    return kept, Routing(routes, jnp.concatenate(by_stage).mean(axis=0).T)
