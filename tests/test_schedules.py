"""Learning-rate schedules against transformers' schedulers, at every step."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxprefix as jp
from jaxprefix.schedules import ScheduleConfig, in_steps

PEAK = 1e-3
MAX_STEPS = 24
CASES = [
    ("linear", {}),
    ("cosine", {}),
    ("cosine", {"num_cycles": 1.5}),
    ("constant", {}),
    ("constant_with_warmup", {}),
    ("cosine_with_restarts", {}),
    ("cosine_with_restarts", {"num_cycles": 3}),
    ("polynomial", {}),
    ("polynomial", {"lr_end": 1e-4, "power": 2.5}),
    ("inverse_sqrt", {}),
    ("inverse_sqrt", {"timescale": 3}),
    ("cosine_with_min_lr", {"min_lr": 1e-4}),
    ("cosine_with_min_lr", {"min_lr_rate": 0.3, "num_cycles": 2}),
    ("cosine_warmup_with_min_lr", {"min_lr": 1e-4}),
    ("cosine_warmup_with_min_lr", {"min_lr_rate": 0.2, "warmup_lr_rate": 0.1, "num_cycles": 1}),
    ("warmup_stable_decay", {"num_decay_steps": 8}),
    ("warmup_stable_decay", {"num_decay_steps": 0}),
    ("warmup_stable_decay", {"num_decay_steps": 22, "warmup_type": "1-sqrt", "decay_type": "linear"}),
    ("warmup_stable_decay", {"num_decay_steps": 7, "warmup_type": "cosine", "min_lr_ratio": 0.1, "num_cycles": 1}),
    ("warmup_stable_decay", {"num_decay_steps": 5, "num_stable_steps": 4, "decay_type": "1-sqrt", "min_lr_ratio": 0.2}),
]


def configured(kind, options=None, **keys):
    values = {"learning_rate": PEAK, "lr_scheduler_type": kind, "lr_scheduler_kwargs": options, **keys}
    return ScheduleConfig.parse(values, {})


@pytest.mark.filterwarnings("ignore:Both num_training_steps")
@pytest.mark.parametrize(("kind", "options"), CASES, ids=str)
def test_a_schedule_equals_that_of_transformers_at_every_step(kind, options):
    torch = pytest.importorskip("torch")
    from transformers.optimization import get_scheduler

    as_in_yaml = {name: str(value) for name, value in options.items()}
    for warmup in (0, 1, 0.25):
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=PEAK)
        scheduler = get_scheduler(kind, optimizer, in_steps(warmup, MAX_STEPS), MAX_STEPS, options)
        wanted = [PEAK * scheduler.lr_lambdas[0](step) for step in range(MAX_STEPS + 1)]
        schedule = configured(kind, as_in_yaml, warmup_steps=warmup).schedule(MAX_STEPS)
        with jax.numpy_dtype_promotion("standard"):
            got = jax.vmap(schedule)(jnp.arange(MAX_STEPS + 1))
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-6 * PEAK)


def test_every_schedule_of_transformers_is_compared_or_refused_by_name():
    from transformers.trainer_utils import SchedulerType

    for kind in {each.value for each in SchedulerType} - {kind for kind, _ in CASES}:
        with pytest.raises(jp.InputError, match=f"{kind} follows a metric"):
            configured(kind)


def test_options_mean_the_same_as_text_and_as_json():
    for options in ({"min_lr": "1e-4"}, '{"min_lr": 1e-4, "min_lr_rate": null}'):
        assert configured("cosine_with_min_lr", options).lr_scheduler_kwargs == {"min_lr": 1e-4}


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("linear", {"min_lr": 0}, "linear does not take min_lr. It takes no options"),
        ("cosine_with_min_lr", {"min_lr_ratio": 0.1}, "does not take min_lr_ratio.*Did you mean 'min_lr_rate'"),
        ("cosine_with_min_lr", {"min_lr": "low"}, "lr_scheduler_kwargs: min_lr: .* got 'low'"),
        ("cosine_with_min_lr", "min_lr=1", "expected a mapping, or JSON"),
        ("cosine_with_min_lr", {}, "needs min_lr"),
        ("cosine_warmup_with_min_lr", {"min_lr": 0, "min_lr_rate": 0}, "Remove one"),
        ("warmup_stable_decay", {}, "needs num_decay_steps"),
        ("warmup_stable_decay", {"num_decay_steps": 2, "decay_type": "step"}, "decay_type"),
        ("polynomial", {"lr_end": 1}, "must be below learning_rate"),
    ],
)
def test_a_faulty_option_is_named(kind, options, message):
    with pytest.raises(jp.InputError, match=message):
        configured(kind, options).schedule(MAX_STEPS)
