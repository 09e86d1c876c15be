"""Translate a config of TRL's into one that `train` takes."""

import dataclasses
import enum
import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pydantic

from jaxprefix.errors import InputError, UnsupportedError
from jaxprefix.settings import merge, read_yaml, suggest
from jaxprefix.tasks import TASKS
from jaxprefix.text import user_path
from jaxprefix.training.trl_keys import IRRELEVANT, IRRELEVANT_IN_LOADING, IRRELEVANT_IN_PEFT, NEUTRAL

__all__ = ["from_trl"]

logger = logging.getLogger(__name__)

_TASK_OF_CLASS = {
    "SFTConfig": "sft",
    "DPOConfig": "dpo",
    "GRPOConfig": "grpo",
    "RLOOConfig": "rloo",
    "DistillationConfig": "distill",
}
# The values at which a run behaves as TRL's does by default, for the keys whose own default differs.
_TRL_DEFAULTS = {
    "output_dir": "trainer_output",
    "per_device_eval_batch_size": 8,
    "assistant_only_loss": False,
    "batches_span_epochs": False,
    "group_by_prefix": False,
}
# For these keys, TRL's None means what jaxprefix's default does.
_UNSET_AT_NONE = (
    "chat_template_kwargs",
    "completion_only_loss",
    "lr_scheduler_kwargs",
    "output_dir",
    "teacher_model_name_or_path",
    "top_k",
)
_LORA_KEY_OF_FIELD = {
    "r": "lora_r",
    "lora_alpha": "lora_alpha",
    "lora_dropout": "lora_dropout",
    "target_modules": "lora_target_modules",
    "task_type": "lora_task_type",
    "use_rslora": "use_rslora",
}
_COMMAND_LINE_REWARDS = ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")
_DATA_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet")
_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False, "": None}
_NEVER = 10**9  # An interval in steps that no run reaches.


def from_trl(config: Any, *, task: str | None = None, peft_config: Any = None, **more: Any) -> dict[str, Any]:
    """Translate a TRL config into a mapping that `train` takes.

    Keys that both libraries have are kept, and TRL's default is written out wherever jaxprefix has another. Keys that
    cannot change the result are dropped. Neither TRL nor torch is imported.

    Args:
        config: An `SFTConfig`, `DPOConfig`, `GRPOConfig`, `RLOOConfig` or `DistillationConfig`. It may also be a YAML
            file for TRL's command line, or a mapping of the same keys.
        task: `sft`, `dpo`, `grpo`, `rloo` or `distill`. It is needed only with a file or a mapping.
        peft_config: A `LoraConfig` of PEFT's.
        more: Further keys, which win over those in `config`. They may be keys of jaxprefix or of TRL, or the trainer's
            arguments `model` (a hub id or a folder), `train_dataset`, `eval_dataset`, `reward_funcs`, `tools` and
            `environment_factory`.

    Raises:
        UnsupportedError: If any key is unknown, or asks for something that is not implemented. All are named at once.

    Example:
        >>> trl_config = {"model_name_or_path": "Qwen/Qwen3-0.6B", "learning_rate": 1e-5, "dataloader_num_workers": 4}
        >>> config = jp.from_trl(trl_config, task="sft", train_dataset="chats.jsonl")
        >>> config["model"], config["data"], config["learning_rate"], config["assistant_only_loss"]
        ({'source': 'Qwen/Qwen3-0.6B'}, {'train': 'chats.jsonl'}, 1e-05, False)
        >>> jp.from_trl({"packing": True}, task="sft")
        Traceback (most recent call last):
        jaxprefix.errors.UnsupportedError: This TRL config cannot be run as it is:
          packing=True is not implemented. Set it to False.
    """
    values = _values_of(config)
    task = _task_of(config, task or values.get("task"))
    return _Translation(task, values, more).run(peft_config)


class _Translation:
    """Takes TRL's keys out of `_given` one topic at a time, and writes their counterparts into `_result`."""

    def __init__(self, task: str, values: dict[str, Any], more: dict[str, Any]) -> None:
        self._task = task
        self._schema = TASKS[task].Config
        self._given = dict(values)
        self._overrides: dict[str, Any] = {}
        for key, value in more.items():
            is_ours = key.partition(".")[0] in self._schema.model_fields
            is_source = key == "model" and not isinstance(value, Mapping)
            if is_ours and not is_source:
                self._overrides[key] = value
            else:
                self._given[key] = value
        self._overrides = merge({}, self._overrides)
        fields = self._schema.model_fields
        self._result: dict[str, Any] = {key: value for key, value in _TRL_DEFAULTS.items() if key in fields}
        self._faults: list[str] = []

    def run(self, peft_config: Any) -> dict[str, Any]:
        for key in _UNSET_AT_NONE:
            if self._given.get(key) is None:
                self._given.pop(key, None)
        self._model()
        self._adapter(peft_config)
        self._data()
        self._order_of_rows()
        self._intervals()
        self._trackers()
        self._precision_and_memory()
        self._loss()
        if "num_generations" in self._schema.model_fields:
            self._generation_batch()
        if "reward_funcs" in self._schema.model_fields:
            self._rewards()
        for key, value in self._given.items():
            self._keep_drop_or_refuse(key, value)

        result = merge(self._result, self._overrides) | {"task": self._task}
        self._check_values(result)
        if self._faults:
            listed = "".join(f"\n  {fault}" for fault in self._faults)
            raise UnsupportedError(f"This TRL config cannot be run as it is:{listed}")
        return result

    def _keep_drop_or_refuse(self, key: str, value: Any) -> None:
        if key in self._schema.model_fields:
            self._write(key, value)
        elif key in NEUTRAL:
            self._refuse_unless(key, value, NEUTRAL[key])
        elif key not in IRRELEVANT:
            known = [*self._schema.model_fields, *NEUTRAL, *sorted(IRRELEVANT)]
            self._faults.append(f"{key} is not a key that the task {self._task} knows.{suggest(key, known)}")

    def _model(self) -> None:
        source = self._given.pop("model_name_or_path", None)
        if not isinstance(self._given.get("model"), Mapping):
            source = self._given.pop("model", source)
        if isinstance(source, str | Path):
            self._write("model.source", str(source))
        elif source is not None:
            self._faults.append(f"model must be a hub id or a folder, not a {type(source).__name__}. Save it first.")

        revision = self._given.pop("model_revision", None)
        revision = self._loading_options("model_init_kwargs") or revision
        if revision and revision != "main":  # A folder has no revisions, and for a hub id `main` is the default.
            self._write("model.revision", revision)
        teacher_revision = self._loading_options("teacher_model_init_kwargs")
        if teacher_revision:
            self._given["teacher_model_revision"] = teacher_revision

    def _loading_options(self, key: str) -> str | None:
        """Check the options that TRL would give to `from_pretrained`, and return the revision among them."""
        options = self._given.pop(key, None) or {}
        if isinstance(options, str):
            options = _parse_json(key, options)
        for name, value in options.items():
            if name in ("dtype", "torch_dtype"):
                dtype = value and str(value).removeprefix("torch.")
                self._refuse_unless(f"{key}.{name}", dtype, NEUTRAL["dtype"])
            elif name != "revision" and name not in IRRELEVANT_IN_LOADING:
                self._faults.append(f"{key}.{name} is not implemented. Remove it.")
        return options.get("revision")

    def _adapter(self, peft_config: Any) -> None:
        keys = [key for key in self._given if key.startswith("lora_") or key in ("use_rslora", "use_dora")]
        given = {key: self._given.pop(key) for key in keys}
        if peft_config is not None:
            self._given |= self._keys_of_lora_config(peft_config) | given | {"use_peft": True}
            return
        if not _meaning(self._setting("use_peft", False)):
            return  # TRL reads none of the adapter's keys then.
        self._given |= {"lora_dropout": 0.05} | given
        # On TRL's command line, a single entry is a regular expression unless it is a plain name.
        targets = _as_list(given.get("lora_target_modules"))
        if len(targets) == 1:
            is_name = re.fullmatch(r"[\w.]+", targets[0])
            self._given["lora_target_modules"] = targets if is_name else targets[0]

    def _keys_of_lora_config(self, peft_config: Any) -> dict[str, Any]:
        if type(peft_config).__name__ != "LoraConfig":
            self._faults.append(f"peft_config must be a LoraConfig, not a {type(peft_config).__name__}.")
            return {}
        defaults = _fields_of(type(peft_config)())
        keys = {}
        for name, value in _fields_of(peft_config).items():
            if name in _LORA_KEY_OF_FIELD:
                keys[_LORA_KEY_OF_FIELD[name]] = sorted(value) if isinstance(value, set) else value
            elif name not in IRRELEVANT_IN_PEFT:
                self._refuse_unless(f"peft_config.{name}", value, (defaults[name],))
        return keys

    def _data(self) -> None:
        name = self._given.pop("dataset_name", None)
        selection = {key: self._given.pop(key, None) for key in ("dataset_config", "datasets")}
        splits = {
            "train": self._given.pop("dataset_train_split", "train"),
            "eval": self._given.pop("dataset_test_split", "test"),
        }
        for use in splits:
            rows = self._given.pop(f"{use}_dataset", None)
            if rows is not None:
                self._write(f"data.{use}", rows)

        if _meaning(self._given.get("eval_strategy", "no")) is False:
            del splits["eval"]
        passed = {*self._result.get("data", ()), *self._overrides.get("data", ())}
        for use, split in splits.items():
            if use in passed or not (name or selection["datasets"]):
                continue
            subset = selection["dataset_config"]
            if selection["datasets"] or (subset and user_path(name).is_dir()):
                culprit = "datasets" if selection["datasets"] else "dataset_config on a local folder"
                self._faults.append(
                    f"{culprit} is not implemented. Load the split {split!r} with datasets.load_dataset, and pass it, "
                    f"or a list of files, as {use}_dataset."
                )
            else:
                self._write(f"data.{use}", _source_of_split(name, subset, split))

    def _order_of_rows(self) -> None:
        """In SFT and DPO, TRL's sampler shuffles every epoch. Its `shuffle_dataset` only adds a shuffle before that."""
        if self._task in ("sft", "dpo"):
            is_sequential = self._given.get("train_sampling_strategy") == "sequential"
            is_shuffled_first = bool(_meaning(self._given.pop("shuffle_dataset", False)))
            self._write("shuffle_dataset", is_shuffled_first or not is_sequential)

    def _intervals(self) -> None:
        eval_steps = self._given.pop("eval_steps", None)
        if not _meaning(eval_steps):
            eval_steps = self._given.get("logging_steps", 10)
        self._write("eval_steps", self._interval("eval", default="no", steps=eval_steps))
        save_steps = self._given.pop("save_steps", 500)
        self._write("save_steps", self._interval("save", default="steps", steps=save_steps) or _NEVER)

    def _interval(self, action: str, *, default: str, steps: Any) -> Any:
        """The steps, or the share of the run, between two evaluations or saves. None stands for only at the end."""
        strategy = self._given.pop(f"{action}_strategy", default)
        if _meaning(strategy) is False or f"{action}_steps" in self._overrides:
            return None
        if strategy == "steps":
            return steps
        epochs = _meaning(self._setting("num_train_epochs", 3))
        is_in_epochs = _meaning(self._setting("max_steps", None)) in (None, -1) and isinstance(epochs, int | float)
        if strategy == "epoch" and is_in_epochs:
            # A share of the run is rounded up to whole steps, so it must not exceed an epoch by a rounding error.
            return 1 / epochs - 1e-9 if epochs > 1 else None
        condition = " together with max_steps" if strategy == "epoch" else ""
        self._faults.append(f"{action}_strategy={strategy!r} is not implemented{condition}. Pass {action}_steps.")
        return None

    def _trackers(self) -> None:
        names = _as_list(self._given.pop("report_to", None))
        kept = [name for name in names if name in ("tensorboard", "wandb")]
        dropped = [name for name in names if name not in (*kept, "none")]
        if dropped and "report_to" not in self._overrides:
            logger.warning("report_to=%s is dropped, since only tensorboard and wandb are implemented.", dropped)
        self._write("report_to", kept or ["none"])

    def _precision_and_memory(self) -> None:
        older_name = self._given.pop("gradient_checkpointing", None)
        if self._given.get("activation_checkpointing") is None:
            self._given["activation_checkpointing"] = True if older_name is None else older_name
        if self._given.get("bf16") is None:
            self._given["bf16"] = True

    def _loss(self) -> None:
        loss_types = _as_list(self._setting("loss_type", "sigmoid"))
        if self._task == "dpo" and loss_types != ["robust"]:
            self._given.pop("label_smoothing", None)  # TRL's other losses ignore it, and jaxprefix's sigmoid would not.
        if loss_types == ["cispo"] and self._given.get("epsilon_high") is None:
            self._given["epsilon_high"] = 5.0
        if self._given.get("max_grad_norm", 1) is None:
            self._given["max_grad_norm"] = 0

    def _generation_batch(self) -> None:
        """jaxprefix samples for one optimizer step at a time, as TRL does by default."""
        accumulation = _meaning(self._given.get("gradient_accumulation_steps", 1))
        batch_size = _meaning(self._given.get("per_device_train_batch_size", 8))
        if not isinstance(accumulation, int | float) or not isinstance(batch_size, int | float):
            return  # They are refused with the other invalid values.
        one_step = {"steps_per_generation": accumulation, "generation_batch_size": accumulation * batch_size}
        for key, value in one_step.items():
            self._refuse_unless(key, self._given.pop(key, None), (None, value))
        if self._task == "distill":
            self._write("num_generations", 1)

    def _rewards(self) -> None:
        rewards = _as_list(self._given.pop("reward_model_name_or_path", None))
        for reward in _as_list(self._given.pop("reward_funcs", None)):
            if reward == "get_soft_overlong_punishment" and "reward_funcs" not in self._overrides:
                self._faults.append(f"reward_funcs: {reward} makes a function. Call it, and pass that in reward_funcs.")
            rewards.append(f"trl.rewards.{reward}" if reward in _COMMAND_LINE_REWARDS else reward)
        if rewards:
            self._write("reward_funcs", rewards)

    def _check_values(self, result: dict[str, Any]) -> None:
        """Refuse the values that a shared key lacks here. What is missing can still be given to `train`."""
        try:
            self._schema.model_validate({key: value for key, value in result.items() if key not in ("model", "data")})
        except pydantic.ValidationError as error:
            for fault in error.errors():
                if fault["type"] != "missing":
                    key = str(fault["loc"][0])
                    reason = fault["msg"].removeprefix("Value error, ").removesuffix(".")
                    self._faults.append(f"{key}={result.get(key)!r} cannot be used: {reason}.")

    def _refuse_unless(self, key: str, value: Any, allowed: tuple[Any, ...]) -> None:
        if _meaning(value) not in [_meaning(each) for each in allowed]:
            self._faults.append(f"{key}={value!r} is not implemented. Set it to {allowed[0]!r}.")

    def _setting(self, key: str, default: Any) -> Any:
        """The value that a shared key will have in the result."""
        return self._overrides.get(key, self._given.get(key, default))

    def _write(self, key: str, value: Any) -> None:
        self._result = merge(self._result, {key: value})


def _values_of(config: Any) -> dict[str, Any]:
    if isinstance(config, Mapping):
        return {key: _without_enum(value) for key, value in config.items()}
    if isinstance(config, str | Path):
        values, _ = read_yaml(user_path(config))
        return values
    if _task_of_class(config) is None:
        classes = ", ".join(_TASK_OF_CLASS)
        raise InputError(f"Expected a mapping, a YAML file or one of TRL's {classes}, got a {type(config).__name__}.")
    return _fields_of(config)


def _task_of(config: Any, named: str | None) -> str:
    implied = _task_of_class(config)
    if implied and named and implied != named:
        raise InputError(f"task is {named!r}, but a {type(config).__name__} is for the task {implied}. Remove task.")
    task = implied or named
    known = [name for name in _TASK_OF_CLASS.values() if name in TASKS]
    if task is None or task not in known:
        raise InputError(f"task must say which trainer the config is for: one of {', '.join(known)}; got {task!r}.")
    return task


def _task_of_class(config: Any) -> str | None:
    for kind in type(config).__mro__:
        if kind.__name__ in _TASK_OF_CLASS and dataclasses.is_dataclass(kind):
            return _TASK_OF_CLASS[kind.__name__]
    return None


def _fields_of(config: Any) -> dict[str, Any]:
    return {
        field.name: _without_enum(getattr(config, field.name)) for field in dataclasses.fields(config) if field.init
    }


def _without_enum(value: Any) -> Any:
    return value.value if isinstance(value, enum.Enum) else value


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _meaning(value: Any) -> Any:
    """A value in a form that can be compared. A YAML file's scalars are all text, and an empty value means None."""
    if isinstance(value, list | tuple):
        return [_meaning(item) for item in value] or None
    if isinstance(value, Mapping):
        return value or None
    if not isinstance(value, str):
        return value
    try:
        return float(value)
    except ValueError:
        return _WORDS.get(value.lower(), value)


def _parse_json(key: str, text: str) -> dict[str, Any]:
    try:
        options = json.loads(text)
    except json.JSONDecodeError:
        options = None
    if not isinstance(options, dict):
        raise InputError(f"{key} must be a mapping, or the JSON text of one, got {text!r}.")
    return options


def _source_of_split(dataset: str, subset: str | None, split: str) -> str:
    """Name a split as `data.train` does. If one local file holds it, such as `train.jsonl`, that file is named."""
    if subset:
        return f"{dataset}:{subset}/{split}"
    folder = user_path(dataset)
    candidates = [*folder.glob("*"), *folder.glob("data/*")]
    pattern = rf"{re.escape(split)}([-_.].*)?"
    files = [file for file in candidates if file.suffix in _DATA_SUFFIXES and re.fullmatch(pattern, file.stem)]
    return str(files[0]) if len(files) == 1 else f"{dataset}:{split}"
