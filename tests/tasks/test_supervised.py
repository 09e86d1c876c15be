"""SFT and DPO: their rows, their limits and DPO's reference."""

import math

import numpy as np
import pytest

import jaxprefix as jp
from jaxprefix.objectives import PreferenceLoss
from tests.runs import chat, config_for, evaluation_of, read_lines, step_of, task_of

PAIR = {"prompt": "tea? ", "chosen": "yes", "rejected": "no"}


def first_metrics(config):
    task = task_of(config)
    return step_of(task, task.initial_model(), 0)[1].metrics


def test_the_loss_is_a_mean_over_tokens_however_the_step_is_split(chat_model):
    rows = [{"prompt": "a", "completion": "b" * 9}, {"prompt": "c", "completion": "de" * 49 + "f"}]
    short, long = (first_metrics(config_for("sft", chat_model, [row]))["loss"] for row in rows)
    split = config_for("sft", chat_model, rows, per_device_train_batch_size=1, gradient_accumulation_steps=2)
    assert first_metrics(split | {"token_budget": 64})["loss"] == pytest.approx((10 * short + 100 * long) / 110)


def test_conversations_that_repeat_their_history_share_it(chat_model):
    turns = ["hi", "hello", "tea?", "yes", "milk?", "no"]
    metrics = first_metrics(config_for("sft", chat_model, [{"messages": chat(*turns[:n])} for n in (2, 4, 6)]))
    lengths = [sum(len(text) + 4 for text in turns[:n]) - 1 for n in (2, 4, 6)]
    assert metrics["tokens_saved"] == pytest.approx(1 - lengths[-1] / sum(lengths))


@pytest.mark.parametrize("task", ["sft", "dpo"])
def test_cut_and_dropped_rows_are_counted_and_reported(task, chat_model, caplog):
    rows = [PAIR, PAIR | {"prompt": "x" * 20}, PAIR | {"prompt": "x" * 14}]
    rows = [row | {"completion": "yes"} for row in rows]
    run = task_of(config_for(task, chat_model, rows, max_length=16))
    metrics = evaluation_of(run, run.initial_model()).metrics
    assert (metrics["data/train_rows_cut"], metrics["data/train_rows_dropped"]) == (1, 1)
    assert math.isfinite(metrics["eval/loss"])
    assert "1 of 3 rows have no answer within max_length=16 and were dropped, such as data.train, row 2" in caplog.text
    with pytest.raises(jp.InputError, match="row 1: neither this row nor any other"):
        task_of(config_for(task, chat_model, rows[1:2], max_length=16))


@pytest.mark.parametrize(
    ("task", "row", "message"),
    [
        ("sft", {"messages": chat("hi")}, "row 1: the conversation has no assistant turn"),
        ("sft", {"messages": [{"from": "human", "value": "hi"}]}, "row 1: .*role and content"),
        ("sft", {"question": "hi"}, r"row 1: a row needs messages.*\['question'\]"),
        ("dpo", {"prompt": "a", "chosen": "b"}, "row 1: rejected must be text"),
        ("dpo", {"chosen": "a", "rejected": "b"}, "row 1: there is no prompt"),
    ],
)
def test_a_bad_row_is_named(task, row, message, chat_model):
    with pytest.raises(jp.InputError, match=message):
        task_of(config_for(task, chat_model, [row]))


@pytest.mark.parametrize("use_peft", [False, True])
def test_dpos_reference_never_moves(use_peft, chat_model, tmp_path):
    config = config_for("dpo", chat_model, [PAIR], output_dir=str(tmp_path), learning_rate=3e-3, use_peft=use_peft)
    jp.train(config, max_steps=3, lr_scheduler_type="constant")
    jp.train(config, max_steps=5, lr_scheduler_type="constant")
    start, *steps = read_lines(tmp_path / "metrics.jsonl")
    assert start["eval/loss"] == steps[0]["loss"] == pytest.approx(math.log(2))
    assert (np.diff([step["loss"] for step in steps]) < -1e-3).all()
    reference = [step["logps/chosen"] - step["rewards/chosen"] / 0.1 for step in steps]
    np.testing.assert_allclose(reference, reference[0], rtol=1e-6)


def test_label_smoothing_mixes_in_the_flipped_label():
    loss, _ = PreferenceLoss(beta=0.5, label_smoothing=0.2)(
        np.float32([[-1, -5]]), np.float32([[-2, -2]]), np.ones((1, 2))
    )
    assert loss == pytest.approx(0.8 * math.log1p(math.exp(-2)) + 0.2 * math.log1p(math.exp(2)))


def learned_text(chat_model, row, **data):
    task = task_of(config_for("sft", chat_model, [row]) | {f"data.{key}": value for key, value in data.items()})
    return "".join(task._tokenizer.decode(ids[scored].tolist()) for ids, scored in task._train[0][1])


def test_an_answer_column_is_learned_only_for_want_of_another_or_by_template(chat_model):
    row = {"prompt": "2+2?", "completion": " It is four", "answer": "4"}
    assert learned_text(chat_model, row) == " It is four"
    assert learned_text(chat_model, row, answer="{{ answer }}!") == "4!"
    assert learned_text(chat_model, row | {"completion": math.nan}) == "4"
    assert learned_text(chat_model, {"messages": chat("2+2?", "four"), "answer": "4"}) == "four"


def test_later_system_messages_hide_no_turn(chat_model):
    messages = [m for text in "abc" for m in ({"role": "system", "content": "s"}, *chat("q", text))]
    assert learned_text(chat_model, {"messages": messages}, instruction="Be brief.") == "abc"


def test_tools_that_the_template_would_drop_are_refused(chat_model):
    with pytest.raises(jp.InputError, match="row 1: the chat has tools"):
        learned_text(chat_model, {"messages": chat("q", "a"), "tools": '[{"name": "f"}]'})
