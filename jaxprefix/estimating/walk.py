"""Walk a run's heaviest steps and an evaluation in a rehearsal."""

from typing import NamedTuple

from jaxprefix.estimating.cards import Card
from jaxprefix.estimating.counts import Counts
from jaxprefix.estimating.rehearsal import Peak, Rehearsal
from jaxprefix.run_config import RunConfig
from jaxprefix.training.devices import mesh_shape
from jaxprefix.training.optimizer import initial_state
from jaxprefix.training.step import Stepper

__all__ = ["Walk", "walk"]

_EVAL_ROWS = 256  # Or two batches, if that is more. Further rows would only repeat their programs.


class Walk(NamedTuple):
    """`counts` are those of the training steps alone."""

    peak: Peak
    peak_is_in_evaluation: bool
    counts: Counts


def walk(config: RunConfig, card: Card, devices: int) -> Walk:
    counts = Counts()
    rehearsal = Rehearsal(card, mesh_shape(config.mesh, devices), observers=[counts.observe])
    with rehearsal.running():
        config = _with_a_short_evaluation(config.resolved(None).at_its_heaviest())
        task = config.code("task")(config, None)
        model = task.initial_model()
        stepper = Stepper(config, task)
        opt_state = initial_state(stepper.optimizer, model.params)
        state = task.initial_state()
        for step in task.heaviest_steps():
            grads, state, report = stepper.gradients(model, state, step)
            model, opt_state, _ = stepper.update(model, opt_state, grads, report)
            del grads
        in_training = rehearsal.peak
        rehearsal.observers.clear()
        task.evaluate(model, state, task.max_steps, lambda *_: None)
    return Walk(rehearsal.peak, rehearsal.peak is not in_training, counts)


def _with_a_short_evaluation(config: RunConfig) -> RunConfig:
    data = dict(config)["data"]
    rows = max(_EVAL_ROWS, 2 * dict(config).get("per_device_eval_batch_size", 1))
    shortened = data.model_copy(update={"max_eval_rows": min(data.max_eval_rows or rows, rows)})
    return config.model_copy(update={"data": shortened})
