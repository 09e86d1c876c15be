"""How tokens are arranged, which is all that differs between a dense batch, a prefix tree and a prefix cache.

A *stage* is a part of a model that runs as one scan, such as its loops or Huginn's prelude. A *visit* is one run of one
layer, so a looped model visits each layer several times. A visit's *memory* is what its mixer reads of tokens that
were run earlier. A *product* is the output of a linear map.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int, PyTree, Shaped

from jaxprefix.kernels.ancestors import shifted_taps
from jaxprefix.kernels.attention import ATTENDED, AttentionSpec, attend_causally
from jaxprefix.kernels.delta_rule import DeltaInputs, Writes, recur_causally
from jaxprefix.kernels.products import Arithmetic

__all__ = ["PROJECTED", "DenseLayout", "Layout", "Products", "Recurrent"]

PROJECTED = "projected"  # The `checkpoint_name` of a linear map's output.

Products = dict[str, Float[Array, "*tokens _"]]
"""The outputs of some of a layer's linear maps, by the maps' names."""


class Recurrent(NamedTuple):
    """What later tokens need of a visit to a layer that does not attend. Like keys, it has a slot for each token.

    Attributes:
        tapped: The input of the layer's convolution.
        writes: What the delta rule adds to its state.
    """

    tapped: Shaped[Array, "*visits 1 T C"] | None = None
    writes: Writes | None = None


class Layout(abc.ABC):
    """The operations that a decoder needs from an arrangement of tokens."""

    routes: Int[Array, "layers k *tokens"] | None = None
    """The experts that each token goes to, as far as they are known. If set, each visit reports its routing."""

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
        spec: AttentionSpec,
    ) -> tuple[Float[Array, "*tokens H d"], PyTree]:
        """Attend in one visit, given its slice of `memory`. Also return the state that later tokens will need."""

    @abc.abstractmethod
    def preceding(
        self, x: Float[Array, "*tokens C"], reach: int, memory: PyTree, arithmetic: Arithmetic
    ) -> tuple[list[Float[Array, "*tokens C"]], Array | None]:
        """Give `x` at each token's `reach` nearest ancestors, its parent first. Also return `Recurrent.tapped`."""

    @abc.abstractmethod
    def recur(
        self, inputs: DeltaInputs, memory: PyTree, arithmetic: Arithmetic
    ) -> tuple[Float[Array, "*tokens H v"], Writes | None]:
        """Run the gated delta rule along each token's path. Also return `Recurrent.writes`."""

    def memory(self, stage: str) -> PyTree[Array]:
        """Give the memory of all visits in one stage, stacked over the stage's loops and layers."""
        return None

    def map(self, function: Callable[..., PyTree], params: PyTree, *inputs: PyTree) -> PyTree:
        """Compute `function(params, *inputs)`, which acts on every token alone."""
        return function(params, *inputs)

    def only_outputs(self, wanted: Bool[Array, ""]) -> Self:
        """Give a layout that, if `wanted` is true, may skip the tokens whose final state nobody reads."""
        return self

    def saved_names(self, is_looped: bool) -> list[str]:
        """List the `checkpoint_name`s that a visit saves for the backward pass, in addition to its input.

        A looped model has many visits for each layer, so it saves only their inputs.
        """
        return [] if is_looped else [ATTENDED]

    def records(self, name: str) -> bool:
        """Whether `keep` wants the output of the linear map of this name."""
        return False

    def keep(self, state: PyTree, products: Products) -> PyTree:
        """Choose what to keep of one visit, given its mixer's state and the products that were recorded."""
        return state

    def recall(self, memory: PyTree) -> Products:
        """Give the products that an earlier pass recorded for these tokens, so that the layer need not compute them."""
        return {}


@dataclasses.dataclass(frozen=True)
class DenseLayout(Layout):
    """Rows of one length, each of which attends causally to itself."""

    shape: tuple[int, ...]

    @property
    def positions(self) -> Int[Array, "B S"]:
        return jnp.broadcast_to(jnp.arange(self.shape[1]), self.shape)

    def attend(self, q: Array, k: Array, v: Array, memory: None, spec: AttentionSpec) -> tuple[Array, None]:
        return checkpoint_name(attend_causally(q, k, v, spec), ATTENDED), None

    def preceding(self, x: Array, reach: int, memory: None, arithmetic: Arithmetic) -> tuple[list[Array], None]:
        return shifted_taps(x, reach), None

    def recur(self, inputs: DeltaInputs, memory: None, arithmetic: Arithmetic) -> tuple[Array, None]:
        return recur_causally(inputs), None
