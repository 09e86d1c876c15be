"""Evaluate a loss on a replay's readouts, and take its derivative with respect to them."""

from collections.abc import Callable
from typing import Any

import jax

from jaxprefix.compiling import compiled

__all__ = ["differentiate"]


def differentiate(
    loss: Callable[..., Any], readouts: dict[str, Any], **constants: Any
) -> tuple[dict[str, float], dict]:
    """Evaluate `loss(**readouts, **constants)`, and give its metrics and each readout's cotangent on the host."""
    (value, metrics), cotangents = jax.device_get(_value_and_grad(loss, readouts, constants))
    return {name: float(x) for name, x in {"loss": value, **metrics}.items()}, cotangents


@compiled(static=["loss"])
def _value_and_grad(loss: Callable[..., Any], readouts: dict[str, Any], constants: dict[str, Any]) -> Any:
    return jax.value_and_grad(lambda readouts: loss(**readouts, **constants), has_aux=True)(readouts)
