"""Between stacked parameters and Hugging Face's tensors, which are one for each layer and stored `[out, in]`."""

from collections.abc import Callable, Collection

import numpy as np
from flax import traverse_util
from jaxtyping import Array, PyTree

from jaxprefix.binding import Model
from jaxprefix.errors import InputError
from jaxprefix.models.families import Module
from jaxprefix.sharding import Place, place_weight

__all__ = ["from_hf_tensors", "to_hf_tensors"]

_MATRICES = ("kernel", "lora_A", "lora_B")


def to_hf_tensors(model: Model, tree: PyTree | None = None) -> dict[str, Array]:
    """Give the parameters, or any `tree` shaped like them, Hugging Face's names and layout; an adapter's are PEFT's.

    A tied head has no tensor of its own.
    """
    tensors: dict[str, Array] = {}
    for path, leaf in traverse_util.flatten_dict(model.params if tree is None else tree).items():
        name, leaf = _name(model.module, path), leaf.mT if path[-1] in _MATRICES else leaf
        tensors |= {name.format(layer): part for layer, part in enumerate(leaf if "{}" in name else [leaf])}
    return tensors


def from_hf_tensors(
    module: Module,
    shapes: PyTree,
    names: Collection[str],
    read: Callable[[str], np.ndarray],
    place: Place = place_weight,
) -> PyTree:
    """Assemble float32 parameters like `shapes` from the tensors `names`, and `place` each before the next is read.

    Raises:
        InputError: If a tensor is missing, misshapen, or has no place in `module`.
    """
    leaves = traverse_util.flatten_dict(shapes)
    patterns = {path: _name(module, path) for path in leaves}
    parts = {path: [p.format(i) for i in range(len(leaves[path]) if "{}" in p else 1)] for path, p in patterns.items()}
    wanted = set().union(*parts.values())
    if missing := sorted(wanted - set(names)):
        raise InputError(f"the config needs {len(missing)} tensors that are missing, such as {missing[0]}.")
    extra = sorted(set(names) - wanted)
    if "lm_head.weight" in extra and ("embedding",) in parts:
        if not np.array_equal(read("lm_head.weight"), read(*parts["embedding",])):
            raise InputError(
                "the config ties the head to the embedding, but lm_head.weight differs from the embedding."
            )
        extra.remove("lm_head.weight")
    if extra:
        raise InputError(f"the config has no place for {len(extra)} tensors, such as {extra[0]}.")

    def assemble(path: tuple[str, ...], shape: tuple[int, ...]) -> np.ndarray:
        stacked = np.empty(shape if "{}" in patterns[path] else (1, *shape), np.float32)
        for name, part in zip(parts[path], stacked.mT if path[-1] in _MATRICES else stacked, strict=True):
            if (tensor := read(name)).shape != part.shape:
                raise InputError(f"{name} has the shape {tensor.shape}, but the config implies {part.shape}.")
            part[...] = tensor
        return stacked.reshape(shape)

    placed = {path: place("/".join(path), assemble(path, x.shape)) for path, x in leaves.items()}
    return traverse_util.unflatten_dict(placed)


def _name(module: Module, path: tuple[str, ...]) -> str:
    """The name of the parameter at `path`, with `{}` for the layer if it is one of a stack."""
    if len(path) == 1:
        return f"{module.tensor_name(path)}.weight"
    owner, kind = module.tensor_name(path[:-1]), path[-1]
    if kind.startswith("lora_"):
        return f"base_model.model.{owner}.{kind}.weight"
    return f"{owner}.{'weight' if kind in ('kernel', 'scale') else kind}"
