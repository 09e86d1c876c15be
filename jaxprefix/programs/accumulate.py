"""Add a microbatch's gradient to the running sums, in place."""

import enum
from collections.abc import Sequence

import jax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params, primitives
from jaxtyping import PyTree

from jaxprefix.errors import JaxprefixError
from jaxprefix.programs.boundary import Boundary, placed
from jaxprefix.sharding import as_weights

__all__ = ["add_pullback"]


def add_pullback(
    pullback: PyTree, cotangents: PyTree, sums: tuple[PyTree, list[Boundary]]
) -> tuple[PyTree, list[Boundary]]:
    """Add the result of `pullback`, which `jax.vjp` gave for `run`, to the gradients in `sums`.

    Raises:
        JaxprefixError: If the function has a scan whose gradient this version of JAX would get wrong.
    """
    if jax.__version_info__ < (0, 11):  # Later versions take a scan's operands in any order.
        _check_scans(pullback.jaxpr, [_Operand.REFERENCE] * len(pullback.jaxpr.invars))
    # Through references each layer adds in place. A returned gradient would be a second copy of the whole model.
    references = jax.tree.map(jax.new_ref, sums)
    pullback.with_refs(*references)(cotangents)
    grads, boundaries = jax.tree.map(jax.freeze, references)
    return as_weights(grads), [placed(boundary) for boundary in boundaries]


class _Operand(enum.Enum):
    """How the backward pass treats a variable of the linear function that it transposes."""

    REFERENCE = "An argument of the differentiated function, or a scan's slice of one. Its gradient is added in place."
    VALUE = "Anything that is computed from an argument. Its gradient is an ordinary array."
    RESIDUAL = "A value that was saved by the forward pass. It has no gradient."


# jax 0.10 sorts a scan's operands into these orders when it transposes the scan, but leaves the body's arguments as
# they are. Operands that come in any other order are therefore swapped, and no error is raised if their shapes agree.
_CONSTANTS_ORDER = (_Operand.RESIDUAL, _Operand.REFERENCE, _Operand.VALUE)
_SCANNED_ORDER = (_Operand.REFERENCE, _Operand.VALUE, _Operand.RESIDUAL)


def _check_scans(jaxpr: Jaxpr, arguments: Sequence[_Operand]) -> None:
    """Follow the references through a linear function, and check each scan that they reach. Nothing is traced."""
    known: dict[Var, _Operand] = dict(zip(jaxpr.invars, arguments, strict=True))
    for equation in jaxpr.eqns:
        operands = [
            _Operand.RESIDUAL if isinstance(x, Literal) else known.get(x, _Operand.RESIDUAL) for x in equation.invars
        ]
        if _Operand.REFERENCE in operands:
            _check_equation(equation, operands)
        if any(operand is not _Operand.RESIDUAL for operand in operands):
            known.update(dict.fromkeys(equation.outvars, _Operand.VALUE))


def _check_equation(equation: JaxprEqn, operands: list[_Operand]) -> None:
    if equation.primitive is primitives.remat_p or equation.primitive.name == "shard_map":
        return  # These compute a gradient as an array and add it afterwards, so no reference gets inside them.
    for body in jaxprs_in_params(equation.params):
        if equation.primitive is primitives.scan_p:
            _check_scan(equation, body, operands)
        else:
            # A conditional's first operand chooses the branch, and is not passed on to it.
            _check_scans(body, operands[len(operands) - len(body.invars) :])


def _check_scan(scan: JaxprEqn, body: Jaxpr, operands: list[_Operand]) -> None:
    constant_count = scan.params["num_consts"]
    carry_size = scan.params["num_carry"]
    constants = operands[:constant_count]
    scanned = operands[constant_count + carry_size :]
    if constants != sorted(constants, key=_CONSTANTS_ORDER.index):
        raise _order_error(scan, "closes over an activation, which its body uses before a weight")
    if scanned != sorted(scanned, key=_SCANNED_ORDER.index):
        raise _order_error(scan, "lists an activation before a weight among its scanned inputs")
    _check_scans(body, constants + [_Operand.VALUE] * carry_size + scanned)


def _order_error(scan: JaxprEqn, mistake: str) -> JaxprefixError:
    place = source_info_util.summarize(scan.source_info, num_frames=3)
    return JaxprefixError(
        f"A scan in the model {mistake}, so jax {jax.__version__} would compute a wrong gradient. Write the scan with "
        "jaxprefix.models.scan.ordered_scan, and pass every activation in the carry or in `activations`. "
        f"The scan was called from:\n{place}"
    )
