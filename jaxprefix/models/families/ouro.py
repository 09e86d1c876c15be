"""Ouro: a loop over layers that have four norms each, and a gate that says when to leave the loop."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from jaxprefix.models.architecture import Architecture
from jaxprefix.models.config_keys import positive, refuse_unless
from jaxprefix.models.decoder import Decoder, Initializer, module_initializer
from jaxprefix.models.depths import Depths
from jaxprefix.models.families import llama
from jaxprefix.models.leaves import Linear


@dataclasses.dataclass(frozen=True)
class Ouro(Decoder):
    def select(
        self, params: PyTree, states: Float[Array, "R *tokens D"], depths: Depths
    ) -> Float[Array, "Z *tokens D"]:
        """Mix the depths' states. The head is linear, so this gives the same mixture of their logits."""
        if depths.readout == "last":
            return states
        weights = self.exit_distribution(params, states)
        if depths.threshold is not None:
            has_reached = weights.cumsum(axis=0) >= depths.threshold
            has_reached = has_reached.at[-1].set(True)  # Rounding may leave the total just below 1.
            weights = jax.nn.one_hot(has_reached.argmax(axis=0), len(states), axis=0)
        return (weights[..., None] * states).sum(axis=0, keepdims=True)

    def exit_logits(self, params: PyTree, states: Float[Array, "R *tokens D"]) -> Float[Array, "R *tokens"]:
        """Apply the exit gate to the state after each loop."""
        logits = self._gate().apply({"params": params["early_exit_gate"]}, states)
        return jnp.asarray(logits)[..., 0]

    def exit_distribution(self, params: PyTree, states: Float[Array, "R *tokens D"]) -> Float[Array, "R *tokens"]:
        """A token that reaches a loop leaves after it with the sigmoid of its gate. All leave after the last loop."""
        logits = self.exit_logits(params, states)
        log_certain = jnp.zeros_like(logits[:1])
        log_stay = jax.nn.log_sigmoid(-logits)
        log_reach = jnp.concatenate([log_certain, lax.cumsum(log_stay)[:-1]])
        log_leave = jnp.concatenate([jax.nn.log_sigmoid(logits[:-1]), log_certain])
        return jnp.exp(log_reach + log_leave)

    def initializers(self) -> dict[str, Initializer]:
        initializers = super().initializers()
        initializers["early_exit_gate"] = module_initializer(self._gate(), self.arch.hidden_size)
        return initializers

    def _gate(self) -> Linear:
        return Linear(self.arch, 1, bias=True, parent=None)


def build(config: dict[str, Any]) -> Decoder:
    config = {"max_position_embeddings": 32_768, "total_ut_steps": 4, **config}
    refuse_unless(config, use_sliding_window=(False,), attention_bias=(False,), mlp_bias=(False,))
    threshold = config.get("early_exit_threshold")
    arch = Architecture.from_config(
        config,
        {"full_attention": llama.block(config)},
        depth=positive(config, "total_ut_steps"),
        second_norms="branch",
        exit_threshold=1.0 if threshold is None else threshold,
    )
    return Ouro(arch)


def sized(depth: int, **sizes: Any) -> dict[str, Any]:
    return {**sizes, "total_ut_steps": depth}
