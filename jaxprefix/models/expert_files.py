"""Experts as published files hold them. In transformers' models, all experts of a layer share one tensor instead."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from jaxtyping import Float, UInt8

from jaxprefix.errors import InputError
from jaxprefix.models.decoder import Decoder

__all__ = ["Mxfp4Decoder", "SeparateExpertsDecoder"]

Reader = Callable[[], np.ndarray]

# The matrices of one expert that make up its part of each shared tensor.
_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_FIRST_EXPERT = re.compile(r"(.*\.experts)\.0\.down_proj\.weight")

_FP4_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_FP4_VALUES = np.concatenate([_FP4_MAGNITUDES, -_FP4_MAGNITUDES])
_EXPONENT_BIAS = 127


class SeparateExpertsDecoder(Decoder):
    """A model whose files have a tensor for each matrix of each expert, as Qwen's do. Shared tensors are read too."""

    def unpacked(self, stored: Mapping[str, Reader]) -> dict[str, Reader]:
        readers = dict(stored)
        count = self.arch.router.experts if self.arch.router else 0
        for first in filter(None, map(_FIRST_EXPERT.fullmatch, stored)):
            for shared, parts in _PARTS.items():
                names = [f"{first[1]}.{expert}.{part}.weight" for expert in range(count) for part in parts]
                missing = [name for name in names if name not in stored]
                if missing:
                    raise InputError(f"the config has {count} experts in a layer, but {missing[0]} is missing.")
                matrices = [readers.pop(name) for name in names]
                readers[f"{first[1]}.{shared}"] = functools.partial(_joined, matrices, count)
        return readers

    def packed(self, tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        stored = {}
        for name, tensor in tensors.items():
            owner, _, shared = name.rpartition(".")
            if shared not in _PARTS:
                stored[name] = tensor
                continue
            parts = _PARTS[shared]
            for expert, matrices in enumerate(tensor):
                for part, matrix in zip(parts, np.split(matrices, len(parts)), strict=True):
                    stored[f"{owner}.{expert}.{part}.weight"] = matrix
        return stored


def _joined(matrices: Sequence[Reader], experts: int) -> Float[np.ndarray, "E outputs inputs"]:
    stacked = np.stack([read() for read in matrices])
    return stacked.reshape(experts, -1, stacked.shape[-1])


class Mxfp4Decoder(Decoder):
    """A model whose files may hold the experts' matrices in MXFP4, as gpt-oss's do. Expanding them loses nothing."""

    def unpacked(self, stored: Mapping[str, Reader]) -> dict[str, Reader]:
        readers = dict(stored)
        for name in stored:
            matrix = name.removesuffix("_blocks")
            if matrix != name and f"{matrix}_scales" in stored:
                readers[matrix] = functools.partial(_expanded, readers.pop(name), readers.pop(f"{matrix}_scales"))
        return readers


def _expanded(
    read_blocks: Callable[[], UInt8[np.ndarray, "E outputs blocks 16"]],
    read_scales: Callable[[], UInt8[np.ndarray, "E outputs blocks"]],
) -> Float[np.ndarray, "E inputs outputs"]:
    """A block has 32 values of four bits, of which a byte's low half comes first, and one power of two for them all."""
    blocks = read_blocks()
    scales = read_scales()
    if blocks.dtype != np.uint8 or blocks.shape[:-1] != scales.shape:
        raise InputError(f"blocks of {blocks.dtype} {blocks.shape} with scales {scales.shape} are not MXFP4.")
    codes = np.stack([blocks & 0xF, blocks >> 4], axis=-1)
    exponents = scales.astype(np.int32) - _EXPONENT_BIAS
    values = np.ldexp(_FP4_VALUES[codes], exponents[..., None, None])
    return values.reshape(*blocks.shape[:2], -1).mT
