"""Between stacked parameters and Hugging Face's tensors, which are one for each layer and stored `[out, in]`."""

from collections.abc import Callable, Collection

import jax
import numpy as np
from flax import traverse_util
from jaxtyping import Array, PyTree

from jaxprefix.binding import Model
from jaxprefix.errors import InputError
from jaxprefix.models.decoder import Decoder

__all__ = ["from_hf_tensors", "to_hf_tensors"]

_OUTSIDE_LAYERS = {"embedding": "model.embed_tokens.weight", "norm": "model.norm.weight", "head": "lm_head.weight"}


def to_hf_tensors(model: Model, tree: PyTree | None = None) -> dict[str, Array]:
    """Give the parameters, or any `tree` shaped like them, Hugging Face's names and layout.

    A tied head has no tensor of its own.
    """
    tensors: dict[str, Array] = {}
    for path, leaf in traverse_util.flatten_dict(model.params if tree is None else tree).items():
        parts = [part.T for part in leaf] if path[0] == "layers" else [leaf]
        tensors.update(zip(_names(model.module, path), parts, strict=True))
    return tensors


def from_hf_tensors(module: Decoder, names: Collection[str], read: Callable[[str], np.ndarray]) -> PyTree:
    """Assemble float32 parameters from the tensors `names`, reading each when it is needed.

    Raises:
        InputError: If a tensor is missing, misshapen, or has no place in `module`.
    """
    shapes = traverse_util.flatten_dict(jax.eval_shape(module.init_params, jax.random.key(0)))
    wanted = {name for path in shapes for name in _names(module, path)}
    if missing := sorted(wanted - set(names)):
        raise InputError(f"the config needs {len(missing)} tensors that are missing, such as {missing[0]}.")
    # Old checkpoints store RoPE's frequencies, which follow from the config.
    extra = sorted(name for name in set(names) - wanted if not name.endswith("rotary_emb.inv_freq"))
    if "lm_head.weight" in extra:
        if not np.array_equal(read("lm_head.weight"), read("model.embed_tokens.weight")):
            raise InputError("tie_word_embeddings is true, but lm_head.weight differs from the embedding.")
        extra.remove("lm_head.weight")
    if extra:
        raise InputError(f"the config has no place for {len(extra)} tensors, such as {extra[0]}.")

    def checked(name: str, shape: tuple[int, ...]) -> np.ndarray:
        tensor = read(name)
        if tensor.shape != shape:
            raise InputError(f"{name} has the shape {tensor.shape}, but the config implies {shape}.")
        return tensor.astype(np.float32)

    def assemble(path: tuple[str, ...], shape: tuple[int, ...]) -> np.ndarray:
        if path[0] == "layers":
            return np.stack([checked(name, shape[:0:-1]).T for name in _names(module, path)])
        return checked(_OUTSIDE_LAYERS[path[0]], shape)

    return traverse_util.unflatten_dict({path: jax.device_put(assemble(path, x.shape)) for path, x in shapes.items()})


def _names(module: Decoder, path: tuple[str, ...]) -> list[str]:
    """The tensors that make up the parameter at `path`."""
    if path[0] != "layers":
        return [_OUTSIDE_LAYERS[path[0]]]
    *_, part, kind = path
    group = "" if part.endswith("layernorm") else "mlp." if part.startswith(("gate", "up", "down")) else "self_attn."
    suffix = "bias" if kind == "bias" else "weight"
    return [f"model.layers.{layer}.{group}{part}.{suffix}" for layer in range(module.arch.num_hidden_layers)]
