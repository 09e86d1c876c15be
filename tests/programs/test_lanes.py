"""Plans for several lanes, and the shape of the tree that microbatches form. All of it is on the host."""

import itertools

import numpy as np
import pytest

from jaxprefix.kernels.platform import Platform
from jaxprefix.programs.lanes import deal
from jaxprefix.programs.plan import plan_tree
from jaxprefix.programs.sizing import Sizing
from jaxprefix.programs.trie import depth_first
from tests.tiny import random_tree

CPU = Platform.current()


def load(tokens, lengths, rows):
    return len({tuple(tokens[row, : n + 1]) for row in rows for n in range(lengths[row])})


@pytest.mark.parametrize("seed", range(30))
def test_no_other_cut_of_the_depth_first_order_has_a_lighter_fullest_lane(seed):
    random = np.random.default_rng(seed)
    tokens = random_tree(random, rows=7)[0]
    lengths = random.integers(0, 25, 7)
    dealt = deal(tokens, lengths, np.ones((3, 7), bool), will_continue=False)
    order = depth_first(tokens, lengths)[0]
    assert dealt.sum(axis=0).tolist() == [1] * 7
    cuts = itertools.combinations_with_replacement(range(8), 2)
    best = min(max(load(tokens, lengths, rows) for rows in np.split(order, cut)) for cut in cuts)
    assert max(load(tokens, lengths, np.flatnonzero(lane)) for lane in dealt) == best


def test_each_lane_gets_whole_groups_and_no_prompt_runs_twice():
    tokens = np.hstack([np.arange(8).repeat(4)[:, None] * np.ones(50, int), np.arange(32)[:, None] * np.ones(6, int)])
    tokens = np.random.default_rng(0).permutation(tokens)
    plan = plan_tree(
        tokens, np.full(32, 56), tokens * 0 + np.arange(56) >= 50, Sizing(CPU), allowed=np.ones((4, 32), bool)
    )
    assert [batch.size.tolist() for batch in plan.microbatches] == [[2 * (50 + 4 * 5)] * 4]


def test_spare_lanes_get_copies_of_a_programs_prompts():
    dealt = deal(np.array([[1], [2], [3]]), np.ones(3, int), np.ones((8, 3), bool), will_continue=True)
    assert (dealt.sum(axis=0).tolist(), dealt.sum(axis=1).tolist()) == ([3, 3, 2], [1] * 8)


@pytest.mark.parametrize("seed", range(30))
def test_microbatches_form_a_tree_in_depth_first_order(seed):
    random = np.random.default_rng(seed)
    tokens, scored = random_tree(random, rows=30)
    lengths = np.where(scored, np.arange(tokens.shape[1]) + 1, 0).max(axis=1)
    sources = plan_tree(tokens, lengths, scored, Sizing(CPU, int(random.integers(1, 30)))).sources
    assert sources[0] == ()
    for index, (before, after) in enumerate(itertools.pairwise(sources)):
        assert after == (*before, index)[: len(after)]
