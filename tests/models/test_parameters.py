"""What is declared about each parameter, and the values that a seed gives."""

import jax
import numpy as np
import pytest
from flax import traverse_util

from jaxprefix.models import build_module, draw_params
from jaxprefix.parameters import UNDECLARED, param_spec
from tests.models.families import ACOUSTIC, LOOPED, PLAIN, tiny_config
from tests.tiny import tiny_looped, tiny_model

ACOUSTIC_SIZES = {
    "vocab_size": 6,
    "sampling_rate": 8000,
    "num_mel_bins": 4,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "conv_dim": [4],
    "conv_kernel": [2],
    "conv_stride": [2],
    "num_conv_pos_embedding_groups": 1,
}


def module_of(family):
    if family in LOOPED:
        return tiny_looped(family).module
    sizes = tiny_config(family) if family in PLAIN else ACOUSTIC_SIZES
    return build_module(sizes | {"model_type": family})


@pytest.mark.parametrize("family", [*PLAIN, *LOOPED, *ACOUSTIC])
def test_every_parameter_of_every_family_is_declared(family):
    shapes = jax.eval_shape(module_of(family).init_params, jax.random.key(0))
    for path, leaf in traverse_util.flatten_dict(shapes).items():
        assert param_spec(path).kind != "undeclared", path
        assert param_spec(path).own_axes <= leaf.ndim, path


@pytest.mark.parametrize(
    ("name", "own_axes", "tensor_axis", "is_matrix", "decays", "adaptable"),
    [
        ("embedding", 2, -1, True, True, False),
        ("layers/before/q_proj/kernel", 2, -1, True, True, True),
        ("layers/after/down_proj/kernel", 2, -2, True, True, True),
        ("layers/after/o_proj/lora_A", 2, -2, True, True, False),
        ("layers/after/o_proj/bias", 1, None, False, False, False),
        ("core_block/before/qk_bias", 1, None, False, False, False),
        ("norm/scale", 1, None, False, False, False),
        ("early_exit_gate/kernel", 2, -1, True, True, False),
        ("layers/attention__out_proj/kernel", 2, -2, True, True, True),
        ("encoder__pos_conv_embed__conv/weight_v", 3, None, False, True, False),
    ],
)
def test_the_facts_about_a_parameter(name, own_axes, tensor_axis, is_matrix, decays, adaptable):
    spec = param_spec(name)
    assert (spec.own_axes, spec.tensor_axis) == (own_axes, tensor_axis)
    assert (spec.is_matrix, spec.decays, spec.adaptable) == (is_matrix, decays, adaptable)


def test_optimizer_state_has_its_parameters_spec_and_other_leaves_have_the_default():
    wanted = param_spec("layers/after/o_proj/kernel")
    assert param_spec("1/0/mu/layers/after/o_proj/kernel") == wanted
    assert param_spec("1.0.mu.layers.after.o_proj.kernel") == wanted
    for name in ("1/0/count", "preconditioner/q_proj/kernel/left", ""):
        assert param_spec(name) == UNDECLARED


@pytest.mark.parametrize(("family", "wanted"), [("llama", 653.355), ("ouro", 1491.819), ("huginn", 4147.802)])
def test_a_seed_keeps_giving_the_same_weights(family, wanted):
    """A run with a random base model draws that base again when it is resumed."""
    module = tiny_model().module if family == "llama" else tiny_looped(family).module
    leaves = jax.tree.leaves(draw_params(module, jax.random.key(3)))
    checksum = sum((place + 1) * np.asarray(leaf, float).sum() for place, leaf in enumerate(leaves))
    assert checksum == pytest.approx(wanted, abs=1e-2)
