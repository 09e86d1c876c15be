import itertools

import jax
import numpy as np
import pytest

from jaxprefix.objectives import PolicyLoss, group_advantages

NAN = np.nan


@pytest.mark.parametrize("scale", ["group", "batch", "none"])
@pytest.mark.parametrize(("reward", "size"), [(0.1, 7), (0.35, 8), (1e9 / 3, 3)])
def test_equal_rewards_have_exactly_no_advantage(reward, size, scale):
    assert not group_advantages(np.full((2, size), reward), scale).any()


def test_advantages_use_the_sample_deviation_of_the_group_or_batch():
    rewards = np.array([[1.0, 0, 0, 3], [5, 2, 2, 2]])
    centred = rewards - rewards.mean(axis=1, keepdims=True)
    by_group = centred / (rewards.std(axis=1, ddof=1, keepdims=True) + 1e-4)
    np.testing.assert_allclose(group_advantages(rewards, "group"), by_group, rtol=1e-6)
    np.testing.assert_allclose(group_advantages(rewards, "batch"), centred / (rewards.std(ddof=1) + 1e-4), rtol=1e-6)


def test_an_unscored_completion_neither_moves_the_baseline_nor_earns_an_advantage():
    assert group_advantages(np.array([[-1, -3, NAN]]), "none").tolist() == [[1, -1, 0]]
    advantages = group_advantages(np.array([[1, 0, NAN, 1], [1, NAN, NAN, NAN], [NAN] * 4]), "group")
    np.testing.assert_allclose(advantages, [[0.5773, -1.1545, 0, 0.5773], [0] * 4, [0] * 4], atol=1e-4)


def on_policy(loss_type, lengths, advantages, width):
    mask = np.arange(width) < np.array(lengths)[:, None]
    zeros = np.zeros((len(lengths), width), np.float32)
    padded_with_nan = np.where(mask, zeros, NAN)
    differentiate = jax.value_and_grad(PolicyLoss(loss_type), has_aux=True)
    (loss, _), gradient = differentiate(padded_with_nan, zeros, None, np.float32(advantages), mask)
    return float(loss), np.asarray(gradient)


def test_masked_completions_leave_the_denominator():
    assert on_policy("dapo", [2, 0], [-1, -1], 8)[0] == 1


def test_tokens_are_averaged_over_the_whole_step():
    assert on_policy("dapo", [10, 100], [-1, -2], 100)[0] == pytest.approx(210 / 110)


@pytest.mark.parametrize("loss_type", ["grpo", "dapo", "dr_grpo"])
def test_empty_completions_add_nothing_and_make_no_nan(loss_type):
    _, gradient = on_policy(loss_type, [3, 0], [1, 5], 4)
    assert (gradient != 0).tolist() == [[True, True, True, False], [False] * 4]
    loss, gradient = on_policy(loss_type, [0, 0], [1, 5], 4)
    assert loss == 0
    assert not gradient.any()


def token_by_token(settings, new, old, reference, advantages, lengths):
    total = 0.0
    for row, length in enumerate(lengths):
        for t in range(length):
            ratio = token_ratio = np.exp(new[row, t] - old[row, t])
            if settings.importance_sampling_level == "sequence":
                ratio = np.exp(np.mean(new[row, :length] - old[row, :length]))
            clipped = min(max(ratio, 1 - settings.epsilon), 1 + settings.epsilon_high)
            gap = reference[row, t] - new[row, t]
            kl = (np.exp(gap) - gap - 1) * (token_ratio if settings.use_bias_correction_kl else 1)
            divisor = {"grpo": length * len(lengths), "dapo": sum(lengths), "dr_grpo": new.size}[settings.loss_type]
            total += (settings.beta * kl - min(ratio * advantages[row], clipped * advantages[row])) / divisor
    return total


@pytest.mark.parametrize(
    ("loss_type", "level", "corrected"),
    list(itertools.product(["grpo", "dapo", "dr_grpo"], ["token", "sequence"], [True, False])),
)
def test_loss_and_gradient_match_the_formula_token_by_token(loss_type, level, corrected):
    random = np.random.default_rng(0)
    settings = PolicyLoss(loss_type, 0.1, 0.28, 0.3, level, corrected)
    new, old, reference, direction = 0.4 * random.normal(size=(4, 8, 5))
    advantages = random.normal(size=8)
    lengths = [5, 0, 1, 3, 2, 5, 4, 1]
    arrays = (x.astype(np.float32) for x in (new, old, reference, advantages))
    (loss, metrics), gradient = jax.value_and_grad(settings, has_aux=True)(*arrays, np.arange(5) < np.c_[lengths])
    below, at, above = (
        token_by_token(settings, new + h * direction, old, reference, advantages, lengths) for h in (-1e-6, 0, 1e-6)
    )
    assert float(loss) == pytest.approx(at, abs=1e-6)
    assert (np.asarray(gradient) * direction).sum() == pytest.approx((above - below) / 2e-6, abs=1e-6)
    assert 0 < metrics["clip_ratio/region_mean"] < 1


def test_each_token_may_have_its_own_advantage_and_weight():
    zeros = np.zeros((2, 2), np.float32)
    mask = np.array([[True, True], [True, False]])
    advantages = np.float32([[1, -2], [3, 9]])
    weights = np.float32([[0.25, 0.125], [0.125, 9]])
    gradient, _ = jax.grad(PolicyLoss(), has_aux=True)(zeros, zeros, None, advantages, mask, weights)
    np.testing.assert_allclose(gradient, [[-0.5, 0.5], [-0.75, 0]])
