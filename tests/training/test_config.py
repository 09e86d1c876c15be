import pytest

from jaxprefix import InputError
from jaxprefix.training.changes import changes_since
from jaxprefix.training.config import bundled_configs, load_config

YAML = "model:\n  family: llama\ndata:\n  train: rows.csv\nreward_funcs: exact_match\nlearning_rate: 1e-5\n"


def load(tmp_path, text, *overrides):
    (tmp_path / "my run.yaml").write_bytes(text.encode())
    return load_config(tmp_path / "my run.yaml", overrides)


@pytest.mark.parametrize("name", bundled_configs())
def test_a_bundled_config_survives_being_written_out(name):
    config = load_config(name)
    assert load_config(config.model_dump(mode="json")) == config


def test_scalars_mean_what_their_key_needs(tmp_path):
    config = load(tmp_path, "\ufeff" + (YAML + "stop_strings: [no, 007]\nshuffle_dataset: no\n").replace("\n", "\r\n"))
    assert (config.learning_rate, config.stop_strings, config.shuffle_dataset) == (1e-5, ("no", "007"), False)
    assert config.output_dir == "runs/my run"


def test_overrides_win_and_leave_their_neighbours(tmp_path):
    config = load(tmp_path, YAML, "data.prompt={{ q }}: a=b", "beta=1e-2", 'stop_strings=["\\n"]')
    assert (config.data.train, config.data.prompt) == ("rows.csv", "{{ q }}: a=b")
    assert (config.beta, config.stop_strings) == (0.01, ("\n",))


@pytest.mark.parametrize(
    ("more", "overrides", "message"),
    [
        ("num_generatons: 4", [], r"yaml:7: there is no key 'num_generatons'. Did you mean 'num_generations'\?"),
        ("", ["data.trian=x"], r"Did you mean 'data.train'\?"),
        ("", ["source=x"], r"Did you mean 'model.source'\?"),
        ("beta: lots", [], r"yaml:7: beta: .*number.*'lots'"),
        ("beta: .nan", [], r"yaml:7: beta"),
        ("learning_rate: 1", [], r"yaml:7: learning_rate is already set at .*yaml:6"),
        ("\tbeta: 1", [], r"yaml:7: this is not valid YAML"),
        ("", ["beta"], "not of the form key=value"),
        ("", ["data.prompt=Q: {q}"], "double braces"),
        ("", ["num_generations=3"], "multiple of num_generations"),
    ],
)
def test_a_mistake_is_named_with_its_place(more, overrides, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load(tmp_path, YAML + more, *overrides)


def test_a_mistyped_bundled_name_gets_a_suggestion():
    with pytest.raises(InputError, match="Did you mean 'quickstart'"):
        load_config("quikstart")


def test_a_resume_may_not_start_to_train_on_the_held_out_rows():
    saved = load_config("chat_sft", ["bf16=false"]).model_dump(mode="json")
    changes = changes_since({"config": saved, "inputs": {}}, load_config("chat_sft", ["data.eval=b", "bf16=false"]), {})
    assert [change.key for change in changes] == ["data.eval"]
