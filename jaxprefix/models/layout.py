"""How tokens are arranged, which is all that differs between a dense batch, a prefix tree and a decoding step."""

import dataclasses
from collections.abc import Callable
from typing import Protocol, Self

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int, PyTree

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
        operands = (x.astype(jnp.bfloat16 if bf16 else x.dtype) for x in (q, k, v))
        return checkpoint_name(jax.nn.dot_product_attention(*operands, is_causal=True).astype(q.dtype), ATTENDED), None
