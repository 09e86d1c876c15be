"""Huginn: a prelude of layers, a core that refines a random latent state in a loop, and a coda of layers."""

import dataclasses
import functools
import json
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from jaxprefix.errors import InputError
from jaxprefix.models.architecture import Architecture
from jaxprefix.models.attention import Attention
from jaxprefix.models.blocks import Block
from jaxprefix.models.conditioning import Conditioning
from jaxprefix.models.config_keys import positive, refuse_unless
from jaxprefix.models.decoder import Decoder, Initializer, module_initializer
from jaxprefix.models.depths import Depths
from jaxprefix.models.layers import init_layers
from jaxprefix.models.layout import Layout
from jaxprefix.models.leaves import Linear, rms_norm
from jaxprefix.models.mlp import GatedMlp
from jaxprefix.models.patterns import Stack
from jaxprefix.models.rope import Rope
from jaxprefix.models.scan import ordered_scan
from jaxprefix.models.stacks import layer_stack, per_token

# Huginn's name for each of Llama's config keys.
_CONFIG_KEYS = {
    "vocab_size": "vocab_size",
    "hidden_size": "n_embd",
    "intermediate_size": "intermediate_size",
    "num_attention_heads": "n_heads",
    "num_hidden_layers": "n_layers_in_recurrent_block",
    "max_position_embeddings": "block_size",
    "rms_norm_eps": "norm_eps",
    "rope_theta": "rope_base",
    "tie_word_embeddings": "tie_embeddings",
}
_DEFAULTS = {
    "vocab_size": 65_536,
    "n_embd": 5280,
    "intermediate_size": 17_920,
    "n_heads": 55,
    "n_layers_in_prelude": 2,
    "n_layers_in_recurrent_block": 4,
    "n_layers_in_coda": 2,
    "mean_recurrence": 32,
    "block_size": 4096,
    "norm_eps": 1e-6,
    "rope_base": 50_000,
    "tie_embeddings": True,
    "qk_bias": True,
}
# Huginn's name for each module. "before" owns only `qk_bias`.
_MODULE_NAMES = {
    "embedding": "wte",
    "adapter": "adapter",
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


@dataclasses.dataclass(frozen=True)
class Huginn(Decoder):
    """Its "adapter" is not LoRA's. It is the linear map that mixes the prelude's output into each loop's state."""

    prelude_layers: int
    coda_layers: int
    adapter_bias: bool

    def states(
        self, params: PyTree, tokens: Int[Array, "*tokens"], layout: Layout, depths: Depths, conditioning: Conditioning
    ) -> tuple[Float[Array, "Z *tokens D"], dict[str, PyTree]]:
        arch = self.arch
        width = arch.hidden_size

        x = self.embed(params, tokens)
        prelude = layer_stack(arch, self.stacks.get("prelude"), params, layout)
        embedded, prelude_kept = prelude(x, layout.memory("prelude"))
        start = conditioning.initial_state(layout.positions, width)

        adapter = per_token(self._adapter(), params["adapter"], layout)
        core = layer_stack(arch, self.stacks["core_block"], params, layout)
        coda = layer_stack(arch, self.stacks.get("coda"), params, layout)
        norm = per_token(rms_norm(arch), params["norm"], layout)

        # Every loop reads `embedded`, and a scan must not close over an activation. So the carry holds the state and
        # `embedded` side by side, which is also the input that the adapter takes.
        def feed(carry: Array) -> Float[Array, "*tokens 2*D"]:
            return jnp.concatenate([carry[..., :width], embedded], axis=-1)

        def loop(carry: Float[Array, "*tokens 2*D"], memory: PyTree) -> tuple[Array, PyTree]:
            state, kept = core(adapter(carry), memory)
            return carry.at[..., :width].set(state), kept

        def read(memory: PyTree, state: Array) -> tuple[Array, PyTree]:
            state, kept = coda(norm(state), memory)
            return norm(state), kept

        def read_one_depth(carry: None, weights: None, memory: PyTree, state: Array) -> tuple[None, PyTree]:
            return None, read(memory, state)

        carries, kept = depths.repeat(loop, start, layout.memory, feed)
        coda_memory = layout.memory("coda")
        if len(carries) == 1:
            last, coda_kept = read(coda_memory, carries[0, ..., :width])
            states = last[None]
        else:
            by_depth = carries[..., :width]
            _, (states, coda_kept) = ordered_scan(read_one_depth, None, memory=coda_memory, activations=by_depth)
        return states, {**kept, "coda": coda_kept, "prelude": prelude_kept}

    def of_last_depth(self, kept: dict[str, PyTree], depths: Depths) -> dict[str, PyTree]:
        """The coda runs once for each depth that is read out, and has keys and values for each."""
        if depths.all_depths and depths.depth > 1:
            return {**kept, "coda": jax.tree.map(lambda x: x[-1], kept["coda"])}
        return kept

    @property
    def stacks(self) -> dict[str, Stack]:
        sizes = {"prelude": self.prelude_layers, "core_block": self.arch.num_hidden_layers, "coda": self.coda_layers}
        block = self.arch.blocks[0]
        return {name: Stack(name, range(size), (block,) * size) for name, size in sizes.items() if size > 0}

    def initializers(self) -> dict[str, Initializer]:
        arch = self.arch
        initializers = self.table_initializers()
        if self.prelude_layers:
            initializers["prelude"] = functools.partial(init_layers, arch, self.stacks["prelude"])
        initializers["adapter"] = module_initializer(self._adapter(), 2 * arch.hidden_size)
        initializers["core_block"] = functools.partial(init_layers, arch, self.stacks["core_block"])
        if self.coda_layers:
            initializers["coda"] = functools.partial(init_layers, arch, self.stacks["coda"])
        initializers["norm"] = module_initializer(rms_norm(arch), arch.hidden_size)
        return initializers

    def tensor_name(self, path: Sequence[str]) -> str:
        if path[0] == "head":
            return "lm_head"
        if path[0] in self.stacks:
            return f"transformer.{path[0]}.{{}}.{_MODULE_NAMES[path[-1]]}"
        return f"transformer.{_MODULE_NAMES[path[0]]}"

    def buffers(self, params: PyTree) -> dict[str, Array]:
        rope = self.arch.blocks[0].rope
        assert rope
        rope_tables = rope.tables(jnp.arange(self.arch.max_position_embeddings))
        return {"freqs_cis": rope_tables.mT[None, :, None], "lm_head.weight": self.head(params).matrix}

    def _adapter(self) -> Linear:
        return Linear(self.arch, self.arch.hidden_size, self.adapter_bias, parent=None)


def build(config: dict[str, Any]) -> Decoder:
    config = _DEFAULTS | config
    refuse_unless(config, injection_type=("linear",), test_time_noise=(0,), num_key_value_heads=(config["n_heads"],))
    for key in ("n_layers_in_prelude", "n_layers_in_coda"):
        if not isinstance(config[key], int) or config[key] < 0:
            raise InputError(f"{key} must be an integer that is at least 0, got {config[key]!r}.")
    prelude_layers = config["n_layers_in_prelude"]
    coda_layers = config["n_layers_in_coda"]

    llama_config = {llama_key: config[own_key] for llama_key, own_key in _CONFIG_KEYS.items()}
    llama_config["vocab_size"] = config.get("padded_vocab_size") or config["vocab_size"]
    llama_config["rope_scaling"] = config.get("rope_scaling")
    llama_config["initializer_range"] = math.sqrt(0.4 / positive(config, "n_embd"))
    attention = Attention(fused=True, qk_bias=bool(config["qk_bias"]), adjacent_pairs=True)
    block = Block(attention, GatedMlp(fused=True), Rope.from_config(llama_config))
    arch = Architecture.from_config(
        llama_config,
        {"full_attention": block},
        depth=positive(config, "mean_recurrence"),
        second_norms="sum",
        embedding_scale=math.sqrt(config["n_embd"]),
        has_latent=True,
    )

    exported_config = config | {
        "model_type": "huginn_raven",
        "architectures": ["RavenForCausalLM"],
        "n_layers": prelude_layers + arch.num_hidden_layers + coda_layers,
    }
    arch = dataclasses.replace(arch, hf_config=json.dumps(exported_config, sort_keys=True))
    return Huginn(arch, prelude_layers, coda_layers, adapter_bias=bool(config.get("bias")), lora_targets=("Wqkv",))


def sized(depth: int, **sizes: Any) -> dict[str, Any]:
    """A model that is given new `sizes` has one layer in its prelude and one in its coda."""
    config = {_CONFIG_KEYS.get(key, key): size for key, size in sizes.items()}
    if sizes:
        config["n_layers_in_prelude"] = 1
        config["n_layers_in_coda"] = 1
    config["mean_recurrence"] = depth
    return config
