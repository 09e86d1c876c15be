"""A run is bound to the inputs that it names by a path."""

import json
import shutil

import chex
import jax
import numpy as np
import pytest
import soundfile

import jaxprefix as jp
from jaxprefix.checkpoints import RunFolder
from jaxprefix.data import Tokenizer
from tests.marks import long
from tests.runs import TEMPLATE, chat, chat_tokenizer, config_for, grpo_config, read_lines, snapshot, write_rows
from tests.speech.tones import RATE, say, speech_config

ROWS = [{"prompt": chat("one, two"), "completion": "three", "chosen": "three", "rejected": "four"}]
REWARD = "def reward(completions, **_):\n    return [len(text) for text in completions]\n"


def replace_in(file, old, new):
    file.write_text(file.read_text().replace(old, new))


def nudge(source):
    model = jp.load_pretrained(source)
    shutil.rmtree(source)
    jp.save_pretrained(model.with_params(jax.tree.map(lambda x: 1.01 * x, model.params)), source)
    chat_tokenizer().save(source)


@pytest.fixture
def source(chat_model, tmp_path):
    return shutil.copytree(chat_model, tmp_path / "source")


def config_of(task, source, folder, **keys):
    steady = {"max_steps": 1, "learning_rate": 0.01, "lr_scheduler_type": "constant"}
    return config_for(task, str(source), ROWS, output_dir=str(folder), **steady | keys)


def assert_refused_and_then_allowed(config, key, folder):
    before = snapshot(folder)
    with pytest.raises(jp.BindingError, match=rf"(?s)--allow-change.*\n  {key}: .* changed"):
        jp.train(config, max_steps=2)
    assert snapshot(folder) == before
    jp.train(config, max_steps=2, allow_change=True)
    jp.train(config, max_steps=3)
    assert [(change["step"], change["key"]) for change in read_lines(folder / "changes.jsonl")] == [(2, key)]


@pytest.mark.parametrize("key", ["reward_funcs", "choices_file", "data.eval", "data.train"])
def test_an_edited_file_is_refused_by_name_unless_the_change_is_allowed(key, tmp_path):
    files = {name: tmp_path / name for name in ("reward.py", "choices.txt", "train.jsonl", "eval.jsonl")}
    files["reward.py"].write_text(REWARD)
    files["choices.txt"].write_text("01\n1\n")
    data = {split: write_rows(files[f"{split}.jsonl"], [{"prompt": "say 01:"}]) for split in ("train", "eval")}
    named = {"reward_funcs": f"{files['reward.py']}:reward", "choices_file": files["choices.txt"], "data": data}
    config = grpo_config(tmp_path, **named, max_steps=1)
    jp.train(config)
    name = {"reward_funcs": "reward.py", "choices_file": "choices.txt"}.get(key, f"{key[5:]}.jsonl")
    replace_in(files[name], *(("len(text)", "-len(text)") if key == "reward_funcs" else ("01", "10")))
    assert_refused_and_then_allowed(config, key, tmp_path / "run")


def test_a_file_that_has_only_moved_or_changed_its_line_ends_is_the_same_input(tmp_path):
    (tmp_path / "a.py").write_text(REWARD)
    (tmp_path / "b.py").write_text(REWARD, newline="\r\n", encoding="utf-8-sig")
    jp.train(grpo_config(tmp_path, reward_funcs=f"{tmp_path}/a.py:reward", max_steps=1))
    jp.train(grpo_config(tmp_path, reward_funcs=f"{tmp_path}/b.py:reward", max_steps=2))
    assert RunFolder(tmp_path / "run").steps() == [1, 2]


@pytest.mark.parametrize("task", ["sft", long("dpo")])
def test_a_changed_source_is_refused(task, source, tmp_path):
    config = config_of(task, source, tmp_path / "run")
    jp.train(config)
    nudge(source)
    assert_refused_and_then_allowed(config, "model.source", tmp_path / "run")


def test_a_source_that_is_not_needed_may_be_gone(source, tmp_path):
    config = config_of("sft", source, tmp_path / "run")
    jp.train(config)
    shutil.rmtree(source)
    jp.train(config, max_steps=2)
    assert RunFolder(tmp_path / "run").steps() == [1, 2]


def test_an_allowed_template_is_taken_up_and_earlier_steps_keep_theirs(source, tmp_path, command):
    template = tmp_path / "chat.jinja"
    template.write_text(TEMPLATE)
    config = config_of("sft", source, tmp_path / "run", chat_template_path=template)
    jp.train(config)
    replace_in(template, "<end>", ".<end>")
    assert_refused_and_then_allowed(config, "chat_template_path", tmp_path / "run")
    assert command("checkpoint", "verify", tmp_path / "run", "--json")[0] == 0
    for step, wanted in ((1, TEMPLATE), (3, template.read_text())):
        command("checkpoint", "export", tmp_path / "run", tmp_path / str(step), "--step", step)
        assert Tokenizer.load(tmp_path / str(step)).backend.chat_template == wanted
    command("checkpoint", "restore", tmp_path / "run", "--step", 1)
    assert Tokenizer.load(tmp_path / "run").backend.chat_template == TEMPLATE


def test_a_changed_grammar_or_recording_is_refused(tmp_path):
    words = tmp_path / "words.txt"
    words.write_text("ab\nca\n")
    config = speech_config(tmp_path, "ctc", max_steps=1, decode={"words": str(words)})
    jp.train(config)
    words.write_text("ab\nca\nbca\n")
    assert_refused_and_then_allowed(config, "decode.words", tmp_path / "run")
    assert "bca" in (tmp_path / "run/model/grammar.words.txt").read_text()
    soundfile.write(tmp_path / "rows 0.wav", say("ca ca"), RATE)
    with pytest.raises(jp.BindingError, match=r"the recordings that .* lists have changed"):
        jp.train(config, max_steps=4)


def test_a_key_can_be_changed_on_purpose_unless_it_shapes_the_model(source, tmp_path, command):
    (tmp_path / "run.yaml").write_text(json.dumps(config_of("sft", source, tmp_path / "run")))
    jp.train(tmp_path / "run.yaml")
    changed = "train", tmp_path / "run.yaml", "max_steps=2", "learning_rate=0.5"
    assert command(*changed)[0] == 1
    status, _, message = command(*changed, "use_peft=true", "--allow-change")
    assert (status, "no resume can change" in message) == (1, True)
    assert command(*changed, "--allow-change")[0] == 0
    assert read_lines(tmp_path / "run/metrics.jsonl")[-1]["learning_rate"] == 0.5
    assert read_lines(tmp_path / "run/changes.jsonl") == [{"step": 2, "key": "learning_rate", "was": 0.01, "now": 0.5}]


@pytest.mark.long
def test_a_run_keeps_to_the_step_that_its_source_had_and_goes_on_training_its_adapter(source, tmp_path):
    first = config_of("sft", source, tmp_path / "first", use_peft=True, lora_r=2)
    adapted = jp.train(first)
    second = config_of("dpo", tmp_path / "first", tmp_path / "second", use_peft=True)
    chex.assert_trees_all_equal(jp.train(second, max_steps=0).params, adapted.params)
    jp.train(first, max_steps=2)
    trained = jp.train(second)
    assert read_lines(tmp_path / "second/metrics.jsonl")[1]["loss"] == pytest.approx(np.log(2), abs=1e-6)
    chex.assert_trees_all_equal(trained.frozen, adapted.frozen)
    with pytest.raises(jp.InputError, match="lora_r is 4, but the run would go on training the adapter"):
        jp.train(second, output_dir=tmp_path / "third", lora_r=4)


@pytest.mark.parametrize("change", [nudge, lambda source: replace_in(source / "config.json", "1024", "512")])
def test_an_adapter_refuses_a_changed_base(change, source, tmp_path):
    adapted = jp.add_lora(jax.random.key(0), jp.load_pretrained(source))
    jp.save_adapter(adapted, tmp_path / "adapter", source)
    chex.assert_trees_all_equal(jp.load_pretrained(tmp_path / "adapter").params, adapted.params)
    change(source)
    with pytest.raises(jp.BindingError, match="source is not the base that the adapter"):
        jp.load_pretrained(tmp_path / "adapter")
