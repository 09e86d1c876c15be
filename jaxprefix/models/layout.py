"""How tokens are arranged, which is all that differs between a dense batch, a prefix tree and a prefix cache."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Self

import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxprefix.kernels.attention import ATTENDED, attend_causally
from jaxprefix.kernels.products import Arithmetic

__all__ = ["PROJECTED", "DenseLayout", "Layout", "Products"]

PROJECTED = "projected"  # The `checkpoint_name` of a linear map's output.

Products = dict[str, Float[Array, "*tokens _"]]
"""The outputs of some of a layer's linear maps, by the maps' names."""


class Layout(abc.ABC):
    """What a decoder asks of an arrangement of tokens."""

    @property
    @abc.abstractmethod
    def positions(self) -> Int[Array, "*tokens"]:
        """Each token's position in its sequence."""

    @abc.abstractmethod
    def attend(
        self,
        q: Float[Array, "*tokens H d"],
        k: Float[Array, "*tokens G d"],
        v: Float[Array, "*tokens G d"],
        memory: PyTree,
        arithmetic: Arithmetic,
    ) -> tuple[Float[Array, "*tokens H d"], PyTree]:
        """Attend within one layer, given its slice of `memory`; also return the state that later tokens need."""

    def memory(self, stage: str) -> PyTree[Array]:
        """What attention reads besides these tokens, stacked over the loops and layers of one stage of the model."""
        return None

    def map(self, function: Callable[..., PyTree], params: PyTree, *inputs: PyTree) -> PyTree:
        """Compute `function(params, *inputs)`, which acts on every token alone."""
        return function(params, *inputs)

    def only_outputs(self, wanted: Bool[Array, ""]) -> Self:
        """If `wanted`, a layout that may skip the tokens whose final state nobody reads."""
        return self

    def saved_names(self, is_looped: bool) -> list[str]:
        """The `checkpoint_name`s that a layer saves for its backward pass, beside its input.

        A looped model has many visits for each layer, so it saves nothing more.
        """
        return [] if is_looped else [ATTENDED]

    def records(self, name: str) -> bool:
        """Whether `keep` wants the output of the linear map of this name."""
        return False

    def keep(self, state: PyTree, products: Products) -> PyTree:
        """What to keep of one visit to a layer, given the state from `attend` and the products that were recorded."""
        return state

    def recall(self, memory: PyTree) -> Products:
        """The products that an earlier pass recorded for these tokens, which the layer then does not compute."""
        return {}


@dataclasses.dataclass(frozen=True)
class DenseLayout(Layout):
    """Rows of one length, each attending causally to itself."""

    shape: tuple[int, ...]

    @property
    def positions(self) -> Int[Array, "B S"]:
        return jnp.broadcast_to(jnp.arange(self.shape[1]), self.shape)

    def attend(self, q: Array, k: Array, v: Array, memory: None, arithmetic: Arithmetic) -> tuple[Array, None]:
        return checkpoint_name(attend_causally(q, k, v, arithmetic), ATTENDED), None
