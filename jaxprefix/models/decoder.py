"""A decoder-only transformer, scanned and rematerialised over its layers."""

import functools
from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from jaxprefix.binding import is_traced
from jaxprefix.errors import InputError
from jaxprefix.models.architecture import Architecture
from jaxprefix.models.layers import AfterAttention, BeforeAttention, rms_norm
from jaxprefix.models.layout import ATTENDED, DenseLayout, Layout

__all__ = ["Decoder", "as_tokens"]


def as_tokens(tokens: Int[ArrayLike, "..."] | Sequence[int], ndim: int) -> Int[np.ndarray | Array, "..."]:
    """Check that `tokens` are integers with `ndim` axes, and bring them to the host unless they are traced."""
    array = jnp.asarray(tokens) if is_traced(tokens) else np.asarray(tokens)
    if array.ndim != ndim or (array.size and not jnp.issubdtype(array.dtype, jnp.integer)):
        raise InputError(f"Expected integer token ids with {ndim} axes, got {array.dtype} of shape {array.shape}.")
    return array


class Decoder(nn.Module):
    """Embedding, layers and final norm. The head is applied by whoever reads out, on the positions they need."""

    arch: Architecture

    @nn.compact
    def __call__(self, tokens: Int[Array, "*tokens"], layout: Layout) -> tuple[Float[Array, "*tokens D"], PyTree]:
        arch = self.arch
        table = nn.initializers.normal(arch.initializer_range), (arch.vocab_size, arch.hidden_size)
        embedding = self.param("embedding", *table)
        if not arch.tie_word_embeddings:
            self.param("head", *table)
        layers = self.param("layers", functools.partial(_init_layers, arch))
        before, after = _pure(BeforeAttention(arch, parent=None)), _pure(AfterAttention(arch, parent=None))
        turns = arch.rope.turns(layout.positions)

        @functools.partial(
            jax.checkpoint, prevent_cse=False, policy=jax.checkpoint_policies.save_only_these_names(ATTENDED)
        )
        def layer(x: Array, visit: tuple[PyTree, PyTree]) -> tuple[Array, PyTree]:
            params, memory = visit
            q, k, v = layout.map(before, params["before"], x, turns)
            attended, kept = layout.attend(q, k, v, memory)
            return layout.map(after, params["after"], x, attended), kept

        x = embedding.at[tokens].get(mode="fill", wrap_negative_indices=False)
        x, kept = lax.scan(layer, x, (layers, layout.memory))
        return rms_norm(arch, "norm")(x), kept

    @nn.nowrap
    def init_params(self, key: PRNGKeyArray) -> PyTree:
        """Draw random parameters."""
        return self.init(key, jnp.zeros((1, 1), jnp.int32), DenseLayout((1, 1)))["params"]

    @nn.nowrap
    def states(self, params: PyTree, tokens: Int[Array, "*tokens"], layout: Layout) -> tuple[Array, PyTree]:
        """Compute the states that the head reads, and what `layout` keeps of each layer."""
        states, kept = self.apply({"params": params}, tokens, layout)
        return states, kept

    @nn.nowrap
    def head(self, params: PyTree) -> Float[Array, "V D"]:
        """The matrix that turns states into logits."""
        return params["embedding" if self.arch.tie_word_embeddings else "head"]

    @nn.nowrap
    def logits(self, params: PyTree, tokens: Int[ArrayLike, "B S"]) -> Float[Array, "B S V"]:
        """Run a dense batch."""
        tokens = as_tokens(tokens, ndim=2)
        self.arch.check_length(tokens.shape[1], "Each row")
        if isinstance(tokens, np.ndarray):
            self.arch.check_tokens(tokens)
        return _dense_logits(self, params, tokens)


@functools.partial(jax.jit, static_argnums=0)
def _dense_logits(decoder: Decoder, params: PyTree, tokens: Int[Array, "B S"]) -> Float[Array, "B S V"]:
    states, _ = decoder.states(params, tokens, DenseLayout(tokens.shape))
    return states @ decoder.head(params).T


def _pure(module: nn.Module) -> Callable[..., PyTree]:
    return lambda params, *inputs: module.apply({"params": params}, *inputs)


def _init_layers(arch: Architecture, key: PRNGKeyArray) -> PyTree:
    x, turns = jnp.zeros((1, arch.hidden_size)), arch.rope.turns(jnp.arange(1))

    def init_layer(keys: PRNGKeyArray) -> PyTree:
        (q, _, _), before = BeforeAttention(arch, parent=None).init_with_output(keys[0], x, turns)
        return {"before": before["params"], "after": AfterAttention(arch, parent=None).init(keys[1], x, q)["params"]}

    return jax.vmap(init_layer)(jax.random.split(key, (arch.num_hidden_layers, 2)))
