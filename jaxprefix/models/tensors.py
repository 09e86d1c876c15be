"""Convert between parameters and Hugging Face's tensors.

Here, the layers of a stack share one array and a linear map is stored `[in, out]`. Hugging Face has one tensor for each
layer, and stores a linear map `[out, in]`.
"""

from collections.abc import Callable, Collection

import numpy as np
from flax import traverse_util
from jaxtyping import Array, PyTree

from jaxprefix.binding import Model
from jaxprefix.errors import InputError
from jaxprefix.models.decoder import Decoder
from jaxprefix.models.families import Module
from jaxprefix.parameters import param_spec
from jaxprefix.sharding import Place, place_weight

__all__ = ["from_hf_tensors", "names_by_layer", "to_hf_tensors"]

Path = tuple[str, ...]


def to_hf_tensors(model: Model, tree: PyTree | None = None) -> dict[str, Array]:
    """Give a model's parameters Hugging Face's names and layout.

    A model with a LoRA adapter gives only the adapter, under PEFT's names. A tied head has no tensor of its own.

    Args:
        model: The model whose family decides the names.
        tree: Arrays to convert in place of `model.params`, such as its gradients. They have the same structure.

    Returns:
        The tensors by name. Each layer has its own, and a linear map is `[out, in]`.

    Example:
        >>> actor.params["layers"]["after"]["up_proj"]["kernel"].shape
        (2, 16, 24)
        >>> jp.to_hf_tensors(actor)["model.layers.1.mlp.up_proj.weight"].shape
        (24, 16)
    """
    if tree is None:
        tree = model.params
    tensors: dict[str, Array] = {}
    for path, leaf in traverse_util.flatten_dict(tree).items():
        template = _name_template(model.module, path)
        if param_spec(path).is_transposed_in_hf:
            leaf = leaf.mT
        if _is_stacked(template):
            tensors.update(zip(names_by_layer(model.module, path, template, leaf.shape), leaf, strict=True))
        else:
            tensors[template] = leaf
    return tensors


def from_hf_tensors(
    module: Module,
    shapes: PyTree,
    names: Collection[str],
    read: Callable[[str], np.ndarray],
    place: Place = place_weight,
) -> PyTree:
    """Assemble float32 parameters from Hugging Face's tensors. The host holds only one parameter at a time.

    Args:
        module: The model that the parameters are for.
        shapes: A tree that is shaped like the parameters.
        names: The names of the stored tensors.
        read: Reads one stored tensor by name.
        place: Puts one parameter on its devices.

    Raises:
        InputError: If a tensor is missing, has the wrong shape, or has no place in `module`. The caller puts the
            file's name before the message.
    """
    leaves = traverse_util.flatten_dict(shapes)
    templates = {path: _name_template(module, path) for path in leaves}
    names_of = {path: names_by_layer(module, path, templates[path], leaf.shape) for path, leaf in leaves.items()}
    wanted = set().union(*names_of.values())

    missing = sorted(wanted - set(names))
    if missing:
        raise InputError(f"the config needs {len(missing)} tensors that are missing, such as {missing[0]}.")
    extra = sorted(set(names) - wanted)
    if "lm_head.weight" in extra and ("embedding",) in leaves:
        # Some files store a tied head beside the embedding.
        if not np.array_equal(read("lm_head.weight"), read(templates[("embedding",)])):
            raise InputError(
                "the config ties the head to the embedding, but lm_head.weight differs from the embedding. "
                "To use both, as transformers does, set tie_word_embeddings to false in config.json."
            )
        extra.remove("lm_head.weight")
    if extra:
        raise InputError(f"the config has no place for {len(extra)} tensors, such as {extra[0]}.")

    params = {}
    for path, leaf in leaves.items():
        parameter = _assembled(path, leaf.shape, templates[path], names_of[path], read)
        params[path] = place("/".join(path), parameter)
    return traverse_util.unflatten_dict(params)


def names_by_layer(module: Module, path: Path, template: str, shape: tuple[int, ...]) -> list[str]:
    """Fill in `template` for each layer of a stacked parameter of this `shape`. Any other parameter has one name."""
    if not _is_stacked(template):
        return [template]
    layers = module.stacks[path[0]].layers if isinstance(module, Decoder) else range(shape[0])
    return [template.format(layer) for layer in layers]


def _is_stacked(template: str) -> bool:
    return "{}" in template


def _assembled(
    path: Path, shape: tuple[int, ...], template: str, names: list[str], read: Callable[[str], np.ndarray]
) -> np.ndarray:
    """Read one parameter, by writing each of its tensors into a view that has Hugging Face's layout."""
    parameter = np.empty(shape, np.float32)
    view = parameter if _is_stacked(template) else parameter[None]
    if param_spec(path).is_transposed_in_hf:
        view = view.mT
    for name, layer in zip(names, view, strict=True):
        tensor = read(name)
        if tensor.shape != layer.shape:
            raise InputError(f"{name} has the shape {tensor.shape}, but the config implies {layer.shape}.")
        layer[...] = tensor
    return parameter


def _name_template(module: Module, path: Path) -> str:
    """Give Hugging Face's name for the parameter at `path`. Within a stack, `{}` stands for the layer."""
    spec = param_spec(path)
    # To Hugging Face, a top-level table such as the embedding is a module of its own.
    owner = path[:-1] if len(path) > 1 else path
    name = f"{module.tensor_name(owner)}.{spec.hf_name or path[-1]}"
    if spec.kind == "adapter":
        return f"base_model.model.{name}"
    return name
