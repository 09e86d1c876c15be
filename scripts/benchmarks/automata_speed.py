"""Time the automaton losses, value and gradient, against their peers in the same run.

    python scripts/benchmarks/automata_speed.py ctc rnnt sparse dense expected scaling [--denominator FILE]

The denominator is `misc/benchmark/den_fsm_wsj.txt` of github.com/FAST-ASR/MarkovModels.jl.
"""

import argparse
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from timing import installed, median_seconds, print_table, scratch_bytes

from jaxprefix import automata

HEADER = ["Work", "Against", "Ours, ms", "Theirs, ms", "Speed-up", "Ours, MB", "Theirs, MB"]
RANDOM = np.random.default_rng(0)


def normal(*shape, deviation=1.0):
    return jnp.asarray(deviation * RANDOM.standard_normal(shape), jnp.float32)


def differentiated(function, *args):
    """The jitted value and gradient of `function` in its first argument, bound to arrays on the device."""
    return functools.partial(jax.jit(jax.value_and_grad(lambda *args: function(*args).sum())), *jax.device_put(args))


def in_float64(function, inputs, *args):
    """The value and gradient of `function`, as NumPy arrays."""
    with jax.enable_x64():
        doubles = jax.tree.map(lambda x: np.asarray(x, np.float64), inputs)
        return jax.device_get(differentiated(function, doubles, *args)())


def full_sum(scores, graph, **options):
    return automata.forward_backward(graph, scores, jnp.full(len(scores), scores.shape[1]), **options).log_total


def megabytes(run):
    return f"{scratch_bytes(run.func, *run.args) / 1e6:.1f}" if isinstance(run, functools.partial) else "-"


@jax.jit
def agree(ours, theirs):
    """Compare on the device, since NumPy would copy a transducer's gradient several times."""
    return jnp.allclose(ours, theirs, rtol=1e-3, atol=5e-3)


def compare(ours, peers, repeats=15, exact=None):
    """One row for each pair of ours and theirs, after checking that they compute the same thing.

    `exact` is the value and gradient to check against, where the peers' own are rounded too much for that.
    """
    seconds = median_seconds(ours | peers, repeats)
    for (work, run), (peer, peer_run) in itertools.product(ours.items(), peers.items()):
        value, gradient = run()
        peer_value, peer_gradient = jax.tree.map(jnp.asarray, exact or peer_run())
        np.testing.assert_allclose(value, peer_value, rtol=1e-4)
        assert all(jax.tree.leaves(jax.tree.map(agree, gradient, peer_gradient))), f"{work} differs from {peer}."
        del gradient, peer_gradient
        times = f"{seconds[work] * 1e3:.1f}", f"{seconds[peer] * 1e3:.1f}", f"{seconds[peer] / seconds[work]:.2f}"
        yield work, peer, *times, megabytes(run), megabytes(peer_run)


def torch_ctc(logits, labels):
    import torch_peers

    return torch_peers.ctc(logits, labels)


def after_head(loss, inputs, *transcripts):
    matrix, hidden = inputs
    return loss(hidden @ matrix, *transcripts)


def ctc(_):
    for batch, frames, classes, length in [(32, 500, 32, 150), (16, 400, 1024, 80)]:
        logits = normal(batch, frames, classes)
        labels = RANDOM.integers(1, classes, (batch, length))
        args = logits, np.zeros((batch, frames)), labels, np.zeros(labels.shape)
        graphs = automata.stack([automata.ctc_graph(row) for row in labels])
        shape = f"B{batch} T{frames} V{classes} U{length}"
        peers = {"optax": differentiated(optax.ctc_loss, *args)}
        peers |= {"torch": torch_ctc(logits, labels)} if installed("torch") and jax.default_backend() == "cpu" else {}
        ours = {
            f"`ctc_loss`, {shape}": differentiated(automata.ctc_loss, *args),
            f"CTC as automata, {shape}": differentiated(
                lambda x, g: -full_sum(jax.nn.log_softmax(x), g), logits, graphs
            ),
        }
        yield from compare(ours, peers)

        # In a model the gradient goes on into a head, and the compiler may arrange the loss differently for that.
        inputs = normal(64, classes, deviation=0.1), normal(batch, frames, 64)
        ours = differentiated(functools.partial(after_head, automata.ctc_loss), inputs, *args[1:])
        peer = functools.partial(after_head, optax.ctc_loss)
        exact = in_float64(peer, inputs, *args[1:])
        peers = {"optax": differentiated(peer, inputs, *args[1:])}
        yield from compare({f"A head, then `ctc_loss`, {shape}": ours}, peers, exact=exact)


def plain_rnnt(logits, labels):
    """The transducer as one would write it for autodiff: a log-softmax, and then one scan over the diagonals."""
    batch, frames, positions, _ = logits.shape
    logprobs = jax.nn.log_softmax(logits)
    blank = logprobs[..., 0]
    label = jnp.take_along_axis(logprobs, jnp.pad(labels, [(0, 0), (0, 1)])[:, None, :, None], -1)[..., 0]

    def by_diagonal(x):
        times = np.arange(frames + positions - 1)[:, None] - np.arange(positions)
        cells = x[:, times.clip(0, frames - 1), np.arange(positions)]
        return jnp.where((times >= 0) & (times < frames), cells, -1e30).swapaxes(0, 1)

    def step(alpha, diagonal):
        blank, label = diagonal
        by_label = jnp.pad((alpha + label)[:, :-1], [(0, 0), (1, 0)], constant_values=-1e30)
        return jnp.logaddexp(alpha + blank, by_label), None

    start = jnp.full((batch, positions), -1e30).at[:, 0].set(0)
    alpha, _ = jax.lax.scan(step, start, (by_diagonal(blank), by_diagonal(label)))
    return -alpha[:, -1]


def transducer_loss(logits, labels):
    return automata.rnnt_loss(logits, np.zeros(logits.shape[:2]), labels, np.zeros(labels.shape))


def join(matrix, encoded, predicted):
    return jnp.tanh(encoded + predicted) @ matrix


def whole_logits(loss, inputs, labels):
    matrix, encoded, predicted = inputs
    return loss(join(matrix, encoded[:, :, None], predicted[:, None]), labels)


def joiner_loss(inputs, labels):
    matrix, encoded, predicted = inputs
    transcripts = np.zeros(encoded.shape[:2]), labels, np.zeros(labels.shape)
    return automata.rnnt_joiner_loss(functools.partial(join, matrix), encoded, predicted, *transcripts)


def rnnt(_):
    batch, frames, length, width = 8, 400, 80, 64
    for classes in (32, 1024):
        labels = RANDOM.integers(1, classes, (batch, length))
        logits = jax.random.normal(jax.random.key(0), (batch, frames, length + 1, classes))
        shape = f"B{batch} T{frames} U{length} V{classes}"
        ours = {f"`rnnt_loss`, {shape}": differentiated(transducer_loss, logits, labels)}
        peers = {"autodiff": differentiated(plain_rnnt, logits, labels)}
        yield from compare(ours, peers, repeats=15 if classes == 32 else 3)
    del logits, ours, peers

    inputs = normal(width, classes, deviation=0.1), normal(batch, frames, width), normal(batch, length + 1, width)
    plain = functools.partial(whole_logits, plain_rnnt)
    peers = {"the joiner, then autodiff": differentiated(plain, inputs, labels)}
    # In float32, autodiff's gradient of the matrix is off by about 0.2.
    exact = in_float64(plain, inputs, labels)
    forms = {
        "The joiner, then `rnnt_loss`": functools.partial(whole_logits, transducer_loss),
        "`rnnt_joiner_loss`": joiner_loss,
    }
    for name, loss in forms.items():
        ours = {f"{name}, {shape}": differentiated(loss, inputs, labels)}
        yield from compare(ours, peers, repeats=3, exact=exact)


def log_domain_scan(scores, graph, wrap=lambda step: step):
    """The recursion as one would write it for autodiff, with the batch as the inner axis."""

    def step(alpha, frame):
        terms = alpha[graph.sources] + graph.weights[:, None] + frame[graph.labels]
        peak = jax.ops.segment_max(jax.lax.stop_gradient(terms), graph.targets, graph.num_states).clip(-1e30)
        sums = jax.ops.segment_sum(jnp.exp(terms - peak[graph.targets]), graph.targets, graph.num_states)
        return peak + jnp.log(sums.clip(1e-30)), None

    start = jnp.broadcast_to(graph.initial.clip(-1e30)[:, None], (graph.num_states, len(scores)))
    alpha, _ = jax.lax.scan(wrap(step), start, scores.transpose(1, 2, 0))
    return jax.nn.logsumexp(alpha + graph.final[:, None], 0)


def random_graph(states, arcs):
    sources, targets = RANDOM.integers(states, size=(2, arcs))
    ends = dict.fromkeys(range(states), 0.0)
    return automata.Automaton.from_arcs(zip(sources, targets, targets % 84, strict=True), ends, ends)


def sparse(arguments):
    graph = automata.read_openfst(arguments.denominator) if arguments.denominator else random_graph(3033, 51_022)
    name = "WSJ denominator" if arguments.denominator else "Random graph of 51,022 arcs"
    checkpointed = functools.partial(log_domain_scan, wrap=jax.checkpoint)
    scores = normal(32, 150, 84)
    ours = {
        f"{name}, B32 T150": differentiated(full_sum, scores, graph),
        "The same, `low_memory`": differentiated(functools.partial(full_sum, low_memory=True), scores, graph),
    }
    peers = {
        "autodiff": differentiated(log_domain_scan, scores, graph),
        "autodiff, checkpointed": differentiated(checkpointed, scores, graph),
    }
    yield from compare(ours, peers, repeats=3)
    extreme = normal(32, 150, 84, deviation=30)
    ours = {"The same, scores of deviation 30": differentiated(full_sum, extreme, graph)}
    yield from compare(ours, {"autodiff": differentiated(log_domain_scan, extreme, graph)}, repeats=3)


def expected(_):
    graph = random_graph(3033, 51_022)
    scores = normal(8, 150, 84)
    costs = normal(8, 150, 84)

    def ours(scores, graph, costs):
        return automata.expected_cost(graph, scores, np.full(8, 150), costs)

    def theirs(scores, graph, costs):
        total = functools.partial(log_domain_scan, graph=graph, wrap=jax.checkpoint)
        return jax.jvp(total, (scores,), (costs,))[1]

    runs = {"`expected_cost`, 51,022 arcs, B8 T150": differentiated(ours, scores, graph, costs)}
    yield from compare(runs, {"autodiff, checkpointed": differentiated(theirs, scores, graph, costs)}, repeats=3)


def dense(_):
    if not installed("dynamax"):
        return
    from dynamax.hidden_markov_model import hmm_filter, hmm_smoother

    states = 200
    scores = normal(32, 150, states)
    start = jnp.full(states, 1 / states)
    transitions = jax.nn.log_softmax(normal(states, states))
    # An HMM emits before its first transition, so one more state leads into it.
    arcs = [(i, j, j, weight) for (i, j), weight in np.ndenumerate(np.vstack([transitions, np.log(start)]))]
    graph = automata.Automaton.from_arcs(arcs, {states: 0.0}, dict.fromkeys(range(states), 0.0))

    def filtered(scores, transitions):
        return jax.vmap(lambda x: hmm_filter(start, jnp.exp(transitions), x).marginal_loglik)(scores)

    @jax.jit
    def smoothed(scores, transitions):
        posterior = jax.vmap(lambda x: hmm_smoother(start, jnp.exp(transitions), x))(scores)
        return posterior.marginal_loglik.sum(), posterior.smoothed_probs

    def trained(inputs, graph):
        weights = jnp.concatenate([inputs[1].ravel(), jnp.log(start)])
        return full_sum(inputs[0], graph.replace(weights=weights))

    peers = {
        "dynamax filter, autodiff": differentiated(filtered, scores, transitions),
        "dynamax smoother": functools.partial(smoothed, scores, transitions),
    }
    yield from compare({"Dense HMM, 200 states, B32 T150": differentiated(full_sum, scores, graph)}, peers, 25)
    ours = {"The same, with the transitions' gradient": differentiated(trained, (scores, transitions), graph)}
    peers = {"dynamax filter, autodiff": differentiated(lambda inputs: filtered(*inputs), (scores, transitions))}
    yield from compare(ours, peers, 25)


def scaling(_):
    def ctc_run(frames, length):
        labels = RANDOM.integers(1, 32, (32, length))
        args = normal(32, frames, 32), np.zeros((32, frames)), labels, np.zeros(labels.shape)
        return differentiated(automata.ctc_loss, *args)

    def graph_run(graph, frames, batch=32):
        return differentiated(full_sum, normal(batch, frames, 84), graph)

    def chains(length):
        return automata.stack([automata.ctc_graph(RANDOM.integers(1, 84, length)) for _ in range(32)])

    cases = {
        "`ctc_loss`, U150, T500 to T5000": lambda n: ctc_run(500 * n, 150),
        "`ctc_loss`, T1000, U50 to U500": lambda n: ctc_run(1000, 50 * n),
        "Banded, U50, T200 to T2000": lambda n: graph_run(chains(50), 200 * n),
        "Banded, T500, U30 to U300": lambda n: graph_run(chains(30 * n), 500),
        "Sparse, 50,000 arcs, T150 to T1500": lambda n: graph_run(random_graph(3000, 50_000), 150 * n),
        "Sparse, T150, 50,000 to 500,000 arcs": lambda n: graph_run(random_graph(3000, 50_000 * n), 150),
        "Dense, 200 states, T150 to T1500": lambda n: graph_run(random_graph(200, 40_000), 150 * n),
        "Arc list, 1,000 arcs, T150 to T1500": lambda n: graph_run(random_graph(400, 1000), 150 * n, 8),
        "Arc list, T150, 1,000 to 10,000 arcs": lambda n: graph_run(random_graph(400 * n, 1000 * n), 150, 8),
    }
    for work, build in cases.items():
        small, large = median_seconds({"small": build(1), "large": build(10)}).values()
        yield work, f"{small * 1e3:.1f}", f"{large * 1e3:.1f}", f"{large / small:.1f}"


def main():
    parts = {part.__name__: part for part in (ctc, rnnt, sparse, dense, expected, scaling)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=list(parts))
    parser.add_argument(
        "--denominator", help="the WSJ denominator in OpenFst text, for `sparse`; else a random graph of its size"
    )
    arguments = parser.parse_args()
    for name in arguments.parts:
        header = ["Work", "Small, ms", "Ten times, ms", "Ratio"] if name == "scaling" else HEADER
        print_table(header, parts[name](arguments))


if __name__ == "__main__":
    main()
