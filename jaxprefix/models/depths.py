"""How often a looped model's stack is run, and what is read out of it."""

import dataclasses
from collections.abc import Callable
from typing import Literal, Self, TypedDict, Unpack

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from jaxprefix.errors import InputError, UnsupportedError
from jaxprefix.models.architecture import Architecture
from jaxprefix.models.layout import Layout

__all__ = ["DepthOptions", "Depths", "Loop"]

Loop = Callable[[Array, PyTree], tuple[Array, PyTree]]


class DepthOptions(TypedDict, total=False):
    """The keywords that choose a depth and a readout. A plain transformer is a loop of depth one.

    Attributes:
        depth: How many loops to run; by default the config's.
        backprop_depth: Differentiate through only this many of the last loops; by default all.
        all_depths: Read out after every loop, on a leading axis.
        readout: "last"; or, by Ouro's exit gate, "mixed" for the logits weighted by the exit distribution, and
            "threshold" for those of the first depth at which it has summed to `threshold`.
        threshold: By default the config's `early_exit_threshold`.
    """

    depth: int | None
    backprop_depth: int | None
    all_depths: bool
    readout: Literal["last", "mixed", "threshold"]
    threshold: float | None


@dataclasses.dataclass(frozen=True)
class Depths:
    """`DepthOptions`, checked and with their defaults filled in."""

    depth: int
    backprop_depth: int
    all_depths: bool
    readout: str
    threshold: float | None

    @classmethod
    def choose(cls, arch: Architecture, **options: Unpack[DepthOptions]) -> Self:
        for unknown in options.keys() - DepthOptions.__annotations__.keys():
            raise TypeError(f"got an unexpected keyword argument {unknown!r}")
        depth, backprop, threshold = options.get("depth"), options.get("backprop_depth"), options.get("threshold")
        all_depths, readout = options.get("all_depths", False), options.get("readout", "last")
        depth = (arch.depth or 1) if depth is None else depth
        if depth < 1 or (backprop or 0) < 0:
            raise InputError(f"depth must be at least 1 and backprop_depth at least 0, got {depth} and {backprop}.")
        if depth > 1 and arch.depth is None:
            raise UnsupportedError(f"depth={depth} needs a looped model.")
        if readout not in ("last", "mixed", "threshold"):
            raise InputError(f"readout must be 'last', 'mixed' or 'threshold', got {readout!r}.")
        if readout != "last" and (arch.exit_threshold is None or all_depths):
            raise UnsupportedError(f"readout={readout!r} needs a model with an exit gate, and all_depths=False.")
        if threshold is not None and not (readout == "threshold" and 0 <= threshold <= 1):
            raise InputError(f"threshold goes with readout='threshold' and is from 0 to 1, got {threshold}.")
        if threshold is None and readout == "threshold":
            threshold = arch.exit_threshold
        return cls(depth, depth if backprop is None else min(backprop, depth), all_depths, readout, threshold)

    def repeat(
        self, loop: Loop, x: Float[Array, "*tokens D"], layout: Layout, feed: Callable[[Array], Array] = lambda x: x
    ) -> tuple[Array, dict[str, PyTree]]:
        """Apply `loop(x, memory)` `depth` times. `feed` adds to `x`, before each stage, what all loops are given.

        Returns:
            On a leading axis, `x` after every loop, or after the last if the readout needs no other; and what the
            loops keep, by stage. No gradient passes through the stage "settled".
        """
        every = self.all_depths or self.readout != "last"

        def body(x: Array, memory: PyTree) -> tuple[Array, PyTree]:
            x, kept = loop(x, memory)
            return x, (x if every else None, kept)

        def run(x: Array, memory: PyTree, count: int) -> tuple[Array, PyTree]:
            if count > 1:
                return lax.scan(body, x, memory, length=count)
            # What a single loop reads and keeps has no axis for loops: taking one off would copy the memory.
            x, kept = loop(x, memory)
            return x, (x[None], kept)

        seen, kept = [], {}
        for stage, count in (("settled", self.depth - self.backprop_depth), ("loops", self.backprop_depth)):
            if count:
                result = run(feed(x), layout.memory(stage), count)
                x, (states, kept[stage]) = lax.stop_gradient(result) if stage == "settled" else result
                seen.append(states)
        return (jnp.concatenate(seen) if every else x[None]), kept
