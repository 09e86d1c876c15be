import itertools

import jax
import numpy as np
import pytest
import scipy.special

from jaxprefix import automata

BLANK = 1
align = jax.jit(lambda *arguments: automata.ctc_align(*arguments, blank_id=BLANK))


def best_alignment(logprobs, labels):
    """The score and the classes of the best of all class sequences that collapse to the labels."""
    best = -np.inf, ()
    for classes in itertools.product(range(3), repeat=len(logprobs)):
        if [label for label, _ in itertools.groupby(classes) if label != BLANK] == labels:
            best = max(best, (logprobs[np.arange(len(classes)), list(classes)].sum(), classes))
    return best


def random_case(seed):
    random = np.random.default_rng(seed)
    logits = np.float32(random.normal(size=(12, 6, 3)))
    paddings = random.random((12, 6)) < 0.25
    logits[paddings] = np.nan
    label_paddings = np.arange(3) >= random.integers(4, size=(12, 1))
    return logits, paddings, random.choice([0, 2], (12, 3)), label_paddings


@pytest.mark.parametrize("seed", range(3))
def test_spans_and_scores_are_those_of_the_best_enumerated_alignment(seed):
    logits, paddings, labels, label_paddings = random_case(seed)
    result = jax.device_get(align(logits, paddings, labels, label_paddings))
    for b in range(12):
        logprobs = scipy.special.log_softmax(np.nan_to_num(logits[b]), axis=-1)
        frames = np.flatnonzero(~paddings[b])
        score, classes = best_alignment(logprobs[frames], labels[b, ~label_paddings[b]].tolist())
        frame_labels = np.full(6, -1)
        frame_labels[frames[: len(classes)]] = classes
        spans = []
        for label, run in itertools.groupby(frames[: len(classes)], frame_labels.__getitem__):
            times = list(run)
            if label != BLANK:
                spans.append((times[0], times[-1] + 1, np.exp(logprobs[times, label]).mean()))
        spans += [(-1, -1, 0)] * (3 - len(spans))

        np.testing.assert_allclose(result.score[b], score, atol=1e-5)
        np.testing.assert_array_equal(result.frame_labels[b], frame_labels)
        frame_scores = np.where(frame_labels >= 0, logprobs[np.arange(6), frame_labels], 0)
        np.testing.assert_allclose(result.frame_scores[b], frame_scores, atol=1e-5)
        got = np.stack([result.starts[b], result.stops[b], result.confidences[b]], axis=1)
        np.testing.assert_allclose(got, spans, atol=1e-5)


def test_a_traced_bad_label_or_an_overflowed_logit_gives_nan():
    logits, paddings, labels, label_paddings = random_case(0)
    labels[0] = BLANK
    label_paddings[0] = False
    logits[1, :, 0] = np.inf
    result = align(logits, paddings, labels, label_paddings)
    np.testing.assert_array_equal(np.isnan(result.score), np.arange(12) < 2)


@pytest.mark.long
def test_no_frames_and_no_labels():
    nothing = np.zeros((1, 0), int)
    assert automata.ctc_align(np.zeros((1, 0, 3)), nothing, [[1]], [[0]]).score[0] == -np.inf
    result = automata.ctc_align(np.zeros((1, 2, 3)), [[0, 0]], nothing, nothing, low_memory=True)
    assert (result.frame_labels.tolist(), result.starts.shape) == ([[0, 0]], (1, 0))
