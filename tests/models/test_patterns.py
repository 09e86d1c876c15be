"""Models whose layers are of several kinds."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxprefix as jp
from jaxprefix.models import from_hf_tensors
from jaxprefix.models.attention import Attention
from jaxprefix.models.blocks import Block
from jaxprefix.models.mlp import GatedMlp
from jaxprefix.models.patterns import cycles_of
from tests.models.test_parity import TOKENS, decoded, tree_gradient
from tests.tiny import relative_error, tiny_model

BLOCKS = {
    "A": Block(Attention(), GatedMlp()),
    "a": Block(Attention(), GatedMlp(), window=3),
    "B": Block(Attention(qk_norm="head"), GatedMlp(width=8)),
}


def cycles(letters):
    return cycles_of(tuple(BLOCKS[letter] for letter in letters))


@pytest.mark.parametrize(
    ("letters", "wanted"),
    [
        ("aaAaaAa", [{"layers": range(7)}]),
        ("AABBB", [{"layers_0": range(2)}, {"layers_2": range(2, 5)}]),
        ("ABABABA", [{"layers_0": range(1)}, {"layers_1": range(1, 7, 2), "layers_2": range(2, 7, 2)}]),
        ("AABAAB", [{"layers_0": range(0, 6, 3), "layers_1": range(1, 6, 3), "layers_2": range(2, 6, 3)}]),
    ],
)
def test_the_stacks_of_a_pattern_keep_their_names(letters, wanted):
    """Checkpoints store these names."""
    assert [{stack.name: stack.layers for stack in cycle} for cycle in cycles(letters)] == wanted


@pytest.mark.parametrize("seed", range(20))
def test_the_cycles_run_every_layer_once_and_in_order(seed):
    random = np.random.default_rng(seed)
    letters = "".join(random.choice(list(BLOCKS), random.integers(1, 5))) * random.integers(1, 5) + "BAB"[: seed % 4]
    order = []
    for cycle in cycles(letters):
        for turn in zip(*(stack.layers for stack in cycle), strict=True):
            order += turn
        for stack in cycle:
            assert stack.blocks == tuple(BLOCKS[letters[layer]] for layer in stack.layers)
            assert len({block.kind for block in stack.blocks}) == 1
    assert order == list(range(len(letters)))


@pytest.mark.long
def test_several_stacks_compute_what_one_does():
    """A width that is spelled out makes another kind of block with the same parameters."""
    one = tiny_model(num_hidden_layers=5)
    block = one.module.arch.blocks[0]
    other = dataclasses.replace(block, feed_forward=GatedMlp(width=one.module.arch.intermediate_size))
    module = one.module.with_arch(blocks=(block, other, block, other, block))
    tensors = jp.to_hf_tensors(one)
    shapes = jax.eval_shape(module.init_params, jax.random.key(0))
    several = jp.Model.create(module, from_hf_tensors(module, shapes, tensors, tensors.get))
    assert len(module.stacks) == 3

    def results(model):
        cache, _ = decoded(model)
        replay = cache.replay(model)
        from_cache = replay.backward(model, cache.sampled * 1.0).params
        _, from_tree = tree_gradient(model)
        return model.logits(TOKENS), jp.to_hf_tensors(model, from_tree), jp.to_hf_tensors(model, from_cache)

    for got, wanted in zip(results(several), results(one), strict=True):
        assert relative_error(got, wanted) < 1e-5
