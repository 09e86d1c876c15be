"""Scored sequences, and the way from their cotangents to the gradient."""

from typing import Any, Protocol

import jax
import numpy as np
from flax import struct
from jaxtyping import Array, ArrayLike, Float, Int

from jaxprefix.binding import Gradients, Model
from jaxprefix.errors import InputError
from jaxprefix.kernels.readout import Readout

__all__ = ["Replay", "Work"]


class Work(Protocol):
    """The bound forward pass behind a replay: a program's tree, or the rows of a prefix cache. It is a pytree."""

    def tokens_run(self) -> Int[Array, ""]:
        """See `Replay.tokens_run`."""

    def gradient(self, model: Model, cotangent: Readout) -> Gradients:
        """Check `model`, and pull `cotangent` back to its parameters."""


class Replay(struct.PyTreeNode):
    """Scored sequences, and what their backward pass needs. Each readout is 0 where nothing was scored.

    Attributes:
        logprobs: Each scored token's log-probability.
        entropy: The entropy, in nats, of the distribution that it was predicted from, before any filter.
        accuracy: 1 where it was the likeliest token. This has no gradient.
        exit_distribution: With `all_depths` and an exit gate, the probability that the position which predicted it
            would leave after each loop. Otherwise None.
    """

    logprobs: Float[Array, "*depth B S"]
    entropy: Float[Array, "*depth B S"]
    accuracy: Float[Array, "*depth B S"]
    exit_distribution: Float[Array, "depth B S"] | None
    _work: Work

    @property
    def tokens_run(self) -> Int[Array, ""]:
        """How many tokens went through the model, those of enclosing programs included."""
        return self._work.tokens_run()

    def backward(
        self,
        model: Model,
        cotangent: Float[ArrayLike, "..."],
        *,
        entropy: Float[ArrayLike, "..."] | None = None,
        exit_distribution: Float[ArrayLike, "..."] | None = None,
    ) -> Gradients:
        """Turn the cotangent of `logprobs`, and optionally those of other readouts, into the parameters' gradient.

        Cotangents at unscored positions are ignored. It can be called again with others.

        Raises:
            BindingError: If `model` is not, in its present state, the one that was replayed.
        """
        has_exits = self.exit_distribution is not None
        if exit_distribution is not None and not has_exits:
            raise InputError("This replay has no exit distribution; that needs an exit gate and all_depths=True.")
        cotangents = Readout(
            logprobs=self._checked(cotangent),
            entropy=self._checked(entropy),
            accuracy=self._checked(None),
            exit_distribution=self._checked(exit_distribution) if has_exits else None,
        )
        return self._work.gradient(model, cotangents)

    def _checked(self, cotangent: ArrayLike | None) -> Any:
        """A cotangent from the host stays there. JAX would compile a program for each new shape to move it."""
        shape = self.logprobs.shape
        if cotangent is None:
            cotangent = np.zeros(shape, np.float32)
        if np.shape(cotangent) != shape:
            raise InputError(f"A cotangent must have the shape {shape}, got {np.shape(cotangent)}.")
        return cotangent if isinstance(cotangent, jax.Array) else np.asarray(cotangent, np.float32)
