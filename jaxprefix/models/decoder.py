"""A decoder-only transformer: an embedding, a stack of layers that may be looped, and a final norm."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, Unpack

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.core import FrozenDict
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from jaxprefix.compiling import compiled, is_traced
from jaxprefix.errors import InputError
from jaxprefix.kernels.head import Head, logits_of
from jaxprefix.kernels.products import Arithmetic, Prepared, dithered, prepared, widened
from jaxprefix.models.architecture import Architecture
from jaxprefix.models.conditioning import Conditioning
from jaxprefix.models.depths import DepthOptions, Depths
from jaxprefix.models.layers import init_layers
from jaxprefix.models.layout import DenseLayout, Layout
from jaxprefix.models.leaves import rms_norm
from jaxprefix.models.patterns import Stack, cycles_of
from jaxprefix.models.scan import ordered_scan
from jaxprefix.models.stacks import layer_stacks, per_token, unstacked
from jaxprefix.parameters import module_spec

__all__ = ["Decoder", "Initializer", "as_tokens", "module_initializer"]

Initializer = Callable[[PRNGKeyArray], PyTree]


def as_tokens(tokens: Int[ArrayLike, "..."] | Sequence[int], ndim: int) -> Int[np.ndarray | Array, "..."]:
    """Check that `tokens` are integers with `ndim` axes, and bring them to the host unless they are traced."""
    array = jnp.asarray(tokens) if is_traced(tokens) else np.asarray(tokens)
    if array.ndim != ndim or (array.size and not jnp.issubdtype(array.dtype, jnp.integer)):
        raise InputError(f"Expected integer token ids with {ndim} axes, got {array.dtype} of shape {array.shape}.")
    return array


def module_initializer(module: nn.Module, width: int) -> Initializer:
    """Make a function that draws the parameters of a Flax `module` whose input has `width` features."""
    return lambda key: module.init(key, jnp.zeros((1, width)))["params"]


@dataclasses.dataclass(frozen=True)
class Decoder:
    """The static description of a model, whose methods take the parameters as an argument.

    `states` stops at the final norm. The caller applies the `head`, at only the positions that it needs. A family
    whose structure differs from Llama's overrides methods of this class.

    Attributes:
        hf_names: Hugging Face's name for each module whose name is not Llama's, such as `{"down_proj": "mlp.w2"}`. It
            is given from the layer, or for a module outside the layers from "model".
        lora_targets: The linear maps that LoRA adapts by default.
    """

    arch: Architecture
    _: dataclasses.KW_ONLY
    hf_names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    lora_targets: tuple[str, ...] = ("q_proj", "v_proj")

    def __post_init__(self) -> None:
        # A module is a static argument of compiled functions, so it must be hashable.
        object.__setattr__(self, "hf_names", FrozenDict(self.hf_names))

    def with_arch(self, **changes: Any) -> Self:
        return dataclasses.replace(self, arch=dataclasses.replace(self.arch, **changes))

    # The forward pass.

    def states(
        self, params: PyTree, tokens: Int[Array, "*tokens"], layout: Layout, depths: Depths, conditioning: Conditioning
    ) -> tuple[Float[Array, "Z *tokens D"], dict[str, PyTree]]:
        """Compute the states that the head reads, at each depth that is read, and what `layout` keeps of each stage."""
        arch = self.arch
        x = self.embed(params, tokens)
        layers = layer_stacks(arch, cycles_of(arch.blocks), params, layout)
        norm = per_token(rms_norm(arch), params["norm"], layout)

        def memory_of(loops: str) -> dict[str, PyTree]:
            return {name: layout.memory(f"{loops}/{name}") for name in self.stacks}

        def loop(x: Array, memory: PyTree) -> tuple[Array, PyTree]:
            x, kept = layers(x, memory)
            if arch.norm_between_loops:
                x = norm(x)
            return x, kept

        def norm_one_depth(carry: None, weights: None, memory: None, x: Array) -> tuple[None, Array]:
            return None, norm(x)

        states, kept_of_loops = depths.repeat(loop, x, memory_of)
        # Each stack is a stage of its own, because stacks differ in what they keep.
        kept = {}
        for loops, by_stack in kept_of_loops.items():
            kept.update({f"{loops}/{name}": by_stack[name] for name in self.stacks})
        if not arch.norm_between_loops:
            _, states = ordered_scan(norm_one_depth, None, activations=states)
        return self.select(params, states, depths), kept

    def embed(self, params: PyTree, tokens: Int[Array, "*tokens"]) -> Float[Array, "*tokens D"]:
        """Look up the tokens. An id outside the vocabulary gives NaN."""
        with jax.named_scope("embedding"):
            rows = jnp.asarray(params["embedding"]).at[tokens].get(mode="fill", wrap_negative_indices=False)
            if self.arch.bf16 and rows.dtype == jnp.float32:
                # The rows are rounded as every matrix is, so that a table held in bfloat16 gives the same values.
                rows = dithered(rows)
            return widened(rows) * self.arch.embedding_scale

    def select(
        self, params: PyTree, states: Float[Array, "R *tokens D"], depths: Depths
    ) -> Float[Array, "Z *tokens D"]:
        """Combine the states of all depths into one, for a family that has such a readout."""
        return states

    def exit_distribution(
        self, params: PyTree, states: Float[Array, "R *tokens D"]
    ) -> Float[Array, "R *tokens"] | None:
        """Compute the probability of leaving after each loop, for a family that has an exit gate."""
        return None

    def of_last_depth(self, kept: dict[str, PyTree], depths: Depths) -> dict[str, PyTree]:
        """Drop the keys and values that only the readouts of earlier depths need, since decoding reads the last."""
        return kept

    def head(self, params: PyTree) -> Head:
        """Get what turns states into logits. A tied model's matrix is its embedding."""
        matrix = params["head"] if "head" in params else params["embedding"]
        return Head(matrix, self.arch.logit_scale, self.arch.logit_cap)

    def logits(
        self,
        params: PyTree,
        tokens: Int[ArrayLike, "B S"],
        latent: ArrayLike | None = None,
        **options: Unpack[DepthOptions],
    ) -> Float[Array, "*depth B S V"]:
        """Run a dense batch, with nothing shared between its rows."""
        tokens = as_tokens(tokens, ndim=2)
        depths = Depths.choose(self.arch, **options)
        self.arch.check_length(tokens.shape[1], "Each row")
        if isinstance(tokens, np.ndarray):
            self.arch.check_tokens(tokens)
        return _dense_logits(self, depths, params, tokens, Conditioning.of(self.arch, latent, tokens.shape))

    # The parameters.

    @property
    def stacks(self) -> dict[str, Stack]:
        """The stacks of layers, by their names among the parameters."""
        return {stack.name: stack for cycle in cycles_of(self.arch.blocks) for stack in cycle}

    def initializers(self) -> dict[str, Initializer]:
        """List how each top-level entry of the parameters is drawn.

        An entry's key depends on its place in this order, so a change of the order changes what a seed gives.
        """
        arch = self.arch
        initializers = self.table_initializers()
        for name, stack in self.stacks.items():
            initializers[name] = functools.partial(init_layers, arch, stack)
        initializers["norm"] = module_initializer(rms_norm(arch), arch.hidden_size)
        return initializers

    def table_initializers(self) -> dict[str, Initializer]:
        """List the `initializers` of the embedding and, unless it is tied, of the head."""
        arch = self.arch

        def draw(key: PRNGKeyArray) -> Array:
            return nn.initializers.normal(arch.initializer_range)(key, (arch.vocab_size, arch.hidden_size))

        if arch.tie_word_embeddings:
            return {"embedding": draw}
        return {"head": draw, "embedding": draw}

    def init_params(self, key: PRNGKeyArray) -> PyTree:
        """Draw random parameters."""
        initializers = tuple(self.initializers().items())
        return _Parameters(initializers, parent=None).init(key)["params"]

    def for_decoding(self, params: PyTree) -> PyTree:
        """Return `params` with the layers unstacked, and with their matrices and the head `prepared`.

        A scan over stacked layers would copy each layer's weights out of the stack for every token.
        """
        arithmetic = self.arch.arithmetic
        head = self.head(params).matrix
        prepared_head = _prepared_head(head, arithmetic) if arithmetic.bf16 else Prepared(head)
        stacks = {name: params[name] for name in self.stacks}
        return {**params, **unstacked(stacks, arithmetic), "head": prepared_head}

    # Hugging Face's files.

    def tensor_name(self, path: Sequence[str]) -> str:
        """Give Hugging Face's name for the module or table at `path`. Within a stack, `{}` stands for the layer."""
        if path[0] == "embedding":
            return "model.embed_tokens"
        if path[0] == "head":
            return "lm_head"
        if path[0] not in self.stacks:
            return "model." + self.hf_names.get(path[0], path[0])
        module = path[-1]
        parent = module_spec(module).hf_parent
        within_layer = f"{parent}.{module}" if parent else module
        return "model.layers.{}." + self.hf_names.get(module, within_layer)

    def usual_name(self, stored: str) -> str | None:
        """Give the name that a stored tensor goes by here, or None for one that is not read, such as RoPE's tables."""
        return None if stored.endswith(("rotary_emb.inv_freq", "freqs_cis")) else stored

    def unpacked(self, stored: Mapping[str, Callable[[], np.ndarray]]) -> dict[str, Callable[[], np.ndarray]]:
        """Turn functions that read a file's tensors into ones that read the tensors of transformers' model."""
        return dict(stored)

    def packed(self, tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Turn the tensors of transformers' model into those that an exported file holds."""
        return dict(tensors)

    def buffers(self, params: PyTree) -> dict[str, Array]:
        """Compute the tensors that are not parameters, but that the makers' loader expects to find in the file."""
        return {}


class _Parameters(nn.Module):
    """Calls each initializer with a key of its own, which Flax derives from the initializer's place in the order."""

    initializers: tuple[tuple[str, Initializer], ...]

    @nn.compact
    def __call__(self) -> None:
        for name, initializer in self.initializers:
            self.param(name, initializer)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _dense_logits(
    decoder: Decoder, depths: Depths, params: PyTree, tokens: Int[Array, "B S"], conditioning: Conditioning
) -> Array:
    states, _ = decoder.states(params, tokens, DenseLayout(tokens.shape), depths, conditioning)
    if not depths.all_depths:
        states = states[0]
    return logits_of(states, decoder.head(params), 1.0, decoder.arch.arithmetic)


@compiled(static=["arithmetic"], gives="weights for decoding")
def _prepared_head(head: Float[Array, "V D"], arithmetic: Arithmetic) -> Prepared:
    return prepared(head, arithmetic, transpose_b=True)
