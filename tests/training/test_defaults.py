"""What a run chooses for its device, and what it says when the device is full."""

import os

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import yaml

import jaxprefix as jp
from jaxprefix.kernels.platform import Platform
from jaxprefix.tasks import TASKS
from jaxprefix.training import devices
from jaxprefix.training.config import load_config
from tests.runs import config_for, grpo_config, read_lines, task_of

ROWS = [{"prompt": "one, two", "completion": ", three", "chosen": ", three", "rejected": ", four"}]


@pytest.mark.parametrize(
    ("platform", "wanted"),
    [
        (Platform("gpu", 1, 9), True),
        (Platform("gpu", 1, 8), True),
        (Platform("gpu", 1, 7), False),
        (Platform("tpu", 1), True),
        (Platform("cpu", 1), False),
    ],
    ids=["h100", "a100", "t4", "tpu", "cpu"],
)
def test_a_new_run_takes_bfloat16_where_the_device_has_it(platform, wanted, tmp_path):
    with platform.assumed():
        assert load_config(grpo_config(tmp_path)).resolved(None).bf16 is wanted


def test_a_run_keeps_its_precision_when_it_resumes_on_another_device(chat_model, tmp_path, monkeypatch):
    config = config_for("sft", chat_model, ROWS, output_dir=str(tmp_path), max_steps=1)
    jp.train(config)
    monkeypatch.setattr(Platform, "has_bf16", True)
    resumed = jp.train(config, max_steps=2)
    assert not resumed.module.arch.bf16
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["bf16"] is False


def test_a_frozen_base_is_held_in_bfloat16_and_saved_exactly(chat_model, tmp_path):
    keys = {"use_peft": True, "learning_rate": 1e-2, "lr_scheduler_type": "constant", "max_steps": 2}
    config = config_for("sft", chat_model, ROWS, output_dir=str(tmp_path / "run"), **keys)
    straight = jp.train(config, output_dir=tmp_path / "straight", bf16=True)
    jp.train(config, max_steps=1, bf16=True)
    resumed = jp.train(config)
    assert {x.dtype for x in jax.tree.leaves(resumed.frozen) if x.ndim == 3} == {jnp.dtype(jnp.bfloat16)}
    chex.assert_trees_all_equal(resumed.params, straight.params)
    chex.assert_trees_all_equal(jp.load_pretrained(tmp_path / "run").frozen, jp.load_pretrained(chat_model).params)


def test_a_reference_in_bfloat16_scores_as_the_model_of_step_0_does(chat_model, tmp_path):
    config = config_for("dpo", chat_model, ROWS, output_dir=str(tmp_path), bf16=True, max_steps=1)
    task = task_of(config)
    actor = task.initial_model()
    reference = task._reference.model(actor)
    assert reference.params["embedding"].dtype == jnp.bfloat16
    jp.train(config)
    assert read_lines(tmp_path / "metrics.jsonl")[1]["loss"] == pytest.approx(np.log(2), abs=1e-6)


def test_a_full_device_gives_one_message_with_the_keys_to_lower(tmp_path, monkeypatch):
    def allocate(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9.00GiB.")

    monkeypatch.setattr(TASKS["grpo"], "step", allocate)
    with pytest.raises(jp.JaxprefixError, match=r"out of memory\. Lower kv_budget or token_budget or per_device_eval"):
        jp.train(grpo_config(tmp_path, data={"train": [{"prompt": "a"}]}))


def test_full_determinism_is_set_before_the_device_starts_or_is_refused(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_dump_to=there")
    monkeypatch.setattr(devices, "backends_are_initialized", lambda: True)
    with Platform("gpu", 1, 9).assumed(), pytest.raises(jp.InputError, match="once JAX has used the GPU"):
        devices.make_deterministic()
    monkeypatch.setattr(devices, "backends_are_initialized", lambda: False)
    devices.make_deterministic()
    assert os.environ["XLA_FLAGS"] == "--xla_dump_to=there --xla_gpu_deterministic_ops=true"
