"""`policy_gradient` on the 200 airline trajectories of tau-bench, against the token counts published with them."""

import importlib.util
from pathlib import Path

import pytest

import jaxprefix as jp
from jaxprefix.data import Tokenizer
from jaxprefix.kernels.platform import Platform
from jaxprefix.language.limits import pad_marked
from jaxprefix.programs.plan import plan_tree
from jaxprefix.programs.sizing import Sizing
from tests.runs import read_lines, task_of
from tests.tiny import tiny_model

pytestmark = pytest.mark.long


def last_three_results(messages):
    results = [message for message in messages if message["role"] == "tool"]
    for message in results[:-3]:
        message["content"] = "(omitted)"
    return messages


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A tiny model with SmolLM2's tokenizer, and room for the longest trajectory."""
    folder = tmp_path_factory.mktemp("model")
    tokenizer = Tokenizer.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    jp.save_pretrained(tiny_model(vocab_size=len(tokenizer), max_position_embeddings=16384), folder)
    tokenizer.save(folder)
    return str(folder)


@pytest.fixture
def config(source, shared_data, tmp_path):
    def under(template, context):
        trl = importlib.util.find_spec("trl") or pytest.skip("TRL has the templates")
        return {
            "task": "policy_gradient",
            "output_dir": str(tmp_path),
            "model": {"source": source},
            "data": {"train": str(shared_data / "agent_traces" / "tau_airline.jsonl")},
            "chat_template_path": str(Path(trl.origin).parent / "chat_templates" / f"{template}.jinja"),
            "context": context,
            "group_column": "task_id",
            "per_device_train_batch_size": 4,
        }

    return under


def tokens_run(episodes):
    tokens, scored = pad_marked(episodes, max(len(row.ids) for rows in episodes for row in rows))
    lengths = scored.shape[1] - scored[:, ::-1].argmax(axis=1)
    plan = plan_tree(tokens, lengths, scored, Sizing(Platform.current(), token_budget=2048))
    return sum(int(microbatch.size.sum()) for microbatch in plan.microbatches)


@pytest.mark.parametrize(
    ("template", "context", "trie_of_each_task", "one_trie"),
    [
        ("qwen2_5", None, 818_250, 614_995),
        ("qwen3", None, 1_021_891, 818_588),
        ("qwen2_5", last_three_results, 1_566_513, 1_363_258),
    ],
)
def test_the_tokens_run_are_the_tries(template, context, trie_of_each_task, one_trie, config):
    task = task_of(config(template, context))
    episodes = [rows for _, rows in task._train]
    steps = [[episodes[number] for number in task._batches.of_step(step)] for step in range(50)]
    counts = [sum(map(tokens_run, steps)), tokens_run(episodes)]
    print(f"{sum(map(len, episodes))} sequences; {counts[0]:,} tokens in an epoch, and {counts[1]:,} in one tree.")
    assert counts == pytest.approx([trie_of_each_task, one_trie], rel=0.05)


def test_a_tiny_model_learns_to_prefer_the_trials_that_succeeded(config, tmp_path):
    keys = {"data.keep": {"task_id": 43}, "max_steps": 3, "learning_rate": 1e-2, "lr_scheduler_type": "constant"}
    jp.train(config("qwen3", None), **keys)
    _, *steps = read_lines(tmp_path / "metrics.jsonl")
    assert steps[0]["weighted_logps"] < steps[1]["weighted_logps"] < steps[2]["weighted_logps"]
    assert steps[0]["tokens_saved"] > 0.9
