"""Arrays that the host can read, and arrays that it cannot."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

__all__ = ["AnyArray", "as_array", "namespace", "readable"]

# A graph holds NumPy arrays on the host, where it is built, and JAX arrays inside a transformation.
AnyArray = Any


def readable(*arrays: Any) -> bool:
    """Say whether the host can read these arrays, which it cannot if they are traced or span several processes."""
    for array in arrays:
        if isinstance(array, jax.core.Tracer) or not getattr(array, "is_fully_addressable", True):
            return False
    return True


def as_array(values: Any) -> Any:
    """Leave a JAX array where it is, and make anything else a NumPy array, which stays readable under `jax.jit`."""
    return values if isinstance(values, jax.Array) else np.asarray(values)


def namespace(*arrays: Any) -> Any:
    """Return `numpy` if the host can read these arrays, so that results stay readable, and `jax.numpy` otherwise."""
    return np if readable(*arrays) else jnp
