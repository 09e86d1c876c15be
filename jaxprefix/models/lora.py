"""Low-rank adapters (Hu et al., 2021): the adapter is a model's `params`, and the base is `frozen` beside it."""

import re
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import traverse_util
from jaxtyping import PRNGKeyArray, PyTree

from jaxprefix.binding import Model
from jaxprefix.compiling import compiled
from jaxprefix.errors import InputError, UnsupportedError
from jaxprefix.kernels.products import widened
from jaxprefix.models.architecture import Lora
from jaxprefix.models.decoder import Decoder
from jaxprefix.sharding import as_weights

__all__ = ["add_lora", "base_model", "init_adapter", "merge_lora"]


def add_lora(
    key: PRNGKeyArray,
    model: Model,
    *,
    r: int = 8,
    lora_alpha: float = 8,
    target_modules: Sequence[str] | str | None = None,
    use_rslora: bool = False,
) -> Model:
    """Freeze `model`, without a copy, under a new adapter that changes nothing yet. The options are PEFT's.

    Args:
        target_modules: The ends of Hugging Face module names, a regular expression for whole names, or "all-linear".
            By default the query and value projections.
    """
    if model.frozen is not None:
        raise UnsupportedError("The model already has an adapter. Train that one, or export it merged and start anew.")
    if r < 1:
        raise InputError(f"The rank r must be at least 1, got {r}.")
    if target_modules is None:
        target_modules = ["Wqkv"] if model.module.arch.fused_projections else ["q_proj", "v_proj"]
    targets = target_modules if isinstance(target_modules, str) else tuple(sorted(target_modules))
    module = model.module.with_arch(lora=Lora(r, lora_alpha, targets, use_rslora))
    return Model.create(module, _placed_adapter(module, key), frozen=model.params).with_role(model.role)


@compiled(static=["module"], gives="weights")
def _placed_adapter(module: Decoder, key: PRNGKeyArray) -> PyTree:
    return as_weights(init_adapter(module, key))


def init_adapter(module: Decoder, key: PRNGKeyArray) -> PyTree:
    """Draw `A` as PEFT does, uniform within `1 / sqrt(inputs)`, and set `B` to 0, for each targeted matrix."""
    lora = module.arch.lora
    assert lora
    shapes = traverse_util.flatten_dict(jax.eval_shape(module.init_params, key))
    kernels = {
        path[:-1]: x.shape for path, x in shapes.items() if path[-1] == "kernel" and "early_exit_gate" not in path
    }
    names = {
        path: [module.tensor_name(path).format(layer) for layer in range(shape[0] if len(shape) == 3 else 1)]
        for path, shape in kernels.items()
    }
    if isinstance(lora.target_modules, str):
        patterns = {lora.target_modules: ".*" if lora.target_modules == "all-linear" else lora.target_modules}
    else:
        patterns = {target: rf"(.*\.)?{re.escape(target)}" for target in lora.target_modules}
    for target, pattern in patterns.items() or [("", "")]:
        if not any(re.fullmatch(pattern, name) for layers in names.values() for name in layers):
            known = ", ".join(sorted({layers[0].rpartition(".")[2] for layers in names.values()}))
            raise InputError(f"target_modules: {target!r} names none of the matrices that can be adapted: {known}.")

    adapter = {}
    for index, (path, (*layers, inputs, outputs)) in enumerate(sorted(kernels.items())):
        targeted = {any(re.fullmatch(pattern, name) for pattern in patterns.values()) for name in names[path]}
        if len(targeted) > 1:
            raise UnsupportedError(f"target_modules picks {module.tensor_name(path).format('N')} in only some layers.")
        if True in targeted:
            a = jax.random.uniform(jax.random.fold_in(key, index), (*layers, inputs, lora.r), minval=-1) * inputs**-0.5
            adapter[path] = {"lora_A": a, "lora_B": jnp.zeros((*layers, lora.r, outputs))}
    return traverse_util.unflatten_dict(adapter)


def base_model(model: Model) -> Model:
    """The model with its adapter off, in the same arrays; or the model itself, if it has none."""
    if model.frozen is None:
        return model
    return Model.create(model.module.with_arch(lora=None), model.frozen).with_role(model.role)


def merge_lora(model: Model) -> Model:
    """A plain model whose matrices have the adapter added in; or the model itself, if it has none."""
    if model.frozen is None:
        return model
    weights = traverse_util.flatten_dict(jax.tree.map(widened, model.frozen))
    adapter = traverse_util.flatten_dict(model.params)
    for owner in {path[:-1] for path in adapter}:
        change = jnp.matmul(adapter[*owner, "lora_A"], adapter[*owner, "lora_B"], precision="highest")
        weights[*owner, "kernel"] = weights[*owner, "kernel"] + model.module.arch.lora.scale * change
    return base_model(model.replace(frozen=traverse_util.unflatten_dict(weights)))
