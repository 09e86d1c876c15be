"""Which tokens of a row SFT and DPO learn, as `jaxprefix preview` shows them, and where a tuned model stops."""

import json
import logging
import re
import shutil
import sys
import types

import numpy as np
import pytest

import jaxprefix as jp
from jaxprefix.data import Tokenizer
from jaxprefix.language.completer import Completer
from jaxprefix.training.preview import preview
from tests.data.random_chats import byte_tokenizer
from tests.data.test_template_rule import CALLS, FULL
from tests.marks import long
from tests.runs import TEMPLATE, chat, chat_tokenizer, config_for, read_lines, step_of, task_of, write_rows
from tests.tiny import dense_readout, tiny_model

FORGETFUL = TEMPLATE.replace("{{ m.content }}", "{{ m.content if loop.last else m.content.split('|')[-1] }}")
QWEN_CALLS = "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
LOOKUP = [{"role": "assistant", "content": "look"}, {"role": "tool", "content": "7"}, *chat("", "so")[1:]]


def shown(task, source, row, **keys):
    """Each sequence of a row, with its learned tokens in braces."""
    sequences = preview(config_for(task, source, [row], **keys)).sequences
    return ["".join(f"{{{text}}}" if is_learned else text for text, is_learned in each) for each in sequences]


def template_file(folder, template):
    (folder / "chat.jinja").write_text(template)
    return str(folder / "chat.jinja")


@pytest.mark.parametrize("flag", [{"weight": 0}, {"train": False}])
def test_sft_and_dpo_mask_an_answer_alike(flag, chat_model):
    answer = [LOOKUP[0] | flag, *LOOKUP[1:], *chat("r", "b")]
    wanted = "[u]q<end>[a]look<end>[t]7<end>[a]{so<end>}[u]r<end>[a]{b<end>}"
    assert shown("sft", chat_model, {"messages": chat("q") + answer}) == [wanted]
    assert shown("dpo", chat_model, {"prompt": chat("q"), "chosen": answer, "rejected": LOOKUP})[0] == wanted
    with pytest.raises(jp.InputError, match="row 1: a message has weight 0 or train false"):
        shown("sft", chat_model, {"messages": chat("q") + answer}, assistant_only_loss=False)


def test_a_whole_chat_is_learned_to_its_last_message(chat_model):
    got = shown("sft", chat_model, {"messages": chat("q", "a", "r")}, assistant_only_loss=False)
    assert got == ["[{u]q<end>[a]a<end>[u]r<end>}"]


@pytest.mark.parametrize("later", [chat("r"), chat("r", "b")])
def test_a_whole_chat_is_refused_if_an_earlier_turn_would_lose_its_reasoning(later, chat_model, tmp_path):
    keys = {"assistant_only_loss": False, "chat_template_path": template_file(tmp_path, FORGETFUL)}
    assert len(shown("sft", chat_model, {"messages": chat("q", "a") + later}, **keys)) == 1
    with pytest.raises(jp.InputError, match=r"row 1: the config asks to learn every token, but .* of message 2"):
        shown("sft", chat_model, {"messages": chat("q", "hm|a") + later}, **keys)


@pytest.mark.parametrize(
    ("prompt", "start"),
    [
        ("q", ""),
        (chat("q"), ""),
        ([{"role": "system", "content": "rules"}], "[s]rules<end>"),
        ([{"role": "system", "content": "rules"}, *chat("q")], "[s]rules<end>"),
    ],
)
def test_dpo_keeps_an_explicit_prompt_and_does_not_repeat_it(prompt, start, chat_model):
    row = {"prompt": prompt, "chosen": chat("q", "a"), "rejected": chat("q", "b")}
    assert shown("dpo", chat_model, row) == [start + "[u]q<end>[a]{a<end>}", start + "[u]q<end>[a]{b<end>}"]


def test_dpo_sums_an_answer_over_the_sequences_of_its_turns(chat_model, tmp_path):
    rows = [
        {"prompt": chat("q"), "chosen": chat("", "hm|a", "r", "b")[1:], "rejected": chat("", "c")[1:]},
        {"prompt": chat("s"), "chosen": chat("", "d")[1:], "rejected": chat("", "oh|e", "t", "f")[1:]},
    ]
    task = task_of(config_for("dpo", chat_model, rows, chat_template_path=template_file(tmp_path, FORGETFUL)))
    model = task.initial_model()
    metrics = step_of(task, model, 0)[1].metrics

    def logprob(prompt, answer):
        start = len(chat_tokenizer().encode(prompt, ""))
        ids = chat_tokenizer().encode(prompt + answer + "<end>", "")
        tokens = np.pad(ids, (0, 32 - len(ids)))[None]
        return dense_readout(model, tokens, (np.arange(32)[None] >= start) & (np.arange(32)[None] < len(ids)))[0].sum()

    chosen = logprob("[u]q<end>[a]", "hm|a") + logprob("[u]q<end>[a]a<end>[u]r<end>[a]", "b")
    chosen += logprob("[u]s<end>[a]", "d")
    rejected = logprob("[u]s<end>[a]", "oh|e") + logprob("[u]s<end>[a]e<end>[u]t<end>[a]", "f")
    rejected += logprob("[u]q<end>[a]", "c")
    np.testing.assert_allclose([metrics["logps/chosen"], metrics["logps/rejected"]], [chosen / 2, rejected / 2], 1e-5)


def test_sharegpt_rows_are_read(chat_model, tmp_path):
    call = {"from": "function_call", "value": '{"name": "f", "arguments": {"a": 1}}'}
    turns = [{"from": "human", "value": "q"}, call, {"from": "observation", "value": "7"}]
    turns += [{"from": "gpt", "value": "a", "weight": 0}, {"from": "human", "value": "r"}]
    calls = (
        "{% for c in m.tool_calls or [] %}{{ c.function.name }}({{ c.function.arguments | tojson }}){% endfor %}<end>"
    )
    keys = {"chat_template_path": template_file(tmp_path, TEMPLATE.replace("<end>", calls))}
    good, bad = ({"from": "gpt", "value": text} for text in "bc")
    assert shown("sft", chat_model, {"system": "s", "conversations": [*turns, good]}, **keys) == [
        '[s]s<end>[u]q<end>[a]{f({"a": 1})<end>}[t]7<end>[a]a<end>[u]r<end>[a]{b<end>}'
    ]
    pair = {"conversations": turns[:1], "chosen": good, "rejected": bad}
    assert shown("dpo", chat_model, pair) == ["[u]q<end>[a]{b<end>}", "[u]q<end>[a]{c<end>}"]


IDS = chat_tokenizer().encode("abcd", "")


@pytest.mark.parametrize(
    ("columns", "wanted"),
    [
        ({}, "a{bcd}"),
        ({"text": "other", "labels": IDS}, "a{bcd}"),
        ({"completion_mask": [0, 0, 1, 1]}, "ab{cd}"),
        ({"assistant_masks": [0, 1, 0, 1], "completion_mask": [0, 0, 1, 1]}, "abc{d}"),
        ({"labels": [-100, -100, IDS[2], -100]}, "ab{c}d"),
        ({"attention_mask": [0, 1, 1, 0], "labels": IDS}, "b{c}"),
    ],
)
def test_given_tokens_are_learned_under_their_masks(columns, wanted, chat_model):
    assert shown("sft", chat_model, {"input_ids": IDS} | columns) == [wanted]


@pytest.mark.parametrize(("name", "value"), [("input_ids", IDS), ("conversations", [{"from": "gpt", "value": "a"}])])
def test_text_comes_before_a_second_layout_and_a_warning_says_so(name, value, chat_model, caplog):
    assert shown("sft", chat_model, {"text": "other", name: value}) == ["o{ther<end>}"]
    assert f"row 1: the column {name} is not read" in caplog.text


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": IDS, "labels": [*IDS[1:], -100]}, "each of the labels must be -100, or the input id"),
        ({"input_ids": IDS, "completion_mask": [0, 1]}, "completion_mask has 2 entries, and input_ids has 4"),
        ({"input_ids": "[1, 2]"}, "input_ids must be a list of whole numbers"),
        ({"input_ids": [1, 999]}, "the token id 999 is outside"),
        ({"conversations": [{"from": "narrator", "value": "a"}]}, "a turn is from 'narrator'"),
        ({"prompt": "q", "completion": None, "text": "its source"}, "a row needs"),
        ({"messages": [*chat("q"), LOOKUP[0] | {"weight": 0}]}, "neither this row .* have no token to learn"),
    ],
)
def test_a_row_that_cannot_be_learned_as_written_is_refused(row, message, chat_model):
    with pytest.raises(jp.InputError, match=f"row 1: {message}"):
        shown("sft", chat_model, row)


def test_a_pair_with_an_answer_of_weight_0_is_not_blamed_on_the_cut(chat_model):
    row = {"prompt": chat("q"), "chosen": [LOOKUP[0] | {"weight": 0}], "rejected": LOOKUP}
    with pytest.raises(jp.InputError, match="since they have an answer with no token to learn"):
        shown("dpo", chat_model, row)


@pytest.mark.parametrize("task", ["sft", "dpo"])
def test_a_template_that_never_ends_a_turn_is_reported(task, chat_model, tmp_path, caplog):
    path = template_file(tmp_path, TEMPLATE.replace("<end>", ";"))
    row = {"prompt": chat("q"), "completion": "a", "chosen": "a", "rejected": "b"}
    shown(task, chat_model, row, chat_template_path=path)
    assert caplog.text.count("row 1: the chat template ends the assistant's turn with no end token") == 1


class Imitate(jp.Task):
    def rows(self, example):
        return [self.encode(example, "a")]

    def loss(self, replay, batch):
        return -replay.logprobs.sum(), {}


def noon() -> str:
    """Tell the time."""
    return "12"


@pytest.fixture(scope="module")
def skipping_model(chat_model, tmp_path_factory):
    """A model whose template skips a developer's message, and a file whose second row has one."""
    folder = shutil.copytree(chat_model, tmp_path_factory.mktemp("skipping") / "model")
    template = FULL.replace("in messages", "in messages if m.role != 'developer'")
    template = template.replace(CALLS, QWEN_CALLS)
    chat_tokenizer(template).save(folder)
    rows = []
    for reward, prompt in enumerate([chat("q"), [{"role": "developer", "content": "French"}, *chat("q")]]):
        answers = {"answer": "a", "chosen": "a", "rejected": "b", "completions": ["a"]}
        rows.append({"prompt": prompt, "messages": prompt + LOOKUP[:1], "reward": reward, "group": 0, **answers})
    return str(folder), write_rows(folder.with_name("rows.jsonl"), rows)


SKIPPED = "rows.jsonl:2: the chat has content in message 1, whose role is 'developer'"
SAMPLING = {"reward_funcs": ["exact_match"], "num_generations": 2, "max_completion_length": 4}


@pytest.mark.parametrize(
    ("task", "keys"),
    [
        ("sft", {}),
        ("dpo", {}),
        ("choice", {"choices": ["a", "b"]}),
        ("grpo", SAMPLING),
        ("grpo", SAMPLING | {"tools": [noon]}),
        ("distill", {"num_generations": 1, "max_completion_length": 4}),
        ("policy_gradient", {}),
        (Imitate, {}),
    ],
)
def test_every_task_refuses_a_row_that_its_template_does_not_write(task, keys, skipping_model):
    model, rows = skipping_model
    config = {"task": task, "output_dir": "unused", "model": {"source": model}, "data": {"train": rows}, **keys}
    if task == "distill":
        config["teacher_model_name_or_path"] = model
    with pytest.raises(jp.InputError, match=SKIPPED):
        preview(config | {"per_device_train_batch_size": 2})


@pytest.mark.parametrize("name", ["score", "generate"])
def test_every_command_refuses_a_row_that_its_template_does_not_write(name, skipping_model, command):
    status, lines, errors = command(name, *skipping_model)
    assert status != 0
    assert not lines
    assert SKIPPED in " ".join(errors.split())


def test_a_new_tokenizer_has_every_character_of_a_chat(tmp_path):
    config = config_for("sft", "", [{"messages": chat("a\tb", "c\nd")}], model={"family": "llama"})
    (sequence,) = preview(config | {"chat_template_path": template_file(tmp_path, TEMPLATE)}).sequences
    assert [stretch.text for stretch in sequence] == ["[u]a\tb<end>[a]", "c\nd<end>"]


@pytest.fixture
def pairs(chat_model, tmp_path):
    """The config of a run whose model has no weights, with a good pair, a cut one and one that the cut spoils."""
    answers = [("a", "b"), ("a" * 9, "b"), ("a" * 9, "a" * 8 + "b")]
    rows = [{"prompt": "q:", "chosen": chosen, "rejected": rejected} for chosen, rejected in answers]
    shutil.copytree(chat_model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    data = {"train": write_rows(tmp_path / "rows.jsonl", rows)}
    config = {"task": "dpo", "model": {"source": str(tmp_path / "model")}, "data": data, "max_length": 6}
    (tmp_path / "pairs.yaml").write_text(json.dumps(config | {"output_dir": str(tmp_path / "run")}))
    return tmp_path / "pairs.yaml"


COUNTS = ["data.train: 3 rows, 1 cut and 1 dropped.", "data.train: 4 sequences of 18 tokens, 10 learned, 9 shared."]


def test_preview_prints_json_lines_and_then_counts(pairs, command):
    status, lines, errors = command("preview", pairs)
    assert status == 0
    assert lines == [{"text": "q:" + text, "learned": text} for text in ("a<end>", "b<end>", "aaaa", "b<end>")]
    rows, cut, dropped, tokens = errors.splitlines()[-4:]
    assert [rows, tokens] == COUNTS
    assert re.search(r"1 of 3 rows are longer than max_length=6 .*rows.jsonl:2", cut)
    assert re.search(r"1 of 3 rows have identical chosen and rejected tokens .*rows.jsonl:3", dropped)
    assert not pairs.with_name("run").exists()


def test_preview_marks_the_learned_tokens_in_a_terminal(pairs, command, monkeypatch):
    monkeypatch.setattr(type(sys.stdout), "isatty", lambda _: True, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    _, lines, _ = command("preview", pairs, parse=str)
    assert lines[1] == "q:\x1b[7;32ma<end>\x1b[0m"


def test_a_run_logs_the_counts_of_its_preview(pairs, chat_model, caplog):
    with caplog.at_level(logging.INFO, "jaxprefix"):
        jp.train(pairs, f"model.source={chat_model}", max_steps=0)
    assert [message for message in caplog.messages if message in COUNTS] == COUNTS
    metrics = read_lines(pairs.with_name("run") / "metrics.jsonl")[0]
    assert (metrics["data/train_tokens_learned"], metrics["data/train_tokens_shared"]) == (10, 9)


def test_preview_shows_the_prompts_of_a_task_that_samples(chat_model, teacher_model):
    got = shown("distill", chat_model, {"prompt": chat("q")}, teacher_model_name_or_path=teacher_model)
    assert got == ["[u]q<end>[a]"]


def test_preview_shows_the_accepted_answers_of_a_choice(chat_model):
    got = shown("choice", chat_model, {"prompt": "q:", "answer": ["a", "c"]}, choices=["a", "b", "c"])
    assert got == ["q:{ a<end>}", "q:{ c<end>}"]


def test_an_end_token_that_a_candidate_spells_stays_text(chat_model):
    keys = {"choices": ["<end>!", "b"], "stop_strings": ["\n"]}
    tokenizer, (sequence,) = task_of(
        config_for("choice", chat_model, [{"prompt": "q:", "answer": "<end>!"}], **keys)
    ).training_sequences()
    assert tokenizer.backend.convert_ids_to_tokens(sequence.ids) == list("q: <end>!\n")


@pytest.fixture(scope="module")
def donor(tmp_path_factory):
    """A model whose template closes a turn with a token that `chat_model` lacks."""
    folder = tmp_path_factory.mktemp("donor")
    tokenizer = chat_tokenizer(TEMPLATE.replace("<end>", "<over>"))
    tokenizer.backend.add_special_tokens({"eos_token": "<over>"})
    jp.save_pretrained(tiny_model(vocab_size=len(tokenizer)), folder)
    tokenizer.backend.save_pretrained(folder)
    return str(folder)


def test_a_template_from_a_model_brings_its_tokens(chat_model, donor):
    config = config_for("sft", chat_model, [{"messages": chat("q", "a")}], chat_template_path=donor)
    task = task_of(config)
    assert task._train[0][1][0].ids[-1] == task.tokenizer.eos_token_id == len(chat_tokenizer())
    assert task.end_tokens == [0, len(chat_tokenizer())]
    table = jp.load_pretrained(chat_model).params["embedding"]
    np.testing.assert_allclose(task.initial_model().params["embedding"], [*table, table.mean(axis=0)], atol=1e-6)
    with pytest.raises(jp.InputError, match="tokens that the model lacks, and LoRA cannot train"):
        task_of(config | {"use_peft": True})


def test_eos_token_closes_a_text(chat_model):
    assert shown("sft", chat_model, {"text": "ab"}, eos_token="~") == ["a{b~}"]
    with pytest.raises(jp.InputError, match="eos_token: '<over>' is not a token"):
        shown("sft", chat_model, {"text": "ab"}, eos_token="<over>")


@pytest.mark.parametrize("origin", ["its own template", long("another model")])
def test_a_base_model_tuned_on_chats_stops_at_the_end_of_its_turn(origin, chat_model, donor, command, tmp_path):
    keys = {"learning_rate": 3e-2, "output_dir": str(tmp_path / "run")}
    if origin == "another model":
        base = chat_model
        keys["chat_template_path"] = donor
    else:
        base = str(shutil.copytree(donor, tmp_path / "base"))
        backend = Tokenizer.load(base).backend
        backend.eos_token = "<end>"
        backend.save_pretrained(base)
    config = config_for("sft", base, [{"messages": chat("hi", "yo")}], lr_scheduler_type="constant", **keys)
    jp.train(config, max_steps=15)
    jp.train(config, max_steps=30)
    assert command("checkpoint", "export", tmp_path / "run", tmp_path / "out")[0] == 0
    assert len(chat_tokenizer()) in json.loads((tmp_path / "out/generation_config.json").read_text())["eos_token_id"]

    pytest.importorskip("torch")
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    prompt = tokenizer.apply_chat_template(chat("hi"), add_generation_prompt=True, return_tensors="pt")["input_ids"]
    assert tokenizer.decode(model.generate(prompt, max_new_tokens=10)[0]) == "[u]hi<over>[a]yo<over>"


def test_the_export_of_a_run_that_stored_no_closer_has_it(donor, command, tmp_path, monkeypatch):
    def store_only_the_first_end_token(_, folder):
        (folder / "generation_config.json").write_text('{"eos_token_id": 0}')

    config = config_for("sft", donor, [{"messages": chat("hi", "yo")}], output_dir=str(tmp_path / "run"))
    with monkeypatch.context() as patch:
        patch.setattr(Tokenizer, "save_generation_config", store_only_the_first_end_token)
        jp.train(config | {"data": {"train": config["data"]["train"]}}, max_steps=0)
    assert command("checkpoint", "export", tmp_path / "run", tmp_path / "out")[0] == 0
    saved = json.loads((tmp_path / "out/generation_config.json").read_text())
    assert saved == {"eos_token_id": [0, len(chat_tokenizer())]}


def test_a_completion_keeps_its_special_tokens_and_ends_with_its_turn():
    tokenizer = byte_tokenizer(TEMPLATE)
    ids = np.array([tokenizer.encode("<bos>7<end>", "")])
    drawn = types.SimpleNamespace(tokens=ids, lengths=np.array([3]), entropy=np.zeros(ids.shape))
    (completion,) = Completer(tiny_model().module.arch, tokenizer, 3).read(drawn)
    assert (completion.text, completion.truncated) == ("<bos>7", False)
