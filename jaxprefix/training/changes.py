"""Compare a resumed run's settings and inputs with those that its last step was trained under."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxprefix.checkpoints import checksum
from jaxprefix.errors import ChangedInputError, InputError
from jaxprefix.plugins import short_name
from jaxprefix.run_config import RunConfig
from jaxprefix.settings import flatten

__all__ = ["Change", "changes_since", "recorded_inputs", "refuse", "refuse_another_task", "refuse_structural"]

# Keys that say how far and where a run goes and what is watched or kept, and not what a step computes.
# The training file may move, since its rows are compared.
_FREE = {
    *("output_dir", "max_steps", "num_train_epochs", "save_steps", "save_total_limit", "token_budget"),
    *("activation_checkpointing", "kv_budget", "mesh.data", "mesh.fsdp", "mesh.tensor", "mesh.timeout"),
    *("eval_steps", "per_device_eval_batch_size", "logging_steps", "log_completions", "full_determinism"),
    *("data.train", "data.eval", "data.max_eval_rows", "data.origin", "reward_timeout"),
    *("mesh.expert", "report_to", "run_name", "environment_timeout", "environment_threads"),
}
# The keys that name a stored model, each with the key that pins it.
_REVISIONS = {"model.source": "model.revision", "teacher_model_name_or_path": "teacher_model_revision"}
_SOURCE = {*_REVISIONS, *_REVISIONS.values()}
# Keys that decide which weights the run has, or what its outputs stand for.
_STRUCTURAL = ("model.", "use_peft", "lora_", "use_rslora", "lexicon", "decode.ngram")
_CONTENTS = {
    "data.train": "the training rows",
    "model.source": "the weights",
    "teacher_model_name_or_path": "the teacher's weights",
}
# Fingerprints of what is made from an input, each with the key that it is reported under.
_DERIVED = {
    "recordings": ("data.train", "the recordings that {!r} lists have changed"),
    "rows": ("task", "the rows that {!r} makes of the examples have changed; if it draws them at random, seed it"),
}


class Change(NamedTuple):
    """A key's value, or the fingerprint of the input that it names, and how to say so."""

    key: str
    was: Any
    now: Any
    description: str
    is_content: bool = False


def recorded_inputs(saved: Mapping[str, Any]) -> dict[str, str]:
    """The fingerprints in a step's record. Format 1 has only those of the training rows, and of a reference."""
    if "inputs" in saved:
        return saved["inputs"]
    reference = saved["task"].get("reference")
    return {"data.train": saved["data"]} | ({"model.source": checksum(reference)} if reference else {})


def changes_since(
    saved: Mapping[str, Any], config: RunConfig, inputs: Mapping[str, str], *, with_source: bool = True
) -> list[Change]:
    """What differs from the step that recorded `saved`. An input that has only moved is the same input.

    Args:
        inputs: The present fingerprints, by key. An input that is gone has none, and counts as unchanged.
        with_source: False while the stored models that the config names have not been read yet.
    """
    was = flatten(_as_of_today(saved["config"], type(config)))
    now = flatten(config.model_dump(mode="json"))
    recorded = recorded_inputs(saved)
    free = _FREE | set(() if with_source else _SOURCE)
    if now.get("data.hold_out") and None in (was.get("data.eval"), now["data.eval"]):
        free.remove("data.eval")  # It decides whether the last rows are trained on.
    compared = recorded.keys() & inputs.keys()
    free |= {revision for source, revision in _REVISIONS.items() if source in compared}

    changes = []
    for key in was | now:
        is_same = was.get(key) == now.get(key)
        names_other_eval = key == "data.eval" and not is_same
        if key in compared and not names_other_eval:
            if recorded[key] != inputs[key]:
                description = f"{_CONTENTS.get(key, 'the contents')} have changed; it is now {now[key]!r}"
                changes.append(Change(key, recorded[key], inputs[key], description, is_content=True))
        elif not is_same and key not in free:
            changes.append(_of_value(key, was.get(key), now.get(key)))
    for name, (key, description) in _DERIVED.items():
        is_explained = name == "rows" and changes
        if name in compared and recorded[name] != inputs[name] and not is_explained:
            changes.append(Change(key, recorded[name], inputs[name], description.format(now[key]), is_content=True))
    return changes


def _as_of_today(saved: Mapping[str, Any], kind: type[RunConfig]) -> dict[str, Any]:
    """A saved config, in which each key that is newer than the checkpoint has its default."""
    try:
        return kind.parse(saved, {}).resolved(saved).model_dump(mode="json")
    except InputError:  # A user's own task has since lost a key, or gained one that has no default.
        return dict(saved)


def refuse_another_task(saved: Mapping[str, Any], config: RunConfig) -> None:
    """No resume can change the task, or go between AdamW and an optimizer of the user's own."""
    now = config.model_dump(mode="json", include={"task", "optimizer"})
    differs = {
        "task": short_name(saved["task"]) != short_name(now["task"]),
        "optimizer": (saved.get("optimizer") is None) != (now["optimizer"] is None),
    }
    changes = [_of_value(key, saved.get(key), now[key]) for key in differs if differs[key]]
    _refuse_for_good(changes, config.output_dir)


def _of_value(key: str, was: Any, now: Any) -> Change:
    return Change(key, was, now, f"was {was!r}, is now {now!r}")


def refuse(changes: list[Change], folder: str) -> None:
    if changes:
        kind = ChangedInputError if any(change.is_content for change in changes) else InputError
        raise kind(
            f"{folder} holds a run with other settings or inputs. Set another output_dir, resume with --allow-change "
            f"(in Python, allow_change=True), or undo:{_listed(changes)}"
        )


def refuse_structural(changes: list[Change], folder: str) -> None:
    structural = [change for change in changes if change.key.startswith(_STRUCTURAL) and change.key not in _SOURCE]
    _refuse_for_good(structural, folder)


def _refuse_for_good(structural: list[Change], folder: str) -> None:
    if structural:
        raise InputError(
            f"{folder} holds a run with other settings, which no resume can change. Set another output_dir, with "
            f"model.source={folder} to go on from these weights, or undo:{_listed(structural)}"
        )


def _listed(changes: list[Change]) -> str:
    return "".join(f"\n  {change.key}: {change.description}" for change in changes)
