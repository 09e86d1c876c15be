"""Reward models against TRL's use of transformers' classifiers."""

import json
import shutil
import string

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxprefix as jp
from jaxprefix.data import Example, Tokenizer
from jaxprefix.errors import ChangedInputError, RewardError
from jaxprefix.language.completer import Completion
from jaxprefix.rollouts.reward_files import rewards_fingerprint
from jaxprefix.rollouts.reward_model import RewardModel
from jaxprefix.rollouts.rewards import Rewards
from tests.marks import long
from tests.runs import chat, count_ones, grpo_config, read_lines
from tests.tiny import tiny_model

TEMPLATE = "{{ rubric }}{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}"
ANSWERS = ["four", "fourteen", "", "four"]


def save_judge(folder, *, seed=0, labels=1, pad_token="<end>"):
    """Write a tiny classifier, whose tokenizer and template are not those of the model that is trained."""
    tokenizer = Tokenizer.of_characters([string.printable, "\N{SECTION SIGN}"])
    tokenizer.backend.chat_template = TEMPLATE
    tokenizer.backend.pad_token = pad_token
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 128, "bos_token_id": None, "eos_token_id": 0}
    model = tiny_model(seed, architectures=["LlamaForSequenceClassification"], num_labels=labels, **sizes)
    jp.save_pretrained(model, folder)
    tokenizer.backend.save_pretrained(folder)
    tensors = {name: np.ascontiguousarray(x) for name, x in jp.to_hf_tensors(model).items()}
    tensors["score.weight"] = tensors.pop("lm_head.weight")[:labels]
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return str(folder)


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    return save_judge(tmp_path_factory.mktemp("models") / "judge")


def batch(prompts, answers=ANSWERS):
    examples = [Example(f"rows.jsonl:{line}", prompt, {}) for line, prompt in enumerate(prompts, 1) for _ in answers]
    return examples, [Completion([], answer, False, 0.0) for _ in prompts for answer in answers]


@pytest.mark.parametrize("pad_token", [None, "<unknown>"])
@pytest.mark.parametrize(
    "prompts", [["2+2=", "2+12= "], [chat("2+2?"), chat("2+2?", "4", "and 10?")]], ids=["text", "chat"]
)
def test_rewards_and_their_name_are_those_of_trl(prompts, pad_token, chat_model, tmp_path):
    trl = pytest.importorskip("trl")
    datasets = pytest.importorskip("datasets")
    source = save_judge(tmp_path / "judge", pad_token=pad_token)
    examples, completions = batch(prompts)
    options = {"chat_template_kwargs": {"rubric": "Be brief. "}}
    got = Rewards([source], None, **options)(examples, completions, None)

    rows = [{"prompt": example.prompt} for example in examples]
    arguments = trl.GRPOConfig(str(tmp_path / "trl"), use_cpu=True, bf16=False, **options)
    trainer = trl.GRPOTrainer(chat_model, source, arguments, datasets.Dataset.from_list(rows))
    answers = [c.text if isinstance(prompts[0], str) else chat("", c.text)[1:] for c in completions]
    wanted = trainer._calculate_rewards(rows, [row["prompt"] for row in rows], answers, [[]] * len(rows))
    np.testing.assert_allclose(got.total, wanted[:, 0], atol=1e-5)
    assert got.metrics[f"rewards/{trainer.reward_func_names[0]}/mean"] == pytest.approx(got.total.mean())


@pytest.mark.parametrize("family", ["qwen3", long("qwen3_moe")])
def test_a_sharded_bfloat16_checkpoint_of_transformers_is_read(family, judge, tmp_path):
    torch = pytest.importorskip("torch")
    from transformers import AutoConfig, AutoModelForSequenceClassification

    torch.manual_seed(0)
    tokenizer = Tokenizer.load(judge)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"vocab_size": len(tokenizer), "num_hidden_layers": 1}
    if family == "qwen3_moe":
        sizes |= {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
    config = AutoConfig.for_model(family, num_labels=1, initializer_range=0.3, **sizes)
    AutoModelForSequenceClassification.from_config(config).bfloat16().save_pretrained(tmp_path, max_shard_size="10KB")
    tokenizer.backend.save_pretrained(tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    peer = AutoModelForSequenceClassification.from_pretrained(tmp_path, dtype=torch.float32)
    wanted = [peer(torch.tensor([tokenizer.encode("2+2=" + answer, "")])).logits.item() for answer in ANSWERS]
    np.testing.assert_allclose(RewardModel(str(tmp_path)).score(*batch(["2+2="])), wanted, atol=1e-4)


def test_a_model_in_bfloat16_gives_nearly_the_same_rewards(judge):
    narrow = RewardModel(judge, bf16=True)
    assert {x.dtype for x in jax.tree.leaves(narrow._model.params) if x.ndim == 3} == {jnp.dtype(jnp.bfloat16)}
    np.testing.assert_allclose(narrow.score(*batch(["2+2="])), RewardModel(judge).score(*batch(["2+2="])), atol=0.05)


def test_other_rows_of_about_the_same_size_compile_nothing(judge, compilations):
    model = RewardModel(judge)
    model.score(*batch(["2+2=", "3+3="]))
    before = compilations()
    model.score(*batch(["12+2=", "1="], ["fourteen", "one", "no", "fourteen!"]))
    assert compilations() == before


def test_a_row_that_is_too_long_is_named(judge):
    with pytest.raises(RewardError, match=r"judge cannot score rows.jsonl:2: .* has 130 tokens, more than .*=128"):
        RewardModel(judge).score(*batch(["short", "x" * 126]))


def test_what_is_no_reward_model_is_refused(judge, chat_model, tmp_path):
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter/adapter_config.json").write_text(json.dumps({"base_model_name_or_path": judge}))
    messages = {
        chat_model: "must be a ...ForSequenceClassification",
        save_judge(tmp_path / "two", labels=2): "has one label",
        f"{tmp_path}/adapter": "is a LoRA adapter",
        f"{tmp_path}/gone": "is not a folder",
    }
    for source, message in messages.items():
        with pytest.raises(jp.InputError, match=f"reward_funcs: .*{message}"):
            Rewards([source], None)


def test_a_hub_model_is_bound_to_its_commit(judge, tmp_path, monkeypatch):
    commits = {None: "a" * 40, "v1": "a" * 40}
    shutil.copytree(judge, tmp_path / commits[None])
    monkeypatch.setattr("jaxprefix.checkpoints.hub.download", lambda _, revision, **__: tmp_path / commits[revision])
    assert RewardModel("org/judge@v1").name == "judge"
    before = rewards_fingerprint(["org/judge"])
    commits[None] = "b" * 40
    assert rewards_fingerprint(["org/judge"]) != before
    assert rewards_fingerprint(["org/judge@v1"]) == before


def test_a_run_learns_from_a_reward_model_that_may_move_but_not_change(judge, tmp_path):
    config = grpo_config(tmp_path, reward_funcs=[count_ones, judge], reward_weights=[0, 1], logging_steps=1)
    jp.train(config, max_steps=1)
    moved = shutil.copytree(judge, tmp_path / "moved/judge")
    jp.train(config, max_steps=2, reward_funcs=[count_ones, str(moved)])
    for line in read_lines(tmp_path / "run/metrics.jsonl")[1:]:
        assert line["reward"] == line["rewards/judge/mean"]
        assert line["grad_norm"] > 0
    samples = read_lines(tmp_path / "run/completions.jsonl")[-4:]
    wanted = RewardModel(judge).score(*batch([samples[0]["prompt"]], [row["completion"] for row in samples]))
    np.testing.assert_allclose([row["reward"] for row in samples], wanted, atol=1e-5)

    shutil.rmtree(moved)
    with pytest.raises(ChangedInputError, match="reward_funcs: the contents have changed"):
        jp.train(config, reward_funcs=[count_ones, save_judge(moved, seed=1)])
