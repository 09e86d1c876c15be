"""Scored sequences, and the way from their cotangents to the gradient."""

from collections.abc import Callable
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, ArrayLike, Float, Int

from jaxprefix.binding import Gradients, Model
from jaxprefix.errors import InputError
from jaxprefix.kernels.readout import Readout
from jaxprefix.programs.autodiff import ONLY_FIRST_ORDER, constant, detached, tied_to

__all__ = ["Replay", "Work", "balanced", "rearranged", "without_work"]


class Work(Protocol):
    """The bound forward pass behind a replay: a program's tree, or the rows of a prefix cache. It is a pytree."""

    def tokens_run(self) -> Int[Array, ""]:
        """See `Replay.tokens_run`."""

    def gradient(self, model: Model, cotangent: Readout) -> Gradients:
        """Check `model`, and pull `cotangent` back to its parameters."""

    def balanced(self, model: Model, coefficient: float) -> tuple[float, "Work"]:
        """Check `model`, and give the balancing loss, and work whose gradient has that of `coefficient` times it."""


class Replay(struct.PyTreeNode):
    """The scores of some sequences, together with the saved work that their gradient needs.

    Its arrays are called readouts. Each is 0 where nothing was scored. Differentiate them with `jax.grad`, or call
    `backward`.

    Attributes:
        logprobs: Each scored token's log-probability.
        entropy: The entropy, in nats, of the distribution that it was predicted from, before any filter.
        accuracy: 1 where it was the likeliest token. This has no gradient.
        exit_distribution: With `all_depths` and an exit gate, the probability that the position which predicted it
            would leave after each loop. Otherwise None.

    Example:
        >>> replay = jp.score(actor, np.array([[1, 9, 4]]), np.array([[False, True, True]]))
        >>> (replay.logprobs < 0).tolist()
        [[False, True, True]]
        >>> grads = replay.backward(actor, -np.ones((1, 3)))  # The gradient of -replay.logprobs.sum().
    """

    logprobs: Float[Array, "*depth B S"]
    entropy: Float[Array, "*depth B S"]
    accuracy: Float[Array, "*depth B S"]
    exit_distribution: Float[Array, "depth B S"] | None
    _work: Work

    @classmethod
    def _of(cls, model: Model, readout: Readout, work: Work) -> Self:
        """`model` is the caller's own, which `jax.grad` may be tracing."""
        return cls(**tied_to(model, readout, work)._asdict(), _work=work)

    @property
    def tokens_run(self) -> Int[Array, ""]:
        """How many tokens went through the model, those of enclosing programs included."""
        return self._work.tokens_run()

    def balancing_loss(self, model: Model) -> Float[Array, ""]:
        """Compute the loss that spreads tokens evenly over a model's experts, which transformers calls `aux_loss`.

        It is taken over each row's tokens before its last scored one, so a shared token counts once for each row
        through it. `jax.grad` passes through it with a backward pass of its own, which `backward` can save.

        Raises:
            InputError: If `model` has no experts.
        """
        loss, replay = balanced(self, detached(model), 1.0)
        zeros = jax.tree.map(lambda x: np.zeros(x.shape, np.float32), _readout_of(self))
        return tied_to(model, jnp.float32(loss), _BalancingAlone(replay._work, zeros))

    def backward(
        self,
        model: Model,
        cotangent: Float[ArrayLike, "..."],
        *,
        entropy: Float[ArrayLike, "..."] | None = None,
        exit_distribution: Float[ArrayLike, "..."] | None = None,
        balancing_loss: float = 0.0,
    ) -> Gradients:
        """Turn the cotangent of `logprobs`, and optionally those of other readouts, into the parameters' gradient.

        A readout's cotangent is the derivative of the loss with respect to it. Its entries at unscored positions are
        ignored. The method can be called again with other cotangents.

        Args:
            model: The model that was replayed.
            cotangent: The cotangent of `logprobs`.
            entropy, exit_distribution: The cotangents of those readouts; by default 0.
            balancing_loss: The weight of `balancing_loss` in the loss, for a model with experts.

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
        params, cotangents = constant((model.params, cotangents), ONLY_FIRST_ORDER)
        model = model.replace(params=params)
        work = balanced(self, model, balancing_loss)[1]._work if balancing_loss else self._work
        return work.gradient(model, cotangents)

    def _checked(self, cotangent: ArrayLike | None) -> Any:
        """A cotangent from the host stays there. JAX would compile a program for each new shape to move it."""
        shape = self.logprobs.shape
        if cotangent is None:
            cotangent = np.zeros(shape, np.float32)
        if np.shape(cotangent) != shape:
            raise InputError(f"A cotangent must have the shape {shape}, got {np.shape(cotangent)}.")
        return cotangent if isinstance(cotangent, jax.Array) else np.asarray(cotangent, np.float32)


def _readout_of(replay: Replay) -> Readout:
    return Readout(replay.logprobs, replay.entropy, replay.accuracy, replay.exit_distribution)


def balanced(replay: Replay, model: Model, coefficient: float) -> tuple[float, Replay]:
    """The balancing loss, and a replay whose `backward` adds the gradient of `coefficient` times that loss."""
    if model.module.arch.router is None:
        raise InputError("This model has no experts, so it has no balancing loss.")
    loss, work = replay._work.balanced(model, coefficient)
    return loss, replay.replace(_work=work)


class _BalancingAlone(struct.PyTreeNode):
    """Stands for `balanced` work in `tied_to`, whose only readout is then the balancing loss."""

    work: Work
    zeros: Readout

    def gradient(self, model: Model, cotangent: Float[Array, ""]) -> Gradients:
        return self.work.gradient(model, self.zeros) * cotangent


def rearranged(
    replay: Replay, arrange: Callable[[np.ndarray], np.ndarray], back: Callable[[Readout], Readout]
) -> Replay:
    """The same work, with each readout laid out anew on the host by `arrange`. `back` undoes that for cotangents."""
    arranged = jax.tree.map(lambda x: arrange(np.asarray(x)), _readout_of(replay))
    return Replay(**arranged._asdict(), _work=_Rearranged(replay._work, back))


class _Rearranged(struct.PyTreeNode):
    work: Work
    back: Callable[[Readout], Readout] = struct.field(pytree_node=False)

    def tokens_run(self) -> Int[Array, ""]:
        return self.work.tokens_run()

    def gradient(self, model: Model, cotangent: Readout) -> Gradients:
        return self.work.gradient(model, self.back(jax.tree.map(np.asarray, cotangent)))

    def balanced(self, model: Model, coefficient: float) -> tuple[float, Work]:
        loss, work = self.work.balanced(model, coefficient)
        return loss, self.replace(work=work)


def without_work(replay: Replay) -> Replay:
    """Only the readouts, to be passed to a compiled loss that must not depend on the shape of their tree."""
    return replay.replace(_work=_Count(np.int32(replay.tokens_run)))


class _Count(struct.PyTreeNode):
    count: Any

    def tokens_run(self) -> Int[Array, ""]:
        return self.count

    def gradient(self, model: Model, cotangent: Readout) -> Gradients:
        raise InputError("A loss only returns its value. The trainer calls backward itself.")

    def balanced(self, model: Model, coefficient: float) -> tuple[float, Work]:
        raise InputError("The trainer adds the balancing loss itself, with the weight router_aux_loss_coef.")
