import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxprefix as jp
from jaxprefix.programs import pad_rows
from jaxprefix.tasks.rollouts import Rollout
from tests.runs import chat_tokenizer, config_for, evaluation_of, step_of, task_of
from tests.tiny import dense_readout, distinct_prefixes, relative_error

CHOICES = ["card", "card lost", "cash", "a"]
ROWS = [
    {"prompt": "Q: lost\nA:", "answer": ["card lost", "card"], "own": ["cash", "card lost", "card"]},
    {"prompt": "Q: low\nA: ", "answer": "cash", "own": ["cash", "coins"]},
]


def whole_rows(prompt, answers, end="<end>"):
    opening = prompt if prompt.endswith(" ") else prompt + " "
    tokens, mask = pad_rows([chat_tokenizer().encode(opening + answer + end, "") for answer in answers], 24)
    return tokens, mask & (np.arange(24) >= len(prompt))


def dense_totals(model, prompt, answers, end="<end>", temperature=1.0):
    """Each answer's log-probability, from a row of its own."""
    tokens, scored = (np.resize(x, (4, 24)) for x in whole_rows(prompt, answers, end))
    return dense_readout(model, tokens, scored, temperature)[0].sum(axis=1)[: len(answers)]


@pytest.mark.parametrize(
    ("keys", "end"),
    [({"choices": CHOICES}, "<end>"), ({"choices_column": "own", "stop_strings": "\n"}, "\n"), ({}, "<end>")],
)
def test_the_automaton_loss_is_that_of_scoring_every_candidate_densely(keys, end, chat_model):
    task = task_of(config_for("choice", chat_model, ROWS, **keys))
    grads, report = step_of(task, model := task.initial_model(), 0)

    def dense(params):
        def log_mass(row, answers):
            return jax.nn.logsumexp(dense_totals(model.replace(params=params), row["prompt"], answers, end))

        accepted = [log_mass(row, np.ravel(row["answer"])) for row in ROWS]
        candidates = [log_mass(row, keys.get("choices", row["own"])) if keys else 0 for row in ROWS]
        return (sum(candidates) - sum(accepted)) / 2

    loss, wanted = jax.value_and_grad(dense)(model.params)
    assert report.metrics["loss"] == pytest.approx(float(loss), rel=1e-5)
    assert relative_error(grads.params, wanted) < 2e-5


def test_evaluation_picks_the_likeliest_and_each_distinct_token_runs_once(chat_model):
    task = task_of(config_for("choice", chat_model, ROWS, choices=CHOICES))
    model = task.initial_model()
    report = evaluation_of(task, model)
    shares = [jax.nn.softmax(dense_totals(model, row["prompt"], CHOICES)) for row in ROWS]
    assert [row["completion"] for row in report.rows] == [CHOICES[share.argmax()] for share in shares]
    np.testing.assert_allclose([row["probability"] for row in report.rows], np.max(shares, axis=1), rtol=1e-4)
    tokens, scored = map(np.vstack, zip(*(whole_rows(row["prompt"], CHOICES) for row in ROWS), strict=True))
    dense_tokens = np.where(scored, np.arange(24), 0).max(axis=1).sum()
    assert step_of(task, model, 0)[1].metrics["tokens_saved"] == 1 - distinct_prefixes(tokens, scored) / dense_tokens


@pytest.mark.parametrize(
    ("change", "keys", "message"),
    [
        (
            {"answer": "csah"},
            {"choices": CHOICES},
            "row 2: the accepted answer 'csah' is not a candidate. Did you mean",
        ),
        ({"answer": []}, {}, "row 2: answer is empty"),
        ({"answer": None}, {}, "row 2: answer must be a list of texts"),
        ({"own": []}, {"choices_column": "own"}, "row 2: own is empty"),
        ({"own": ["cash", "é", "ü"]}, {"choices_column": "own"}, "row 2: .* have the same tokens"),
        ({"own": ["cash", "a\nb"]}, {"choices_column": "own", "stop_strings": "\n"}, "row 2: .* holds the stop string"),
        ({}, {"choices": []}, "choices: .*at least 1"),
    ],
)
def test_a_bad_row_is_named(change, keys, message, chat_model):
    with pytest.raises(jp.InputError, match=message):
        task_of(config_for("choice", chat_model, [ROWS[0], ROWS[1] | change], **keys))


def test_grpo_samples_and_scores_within_the_candidates_under_one_distribution(chat_model):
    choices = ["a", "b", "ab", "ba"]
    drawn = []
    keys = {
        "choices": choices,
        "temperature": 3.0,
        "num_generations": 2000,
        "per_device_train_batch_size": 2000,
        "num_iterations": 2,
    }
    reward = [lambda completions, **_: drawn.extend(completions) or [len(text) for text in completions]]
    task = task_of(config_for("grpo", chat_model, ROWS[:1], reward_funcs=reward, **keys))
    step_of(task, model := task.initial_model(), 0)

    def log_shares(params):
        return jax.nn.log_softmax(
            dense_totals(model.replace(params=params), ROWS[0]["prompt"], choices, temperature=3.0)
        )

    wanted = 2000 * np.exp(log_shares(model.params))
    counts = np.array([drawn.count(text) for text in choices])
    assert counts.sum() == 2000
    assert ((counts - wanted) ** 2 / wanted).sum() < 21.1  # Exceeded once in 10,000 times.

    task = task_of(config_for("grpo", chat_model, ROWS[:1], reward_funcs=reward, **keys | {"num_generations": 4}))
    ids = task._questions[0].candidates.ids
    advantages = [1.0, -2.0, 0.5, 0.0]
    old = task._policy.score(task._scorer(model, **task._distribution), task._asked([0], 1), ids)[0].logprobs
    np.testing.assert_allclose(old.sum(axis=1), log_shares(model.params), atol=1e-5)
    grads, _ = step_of(task, model, 1, rollout=Rollout([0], ids, advantages, old).as_json())
    dense = jax.grad(lambda params: -jnp.array(advantages) @ log_shares(params) / sum(map(len, ids)))(model.params)
    assert relative_error(grads.params, dense) < 2e-5
