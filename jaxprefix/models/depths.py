"""How many times a looped model's stack is run, and what is read out of it."""

import dataclasses
from collections.abc import Callable
from typing import Literal, Self, TypedDict, Unpack

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from jaxprefix.errors import InputError, UnsupportedError
from jaxprefix.models.architecture import Architecture
from jaxprefix.models.scan import ordered_scan

__all__ = ["DepthOptions", "Depths", "Loop"]

Loop = Callable[[Array, PyTree], tuple[Array, PyTree]]
"""Takes the residual stream and some layers' memory. Returns the new stream and what the layout keeps of the layers."""


class DepthOptions(TypedDict, total=False):
    """The keywords that choose how many loops a model runs, and which loops' outputs become logits.

    A plain transformer is a looped model of depth one.

    Attributes:
        depth: The number of loops to run. The default is the number in the model's config.
        backprop_depth: The gradient passes through only this many of the last loops. By default it passes through all.
        all_depths: Whether to give results after every loop, on a new leading axis.
        readout: "last" gives the last loop's logits. The other two need Ouro's exit gate: "mixed" weights each loop's
            logits by the probability of exiting there, and "threshold" takes the first loop at which the cumulative
            probability of exiting reaches `threshold`.
        threshold: A probability, for `readout="threshold"`. The default is the config's `early_exit_threshold`.

    Example:
        >>> actor.logits([[1, 2, 3]]).shape
        (1, 3, 23)
        >>> actor.logits([[1, 2, 3]], depth=1, all_depths=True).shape
        (1, 1, 3, 23)
    """

    depth: int | None
    backprop_depth: int | None
    all_depths: bool
    readout: Literal["last", "mixed", "threshold"]
    threshold: float | None


@dataclasses.dataclass(frozen=True)
class Depths:
    """`DepthOptions` that have been checked, with their defaults filled in."""

    depth: int
    backprop_depth: int
    all_depths: bool
    readout: str
    threshold: float | None

    @classmethod
    def choose(cls, arch: Architecture, **options: Unpack[DepthOptions]) -> Self:
        """Check `options` against the model, and fill in their defaults."""
        for name in options:
            if name not in DepthOptions.__annotations__:
                raise TypeError(f"got an unexpected keyword argument {name!r}")

        depth = options.get("depth")
        backprop_depth = options.get("backprop_depth")
        if depth is None:
            depth = arch.depth or 1
        if depth < 1 or (backprop_depth is not None and backprop_depth < 0):
            raise InputError(
                f"depth must be at least 1 and backprop_depth at least 0, got {depth} and {backprop_depth}."
            )
        if depth > 1 and arch.depth is None:
            raise UnsupportedError(f"depth={depth} needs a looped model.")
        if backprop_depth is None:
            backprop_depth = depth

        all_depths = options.get("all_depths", False)
        readout = options.get("readout", "last")
        if readout not in ("last", "mixed", "threshold"):
            raise InputError(f"readout must be 'last', 'mixed' or 'threshold', got {readout!r}.")
        if readout != "last" and (arch.exit_threshold is None or all_depths):
            raise UnsupportedError(f"readout={readout!r} needs a model with an exit gate, and all_depths=False.")

        threshold = options.get("threshold")
        if threshold is not None and not (readout == "threshold" and 0 <= threshold <= 1):
            raise InputError(f"threshold goes with readout='threshold' and is from 0 to 1, got {threshold}.")
        if threshold is None and readout == "threshold":
            threshold = arch.exit_threshold
        return cls(depth, min(backprop_depth, depth), all_depths, readout, threshold)

    def repeat(
        self,
        loop: Loop,
        x: Float[Array, "*tokens D"],
        memory_of: Callable[[str], PyTree],
        feed: Callable[[Array], Array] = lambda x: x,
    ) -> tuple[Array, dict[str, PyTree]]:
        """Apply `loop(x, memory)` `depth` times.

        The loops run in two stages. No gradient passes through the first, "settled", and the second, "loops", has the
        last `backprop_depth` loops. A stage that has no loops is left out.

        Args:
            memory_of: Gives the memory of a stage by its name, as `Layout.memory` does.
            feed: Is applied to `x` before each stage, to put into it an activation that every loop reads. `loop` must
                not close over such an activation; see `ordered_scan`.

        Returns:
            `x` after every loop on a leading axis, or only after the last if the readout needs no other; and, for each
            stage, what the layout keeps of its loops.
        """
        reads_every_loop = self.all_depths or self.readout != "last"

        def step(x: Array, weights: None, memory: PyTree, activations: None) -> tuple[Array, PyTree]:
            x, kept = loop(x, memory)
            state = x if reads_every_loop else None
            return x, (state, kept)

        def run_stage(x: Array, memory: PyTree, count: int) -> tuple[Array, PyTree]:
            if count > 1:
                return ordered_scan(step, x, memory=memory, length=count)
            # A single loop's memory has no axis for loops, because indexing such an axis would copy the memory.
            x, kept = loop(x, memory)
            return x, (x[None], kept)

        loop_counts = {"settled": self.depth - self.backprop_depth, "loops": self.backprop_depth}
        states = []
        kept = {}
        for stage, count in loop_counts.items():
            if count == 0:
                continue
            result = run_stage(feed(x), memory_of(stage), count)
            if stage == "settled":
                result = lax.stop_gradient(result)
            x, (stage_states, kept[stage]) = result
            states.append(stage_states)
        if reads_every_loop:
            return jnp.concatenate(states), kept
        return x[None], kept
