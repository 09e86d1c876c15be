"""Nanbeige4.2: a loop over Llama's layers."""

from typing import Any

from jaxprefix.models.architecture import Architecture
from jaxprefix.models.config_keys import positive, refuse_unless
from jaxprefix.models.decoder import Decoder
from jaxprefix.models.families import llama

# The makers' code has these switches too. All of them are off in the published models, and none is implemented here.
_SWITCHES = (
    "attention_bias",
    "mlp_bias",
    "qk_layernorm",
    "enable_double_loop_split",
    "loop_share_kv",
    "enable_hyper_connection",
    "enable_mhc",
    "enable_depth_attention",
    "emb_neighbor_num",
    "emb_split_num",
    "ngram_vocab_size_ratio",
    "insert_ngram_layer_idx",
    "ngram_insert_all_layers",
)
_OFF: tuple[object, ...] = (False, [])


def build(config: dict[str, Any]) -> Decoder:
    config = {"max_position_embeddings": 2048, "num_loops": 1, **config}
    refuse_unless(config, **dict.fromkeys(_SWITCHES, _OFF))
    # If the config has a loss weight for each loop but the last, their number overrides `num_loops`.
    loss_weights = config.get("loop_loss_weights")
    depth = len(loss_weights) + 1 if loss_weights else positive(config, "num_loops")
    blocks = {"full_attention": llama.block(config)}
    arch = Architecture.from_config(
        config, blocks, depth=depth, norm_between_loops=not config.get("skip_loop_final_norm")
    )
    return Decoder(arch)


def sized(depth: int, **sizes: Any) -> dict[str, Any]:
    return {**sizes, "num_loops": depth, "loop_loss_weights": []}
