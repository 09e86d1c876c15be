"""Low-rank adapters (Hu et al., 2021). The adapter is a model's `params`, and the base model is its `frozen`."""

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
from jaxprefix.models.config_keys import warn_once
from jaxprefix.models.decoder import Decoder
from jaxprefix.models.tensors import names_by_layer
from jaxprefix.parameters import param_spec
from jaxprefix.sharding import as_weights

__all__ = ["add_lora", "base_model", "init_adapter", "merge_lora", "present_targets"]


def add_lora(
    key: PRNGKeyArray,
    model: Model,
    *,
    r: int = 8,
    lora_alpha: float = 8,
    target_modules: Sequence[str] | str | None = None,
    use_rslora: bool = False,
) -> Model:
    """Freeze a model under a new LoRA adapter. The options have PEFT's names and meanings.

    Each targeted matrix `W` acts as `W + scale * A @ B`. `B` starts at zero, so the logits do not change until the
    adapter is trained.

    Args:
        key: The random key that the `A` matrices are drawn from.
        model: A model that has no adapter yet. Its weights are not copied.
        r: The rank of the adapter.
        lora_alpha: Sets the scale, which is `lora_alpha / r`.
        target_modules: The linear maps to adapt: a list of the endings of Hugging Face module names, one regular
            expression that matches entire names, or "all-linear". The default is the query and value projections.
        use_rslora: Whether to use the rank-stabilised scale, `lora_alpha / sqrt(r)`.

    Returns:
        A model whose `params` are the adapter, and whose `frozen` weights are the parameters of `model`.

    Raises:
        InputError: If `r` is below 1, or if a target matches no linear map.
        UnsupportedError: If `model` already has an adapter, or if a target matches in only some of the layers.

    Example:
        >>> adapted = jp.add_lora(jax.random.key(0), actor, r=2, target_modules=["q_proj"])
        >>> jax.tree.map(jnp.shape, adapted.params)
        {'layers': {'before': {'q_proj': {'lora_A': (2, 16, 2), 'lora_B': (2, 2, 32)}}}}
    """
    if model.frozen is not None:
        raise UnsupportedError("The model already has an adapter. Train that one, or export it merged and start anew.")
    if r < 1:
        raise InputError(f"The rank r must be at least 1, got {r}.")
    if target_modules is None:
        target_modules = model.module.lora_targets
    targets = target_modules if isinstance(target_modules, str) else tuple(sorted(target_modules))
    if model.module.arch.router and _may_mean_experts(targets):
        warn_once(f"target_modules={targets!r} adapts no expert and no router. They stay frozen.")
    module = model.module.with_arch(lora=Lora(r, lora_alpha, targets, use_rslora))
    return Model.create(module, _placed_adapter(module, key), frozen=model.params).with_role(model.role)


def _may_mean_experts(targets: tuple[str, ...] | str) -> bool:
    """Whether PEFT might take the targets to include experts: they are a pattern, or name a matrix of an MLP."""
    return isinstance(targets, str) or any(target.endswith(("gate_proj", "up_proj", "down_proj")) for target in targets)


@compiled(static=["module"], gives="weights")
def _placed_adapter(module: Decoder, key: PRNGKeyArray) -> PyTree:
    return as_weights(init_adapter(module, key))


def init_adapter(module: Decoder, key: PRNGKeyArray) -> PyTree:
    """For each targeted matrix, draw `A` as PEFT does, uniformly within `1 / sqrt(inputs)`, and set `B` to zero."""
    lora = module.arch.lora
    assert lora

    shapes = _adaptable_shapes(module)
    names = {owner: names_by_layer(module, owner, module.tensor_name(owner), shape) for owner, shape in shapes.items()}
    targeted = _targeted_names(lora.target_modules, set().union(*names.values()))

    adapter = {}
    # A matrix's key depends on its place among all adaptable matrices, and so not on which others are targeted.
    for index, owner in enumerate(sorted(shapes)):
        if targeted.isdisjoint(names[owner]):
            continue
        if not targeted.issuperset(names[owner]):
            raise UnsupportedError(f"target_modules picks {module.tensor_name(owner).format('N')} in only some layers.")
        *layers, inputs, outputs = shapes[owner]
        uniform = jax.random.uniform(jax.random.fold_in(key, index), (*layers, inputs, lora.r), minval=-1)
        adapter[owner] = {"lora_A": uniform * inputs**-0.5, "lora_B": jnp.zeros((*layers, lora.r, outputs))}
    return traverse_util.unflatten_dict(adapter)


def present_targets(module: Decoder, targets: Sequence[str]) -> tuple[str, ...]:
    """Keep the `targets` that name a matrix of `module` that can be adapted."""
    names = set()
    for owner, shape in _adaptable_shapes(module).items():
        names.update(names_by_layer(module, owner, module.tensor_name(owner), shape))
    return tuple(target for target in targets if _matching(_ending_in(target), names))


def _adaptable_shapes(module: Decoder) -> dict[tuple[str, ...], tuple[int, ...]]:
    """Give the shape of each matrix that can be adapted, by the path of the module that owns it."""
    leaves = traverse_util.flatten_dict(jax.eval_shape(module.init_params, jax.random.key(0)))
    return {path[:-1]: leaf.shape for path, leaf in leaves.items() if param_spec(path).adaptable}


def _ending_in(target: str) -> str:
    return rf"(.*\.)?{re.escape(target)}"


def _matching(pattern: str, names: set[str]) -> set[str]:
    return {name for name in names if re.fullmatch(pattern, name)}


def _targeted_names(target_modules: tuple[str, ...] | str, names: set[str]) -> set[str]:
    """Find the Hugging Face module `names` that `target_modules` picks. Every target must pick at least one."""
    if target_modules == "all-linear":
        return names
    if isinstance(target_modules, str):
        patterns = {target_modules: target_modules}
    else:
        patterns = {target: _ending_in(target) for target in target_modules}

    known = ", ".join(sorted({name.rpartition(".")[2] for name in names}))
    if not patterns:
        raise InputError(f"target_modules is empty, so it names none of the matrices that can be adapted: {known}.")
    targeted = set()
    for target, pattern in patterns.items():
        matches = _matching(pattern, names)
        if not matches:
            raise InputError(f"target_modules: {target!r} names none of the matrices that can be adapted: {known}.")
        targeted |= matches
    return targeted


def base_model(model: Model) -> Model:
    """Switch a model's LoRA adapter off, for example to use the base as the reference policy.

    Args:
        model: A model with an adapter. A model that has none is returned as it is.

    Returns:
        A model whose `params` are the frozen weights of `model`. They are not copied.

    Example:
        >>> adapted = jp.add_lora(jax.random.key(0), actor, r=2, target_modules=["q_proj"])
        >>> jp.base_model(adapted).params["embedding"] is actor.params["embedding"]
        True
    """
    if model.frozen is None:
        return model
    return Model.create(model.module.with_arch(lora=None), model.frozen).with_role(model.role)


def merge_lora(model: Model) -> Model:
    """Add a model's adapter into its matrices, which gives a plain model. One with no adapter is returned as it is."""
    if model.frozen is None:
        return model
    weights = traverse_util.flatten_dict(jax.tree.map(widened, model.frozen))
    adapter = traverse_util.flatten_dict(model.params)
    for owner in {path[:-1] for path in adapter}:
        change = jnp.matmul(adapter[*owner, "lora_A"], adapter[*owner, "lora_B"], precision="highest")
        weights[*owner, "kernel"] = weights[*owner, "kernel"] + model.module.arch.lora.scale * change
    return base_model(model.replace(frozen=traverse_util.unflatten_dict(weights)))
