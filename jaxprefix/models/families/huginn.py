"""Huginn: a prelude, a core that refines a random latent state in a loop, and a coda."""

import dataclasses
import json
import math
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from jaxprefix.errors import InputError
from jaxprefix.models.architecture import Architecture, positive, refuse_unless
from jaxprefix.models.decoder import Decoder
from jaxprefix.models.depths import Depths
from jaxprefix.models.latent import Latent, initial_state
from jaxprefix.models.layers import Linear, rms_norm
from jaxprefix.models.layout import Layout

# Llama's name for each key, Huginn's, and its default.
_KEYS = (
    ("vocab_size", "vocab_size", 65_536),
    ("hidden_size", "n_embd", 5280),
    ("intermediate_size", "intermediate_size", 17_920),
    ("num_attention_heads", "n_heads", 55),
    ("num_hidden_layers", "n_layers_in_recurrent_block", 4),
    ("max_position_embeddings", "block_size", 4096),
    ("rms_norm_eps", "norm_eps", 1e-6),
    ("rope_theta", "rope_base", 50_000),
    ("tie_word_embeddings", "tie_embeddings", True),
)
_MODULES = {
    "embedding": "wte",
    "norm": "ln_f",
    "input_layernorm": "norm_1",
    "input_layernorm_2": "norm_2",
    "post_attention_layernorm": "norm_3",
    "post_attention_layernorm_2": "norm_4",
    "before": "attn",
    "qkv_proj": "attn.Wqkv",
    "o_proj": "attn.proj",
    "gate_up_proj": "mlp.fc",
    "down_proj": "mlp.proj",
}


class Huginn(Decoder):
    prelude_layers: int
    coda_layers: int
    adapter_bias: bool

    @nn.compact
    def __call__(
        self, tokens: Int[Array, "*tokens"], layout: Layout, depths: Depths, latent: Latent
    ) -> tuple[Float[Array, "Z *tokens D"], dict[str, PyTree]]:
        arch, width = self.arch, self.arch.hidden_size
        assert latent is not None
        x = self.embed(tokens) * math.sqrt(width)
        embedded, prelude = self.stack("prelude", self.prelude_layers, layout)(x, layout.memory("prelude"))
        start = initial_state(latent, layout.positions, width)

        def feed(state: Array) -> Float[Array, "*tokens 2*D"]:
            return jnp.concatenate([state[..., :width], embedded], axis=-1)

        adapter = self.pointwise("adapter", Linear(arch, width, self.adapter_bias, parent=None), layout, feed(start))
        core = self.stack("core_block", arch.num_hidden_layers, layout)
        coda = self.stack("coda", self.coda_layers, layout)
        norm = self.pointwise("norm", rms_norm(arch, None), layout, x)

        def loop(both: Float[Array, "*tokens 2*D"], memory: PyTree) -> tuple[Array, PyTree]:
            state, kept = core(adapter(both), memory)
            return both.at[..., :width].set(state), kept

        def read(memory: PyTree, state: Array) -> tuple[Array, PyTree]:
            state, kept = coda(norm(state), memory)
            return norm(state), kept

        both, kept = depths.repeat(loop, start, layout, feed)
        if len(both) == 1:
            last, kept["coda"] = read(layout.memory("coda"), both[0, ..., :width])
            return last[None], kept | {"prelude": prelude}
        states, kept["coda"] = lax.map(lambda each: read(*each), (layout.memory("coda"), both[..., :width]))
        return states, kept | {"prelude": prelude}

    @nn.nowrap
    def of_last_depth(self, kept: dict[str, PyTree], depths: Depths) -> dict[str, PyTree]:
        several = depths.all_depths and depths.depth > 1
        return kept | {"coda": jax.tree.map(lambda x: x[-1], kept["coda"])} if several else kept

    @nn.nowrap
    def tensor_name(self, path: Sequence[str]) -> str:
        if path[0] in ("prelude", "core_block", "coda"):
            return f"transformer.{path[0]}.{{}}.{_MODULES[path[-1]]}"
        return "lm_head" if path[0] == "head" else f"transformer.{_MODULES.get(path[0], path[0])}"

    @nn.nowrap
    def buffers(self, params: PyTree) -> dict[str, Array]:
        rope_tables = self.arch.rope.tables(jnp.arange(self.arch.max_position_embeddings))
        return {"freqs_cis": rope_tables.mT[None, :, None], "lm_head.weight": self.head(params)}


def build(config: dict[str, Any]) -> Decoder:
    defaults = {"n_layers_in_prelude": 2, "n_layers_in_coda": 2, "mean_recurrence": 32, "qk_bias": True}
    config = defaults | {own: default for _, own, default in _KEYS} | config
    refuse_unless(config, injection_type=("linear",), test_time_noise=(0,), num_key_value_heads=(config["n_heads"],))
    sides = config["n_layers_in_prelude"], config["n_layers_in_coda"]
    if not all(isinstance(layers, int) and layers >= 0 for layers in sides):
        raise InputError(f"n_layers_in_prelude and n_layers_in_coda must be whole numbers, got {sides}.")
    shared = {name: config[own] for name, own, _ in _KEYS} | {
        "vocab_size": config.get("padded_vocab_size") or config["vocab_size"],
        "rope_scaling": config.get("rope_scaling"),
        "initializer_range": math.sqrt(0.4 / positive(config, "n_embd")),
    }
    arch = Architecture.from_config(
        shared,
        depth=positive(config, "mean_recurrence"),
        second_norms="sum",
        fused_projections=True,
        qk_bias=bool(config["qk_bias"]),
        has_latent=True,
    )
    config |= {
        "model_type": "huginn_raven",
        "architectures": ["RavenForCausalLM"],
        "n_layers": sum(sides) + arch.num_hidden_layers,
    }
    rope = dataclasses.replace(arch.rope, adjacent=True)
    arch = dataclasses.replace(arch, rope=rope, hf_config=json.dumps(config, sort_keys=True))
    return Huginn(arch, *sides, adapter_bias=bool(config.get("bias")))


def sized(depth: int, **sizes: Any) -> dict[str, Any]:
    """A model of new `sizes` has one layer in its prelude and one in its coda."""
    names = {name: own for name, own, _ in _KEYS}
    sides = {"n_layers_in_prelude": 1, "n_layers_in_coda": 1} if sizes else {}
    return {names.get(name, name): size for name, size in sizes.items()} | sides | {"mean_recurrence": depth}
