"""Compare a student's next-token distributions with a teacher's, over the whole vocabulary."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxprefix.binding import Gradients, Model, merge_weights
from jaxprefix.compiling import compiled
from jaxprefix.kernels.head import Head, logits_of
from jaxprefix.kernels.products import Arithmetic
from jaxprefix.objectives import divergence
from jaxprefix.sharding import LANES, constrain, lane_count, place_weight

__all__ = ["Comparison", "compare"]

_ROWS = {True: 256, False: 1024}  # The tokens whose logits exist at once in a lane, on a CPU or not.


class Comparison(NamedTuple):
    """Each token's divergence, and the derivatives of their mean, if those were asked for.

    Attributes:
        cotangent: That of the student's states.
        head_gradient: That of the student's head, by its name among the parameters. It is empty for a frozen head.
    """

    divergences: Float[np.ndarray, " n"]
    cotangent: Float[np.ndarray, "n D"]
    head_gradient: dict[str, Float[Array, "V D"]]

    def with_head(self, grads: Gradients) -> Gradients:
        """Add the head's share to the gradient that came through the states. A tied head gets both."""
        through_states = {name: grads.params[name] for name in self.head_gradient}
        return grads.replace(params=grads.params | _added(through_states, self.head_gradient))


class _Side(NamedTuple):
    states: Float[Array, "T D"]
    head: Head


class _Options(NamedTuple):
    beta: float
    student: Arithmetic
    teacher: Arithmetic
    differentiated: bool


def compare(
    student: Model,
    student_states: Float[np.ndarray, "n D"],
    teacher: Model,
    teacher_states: Float[np.ndarray, "n E"],
    *,
    beta: float,
    temperature: float,
    differentiated: bool,
) -> Comparison:
    """Take the `divergence` at each pair of states, a block at a time, so that memory does not grow with `n`."""
    count = len(student_states)
    size = _ROWS[student.module.arch.platform.is_cpu] * lane_count()
    options = _Options(beta, student.module.arch.arithmetic, teacher.module.arch.arithmetic, differentiated)
    student_head = _head_of(student)
    trained = {name: x for name, x in student.params.items() if x is student_head.matrix and differentiated}
    head_gradient = _zeros_like(trained)

    divergences = np.zeros(count, np.float32)
    cotangent = np.zeros_like(student_states)
    for start in range(0, count, size):
        part = slice(start, min(start + size, count))
        filled = part.stop - start
        student_side = _Side(_padded(student_states[part], size), student_head)
        teacher_side = _Side(_padded(teacher_states[part], size), _head_of(teacher))
        weights = np.where(np.arange(size) < filled, np.float32(1 / count), np.float32(0))
        values, of_states, head_gradient = _compare_block(
            options, student_side, teacher_side, weights, np.float32(temperature), head_gradient
        )
        divergences[part] = np.asarray(values)[:filled]
        if differentiated:
            cotangent[part] = np.asarray(of_states)[:filled]
    return Comparison(divergences, cotangent, head_gradient)


def _head_of(model: Model) -> Head:
    return model.module.head(merge_weights(model.params, model.frozen))


def _padded(states: np.ndarray, size: int) -> Array:
    return np.pad(states, [(0, size - len(states)), (0, 0)])  # type: ignore[return-value]


@compiled(donated=["total"], gives="gradient")
def _added(total: dict[str, Array], more: dict[str, Array]) -> dict[str, Array]:
    return {name: place_weight(name, x + more[name]) for name, x in total.items()}


@compiled(gives="gradient")
def _zeros_like(weights: dict[str, Array]) -> dict[str, Array]:
    return {name: place_weight(name, jnp.zeros_like(x)) for name, x in weights.items()}


@compiled(static=["options"], donated=["head_gradient"], gives=("other", "activations", "gradient"))
def _compare_block(
    options: _Options,
    student: _Side,
    teacher: _Side,
    weights: Float[Array, " T"],
    temperature: Float[Array, ""],
    head_gradient: dict[str, Array],
) -> tuple[Float[Array, " T"], Float[Array, "T D"] | None, dict[str, Array]]:
    teacher_logits = logits_of(constrain(teacher.states, LANES), teacher.head, temperature, options.teacher)

    def of_student(side: _Side) -> Float[Array, " T"]:
        logits = logits_of(constrain(side.states, LANES), side.head, temperature, options.student)
        return divergence(logits, teacher_logits, options.beta)

    if not options.differentiated:
        return constrain(of_student(student)), None, head_gradient
    values, pullback = jax.vjp(of_student, student)
    (of_side,) = pullback(weights)
    head_gradient = {name: place_weight(name, total + of_side.head.matrix) for name, total in head_gradient.items()}
    return constrain(values), constrain(of_side.states), head_gradient
