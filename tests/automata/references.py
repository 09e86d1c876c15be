"""Slow, plain float64 computations to compare the kernels with, and random graphs to compare them on."""

import numpy as np

from jaxprefix import automata


def paths(arcs, state, length):
    """Every sequence of `length` arc indices that starts in `state`, with the state where it ends."""
    if length == 0:
        yield (), state
        return
    for index, arc in enumerate(arcs):
        if arc[0] == state:
            yield from (((index, *rest), end) for rest, end in paths(arcs, arc[1], length - 1))


def scored_paths(graph, scores):
    """The first state, arcs, last state and score of every accepted path."""
    arcs, initial, final = graph.to_arcs()
    for first in initial:
        for path, last in paths(arcs, first, len(scores)):
            steps = sum(arcs[index].weight + float(scores[t][arcs[index].label]) for t, index in enumerate(path))
            if (score := initial[first] + steps + final.get(last, -np.inf)) > -np.inf:
                yield first, path, last, score


def enumerated(graph, scores):
    """The log total and its derivatives by the scores, arcs, initial and final weights, a path at a time."""
    found = list(scored_paths(graph, scores))
    total = np.logaddexp.reduce([path[-1] for path in found], initial=-np.inf)
    posteriors, counts, starts, ends = (np.zeros(x.shape) for x in (scores, graph.weights, graph.initial, graph.final))
    for first, path, last, score in found:
        probability = np.exp(score - total)
        path = np.array(path, int)
        posteriors[np.arange(len(path)), graph.labels[path]] += probability
        np.add.at(counts, path, probability)
        starts[first] += probability
        ends[last] += probability
    return total, posteriors, counts, starts, ends


def path_counts(graph, scores, length):
    """Each accepted path's log-probability, and how often it uses each score, arc, initial weight and final weight."""
    found = list(scored_paths(graph, scores[:length]))
    counts = [np.zeros((len(found), *x.shape)) for x in (scores, graph.weights, graph.initial, graph.final)]
    for index, (first, path, last, _) in enumerate(found):
        for t, arc in enumerate(path):
            counts[0][index, t, graph.labels[arc]] = 1
            counts[1][index, arc] += 1
        counts[2][index, first] = 1
        counts[3][index, last] = 1
    path_scores = np.array([path[-1] for path in found])
    return path_scores - np.logaddexp.reduce(path_scores, initial=-np.inf), counts


def recursed(graph, scores, leak=0.0):
    """The same five results by the textbook recursion in logarithms, for inputs too long to enumerate."""
    sources = graph.sources
    targets = graph.targets
    weights, initial, final, scores = (
        np.asarray(x, float) for x in (graph.weights, graph.initial, graph.final, scores)
    )
    jump = initial + (np.log(leak) if leak else -np.inf)

    def summed(terms, states):
        peak = np.full(graph.num_states, -1e300)
        np.maximum.at(peak, states, terms)
        with np.errstate(divide="ignore"):
            return peak + np.log(np.bincount(states, np.exp(terms - peak[states]), graph.num_states))

    arrived = [initial]
    alphas = []
    for frame in [*scores, scores[0]]:
        alphas.append(np.logaddexp(arrived[-1], np.logaddexp.reduce(arrived[-1]) + jump) if leak else arrived[-1])
        arrived.append(summed(alphas[-1][sources] + weights + frame[graph.labels], targets))
    total = np.logaddexp.reduce(alphas[-1] + final)
    beta = final
    posteriors = np.zeros(scores.shape)
    counts = 0
    starts = 0
    for t in reversed(range(len(scores) + 1)):
        if leak:
            starts += np.exp(np.logaddexp.reduce(arrived[t]) + jump + beta - total)
            beta = np.logaddexp(beta, np.logaddexp.reduce(jump + beta))
        if t:
            ahead = weights + scores[t - 1][graph.labels] + beta[targets]
            flow = np.exp(alphas[t - 1][sources] + ahead - total)
            posteriors[t - 1] = np.bincount(graph.labels, flow, scores.shape[1])
            counts = counts + flow
            beta = summed(ahead, sources)
    return total, posteriors, counts, starts + np.exp(initial + beta - total), np.exp(alphas[-1] + final - total)


def language(graph, longest):
    """The summed weight of each label sequence of up to `longest` labels."""
    weights = {}
    for length in range(longest + 1):
        for _, path, _, score in scored_paths(graph, np.zeros((length, graph.labels.max() + 1))):
            labels = tuple(graph.labels[list(path)].tolist())
            weights[labels] = np.logaddexp(weights.get(labels, -np.inf), score)
    return weights


COLUMNS = 3
# States, arcs, and whether the arcs into a state share a label; each lands in the layout that it is named for.
KINDS = {
    "banded": (6, 12, True),
    "arc list": (6, 12, False),
    "dense": (4, 16, False),
    "dense by state": (4, 16, True),
    "sparse": (12, 48, False),
    "sparse by state": (20, 80, True),
}


def random_graph(kind, seed):
    """A graph with loops, dead states, several initial and final states and, unless it is banded, parallel arcs.

    The structure changes with every fourth seed, so that the seeds between share a compiled program.
    """
    states, count, by_state = KINDS[kind]
    structure = np.random.default_rng(seed // 4)
    random = np.random.default_rng(seed)
    if kind == "banded":
        pairs = structure.permutation([(s, t) for s in range(states) for t in range(s, min(s + 3, states))])[:count]
    else:
        pairs = np.stack([structure.integers(states - 1, size=count), structure.integers(1, states, size=count)], 1)
        pairs[1] = pairs[0]
    labels = structure.integers(COLUMNS, size=count)
    arcs = zip(*pairs.T, labels[pairs[:, 1]] if by_state else labels, random.normal(size=count), strict=True)
    initial, final = (
        dict(enumerate(np.where(random.random(states) < 0.5, random.normal(size=states), -np.inf))) for _ in "if"
    )
    return automata.Automaton.from_arcs(arcs, initial, final)
