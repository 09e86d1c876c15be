"""TRL's configs, translated."""

import dataclasses
import subprocess
import sys

import pytest

import jaxprefix as jp
from jaxprefix.schedules import in_steps
from jaxprefix.tasks import TASKS
from jaxprefix.training import trl_keys
from jaxprefix.training.config import load_config
from jaxprefix.training.trl_config import from_trl
from tests.runs import read_lines, write_rows

CLASSES = {
    "sft": "SFTConfig",
    "dpo": "DPOConfig",
    "grpo": "GRPOConfig",
    "rloo": "RLOOConfig",
    "distill": "DistillationConfig",
}
EVERY_TASK = pytest.mark.parametrize("task", [task for task in CLASSES if task in TASKS])


@pytest.fixture(scope="module")
def trl():
    return pytest.importorskip("trl")


def trl_config(trl, task, **keys):
    return getattr(trl, CLASSES[task])(use_cpu=True, **keys)


def loaded(config):
    """The validated config, with something for each key that has no default."""
    needed = {"reward_funcs": "exact_match", "teacher_model_name_or_path": "teacher"}
    fields = TASKS[config["task"]].Config.model_fields
    filler = {key: value for key, value in needed.items() if key in fields}
    return load_config({"model": {"source": "student"}, "data": {"train": "rows.jsonl"}} | filler | config)


def faults(config, **more):
    with pytest.raises(jp.UnsupportedError) as refusal:
        from_trl(config, **more)
    return [line.strip() for line in str(refusal.value).splitlines()[1:]]


@EVERY_TASK
def test_an_empty_mapping_gives_what_the_default_config_of_trl_does(task, trl):
    assert loaded(from_trl({}, task=task)) == loaded(from_trl(trl_config(trl, task)))


@EVERY_TASK
def test_shared_keys_are_kept_and_irrelevant_ones_dropped(task, trl):
    shared = {
        "learning_rate": 3e-4,
        "warmup_steps": 0.1,
        "lr_scheduler_type": "cosine_with_min_lr",
        "lr_scheduler_kwargs": {"min_lr": 1e-5},
        "gradient_accumulation_steps": 2,
        "bf16": False,
        "seed": 7,
    }
    config = from_trl(trl_config(trl, task, **shared, dataloader_num_workers=2, log_level="info"))
    assert config.keys() <= TASKS[task].Config.model_fields.keys()
    assert loaded(config).model_dump(include=set(shared)) == shared
    assert loaded(config).task == task


@EVERY_TASK
def test_every_key_of_the_command_line_is_known_at_its_default(task, trl):
    arguments = dataclasses.asdict(trl.ModelConfig()) | dataclasses.asdict(trl.ScriptArguments())
    assert loaded(from_trl(arguments, task=task)) == loaded(from_trl({}, task=task))


def test_every_key_in_the_tables_is_one_of_trl(trl):
    classes = [getattr(trl, name) for name in (*CLASSES.values(), "ModelConfig", "ScriptArguments")]
    known = {field.name for kind in classes for field in dataclasses.fields(kind)}
    assert (trl_keys.IRRELEVANT | trl_keys.NEUTRAL.keys()) - known == {"env"}


def test_defaults_that_differ_are_those_of_trl(trl):
    config = loaded(from_trl(trl_config(trl, "sft")))
    assert (config.assistant_only_loss, config.bf16, config.group_by_prefix) == (False, True, False)
    assert (config.eval_steps, config.report_to) == (None, ("none",))
    assert config.shuffle_dataset
    assert not from_trl(trl_config(trl, "dpo", train_sampling_strategy="sequential"))["shuffle_dataset"]
    assert not from_trl(trl_config(trl, "grpo", shuffle_dataset=False))["shuffle_dataset"]


def test_label_smoothing_is_kept_only_where_trl_uses_it(trl):
    assert loaded(from_trl(trl_config(trl, "dpo", label_smoothing=0.1))).label_smoothing == 0
    assert loaded(from_trl(trl_config(trl, "dpo", label_smoothing=0.1, loss_type="robust"))).label_smoothing == 0.1


def test_all_that_is_lacking_is_refused_at_once(trl):
    keys = {"repetition_penalty": 1.1, "steps_per_generation": 4, "loss_type": "vespo", "optim": "adafactor"}
    refused = faults(trl_config(trl, "grpo", **keys), learning_rat=1)
    assert {line.replace("=", " ").split()[0] for line in refused} == {*keys, "generation_batch_size", "learning_rat"}
    assert any("Did you mean 'learning_rate'" in line for line in refused)


def test_a_lora_config_gives_the_adapter():
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(target_modules=["v_proj", "k_proj"], task_type="CAUSAL_LM")
    config = loaded(from_trl({}, task="sft", peft_config=lora))
    assert (config.use_peft, config.lora_r, config.lora_alpha) == (True, 8, 8)
    assert config.lora_target_modules == ("k_proj", "v_proj")
    refused = faults({}, task="sft", peft_config=peft.LoraConfig(lora_dropout=0.1, rank_pattern={"q_proj": 2}))
    assert sorted(line.partition("=")[0] for line in refused) == ["lora_dropout", "peft_config.rank_pattern"]
    assert "must be a LoraConfig" in faults({}, task="sft", peft_config=peft.IA3Config())[0]


def test_the_default_dropout_of_the_command_line_is_refused_until_it_is_switched_off():
    assert faults({"use_peft": True}, task="sft") == ["lora_dropout=0.05 is not implemented. Set it to 0."]
    assert from_trl({"use_peft": True}, task="sft", lora_dropout=0)["use_peft"]
    assert "lora_r" not in from_trl({"lora_r": 4, "lora_dropout": 0.1}, task="sft")


@pytest.mark.parametrize(("given", "wanted"), [("q_proj", ["q_proj"]), ([".*q_proj"], ".*q_proj")])
def test_a_single_target_is_read_as_the_command_line_reads_it(given, wanted):
    keys = {"use_peft": True, "lora_dropout": 0, "lora_target_modules": given}
    assert from_trl(keys, task="sft")["lora_target_modules"] == wanted


def test_strategies_become_intervals():
    config = from_trl({"eval_strategy": "steps", "logging_steps": 7, "save_strategy": False}, task="sft")
    assert (config["eval_steps"], config["save_steps"]) == (7, 10**9)
    assert from_trl({"eval_steps": 5}, task="sft")["eval_steps"] is None
    by_epoch = {"save_strategy": "epoch", "max_steps": 9}
    assert "together with max_steps" in faults(by_epoch, task="sft")[0]
    assert from_trl(by_epoch, task="sft", save_steps=3)["save_steps"] == 3


def test_an_epoch_is_a_share_of_the_run_that_rounds_to_its_steps():
    for epochs in range(2, 12):
        config = from_trl({"eval_strategy": "epoch", "save_strategy": "epoch", "num_train_epochs": epochs}, task="sft")
        assert config["eval_steps"] == config["save_steps"]
        assert all(in_steps(config["save_steps"], epochs * steps) == steps for steps in range(1, 1000))


def test_the_rewards_and_the_model_of_the_command_line_are_named_as_here(caplog):
    keys = {
        "model_name_or_path": "org/model",
        "model_init_kwargs": '{"revision": "v2", "dtype": "bfloat16"}',
        "reward_model_name_or_path": "org/judge",
        "reward_funcs": ["think_format_reward", "mine.brevity"],
        "report_to": ["wandb", "mlflow"],
        "use_vllm": True,
    }
    config = from_trl(keys, task="grpo")
    assert config["model"] == {"source": "org/model", "revision": "v2"}
    assert config["reward_funcs"] == ["org/judge", "trl.rewards.think_format_reward", "mine.brevity"]
    assert config["report_to"] == ["wandb"]
    assert "mlflow" in caplog.text


def test_a_data_set_on_the_hub_is_named_with_its_split_unless_rows_are_passed():
    rows = [{"text": "a"}]
    named = {"dataset_name": "org/data", "dataset_config": "main", "eval_strategy": "steps"}
    assert from_trl(named, task="sft")["data"] == {"train": "org/data:main/train", "eval": "org/data:main/test"}
    assert "as train_dataset" in faults({"datasets": [{"path": "org/data"}]}, task="sft")[0]
    for more in ({"train_dataset": rows}, {"data": {"train": rows}}, {"data.train": rows}):
        assert from_trl({"dataset_name": "org/data"}, task="sft", **more)["data"] == {"train": rows}


@pytest.mark.parametrize(
    ("config", "task", "message"),
    [({}, None, "task must say"), ({}, "ctc", "task must say"), (3, "sft", "Expected a mapping")],
)
def test_what_is_no_config_of_trl_is_refused(config, task, message):
    with pytest.raises(jp.InputError, match=message):
        from_trl(config, task=task)


def test_a_file_of_the_command_line_trains(chat_model, tmp_path):
    for split in ("train", "test"):
        write_rows(tmp_path / f"{split}.jsonl", [{"text": "one two"}, {"text": "one three"}])
    (tmp_path / "sft.yaml").write_text(f"""
        model_name_or_path: {chat_model}
        model_revision: main
        dataset_name: {tmp_path}
        output_dir: {tmp_path}/run
        per_device_train_batch_size: 1
        num_train_epochs: 2
        learning_rate: 1.0e-3
        lr_scheduler_type: cosine_warmup_with_min_lr
        lr_scheduler_kwargs:
          min_lr_rate: 0.1
        eval_strategy: steps
        logging_steps: 2
        save_strategy: no
        packing: false
        bf16: false
    """)
    jp.train(from_trl(tmp_path / "sft.yaml", task="sft", token_budget=256))
    lines = read_lines(tmp_path / "run/metrics.jsonl")
    assert [line["step"] for line in lines if "eval/loss" in line] == [0, 2, 4]
    assert lines[-1]["learning_rate"] == pytest.approx(1e-4)


@pytest.mark.long
def test_neither_trl_nor_torch_is_imported():
    code = "import sys; from jaxprefix.training.trl_config import from_trl; from_trl({}, task='grpo'); "
    subprocess.run([sys.executable, "-c", code + "assert not {'trl', 'torch'} & set(sys.modules)"], check=True)
