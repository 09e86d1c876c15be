"""One program for several prompts, sampled from and then differentiated; and what a walk holds on the way."""

import jax
import numpy as np
import pytest

import jaxprefix as jp
from jaxprefix.programs import pad_rows, passes
from jaxprefix.sampling import pullback
from tests.marks import long
from tests.runs import TINY, evaluation_of, grpo_config, step_of, task_of
from tests.tiny import dense_gradient, dense_readout, normal, relative_error, tiny_looped, tiny_model

MODEL = tiny_model()
KEY = jax.random.key(0)
PROMPTS = [[1, 2, 3, 4, 5, 6], [1, 2, 3], [7], [1, 2, 3]]


@pytest.fixture
def tokens_run(monkeypatch):
    """The number of tokens in each forward pass."""
    forward = passes.forward
    runs = []
    monkeypatch.setattr(passes, "forward", lambda *args: runs.append(int(args[6].size.sum())) or forward(*args))
    return runs


@pytest.mark.parametrize("options", [{}, {"token_budget": 4}, {"activation_checkpointing": False}], ids=str)
def test_a_program_is_sampled_from_and_differentiated_with_no_second_prefill(options, tokens_run):
    program = jp.prefix_program(MODEL, PROMPTS, temperature=0.7, **options)
    drawn = jax.device_get(jp.generate(KEY, MODEL, program, max_new_tokens=3, num_generations=2))
    assert sum(tokens_run) == 7
    replay = program(MODEL, drawn.tokens, drawn.tokens >= 0)
    cotangent = normal(np.random.default_rng(0), (8, 3))
    grads = replay.backward(MODEL, cotangent)
    assert "token_budget" in options or sum(tokens_run) == replay.tokens_run

    rows, filled = pad_rows([[*PROMPTS[n // 2], *tokens] for n, tokens in enumerate(drawn.tokens)])
    scored = filled & (np.arange(rows.shape[1]) >= filled.sum(axis=1, keepdims=True) - 3)
    logprobs, entropy = (np.asarray(x)[scored].reshape(8, 3) for x in dense_readout(MODEL, rows, scored, 0.7))
    np.testing.assert_allclose(replay.logprobs, logprobs, atol=3e-5)
    np.testing.assert_allclose(drawn.entropy, entropy, atol=3e-5)
    whole = np.zeros(rows.shape, np.float32)
    whole[scored] = cotangent.ravel()
    assert relative_error(grads.params, dense_gradient(MODEL, rows, scored, whole, 0.0, 0.7)) < 2e-5


def test_sampling_from_a_stale_program_and_uneven_groups_are_refused():
    program = jp.prefix_program(MODEL, PROMPTS, temperature=0.7)
    with pytest.raises(jp.BindingError, match="an update or a restore"):
        jp.generate(KEY, MODEL.with_params(MODEL.params), program, max_new_tokens=3)
    with pytest.raises(jp.InputError, match="has 4 prompts, so it needs a multiple of that many rows, not 6"):
        program(MODEL, np.ones((6, 2), int), np.ones((6, 2), bool))


@pytest.mark.long
def test_a_program_of_all_depths_is_sampled_at_its_last_with_each_prompts_key():
    model = tiny_looped("huginn", depth=2)
    keys = jax.random.split(KEY, 2)
    prompts = np.array([[1, 2, 3]] * 2)
    program = jp.prefix_program(model, prompts, all_depths=True, latent=keys)
    drawn = jp.generate(KEY, model, program, max_new_tokens=3, num_generations=2)
    rows = np.hstack([prompts.repeat(2, axis=0), drawn.tokens])
    wanted = dense_readout(model, rows, rows >= 0, latent=keys[np.array([0, 0, 1, 1])], all_depths=True)
    np.testing.assert_allclose(drawn.entropy, wanted[1][-1, :, 3:], atol=5e-5)
    np.testing.assert_allclose(
        program(model, drawn.tokens, np.ones((4, 3), bool)).logprobs, wanted[0][..., 3:], atol=5e-5
    )


@pytest.mark.parametrize("judged", [4, 1])
def test_a_step_runs_each_token_once_and_pulls_back_only_groups_with_an_advantage(
    judged, tmp_path, tokens_run, monkeypatch
):
    def reward(prompts, **_):
        return [row % 2 * (prompt[0] in "abcd"[:judged]) for row, prompt in enumerate(prompts)]

    pieces = []
    pull = pullback.pull_piece
    monkeypatch.setattr(pullback, "pull_piece", lambda *args: pieces.append(args[5]) or pull(*args))
    rows = [{"prompt": letter * 6} for letter in "abcd"]
    task = task_of(grpo_config(tmp_path, reward_funcs=[reward], data={"train": rows}, per_device_train_batch_size=16))
    step_of(task, task.initial_model(), 0)
    assert tokens_run == []
    assert all(piece.slots is not None for piece in pieces)
    assert judged * 6 < sum(piece.batch.size.sum() for piece in pieces) <= judged * (6 + 4 * 3)


def test_a_reference_and_an_evaluation_run_the_common_prefix_once(tokens_run):
    rows = [{"prompt": "x" * 40 + letter, "chosen": "a", "rejected": "b"} for letter in "cdef"]
    config = {"task": "dpo", "model": TINY, "data": {"train": rows, "eval": rows}, "output_dir": "", "token_budget": 64}
    task = task_of(config | {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 2})
    model = task.initial_model()
    losses = [step_of(task, model, step)[1].metrics["loss"] for step in range(2)]
    assert tokens_run == [40, 3, 43, 3, 43]
    tokens_run.clear()
    losses.append(evaluation_of(task, model).metrics["eval/loss"])
    assert tokens_run == [6, 40, 6, 6, 6]
    assert losses == pytest.approx([np.log(2)] * 3, abs=1e-5)


def test_ten_times_the_leaves_hold_no_more_arrays(monkeypatch):
    backward = passes.backward
    held = []

    def measured(*arguments):
        held.append(sum(x.nbytes for x in jax.live_arrays() if x.ndim > 2))
        return backward(*arguments)

    def peak(leaves):
        tokens = np.hstack(
            [np.ones((leaves, 40), int), np.c_[np.divmod(np.arange(leaves), 7)], np.ones((leaves, 9), int)]
        )
        scored = tokens * 0 + np.arange(51) >= 40
        before = sum(x.nbytes for x in jax.live_arrays() if x.ndim > 2)
        held.clear()
        jp.score(MODEL, tokens, scored, token_budget=32).backward(MODEL, np.ones(tokens.shape))
        return max(held) - before

    monkeypatch.setattr(passes, "backward", measured)
    assert 0 < peak(140) <= 1.2 * peak(14)


def test_continuations_are_sorted_by_prompt_whatever_their_first_tokens():
    random = np.random.default_rng(0)
    prompts = np.hstack([np.arange(4)[:, None], random.integers(0, 23, (4, 5))])
    rows = random.integers(0, 23, (4 * 5, 3))
    replay = jp.prefix_program(MODEL, prompts)(MODEL, rows, np.ones(rows.shape, bool))
    _, node = replay._work.program._tree.nodes
    (anchors,) = np.asarray(node.batch.anchors)[:, : node.batch.size[0]]
    assert np.count_nonzero(np.diff(anchors)) == 3


def test_the_last_layer_is_finished_only_where_it_is_read():
    prompt = np.arange(600) % 23
    (node,) = jp.prefix_program(MODEL, prompt, activation_checkpointing=True)._tree.nodes
    assert (np.abs(node.boundary.states[0, :600]).sum(axis=1) > 0).tolist() == [False] * 512 + [True] * 88


def test_traced_prompts_keep_their_own_lengths():
    def scored(model, *prompts):
        return jp.prefix_program(model, prompts)(model, np.array([[1, 2], [3, 4]]), np.ones((2, 2), bool)).logprobs

    prompts = np.array([5, 6]), np.array([5, 7, 8, 9, 1])
    np.testing.assert_allclose(jax.jit(scored)(MODEL, *prompts), scored(MODEL, *prompts), atol=3e-5)


def test_under_jit_a_stale_program_gives_empty_completions():
    program = jp.prefix_program(MODEL, [1, 2, 3])
    draw = jax.jit(lambda model: [jp.generate(KEY, model, p, max_new_tokens=1) for p in (program, [[1, 2, 3]])])
    kept, anew = draw(MODEL)
    stale, _ = draw(MODEL.with_params(MODEL.params))
    assert (kept.tokens, kept.lengths, stale.lengths, np.isnan(stale.entropy)) == (anew.tokens, 1, 0, True)
    with pytest.raises(jp.UnsupportedError, match=r"argument of jax\.jit"):
        jax.jit(lambda program: jp.generate(KEY, MODEL, program, max_new_tokens=1))(program)


@pytest.mark.long
def test_a_step_of_many_prompts_has_the_same_gradient_in_many_pieces(tmp_path):
    def gradient(budget):
        keys = {"data": {"train": [{"prompt": letter * 20} for letter in "abcdefgh"]}, "token_budget": budget}
        task = task_of(
            grpo_config(tmp_path, reward_funcs=[lambda prompts, **_: range(32)], per_device_train_batch_size=32, **keys)
        )
        return step_of(task, task.initial_model(), 0)[0].params

    assert relative_error(gradient(32), gradient(256)) < 2e-5


@pytest.mark.parametrize("choices", [{}, long({"choices": ["1", "12", "21"]})], ids=["free", "within choices"])
def test_rollouts_below_a_kept_prefix_are_those_of_whole_prompts(choices, tmp_path):
    rows = [{"prompt": "1 2 " * 10 + ending} for ending in ("", "1", "21", "222")]
    config = grpo_config(tmp_path, data={"train": rows, "eval": rows}, beta=0.1, temperature=0.7, **choices)
    apart, together = (task_of(config | {"per_device_eval_batch_size": size}) for size in (2, 4))
    model = apart.initial_model()
    assert len(apart._batches.common_prefix) == 40
    assert step_of(apart, model, 0)[1].metrics["kl"] == pytest.approx(0, abs=1e-9)
    assert evaluation_of(apart, model).rows == evaluation_of(together, model).rows
