"""A decoder-only transformer, scanned over its loops and layers, and rematerialised for each visit to a layer."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self, Unpack

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from jaxprefix.compiling import compiled, is_traced
from jaxprefix.errors import InputError
from jaxprefix.kernels import fused
from jaxprefix.kernels.attention import ATTENDED
from jaxprefix.kernels.head import logits_of
from jaxprefix.kernels.products import Arithmetic, Prepared, dithered, prepared, widened
from jaxprefix.models.architecture import Architecture
from jaxprefix.models.depths import DepthOptions, Depths, Loop
from jaxprefix.models.latent import Latent, as_latent
from jaxprefix.models.layers import AfterAttention, BeforeAttention, rms_norm, with_products
from jaxprefix.models.layout import DenseLayout, Layout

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
    def __call__(
        self, tokens: Int[Array, "*tokens"], layout: Layout, depths: Depths, latent: Latent
    ) -> tuple[Float[Array, "Z *tokens D"], dict[str, PyTree]]:
        """Compute the states that the head reads, at each depth that is read, and what `layout` keeps of each stage."""
        x = self.embed(tokens)
        layers = self.stack("layers", self.arch.num_hidden_layers, layout)
        norm = self.pointwise("norm", rms_norm(self.arch, None), layout, x)

        def loop(x: Array, memory: PyTree) -> tuple[Array, PyTree]:
            x, kept = layers(x, memory)
            return (norm(x) if self.arch.norm_between_loops else x), kept

        states, kept = depths.repeat(loop, x, layout)
        return self.select(states if self.arch.norm_between_loops else lax.map(norm, states), depths), kept

    @nn.nowrap
    def select(self, states: Float[Array, "R *tokens D"], depths: Depths) -> Float[Array, "Z *tokens D"]:
        """Turn the states of all depths into one, for a family that has such a readout."""
        return states

    @nn.nowrap
    def exit_distribution(
        self, params: PyTree, states: Float[Array, "R *tokens D"]
    ) -> Float[Array, "R *tokens"] | None:
        """The probability of leaving after each loop, for a family that has an exit gate."""
        return None

    @nn.nowrap
    def of_last_depth(self, kept: dict[str, PyTree], depths: Depths) -> dict[str, PyTree]:
        """Cut what the stages kept under `depths` to what they would have kept had only the last depth been read."""
        return kept

    @nn.nowrap
    def with_arch(self, **changes: Any) -> Self:
        return self.clone(arch=dataclasses.replace(self.arch, **changes))

    @nn.nowrap
    def embed(self, tokens: Int[Array, "*tokens"]) -> Float[Array, "*tokens D"]:
        table = nn.initializers.normal(self.arch.initializer_range), (self.arch.vocab_size, self.arch.hidden_size)
        if not self.arch.tie_word_embeddings:
            self.param("head", *table)
        rows = self.param("embedding", *table).at[tokens].get(mode="fill", wrap_negative_indices=False)
        # They are rounded as every matrix is, so that a table that is held in bfloat16 gives the same rows.
        return dithered(rows) if self.arch.bf16 and rows.dtype == jnp.float32 else widened(rows)

    @nn.nowrap
    def pointwise(self, name: str, module: nn.Module, layout: Layout, *like: Array) -> Callable[..., Array]:
        """Give `module`, which acts on every token alone, its parameters, as a function that a scan can call."""
        params = self._subtree(name, lambda key: module.init(key, *like)["params"])
        return functools.partial(
            jax.checkpoint(functools.partial(layout.map, _pure(module)), prevent_cse=False), params
        )

    @nn.nowrap
    def stack(self, name: str, count: int, layout: Layout) -> Loop:
        """Give `count` layers their parameters, as a function of the stream and of the layers' memory."""
        if not count:
            return lambda x, _: (x, None)
        arch = self.arch
        rope_tables = arch.rope.tables(layout.positions)
        layers = self._subtree(name, functools.partial(_init_layers, arch, count))
        before = with_products(BeforeAttention(arch, parent=None), layout)
        after = with_products(AfterAttention(arch, parent=None), layout)
        policy = _saving(layout.saved_names(is_looped=bool(arch.depth)))
        # Past its keys and values, the model's very last layer matters only where its output is read.
        is_last = None if arch.depth else jnp.arange(count) == count - 1

        @functools.partial(jax.checkpoint, prevent_cse=False, policy=policy)
        def layer(x: Array, visit: tuple[PyTree, PyTree, Array | None]) -> tuple[Array, PyTree]:
            params, memory, last = visit
            known = layout.recall(memory)
            (q, k, v), early_products = layout.map(before, params["before"], known, x, rope_tables)
            rest = layout if last is None else layout.only_outputs(last)
            attended, state = rest.attend(q, k, v, memory, arch.arithmetic)
            x, late_products = rest.map(after, params["after"], known, x, attended)
            return x, layout.keep(state, early_products | late_products)

        def scanned(x: Array, memory: PyTree) -> tuple[Array, PyTree]:
            return lax.scan(layer, x, (layers, memory, is_last))

        def unrolled(x: Array, memory: PyTree) -> tuple[Array, PyTree]:
            visits = []
            for index, params in enumerate(layers):
                x, kept = layer(x, (params, _element(memory, index), None))
                visits.append(kept)
            return x, jax.tree.map(lambda *kept: jnp.stack(kept), *visits)

        return unrolled if isinstance(layers, tuple) else scanned

    @nn.nowrap
    def _subtree(self, name: str, init: Callable[[PRNGKeyArray], PyTree]) -> PyTree:
        """Like `param`, which would trace `init` at every call to check shapes, and refuse an adapter's leaves."""
        return self.param(name, init) if self.is_initializing() else self.get_variable("params", name)

    @nn.nowrap
    def init_params(self, key: PRNGKeyArray) -> PyTree:
        """Draw random parameters."""
        arguments = DenseLayout((1, 1)), Depths.choose(self.arch, depth=1), as_latent(self.arch, None, (1, 1))
        return self.init(key, jnp.zeros((1, 1), jnp.int32), *arguments)["params"]

    @nn.nowrap
    def states(
        self, params: PyTree, tokens: Int[Array, "*tokens"], layout: Layout, depths: Depths, latent: Latent
    ) -> tuple[Float[Array, "Z *tokens D"], PyTree]:
        """Call the module with `params`."""
        states, kept = self.apply({"params": params}, tokens, layout, depths, latent)
        return states, kept

    @nn.nowrap
    def head(self, params: PyTree) -> Float[Array, "V D"]:
        """The matrix that turns states into logits."""
        return params["head" if "head" in params else "embedding"]

    @nn.nowrap
    def for_decoding(self, params: PyTree) -> PyTree:
        """`params` with the layers unstacked, and their matrices and the head `prepared`.

        A scan over stacked layers would copy each layer's weights out of the stack for every token.
        """
        arithmetic = self.arch.arithmetic
        stacks = {name: part for name, part in params.items() if isinstance(part, dict) and "before" in part}
        head = _prepared_head(self.head(params), arithmetic) if arithmetic.bf16 else Prepared(self.head(params))
        return params | _unstacked(stacks, arithmetic) | {"head": head}

    @nn.nowrap
    def logits(
        self,
        params: PyTree,
        tokens: Int[ArrayLike, "B S"],
        latent: ArrayLike | None = None,
        **options: Unpack[DepthOptions],
    ) -> Float[Array, "*depth B S V"]:
        """Run a dense batch."""
        tokens, depths = as_tokens(tokens, ndim=2), Depths.choose(self.arch, **options)
        self.arch.check_length(tokens.shape[1], "Each row")
        if isinstance(tokens, np.ndarray):
            self.arch.check_tokens(tokens)
        return _dense_logits(self, depths, params, tokens, as_latent(self.arch, latent, tokens.shape))

    @nn.nowrap
    def tensor_name(self, path: Sequence[str]) -> str:
        """Hugging Face's name for the module or table at `path`, with `{}` for the layer if it is one of a stack."""
        if path[0] != "layers":
            return {"embedding": "model.embed_tokens", "head": "lm_head"}.get(path[0], f"model.{path[0]}")
        part = path[-1]
        group = "" if "layernorm" in part else "mlp." if part.startswith(("gate", "up", "down")) else "self_attn."
        return f"model.layers.{{}}.{group}{part}"

    @nn.nowrap
    def usual_name(self, stored: str) -> str | None:
        """The name that a stored tensor goes by here, or None for one that is not read, such as RoPE's tables."""
        return None if stored.endswith(("rotary_emb.inv_freq", "freqs_cis")) else stored

    @nn.nowrap
    def buffers(self, params: PyTree) -> dict[str, Array]:
        """Tensors that follow from the config and the parameters, but that the makers' loader wants in the file."""
        return {}


@functools.partial(jax.jit, static_argnums=(0, 1))
def _dense_logits(decoder: Decoder, depths: Depths, params: PyTree, tokens: Int[Array, "B S"], latent: Latent) -> Array:
    states, _ = decoder.states(params, tokens, DenseLayout(tokens.shape), depths, latent)
    return logits_of(states if depths.all_depths else states[0], decoder.head(params), 1.0, decoder.arch.arithmetic)


@compiled(static=["arithmetic"], gives="weights for decoding")
def _prepared_head(head: Float[Array, "V D"], arithmetic: Arithmetic) -> Prepared:
    return prepared(head, arithmetic, transpose_b=True)


@compiled(static=["arithmetic"], gives="weights for decoding")
def _unstacked(stacks: dict[str, PyTree], arithmetic: Arithmetic) -> dict[str, tuple[PyTree, ...]]:
    def prepare(path: jax.tree_util.KeyPath, x: Array) -> PyTree:
        return prepared(x, arithmetic) if path[-1].key == "kernel" else x

    def unstack(layers: PyTree) -> tuple[PyTree, ...]:
        count = len(jax.tree.leaves(layers)[0])
        return tuple(jax.tree.map_with_path(prepare, _element(layers, index)) for index in range(count))

    return {name: unstack(layers) for name, layers in stacks.items()}


def _saving(names: Sequence[str]) -> Callable[..., bool]:
    """The policy for `jax.checkpoint` that saves the values of these `names`."""
    policies = jax.checkpoint_policies
    named = policies.save_only_these_names(*names)
    return policies.save_from_both_policies(named, fused.is_kernel_output) if ATTENDED in names else named


def _element(stacked: PyTree, index: int) -> PyTree:
    return jax.tree.map(lambda x: x[index], stacked)


def _pure(module: nn.Module) -> Callable[..., PyTree]:
    return lambda params, *inputs: module.apply({"params": params}, *inputs)


def _init_layers(arch: Architecture, count: int, key: PRNGKeyArray) -> PyTree:
    x, rope_tables = jnp.zeros((1, arch.hidden_size)), arch.rope.tables(jnp.arange(1))

    def init_layer(keys: PRNGKeyArray) -> PyTree:
        (q, _, _), before = BeforeAttention(arch, parent=None).init_with_output(keys[0], x, rope_tables)
        return {"before": before["params"], "after": AfterAttention(arch, parent=None).init(keys[1], x, q)["params"]}

    return jax.vmap(init_layer)(jax.random.split(key, (count, 2)))
