"""Tree attention through the fused kernels that JAX has for accelerators: cuDNN's and the TPU's splash attention.

Neither kernel differentiates its log normaliser, so the results of several calls cannot be merged under a gradient.
One call therefore gets a microbatch's own keys joined to its ancestors' keys, and the tree as a mask.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jaxtyping import Array, Bool, Float

from jaxprefix.kernels.attention import ATTENDED, AttentionSpec, KeysValues, scaled

__all__ = ["attend", "is_kernel_output", "kernel_for"]

Kernel = Callable[[Float[Array, "T H d"], Float[Array, "G K d"], Float[Array, "G K d"], Bool[Array, "T K"]], Array]

_TILE = 128


def kernel_for(spec: AttentionSpec, head_size: int, lengths: Sequence[int] = ()) -> Kernel | None:
    """Find the platform's kernel, if it takes this `spec`, this head size and these numbers of queries and keys."""
    platform = spec.arithmetic.platform
    if not (spec.arithmetic.bf16 and platform.has_bf16):
        return None
    if spec.soft_cap is not None or spec.sinks is not None:  # cuDNN's kernel has neither.
        return None
    if any(length % _TILE for length in lengths):
        return None
    if platform.name == "tpu":
        return splash if head_size in (64, 128) else None
    widest = 256 if platform.capability >= 9 else 128
    return cudnn if head_size % 8 == 0 and head_size <= widest else None


def is_kernel_output(primitive: Primitive, *_: object, **__: object) -> bool:
    """A policy for `jax.checkpoint` that saves cuDNN's output and normaliser, which cannot be given a name."""
    return primitive.name.startswith("dot_product_attention_fwd")


def attend(
    kernel: Kernel, q: Float[Array, "T H d"], sources: Sequence[KeysValues], masks: Sequence[Bool[Array, "T _"]]
) -> Float[Array, "T H d"]:
    """Attend to all `sources` under one softmax. Each source has a mask that says which of its keys a query sees."""
    k = jnp.concatenate([keys.astype(jnp.bfloat16) for keys, _ in sources], axis=1)
    v = jnp.concatenate([values.astype(jnp.bfloat16) for _, values in sources], axis=1)
    mask = jnp.concatenate(masks, axis=1)
    # Padding sees no key, so its softmax would be 0 / 0. Its result is never read, so it may see the first key.
    mask = mask.at[:, 0].set(mask[:, 0] | ~mask.any(axis=1))
    return kernel(scaled(q).astype(jnp.bfloat16), k, v, mask).astype(q.dtype)


def cudnn(q: Array, k: Array, v: Array, mask: Array, implementation: str = "cudnn") -> Array:
    """Run cuDNN's flash attention on queries that are already scaled."""
    k = k.swapaxes(0, 1)
    v = v.swapaxes(0, 1)
    return jax.nn.dot_product_attention(q, k, v, mask=mask, scale=1.0, implementation=implementation)  # type: ignore[call-overload]


def splash(q: Array, k: Array, v: Array, mask: Array, interpret: bool = False) -> Array:
    """Run the TPU's splash attention, which skips the tiles that the mask leaves empty."""
    from jax.experimental.pallas.ops.tpu import splash_attention

    # The constructor turns its own flags into arrays, and then branches on them.
    with jax.ensure_compile_time_eval():
        kernel = splash_attention.make_splash_mha_single_device(
            mask[None], interpret=interpret, residual_checkpoint_name=ATTENDED
        )
    by_group = q.swapaxes(0, 1).reshape(len(k), -1, 1, len(q), q.shape[-1])
    # The kernel is made for one head and mapped over the others, so that all heads read one copy of the mask.
    for_one_group = jax.vmap(kernel, in_axes=(0, None, None))
    heads = jax.vmap(for_one_group)(by_group, k[:, None], v[:, None])
    return heads.reshape(-1, len(q), q.shape[-1]).swapaxes(0, 1)
