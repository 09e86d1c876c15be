"""Decoders, and their Hugging Face configs and tensor names."""

from jaxprefix.models.architecture import Architecture
from jaxprefix.models.decoder import Decoder, as_tokens
from jaxprefix.models.families import build_module
from jaxprefix.models.layout import DenseLayout
from jaxprefix.models.tensors import from_hf_tensors, to_hf_tensors

__all__ = ["Architecture", "Decoder", "DenseLayout", "as_tokens", "build_module", "from_hf_tensors", "to_hf_tensors"]
