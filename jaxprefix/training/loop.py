"""The one training loop."""

import contextlib
import logging
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from jaxprefix.binding import Model
from jaxprefix.checkpoints import RunFolder, Saver, amendments
from jaxprefix.checkpoints.ownership import check_unused_or_a_run
from jaxprefix.errors import InputError, JaxprefixError, RewardError, explaining_out_of_memory
from jaxprefix.interrupts import Overdue, interruptible
from jaxprefix.run_config import RunConfig
from jaxprefix.schedules import in_steps
from jaxprefix.sharding import any_process
from jaxprefix.tasks import Report
from jaxprefix.text import user_path
from jaxprefix.training import recovery
from jaxprefix.training.config import load_config
from jaxprefix.training.devices import make_deterministic, on_mesh
from jaxprefix.training.health import Health
from jaxprefix.training.logs import Logs
from jaxprefix.training.opening import Opened, open_run, write_settings
from jaxprefix.training.optimizer import initial_state
from jaxprefix.training.reporter import Reporter
from jaxprefix.training.step import Stepper

__all__ = ["train"]

logger = logging.getLogger(__name__)

Callback = Callable[[int, dict[str, float]], object]


def train(
    config: str | Path | Mapping[str, Any],
    *overrides: str,
    callbacks: Sequence[Callback] = (),
    allow_change: bool = False,
    **keys: Any,
) -> Model:
    """Train, or resume the run in `output_dir`, and return the model.

    Args:
        config: A YAML file, the name of a bundled config, or a mapping of the same keys.
        overrides: Changes of the form `key=value`, as on the command line.
        callbacks: Each is called as `callback(step, metrics)` after every step, with that step's line of
            `metrics.jsonl`. If one returns True, the run saves and stops.
        allow_change: Resume even though a key or an input has changed. The run records what did.
        keys: Further changes as Python values. `task` takes a subclass of `Task`, `optimizer` an optax optimizer, and
            `reward_funcs` a list of functions.

    Example:
        >>> config = {"task": "sft", "model": {"family": "llama"}, "data": {"train": [{"text": "2+2=4"}]}}
        >>> def stop_at_two(step, metrics):
        ...     print(step, metrics["loss"] > 0)
        ...     return step == 2
        >>> model = jp.train(config, output_dir="run", optimizer=optax.sgd(0.1), callbacks=[stop_at_two])
        1 True
        2 True
    """
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise InputError(f"callbacks must be a list of functions of (step, metrics), got {callbacks!r:.80}.")
    settings = load_config(config, overrides, **keys)
    run = RunFolder(user_path(settings.output_dir))
    check_unused_or_a_run(run.path)
    if settings.full_determinism:
        make_deterministic()
    with explaining_out_of_memory(_ways_to_fit(settings)), on_mesh(settings.mesh), _own_folder(run) as own:
        opened = open_run(settings, run, own, allow_change)
        if opened.step is not None:
            if opened.step >= opened.task.max_steps and not run.awaits_evaluation(opened.step):
                logger.info("%s has already reached step %d. Raise max_steps to go on.", run.path, opened.step)
                if own is run:  # No step has taken up a change that was allowed.
                    amendments.reinstate_model_files(run, opened.step)
                return opened.model
            logger.info("Resuming %s from step %d.", run.path, opened.step)
        write_settings(opened, own)
        with recovery.deferring_signals() as interrupted, _Loop(opened, run, own, callbacks) as loop:
            loop.run(interrupted)
    return opened.model


class _Loop(contextlib.ExitStack):
    """Takes a run from where it was opened to its end. Whatever stops it, the last finished step is saved."""

    def __init__(self, opened: Opened, run: RunFolder, own: RunFolder, callbacks: Sequence[Callback]) -> None:
        super().__init__()
        self._opened = opened
        self._run = run
        self._own = own
        self._stepper = Stepper(opened.config, opened.task)
        self._step = opened.step or 0
        self._saved_step = opened.step
        self._callbacks = callbacks
        self._has_callbacks = any_process(bool(callbacks))  # Only the first process may have any.
        self._has_failed_everywhere = False

    def run(self, interrupted: Callable[[], bool]) -> None:
        self._start()
        try:
            if self._is_evaluation_due:
                self._evaluate()
            while not interrupted() and self._step < self._opened.task.max_steps:
                self._take_step()
                if self._call_back():
                    logger.info("A callback stopped the run after step %d.", self._step)
                    break
        except Overdue:
            logger.warning("The work after step %d was abandoned.", self._step)
        except Exception as error:
            self._save_after(error)
            raise
        self._save()
        self._reporter.wait()
        self._health.check()
        self.close()
        logger.info("Saved step %d in %s.", self._step, self._run.path)

    def _start(self) -> None:
        opened = self._opened
        optimizer = self._stepper.optimizer
        if opened.step is None:
            saved = {}
            self._opt_state = initial_state(optimizer, opened.model.params)
        else:
            saved = self._run.record(opened.step)["trainer"]
            shapes = jax.eval_shape(optimizer.init, opened.model.params)
            self._opt_state = self._run.read_like(opened.step, "optimizer", shapes)
        self._is_evaluation_due = opened.step is None or self._run.awaits_evaluation(opened.step)
        is_unchanged = opened.changes == saved.get("changes")
        self._health = Health(opened.task.max_steps, saved["skipped"] if is_unchanged else 0)
        Logs.rewind(self._own.path, self._step, keep_its_metrics=not self._is_evaluation_due)
        steps = range(self._step, opened.task.max_steps)
        reporter = Reporter(opened.config, self._own.path, steps, saved.get("metrics", {}), self._health)
        self._reporter = self.enter_context(reporter)
        self._saver = self.enter_context(
            Saver(self._run, opened.config.save_total_limit, opened.model, self._opt_state)
        )

    def _take_step(self) -> None:
        opened = self._opened
        config = opened.config
        started = time.perf_counter()
        with _abandonable():
            grads, state, report = self._stepper.gradients(opened.model, opened.state, self._step)
        self._reporter.wait()
        self._health.check()
        opened.model, self._opt_state, report = self._stepper.update(opened.model, self._opt_state, grads, report)
        del grads
        self._step += 1
        opened.state = state
        self._reporter.update(self._step, started, report)

        is_last = self._step == opened.task.max_steps
        self._is_evaluation_due = is_last or self._is_at(config.eval_steps)
        if not self._is_evaluation_due:
            self._reporter.finish(self._step, Report({}, []))
        if is_last or self._is_at(config.save_steps):
            self._save()
        if self._is_evaluation_due:
            self._evaluate()

    def _is_at(self, interval: float | None) -> bool:
        return interval is not None and self._step % in_steps(interval, self._opened.task.max_steps) == 0

    def _call_back(self) -> bool:
        """Whether a callback asks to stop. If one raises in any process, all of them raise, and so can save."""
        if not self._has_callbacks:
            return False
        metrics = self._reporter.wait()
        try:
            with _abandonable():
                answers = [callback(self._step, {"step": self._step, **metrics}) for callback in self._callbacks]
        except Exception:
            self._has_failed_everywhere = any_process(True)
            raise
        self._has_failed_everywhere = any_process(False)
        if self._has_failed_everywhere:
            raise JaxprefixError("A callback failed in another process, whose log has the cause.")
        return any_process(any(map(_is_true, answers)))

    def _evaluate(self) -> None:
        opened = self._opened
        with _abandonable():
            evaluation = opened.task.evaluate(opened.model, opened.state, self._step, self._reporter.evaluating)
        self._reporter.finish(self._step, evaluation)
        self._is_evaluation_due = False
        if self._saved_step == self._step:
            self._saver.add_evaluation(self._step, self._reporter.wait())

    def _save(self) -> None:
        if self._saved_step == self._step:
            return
        opened = self._opened
        self._saved_step = self._step
        self._saver.save(
            self._step,
            opened.model,
            self._opt_state,
            metrics=dict(self._reporter.wait()),
            config=opened.config.model_dump(mode="json") | {"output_dir": "."},
            inputs=opened.inputs,
            changes=opened.changes,
            task=opened.state,
            skipped=self._health.skipped,
            awaits_evaluation=self._is_evaluation_due,
        )

    def _save_after(self, error: Exception) -> None:
        """Several processes can save only together, so only after an error that is raised in all of them."""
        is_everywhere = jax.process_count() == 1 or isinstance(error, RewardError) or self._has_failed_everywhere
        was_donated = any(x.is_deleted() for x in jax.tree.leaves(self._opened.model.params))
        if not self._step or self._saved_step == self._step or was_donated or not is_everywhere:
            return
        try:
            self._save()
            self.close()
        except (JaxprefixError, OSError, RuntimeError) as failure:
            logger.warning("Step %d could not be saved after the error below: %s", self._step, failure)
        else:
            logger.warning("Saved step %d in %s. Run the same command to go on from it.", self._step, self._run.path)


def _is_true(answer: Any) -> bool:
    """Only a boolean stops a run, since a callback may well end in a call that returns something else."""
    is_boolean = isinstance(answer, bool) or getattr(answer, "dtype", None) == "bool"
    return is_boolean and bool(answer)


def _abandonable() -> contextlib.AbstractContextManager:
    """One of several processes cannot leave a step at any moment, since the others would wait for it."""
    return interruptible() if jax.process_count() == 1 else contextlib.nullcontext()


def _ways_to_fit(config: RunConfig) -> str:
    return (
        f"Lower {' or '.join(config.memory_keys())}, and run again. "
        "`jaxprefix estimate` says what holds the memory, and which settings would fit."
    )


@contextlib.contextmanager
def _own_folder(run: RunFolder) -> Iterator[RunFolder]:
    """Where this process writes all but checkpoints. The others' files repeat the first's, and are thrown away."""
    if jax.process_index() == 0:
        with recovery.locked(run):
            yield run
    else:
        with tempfile.TemporaryDirectory() as folder:
            yield RunFolder(Path(folder))
