"""How tokens are arranged, which is all that differs between a dense batch, a prefix tree and a decoding step."""

import dataclasses
from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int, PyTree

__all__ = ["ATTENDED", "DenseLayout", "Layout"]

# Beside its input, a layer keeps for its backward pass only what is given this `checkpoint_name`.
ATTENDED = "attended"


class Layout(Protocol):
    """What a decoder asks of an arrangement of tokens."""

    @property
    def positions(self) -> Int[Array, "*tokens"]:
        """Each token's position in its sequence."""

    def memory(self, stage: str) -> PyTree[Array]:
        """What attention reads besides these tokens, stacked over the loops and layers of one stage of the model."""

    def map(self, function: Callable[..., PyTree], params: PyTree, *inputs: Array) -> PyTree:
        """Compute `function(params, *inputs)`, which acts on every token alone."""

    def attend(
        self,
        q: Float[Array, "*tokens H d"],
        k: Float[Array, "*tokens G d"],
        v: Float[Array, "*tokens G d"],
        memory: PyTree,
    ) -> tuple[Float[Array, "*tokens H d"], PyTree]:
        """Attend within one layer, given its slice of `memory`; also return what to keep of that layer."""


@dataclasses.dataclass(frozen=True)
class DenseLayout:
    """Rows of one length, each attending causally to itself."""

    shape: tuple[int, ...]

    @property
    def positions(self) -> Int[Array, "B S"]:
        return jnp.broadcast_to(jnp.arange(self.shape[1]), self.shape)

    def memory(self, stage: str) -> None:
        return None

    def map(self, function: Callable[..., PyTree], params: PyTree, *inputs: Array) -> PyTree:
        return function(params, *inputs)

    def attend(self, q: Array, k: Array, v: Array, memory: None) -> tuple[Array, None]:
        return checkpoint_name(jax.nn.dot_product_attention(q, k, v, is_causal=True), ATTENDED), None
