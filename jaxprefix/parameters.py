"""What is known about each parameter. Sharding, weight decay, rounding, export and LoRA all look it up here.

A parameter's name is its path, such as `layers/after/o_proj/kernel`. The last part is its leaf name, and the part
before that is the module that owns it. A new leaf name or a new module of a decoder's layer is declared in this file.
"""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

__all__ = ["UNDECLARED", "ModuleSpec", "ParamSpec", "module_spec", "param_spec"]


class ParamSpec(NamedTuple):
    """The facts about one parameter.

    Attributes:
        kind: "linear" is a linear map's matrix and "adapter" is one of LoRA's two factors; both are stored
            `[in, out]`. "table" has a row for each token of the vocabulary. "experts" has such a matrix for each
            expert. "router" is a matrix that is never rounded.
        own_axes: How many of the last axes may be sharded. Any axis that stacks layers comes before them.
        hf_name: What follows the module's name in the name of the Hugging Face tensor.
        tensor_axis: The axis that the mesh's `tensor` axis cuts, counted from the end; None if it cuts none.
        decays: Whether weight decay acts on the parameter.
        adaptable: Whether LoRA can adapt the parameter.
        by_expert: Whether the first of its own axes lists experts, so that the mesh's `expert` axis cuts it.
        has_hf_layout: Whether Hugging Face stores this matrix `[in, out]` too.
    """

    kind: Literal["linear", "adapter", "table", "experts", "router", "vector", "convolution", "undeclared"]
    own_axes: int
    hf_name: str | None
    tensor_axis: int | None = None
    decays: bool = True
    adaptable: bool = False
    by_expert: bool = False
    has_hf_layout: bool = False

    @property
    def is_matrix(self) -> bool:
        """Whether this is an operand of a matrix product, which a bfloat16 model rounds."""
        return self.kind in ("linear", "adapter", "table", "experts")

    @property
    def is_transposed_in_hf(self) -> bool:
        """Whether Hugging Face stores it as `[out, in]`."""
        return self.kind in ("linear", "adapter", "experts") and not self.has_hf_layout


class ModuleSpec(NamedTuple):
    """The facts that a parameter takes from the module that owns it.

    Attributes:
        hf_parent: The module of a Llama layer that holds this one in Hugging Face's layout; None for the layer itself.
        cut_by_input: Whether `tensor` cuts the inputs of its matrices in place of their outputs. As in Megatron-LM,
            this is true of the second of two linear maps, whose inputs arrive already cut.
        adaptable: False keeps LoRA away from the module.
        has_hf_layout: Whether Hugging Face stores its matrices `[in, out]` too.
    """

    hf_parent: str | None = None
    cut_by_input: bool = False
    adaptable: bool = True
    has_hf_layout: bool = False


_LEAVES = {
    "kernel": ParamSpec("linear", own_axes=2, hf_name="weight", tensor_axis=-1, adaptable=True),
    "lora_A": ParamSpec("adapter", own_axes=2, hf_name="lora_A.weight", tensor_axis=-1),
    "lora_B": ParamSpec("adapter", own_axes=2, hf_name="lora_B.weight", tensor_axis=-1),
    "embedding": ParamSpec("table", own_axes=2, hf_name="weight", tensor_axis=-1),
    "head": ParamSpec("table", own_axes=2, hf_name="weight", tensor_axis=-1),
    "scale": ParamSpec("vector", own_axes=1, hf_name="weight", decays=False),
    "bias": ParamSpec("vector", own_axes=1, hf_name="bias", decays=False),
    "qk_bias": ParamSpec("vector", own_axes=1, hf_name="qk_bias", decays=False),
    "sinks": ParamSpec("vector", own_axes=1, hf_name="sinks"),
    # Gated DeltaNet's decay.
    "A_log": ParamSpec("vector", own_axes=1, hf_name="A_log", decays=False),
    "dt_bias": ParamSpec("vector", own_axes=1, hf_name="dt_bias", decays=False),
    # A mixture of experts.
    "router_matrix": ParamSpec("router", own_axes=2, hf_name="weight"),
    "gate_up_proj": ParamSpec("experts", own_axes=3, hf_name="gate_up_proj", tensor_axis=-1, by_expert=True),
    "down_proj": ParamSpec("experts", own_axes=3, hf_name="down_proj", tensor_axis=-2, by_expert=True),
    "gate_up_proj_bias": ParamSpec("vector", own_axes=2, hf_name="gate_up_proj_bias", decays=False, by_expert=True),
    "down_proj_bias": ParamSpec("vector", own_axes=2, hf_name="down_proj_bias", decays=False, by_expert=True),
    # Convolutions, in PyTorch's layout.
    "weight": ParamSpec("convolution", own_axes=3, hf_name="weight"),
    "weight_g": ParamSpec("convolution", own_axes=3, hf_name="weight_g"),
    "weight_v": ParamSpec("convolution", own_axes=3, hf_name="weight_v"),
}

_MODULES = {
    "q_proj": ModuleSpec("self_attn"),
    "k_proj": ModuleSpec("self_attn"),
    "v_proj": ModuleSpec("self_attn"),
    "qkv_proj": ModuleSpec("self_attn"),
    "q_norm": ModuleSpec("self_attn"),
    "k_norm": ModuleSpec("self_attn"),
    "o_proj": ModuleSpec("self_attn", cut_by_input=True),
    "gate_proj": ModuleSpec("mlp"),
    "up_proj": ModuleSpec("mlp"),
    "gate_up_proj": ModuleSpec("mlp"),
    "down_proj": ModuleSpec("mlp", cut_by_input=True),
    "router": ModuleSpec("mlp"),
    "experts": ModuleSpec("mlp"),
    "clamped_experts": ModuleSpec("mlp", has_hf_layout=True),
    # The last linear map of a mixer that does not attend.
    "out_proj": ModuleSpec(cut_by_input=True),
    # Ouro's exit gate.
    "early_exit_gate": ModuleSpec(adaptable=False),
    # wav2vec2's layers.
    "attention__out_proj": ModuleSpec(cut_by_input=True),
    "feed_forward__output_dense": ModuleSpec(cut_by_input=True),
}

UNDECLARED = ParamSpec("undeclared", own_axes=2, hf_name=None, tensor_axis=-1)
"""The spec of any other leaf, such as the state of a user's own optimizer.

It is sharded like a matrix wherever its shape allows, which never changes a value. It is not rounded, transposed or
adapted.
"""


def module_spec(name: str) -> ModuleSpec:
    """Look up a module by its own name, such as "o_proj". A module that is not listed has the defaults."""
    return _MODULES.get(name, ModuleSpec())


def param_spec(name: str | Sequence[str]) -> ParamSpec:
    """Look up a parameter by its path, whose parts may be joined by slashes or dots.

    Only the last two parts count, so optimizer state whose path ends like a parameter's gets that parameter's spec.
    """
    *owners, leaf = re.split(r"[/.]", name) if isinstance(name, str) else name
    spec = _LEAVES.get(leaf, UNDECLARED)
    if not owners:
        return spec
    owner = module_spec(owners[-1])
    if owner.cut_by_input and spec.tensor_axis is not None:
        spec = spec._replace(tensor_axis=-2)
    if not owner.adaptable:
        spec = spec._replace(adaptable=False)
    if owner.has_hf_layout:
        spec = spec._replace(has_hf_layout=True)
    return spec
