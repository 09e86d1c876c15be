"""Convolutions over time as matrix products, which a CPU runs faster than XLA's convolutions."""

import jax.numpy as jnp
from jaxtyping import Array, Float

__all__ = ["convolve", "windows"]


def windows(x: Float[Array, "B T C"], size: int, stride: int = 1, dilation: int = 1) -> Float[Array, "B T2 size*C"]:
    """Lay the `size` frames of each window side by side, which makes a convolution one matrix product."""
    return jnp.concatenate(_taps(x, size, stride, dilation), axis=-1)


def convolve(
    x: Float[Array, "B T C"], matrix: Float[Array, "size*C D"], size: int, stride: int
) -> Float[Array, "B T2 D"]:
    """Compute `windows(x, size, stride) @ matrix`.

    With three taps and a stride of two, neighbouring windows have one frame in common. By Winograd's identity, a pair
    of them then takes five products in place of six.
    """
    if (size, stride) != (3, 2):
        return windows(x, size, stride) @ matrix
    batch_size, length, _ = x.shape
    num_outputs = (length - size) // stride + 1
    # The padding completes the last pair.
    x0, x1, x2, x3, x4 = _taps(jnp.pad(x, ((0, 0), (0, 2), (0, 0))), size=5, stride=4)
    w0, w1, w2 = jnp.split(matrix, 3)
    shared = x2 @ (w0 + w2)
    first = (x0 - x2) @ w0 + x1 @ w1 + shared
    second = shared + x3 @ w1 + (x4 - x2) @ w2
    pairs = jnp.concatenate([first, second], axis=-1)
    return pairs.reshape(batch_size, -1, matrix.shape[-1])[:, :num_outputs]


def _taps(x: Float[Array, "B T C"], size: int, stride: int, dilation: int = 1) -> list[Float[Array, "B T2 C"]]:
    """Return the first frame of every window, the second frame of every window, and so on."""
    window_width = (size - 1) * dilation + 1
    last_window_start = (x.shape[1] - window_width) // stride * stride
    offsets = range(0, window_width, dilation)
    return [x[:, offset : offset + last_window_start + 1 : stride] for offset in offsets]
