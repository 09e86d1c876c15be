import collections
import itertools

import jax
import numpy as np
import pytest

from jaxprefix import automata
from jaxprefix.automata import Automaton
from jaxprefix.errors import InputError, UnsupportedError
from tests.automata.references import enumerated, language, paths, random_graph, scored_paths

LEXICON = {"a": [["x"], ["y", "x"]], "b": [["z"]]}
PHONES = {"sil": 0, "x": 1, "y": 2, "z": 3}


def probabilities(graph, longest):
    return pytest.approx({labels: np.exp(weight) for labels, weight in language(graph, longest).items()}, rel=1e-5)


@pytest.mark.parametrize("seed", range(0, 20, 4))
def test_ctc_gives_a_frame_sequence_the_weight_of_what_it_collapses_to(seed):
    tokens = random_graph("arc list", seed)
    weights = language(tokens, 4)
    collapsed = {
        frames: tuple(label for label, _ in itertools.groupby(frames) if label != 3)
        for length in range(5)
        for frames in itertools.product(range(4), repeat=length)
    }
    expected = {frames: np.exp(weights[labels]) for frames, labels in collapsed.items() if labels in weights}
    assert expected == probabilities(automata.ctc_graph(tokens, blank_id=3), 4)


@pytest.mark.parametrize("states", [1, 2])
@pytest.mark.parametrize("seed", range(0, 12, 4))
def test_an_hmm_gives_each_state_a_geometric_duration(states, seed):
    tokens = random_graph("arc list", seed)
    expected = collections.defaultdict(float)
    for labels, weight in language(tokens, 4 // states).items():
        columns = np.array([label * states + k for label in labels for k in range(states)], int)
        for durations in itertools.product(range(1, 5), repeat=len(columns)):
            if sum(durations) <= 4:
                frames = tuple(np.repeat(columns, np.array(durations, int)).tolist())
                expected[frames] += np.exp(weight) * 0.75 ** len(columns) * 0.25 ** (len(frames) - len(columns))
    assert expected == probabilities(automata.hmm_graph(tokens, states, loop_probability=0.25), 4)


def test_chains_are_banded_and_similar_stacks_share_a_shape():
    assert "banded" in repr(automata.hmm_graph([1, 1, 2], states_per_token=3))
    one, other = (automata.stack([automata.ctc_graph([1, 2] * n), automata.ctc_graph([1])]) for n in (34, 36))
    assert "banded" in repr(one)
    assert jax.tree.map(np.shape, jax.tree.leaves(one)) == jax.tree.map(np.shape, jax.tree.leaves(other))


def test_least_sizes_give_one_program_whose_kernel_suits_each_stack():
    narrow = automata.ctc_graph([1, 2])
    wide = Automaton.from_arcs([(0, 0, 0), (0, 5, 1), (5, 5, 1)], {0: 0}, {5: 0})
    tangled = automata.hmm_graph(random_graph("arc list", 0))
    scores = np.float32(np.random.default_rng(0).normal(size=(2, 4, 3)))
    lengths = np.array([4, 4])

    def run(graphs):
        return automata.forward_backward(graphs, scores, lengths), automata.viterbi(graphs, scores, lengths).score

    stacks = [automata.stack([narrow, each], min_states=32, min_arcs=64) for each in (narrow, wide, tangled)]
    compiled = jax.jit(run).lower(stacks[0]).compile()  # It refuses arguments of any other structure or shape.
    for choice, (graph, stack) in enumerate(zip([narrow, wide, tangled], stacks, strict=True)):
        assert stack.layout.choice.tolist() == [0, choice]
        result, best = jax.device_get(compiled(stack))
        for b, each in enumerate([narrow, graph]):
            total, posteriors, *_ = enumerated(each, scores[b])
            np.testing.assert_allclose(result.log_total[b], total, rtol=1e-5)
            np.testing.assert_allclose(result.posteriors[b], posteriors, atol=1e-5)
            np.testing.assert_allclose(best[b], max(path[-1] for path in scored_paths(each, scores[b])), rtol=1e-5)


def test_a_transcript_has_every_pronunciation_and_optional_silence():
    graph = automata.pronounce(["a", "b"], LEXICON, PHONES, silence="sil", silence_probability=0.25)
    pauses = [((), 0.75), ((0,), 0.25)]
    choices = itertools.product(pauses, [((1,), 0.5), ((2, 1), 0.5)], pauses, [((3,), 1)], pauses)
    expected = {sum((part for part, _ in parts), ()): np.prod([p for _, p in parts]) for parts in choices}
    assert expected == probabilities(graph, 7)
    best = automata.viterbi(automata.hmm_graph(graph), 9 * np.eye(4)[[[0, 2, 2, 1, 3, 0]]], [6])
    assert best.outputs[0].tolist() == [0, 1, 0, 0, 2, 0]


def test_an_ngram_model_has_the_relative_frequencies():
    assert probabilities(automata.estimate_ngram([[0, 1], [0, 1], [1], []], 2), 3) == {
        (0, 1): 0.5,
        (1,): 0.25,
        (): 0.25,
    }
    assert probabilities(automata.estimate_ngram([[0, 0]], 1), 1) == {(): 1 / 3, (0,): 2 / 9}


def test_a_transcripts_graph_counts_as_its_weighted_paths():
    graph = automata.pronounce(["a", "b"], LEXICON, PHONES, silence="sil")
    listed = automata.estimate_ngram(language(graph, 7), order=2)  # Its paths are equally probable.
    assert {k: np.exp(v) for k, v in language(listed, 5).items()} == probabilities(automata.estimate_ngram([graph]), 5)


@pytest.mark.parametrize("seed", range(0, 20, 4))
def test_restrict_keeps_the_allowed_spellings_with_their_own_weights(seed):
    graph = random_graph("dense", seed)
    allowed = random_graph("arc list", seed + 100)
    kept = language(allowed, 4)
    expected = {labels: np.exp(weight) for labels, weight in language(graph, 4).items() if labels in kept}
    assert expected == probabilities(automata.restrict(graph, allowed), 4)


@pytest.mark.parametrize("seed", range(10))
def test_removing_epsilons_keeps_the_sum_over_paths(seed):
    random = np.random.default_rng(seed)
    arcs = [(*np.sort(random.choice(5, 2, replace=False)), random.integers(-1, 1), random.normal()) for _ in range(10)]
    final = {3: 0.5, 4: -1.0}
    expected = collections.defaultdict(float)
    for path, end in itertools.chain.from_iterable(paths(arcs, 0, length) for length in range(5)):
        if end in final:
            labels = tuple(arcs[i][2] for i in path if arcs[i][2] >= 0)
            expected[labels] += np.exp(final[end] + sum(arcs[i][3] for i in path))
    assert expected == probabilities(Automaton.from_arcs(arcs, {0: 0}, final), 4)


def test_an_epsilons_output_moves_to_the_next_arc():
    graph = Automaton.from_arcs([(0, 1, -1, 0.5, 7), (1, 2, 3, 0.25)], {0: 0}, {2: 0})
    assert (0, 2, 3, 0.75, 7) in graph.to_arcs()[0]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Automaton.from_arcs([(0, 1, 0), (0, -1, 0)], {0: 0}, {}), "Arc 1: the target must be an integer"),
        (lambda: Automaton.from_arcs([(0, 1, 0.5)], {0: 0}, {}), "Arc 0: the label must be an integer"),
        (lambda: Automaton.from_arcs([(0, 1, 0, np.nan)], {0: 0}, {}), "Arc 0: the weight must be finite"),
        (lambda: Automaton.from_arcs([(0, 1)], {0: 0}, {}), "Each arc must be"),
        (lambda: Automaton.from_arcs([], {0: 0}, {1: np.inf}), "Final state 1: the weight must be finite"),
        (lambda: Automaton.from_arcs([], {-1: 0}, {}), "Initial state -1"),
        (lambda: automata.ctc_graph([1]).replace(weights=np.zeros(1)), "weights must have shape"),
        (lambda: automata.stack([]), "one or more single graphs"),
        (lambda: automata.ctc_graph([1, 0]), "Token 1 is the blank"),
        (lambda: automata.hmm_graph([1, -1]), "token 1 is -1"),
        (lambda: automata.trie([[1], "yes"]), "String 1 must be a sequence of integer ids"),
        (lambda: automata.pronounce(["a", "c"], LEXICON, PHONES), "Word 2, 'c', is not in the lexicon"),
        (lambda: automata.pronounce(["b"], LEXICON, {"x": 0}), "Word 1, 'b': the phone 'z' has no column"),
        (lambda: automata.pronounce("a b", LEXICON, PHONES), "Split it first"),
        (lambda: automata.estimate_ngram([]), "at least one transcript"),
    ],
)
def test_a_mistake_is_named(build, message):
    with pytest.raises(InputError, match=message):
        build()


def test_a_graph_past_the_limit_is_refused_before_it_is_built():
    loop = Automaton.from_arcs([(0, 0, token) for token in range(1, 4000)], {0: 0}, {0: 0})
    with pytest.raises(UnsupportedError, match="the limit is 10,000,000"):
        automata.ctc_graph(loop)
