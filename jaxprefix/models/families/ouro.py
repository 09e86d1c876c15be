"""Ouro: a loop over layers with four norms each, and a gate that says when to leave it."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from jaxprefix.errors import UnsupportedError
from jaxprefix.models.architecture import Architecture, positive, refuse_unless
from jaxprefix.models.decoder import Decoder
from jaxprefix.models.depths import Depths
from jaxprefix.models.layers import Linear


class Ouro(Decoder):
    @nn.nowrap
    def select(self, states: Float[Array, "R *tokens D"], depths: Depths) -> Float[Array, "Z *tokens D"]:
        """The head is linear, so a mixture of logits is the logits of a mixture of states."""
        gate = self._subtree("early_exit_gate", lambda key: self._gate().init(key, states)["params"])
        if depths.readout == "last":
            return states
        weights = self.exit_distribution({"early_exit_gate": gate}, states)
        if depths.threshold is not None:
            reached = (weights.cumsum(axis=0) >= depths.threshold).at[-1].set(True)
            weights = nn.one_hot(reached.argmax(axis=0), len(states), axis=0)
        return (weights[..., None] * states).sum(axis=0, keepdims=True)

    @nn.nowrap
    def exit_logits(self, params: PyTree, states: Float[Array, "R *tokens D"]) -> Float[Array, "R *tokens"]:
        return jnp.asarray(self._gate().apply({"params": params["early_exit_gate"]}, states))[..., 0]

    @nn.nowrap
    def exit_distribution(self, params: PyTree, states: Float[Array, "R *tokens D"]) -> Float[Array, "R *tokens"]:
        """Leave after a loop with the sigmoid of its gate, having stayed until then. The last takes what is left."""
        logits = self.exit_logits(params, states)
        certain = jnp.zeros_like(logits[:1])
        stayed = jnp.concatenate([certain, lax.cumsum(nn.log_sigmoid(-logits))[:-1]])
        return jnp.exp(stayed + jnp.concatenate([nn.log_sigmoid(logits[:-1]), certain]))

    @nn.nowrap
    def _gate(self) -> Linear:
        return Linear(self.arch, 1, bias=True, parent=None)


def build(config: dict[str, Any]) -> Decoder:
    config = {"max_position_embeddings": 32_768, "total_ut_steps": 4, **config}
    refuse_unless(config, use_sliding_window=(False,), attention_bias=(False,), mlp_bias=(False,))
    if "sliding_attention" in (config.get("layer_types") or ()):
        raise UnsupportedError("sliding_attention in layer_types is not implemented for Ouro.")
    threshold = config.get("early_exit_threshold")
    return Ouro(
        Architecture.from_config(
            config,
            depth=positive(config, "total_ut_steps"),
            second_norms="branch",
            exit_threshold=1.0 if threshold is None else threshold,
        )
    )


def sized(depth: int, **sizes: Any) -> dict[str, Any]:
    return {**sizes, "total_ut_steps": depth}
