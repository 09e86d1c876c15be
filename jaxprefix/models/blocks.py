"""What one layer is made of: a mixer, in which tokens meet, and a feed-forward part, which acts on each token alone.

Mixers and feed-forward parts are frozen dataclasses of switches. They create their Flax modules inside the module that
they are given, which holds the parameters of one step of the layer.
"""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

import flax.linen as nn
from jaxtyping import Array, Float, PyTree

from jaxprefix.kernels.attention import AttentionSpec
from jaxprefix.kernels.delta_rule import DeltaInputs
from jaxprefix.models.rope import Rope, RopeTables

if TYPE_CHECKING:
    from jaxprefix.models.architecture import Architecture

__all__ = ["Block", "FeedForward", "Mixer", "Runner"]


class Runner(Protocol):
    """Carries out the steps of a layer, either to draw its parameters or to apply them to a `Layout`."""

    def per_token(self, name: str, function: Callable[..., PyTree], *inputs: PyTree) -> PyTree:
        """Compute `function(module, *inputs)`, where `module` is the Flax module that holds the parameters `name`.

        The function must act on every token alone, because a layout may call it on one block of tokens at a time. The
        last input must be an array.
        """

    def attend(self, q: Array, k: Array, v: Array, spec: AttentionSpec) -> Array:
        """Attend to each token's ancestors, within the layer's window if it has one."""

    def preceding(self, x: Float[Array, "*tokens C"], reach: int) -> list[Float[Array, "*tokens C"]]:
        """Give `x` at each token's `reach` nearest ancestors, its parent first, with zeros before a row's start."""

    def recur(self, inputs: DeltaInputs) -> Float[Array, "*tokens H v"]:
        """Run the gated delta rule along each token's path."""


class Mixer(Protocol):
    """The first branch of a layer, in three steps. The first and the last act on every token alone."""

    @property
    def reach(self) -> int:
        """How many ancestors it asks `Runner.preceding` for."""

    def inputs(
        self, arch: "Architecture", module: nn.Module, x: Float[Array, "*tokens D"], rope_tables: RopeTables | None
    ) -> PyTree:
        """Compute what `mix` needs of each token, such as its query, key and value."""

    def mix(self, arch: "Architecture", runner: Runner, inputs: PyTree) -> PyTree:
        """Let the tokens meet, through the operations of `runner`."""

    def output(self, arch: "Architecture", module: nn.Module, mixed: PyTree) -> Float[Array, "*tokens D"]:
        """Compute what is added to the residual stream."""


class FeedForward(Protocol):
    """The second branch of a layer."""

    def __call__(
        self, arch: "Architecture", module: nn.Module, x: Float[Array, "*tokens D"]
    ) -> Float[Array, "*tokens D"]:
        """Compute what is added to the residual stream."""


@dataclasses.dataclass(frozen=True)
class Block:
    """The description of one layer.

    Attributes:
        rope: The rotary embedding of its queries and keys; None if they are not rotated.
        window: How many of its nearest ancestors a token attends to, counting itself; None for all of them.
    """

    mixer: Mixer
    feed_forward: FeedForward
    rope: Rope | None = None
    window: int | None = None

    @property
    def kind(self) -> tuple[Mixer, FeedForward]:
        """What the layers of one stack have in common. Their ropes and windows may differ, because those are data."""
        return self.mixer, self.feed_forward
