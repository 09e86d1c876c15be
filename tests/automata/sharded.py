"""Run every criterion on a batch that is split over two devices; a program, since JAX fixes its devices at start."""

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxprefix import automata
from tests.automata.references import COLUMNS, random_graph

SHARED = random_graph("sparse", 0)
LABELS = np.array([[1, 2], [2, 2], [1, 1], [2, 1]])
BATCH = (
    np.float32(np.random.default_rng(0).normal(size=(4, 6, COLUMNS)) * np.array([1, 1, 1, 300])[:, None, None]),
    np.array([6, 5, 4, 6]),
    LABELS,
    automata.stack([automata.ctc_graph(row) for row in LABELS], min_states=8),
    automata.stack([automata.trie([row, [1]])[0] for row in LABELS]),
)


def step(scores, lengths, labels, graphs, tries):
    def loss(scores, weights):
        each = automata.lfmmi_loss(scores, lengths, graphs, SHARED.replace(weights=weights))
        each += automata.ctc_loss(scores, 0 * scores[..., 0], labels, 0 * labels)
        each += automata.viterbi(graphs, scores, lengths).score
        each += automata.log_total(tries.replace(weights=scores.reshape(len(scores), -1)[:, :8]))
        each += automata.expected_cost(SHARED.replace(weights=weights), scores, lengths, jax.numpy.tanh(scores))
        each += automata.entropy(graphs, scores, lengths)
        each += automata.ctc_align(scores, 0 * scores[..., 0], labels, 0 * labels).score
        transcripts = 0 * scores[..., 0], labels, 0 * labels
        each += automata.rnnt_loss(scores[:, :, None] + scores[:, None, :3], *transcripts)
        each += automata.rnnt_joiner_loss(jax.numpy.add, scores, scores[:, :3], *transcripts, frames_per_block=4)
        return each.sum(), each

    (by_scores, by_weights), each = jax.grad(loss, (0, 1), has_aux=True)(scores, SHARED.weights)
    return each, by_scores, by_weights


def check(results, expected):
    for got, want in zip(results, expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5, equal_nan=False)
    assert results[1].addressable_shards[0].data.shape[0] == 2


if __name__ == "__main__":
    jax.config.update("jax_disable_most_optimizations", True)
    expected = jax.jit(step)(*BATCH)
    for axis_type in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((2,), ("data",), (axis_type,))
        with jax.set_mesh(mesh):
            batch = jax.device_put(BATCH, NamedSharding(mesh, P("data")))
            check(jax.jit(step)(*batch), expected)
    with jax.set_mesh(mesh):
        check(jax.jit(jax.shard_map(step, out_specs=(P("data"), P("data"), P())))(*batch), expected)
