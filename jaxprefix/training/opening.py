"""Begin a run in its folder, or take up its latest intact step."""

import dataclasses
import json
import logging
import shutil
from typing import Any

import jax

from jaxprefix.binding import Model
from jaxprefix.checkpoints import RunFolder, amendments
from jaxprefix.errors import ChangedInputError, InputError
from jaxprefix.run_config import RunConfig
from jaxprefix.sharding import any_process
from jaxprefix.tasks import State, Trainable
from jaxprefix.tasks.language import LanguageTask
from jaxprefix.text import reading_once, user_path
from jaxprefix.training import recovery
from jaxprefix.training.changes import (
    Change,
    changes_since,
    recorded_inputs,
    refuse,
    refuse_another_task,
    refuse_structural,
)
from jaxprefix.training.step import as_saved

__all__ = ["Opened", "open_run", "write_settings"]

logger = logging.getLogger(__name__)


@dataclasses.dataclass
class Opened:
    """A run that is ready for its next step.

    Attributes:
        step: The last step that is saved; None in a new run.
        inputs: The fingerprint of each input, by its key.
        changes: All that `allow_change` has let through, in this run's life.
    """

    config: RunConfig
    task: Trainable
    model: Model
    state: State
    step: int | None
    inputs: dict[str, str]
    changes: list[dict[str, Any]]


def open_run(config: RunConfig, run: RunFolder, own: RunFolder, allow_change: bool) -> Opened:
    """`own` is where this process writes all but checkpoints. Nothing is written until every check has passed."""
    step = recovery.latest_intact_step(run)
    with reading_once():
        if step is None:
            return _begin(config.resolved(None), own)
        return _resume(config, run, own, step, allow_change)


def write_settings(opened: Opened, own: RunFolder) -> None:
    recovery.write_config(own, opened.config.model_dump(mode="json"))
    file = own.path / "changes.jsonl"
    if opened.changes or file.exists():
        file.write_text("".join(json.dumps(change) + "\n" for change in opened.changes), encoding="utf-8")


def _begin(config: RunConfig, own: RunFolder) -> Opened:
    source = dict(config)["model"].source
    if source and user_path(source).resolve().is_relative_to(own.model_files.resolve()):
        raise InputError(f"model.source lies in {own.model_files}, which this run would replace. Move it elsewhere.")
    task = config.code("task")(config, None)
    if isinstance(task, LanguageTask):
        for line in task.data_counts(with_causes=False):  # The causes have been logged as warnings.
            logger.info("%s", line)
    model = task.initial_model()
    own.claim()
    if own.model_files.exists():  # An earlier try, which saved no step, may have had another tokenizer.
        shutil.rmtree(own.model_files)
    task.save_model_files(own, model)
    inputs = _known(config.fingerprints()) | task.fingerprints
    return Opened(config, task, model, as_saved(task.initial_state()), None, inputs, [])


def _resume(config: RunConfig, run: RunFolder, own: RunFolder, step: int, allow_change: bool) -> Opened:
    saved = run.record(step)["trainer"]
    refuse_another_task(saved["config"], config)
    config = config.resolved(saved["config"])
    inputs = _known(config.fingerprints())

    def checked(changes: list[Change]) -> list[Change]:
        refuse_structural(changes, config.output_dir)
        if not allow_change:
            refuse(changes, config.output_dir)
        return changes

    changes = checked(changes_since(saved, config, inputs, with_source=False))
    edited = run.changed_files(step)
    if edited:
        raise ChangedInputError(f"{edited[0]} is not the file that step {step} was trained with. Put that one back.")
    try:
        _amend(config, run, step, {change.key for change in changes})
        task = config.code("task")(config, run.model_files)
        model, state = task.restore(saved["task"], run.read_model(step, config.place_frozen))
        inputs |= task.fingerprints
        changes = checked(changes_since(saved, config, inputs))
    except BaseException:
        if jax.process_index() == 0:
            amendments.reinstate_model_files(run, step)
        raise

    for change in changes:
        logger.warning("From step %d on, %s: %s.", step + 1, change.key, change.description)
        state = task.without_unfinished_work(state)
    own.claim()
    aside = recovery.set_aside(own, step)
    if aside:
        logger.warning("The corrupt steps are now in %s.", aside.path)
    changed = {change.key for change in changes}
    unchanged = {key: value for key, value in recorded_inputs(saved).items() if key not in changed}
    noted = [{"step": step + 1, "key": change.key, "was": change.was, "now": change.now} for change in changes]
    all_changes = [*saved.get("changes", ()), *noted]
    return Opened(config, task, model, as_saved(state), step, unchanged | inputs, all_changes)


def _amend(config: RunConfig, run: RunFolder, step: int, changed: set[str]) -> None:
    """Bring the run's own copy of a template or a grammar up to date."""
    if jax.process_index() == 0:
        amendments.reinstate_model_files(run, step)
        if any(key.startswith(("chat_template_path", "eos_token", "decode.")) for key in changed):
            amendments.keep_model_files(run)
            config.code("task").amend_model_files(config, run.model_files)
    any_process(False)  # The other processes wait for the files.


def _known(fingerprints: dict[str, str | None]) -> dict[str, str]:
    return {key: value for key, value in fingerprints.items() if value}
