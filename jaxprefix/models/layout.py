"""How tokens are arranged, which is all that differs between a dense batch, a prefix tree and a decoding step."""

import dataclasses
from collections.abc import Callable
from typing import Protocol, Self

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxprefix.models.products import product

__all__ = ["ATTENDED", "PROJECTED", "DenseLayout", "Layout"]

# Beside its input, a layer keeps for its backward pass only what has one of these as its `checkpoint_name`.
ATTENDED, PROJECTED = "attended", "projected"


class Layout(Protocol):
    """What a decoder asks of an arrangement of tokens."""

    @property
    def positions(self) -> Int[Array, "*tokens"]:
        """Each token's position in its sequence."""

    @property
    def checkpointing(self) -> bool:
        """Whether the backward pass recomputes what is `PROJECTED`."""

    def only_outputs(self, wanted: Bool[Array, ""]) -> Self:
        """If `wanted`, a layout that may skip the tokens whose final state nobody reads."""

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
        bf16: bool,
    ) -> tuple[Float[Array, "*tokens H d"], PyTree]:
        """Attend within one layer, given its slice of `memory`; also return what to keep of that layer."""


@dataclasses.dataclass(frozen=True)
class DenseLayout:
    """Rows of one length, each attending causally to itself."""

    shape: tuple[int, ...]
    checkpointing: bool = True

    @property
    def positions(self) -> Int[Array, "B S"]:
        return jnp.broadcast_to(jnp.arange(self.shape[1]), self.shape)

    def only_outputs(self, wanted: Bool[Array, ""]) -> Self:
        return self

    def memory(self, stage: str) -> None:
        return None

    def map(self, function: Callable[..., PyTree], params: PyTree, *inputs: Array) -> PyTree:
        return function(params, *inputs)

    def attend(self, q: Array, k: Array, v: Array, memory: None, bf16: bool) -> tuple[Array, None]:
        attended = _rounded_attention(q, k, v) if bf16 else jax.nn.dot_product_attention(q, k, v, is_causal=True)
        return checkpoint_name(attended, ATTENDED), None


def _rounded_attention(q: Float[Array, "B S H d"], k: Float[Array, "B S G d"], v: Float[Array, "B S G d"]) -> Array:
    q, k, v = (x.repeat(q.shape[2] // x.shape[2], axis=2).swapaxes(1, 2) for x in (q, k, v))
    scores = product(q * q.shape[-1] ** -0.5, k, bf16=True, transpose_b=True)
    causal = jnp.tri(q.shape[2], dtype=bool)[None, None]
    return product(jax.nn.softmax(jnp.where(causal, scores, -jnp.inf)), v, bf16=True).swapaxes(1, 2)
