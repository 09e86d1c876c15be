"""Decoders, plain and looped; LoRA; acoustic models; and their Hugging Face configs and tensor names."""

from jaxprefix.models.architecture import Architecture, Lora
from jaxprefix.models.attention import Attention
from jaxprefix.models.blocks import Block
from jaxprefix.models.conditioning import Conditioning
from jaxprefix.models.decoder import Decoder, as_tokens
from jaxprefix.models.depths import DepthOptions, Depths
from jaxprefix.models.families import Module, build_module, draw_params, register_family, resized
from jaxprefix.models.frozen import is_unrounded_matrix, place_in_bf16
from jaxprefix.models.layout import DenseLayout
from jaxprefix.models.lora import add_lora, base_model, init_adapter, merge_lora
from jaxprefix.models.mlp import GatedMlp
from jaxprefix.models.rope import Rope
from jaxprefix.models.tensors import from_hf_tensors, to_hf_tensors

__all__ = [
    "Architecture",
    "Attention",
    "Block",
    "Conditioning",
    "Decoder",
    "DenseLayout",
    "DepthOptions",
    "Depths",
    "GatedMlp",
    "Lora",
    "Module",
    "Rope",
    "add_lora",
    "as_tokens",
    "base_model",
    "build_module",
    "draw_params",
    "from_hf_tensors",
    "init_adapter",
    "is_unrounded_matrix",
    "merge_lora",
    "place_in_bf16",
    "register_family",
    "resized",
    "to_hf_tensors",
]
