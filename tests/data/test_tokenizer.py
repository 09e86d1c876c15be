import re

import jax
import pytest
import tokenizers
import transformers

import jaxprefix as jp
from jaxprefix import InputError
from jaxprefix.data import Tokenizer
from tests.tiny import tiny_model

TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}{{ ':' if add_generation_prompt }}"


def tokenizer(space=" "):
    """It adds a start token, and merges a space into "yes" and "no". With "▁" it is like SentencePiece."""
    merges = [(space, "y"), (f"{space}y", "e"), (f"{space}ye", "s"), (space, "n"), (f"{space}n", "o")]
    symbols = ["<s>", "</s>", space, *"Answer:yohi\n", *map("".join, merges)]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({s: i for i, s in enumerate(symbols)}, merges))
    core.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    core.decoder = tokenizers.decoders.Fuse()
    if space != " ":
        core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
        core.decoder = tokenizers.decoders.Metaspace()
    backend = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )
    return Tokenizer(backend, {})


@pytest.mark.parametrize("space", [" ", "▁"])
@pytest.mark.parametrize(("prompt", "answer"), [("Answer: ", "yes"), ("Answer: ", "no"), ("Answer:", " yes")])
def test_no_text_is_lost_or_doubled_where_a_prompt_ends(space, prompt, answer):
    t = tokenizer(space)
    ids = t.encode_prompt(prompt, "row")
    completion = t.encode_completion(ids, answer, "row")
    assert completion
    assert t.decode(ids + completion) == prompt + answer


@pytest.mark.parametrize("prompt", ["hi", "<s>hi", [{"role": "user", "content": "hi"}]])
def test_there_is_one_start_token_and_it_comes_first(prompt):
    t = tokenizer()
    ids = t.encode_prompt(prompt, "row")
    ids += t.encode_completion(ids, "yes", "row")
    assert (ids[0], ids.count(0)) == (0, 1)


def test_ids_in_the_padding_of_a_wide_head_decode_to_nothing():
    t = tokenizer()
    assert t.decode([*t.encode_prompt("hi", "row"), len(t) + 2]) == "hi"


def test_a_chat_without_a_template_names_its_row():
    with pytest.raises(InputError, match=r"f:3: .* no chat template"):
        Tokenizer.of_characters(["hi"]).encode_prompt([{"role": "user", "content": "hi"}], "f:3")


def test_half_a_character_names_its_row():
    with pytest.raises(InputError, match=r"f:3: .*\\ud83d"):
        tokenizer().encode_prompt("hi\ud83d", "f:3")


def test_an_adapters_own_template_and_its_bases_end_tokens_are_used(tmp_path):
    jp.save_pretrained(base := tiny_model(eos_token_id=[1, 5]), tmp_path / "base")
    jp.save_adapter(jp.add_lora(jax.random.key(0), base), tmp_path / "adapter", tmp_path / "base")
    tokenizer().save(tmp_path / "adapter")
    loaded = Tokenizer.load(tmp_path / "adapter")
    assert (loaded.template(""), loaded.end_tokens) == (TEMPLATE, {1, 5})


def test_no_end_token_comes_between_a_prompt_and_its_answer():
    t = tokenizer()
    wrap = tokenizers.processors.TemplateProcessing(single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)])
    t.backend.backend_tokenizer.post_processor = wrap
    ids = t.encode_prompt("hi", "row")
    assert t.backend.decode(ids + t.encode_text_answer(ids, "yo", "row")) == "<s>hiyo</s>"


@pytest.mark.parametrize("space", [" ", "▁"])
@pytest.mark.parametrize("completion", [" yes", "hi", "hi<s>yo"])
def test_a_completion_reads_as_it_does_after_its_prompt(space, completion):
    t = tokenizer(space)
    symbols = re.findall("<s>| yes|.", completion)
    ids = t.backend.convert_tokens_to_ids([symbol.replace(" ", space) for symbol in symbols])
    assert t.decode_completion(t.closed(ids)) == completion


def test_a_character_without_a_token_is_reported_once(caplog):
    for t in (tokenizer(), Tokenizer.of_characters(["hi"])):
        caplog.clear()
        t.encode_prompt("hi" + t.backend.eos_token, "f:1")
        t.encode_prompt("hi>", "f:2")
        t.encode_prompt(">", "f:3")
        assert caplog.messages == ["f:2: the tokenizer has no token for '>', so the model never sees it."]
