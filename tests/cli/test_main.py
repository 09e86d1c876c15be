import subprocess
import sys

import chex
import numpy as np
import pytest

import jaxprefix as jp
from jaxprefix.data import Tokenizer
from tests.runs import config_for, grpo_config, read_lines, write_rows
from tests.tiny import dense_readout


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    jp.train(grpo_config(folder))
    return folder / "run"


def test_score_sums_each_completion_in_input_order(run, command, tmp_path):
    rows = [{"prompt": "say 1", "completions": ["2:", "", "21"]}, {"prompt": "s", "completions": ["ay"]}]
    status, results, _ = command("score", run, write_rows(tmp_path / "rows.jsonl", rows))
    model = jp.load_pretrained(run)
    tokenizer = Tokenizer.load(run / "model")

    def dense(prompt, completion):
        tokens = np.array([tokenizer.encode_prompt(prompt + completion, "")])
        return dense_readout(model, tokens, np.arange(tokens.size)[None] >= len(prompt))[0].sum()

    assert status == 0
    for row, result in zip(rows, results, strict=True):
        np.testing.assert_allclose(result["logprobs"], [dense(row["prompt"], c) for c in row["completions"]], atol=1e-5)


def test_greedy_generation_from_an_export_repeats_the_evaluation(run, command, tmp_path):
    assert command("checkpoint", "export", run, tmp_path / "out")[0] == 0
    chex.assert_trees_all_equal(jp.load_pretrained(tmp_path / "out").params, jp.load_pretrained(run).params)
    options = "--temperature", 0, "--max-new-tokens", 4
    status, results, _ = command("generate", tmp_path / "out", run.parent / "rows.jsonl", *options)
    assert (status, results) == (0, [{"completions": [p["completion"]]} for p in read_lines(run / "predictions.jsonl")])


def test_choices_are_weighed_as_the_run_weighed_them_and_lora_exports_both_ways(chat_model, command, tmp_path):
    rows = [{"prompt": "1+1:", "answer": "two"}, {"prompt": "1+0:", "answer": "one"}]
    run = tmp_path / "run"
    (choices := tmp_path / "choices.txt").write_bytes("\ufeffone\r\ntwo\r\n\r\ntwo too \r\n".encode())
    keys = {"choices_file": str(choices), "stop_strings": "\n", "use_peft": True, "learning_rate": 0.05, "max_steps": 2}
    trained = jp.train(config_for("choice", chat_model, rows, output_dir=str(run), **keys))
    assert command("checkpoint", "export", run, tmp_path / "merged")[0] == 0
    assert command("checkpoint", "export", run, tmp_path / "adapter", "--adapter")[0] == 0
    chex.assert_trees_all_equal(jp.load_pretrained(tmp_path / "adapter").params, trained.params)

    arguments = write_rows(tmp_path / "rows.jsonl", rows), "--choices", choices, "--token-budget", 256
    for model, more in ((run, ()), (tmp_path / "merged", ("--stop", "\n"))):
        _, results, _ = command("generate", model, *arguments, *more)
        for result, wanted in zip(results, read_lines(run / "predictions.jsonl"), strict=True):
            assert list(result["probabilities"]) == ["one", "two", "two too"]
            assert sum(result["probabilities"].values()) == pytest.approx(1)
            assert result["completions"] == [wanted["completion"]]
            assert result["probabilities"][wanted["completion"]] == pytest.approx(wanted["probability"], rel=1e-4)


def test_a_mistake_gives_one_line_and_no_result(run, command, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "completions": ["a"]}, {"prompt": "a" * 3000}])
    for arguments, message in [
        (("score", run, rows), "rows.jsonl:2: there is no column 'completions'"),
        (("generate", run, rows), "rows.jsonl:2: the prompt, with 128 new tokens, has 3128 tokens"),
        (("generate", run, tmp_path / "none.jsonl"), "none.jsonl: No such file"),
        (("train", "quickstart", "max_step=1"), "Did you mean 'max_steps'"),
        (("checkpoint", "export", tmp_path, tmp_path / "out"), "has no checkpoint"),
    ]:
        status, results, errors = command(*arguments)
        assert (status, results, errors.count("\n")) == (1, [], 1)
        assert message in errors


@pytest.mark.parametrize(
    ("module", "unwanted"), [("automata", ["flax", "orbax", "transformers"]), ("cli.main", ["jax", "numpy"])]
)
def test_an_import_loads_no_more_than_it_needs(module, unwanted):
    code = f"import sys, jaxprefix.{module}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not set(unwanted) & set(loaded)
