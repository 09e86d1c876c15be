"""Budgets for what the trainer's programs do on a GPU, by its compiler. `test_estimate.py` runs this file."""

import json
import math

import pytest
from gpu_counts import step_config, walked
from shapes import QWEN3_1_7B, QWEN3_5_2B, QWEN3_30B_A3B

from jaxprefix.cli.main import main
from jaxprefix.estimating import estimate
from jaxprefix.estimating.cards import CARDS
from jaxprefix.estimating.counts import Counts
from jaxprefix.estimating.hlo import Hlo
from tests.every_task import TASKS, config_of
from tests.models.families import PLAIN, tiny_config

LAYERS = 2
MODEL = QWEN3_1_7B | {"num_hidden_layers": LAYERS, "vocab_size": 32_768}
MATRICES = 32_768 * 2048 + LAYERS * 2048 * (2 * 2048 + 2 * 1024 + 3 * 6144)
WINDOWS = MODEL | {"model_type": "gemma3_text", "sliding_window": 128, "sliding_window_pattern": 2}
HYBRID = QWEN3_5_2B | {"num_hidden_layers": 4, "vocab_size": 32_768}  # Only its last layer attends.
# With the two query heads to a key head that `MODEL` has. More would copy the cached values, as in any family.
EXPERTS = QWEN3_30B_A3B | {"num_hidden_layers": LAYERS, "vocab_size": 32_768, "num_key_value_heads": 16}
SHAPE = 512, 8, 32
TOKENS = 512 + 8 * 31
CUDNN = "__cudnn$fmhaScaleBiasSoftmax"


@pytest.fixture
def programs(monkeypatch):
    """The last program of each name that a training step has called."""
    executables = {}
    observe = Counts.observe

    def keep(counts, call):
        executables[call.name] = call.executable
        observe(counts, call)

    monkeypatch.setattr(Counts, "observe", keep)
    return executables


def hlo(executable):
    return Hlo(executable.as_text())


def test_grpo_on_an_h100(programs):
    peak, _, counts = walked(MODEL, "grpo", (512, 16, 256))
    assert counts.slots / counts.tokens <= 1.25
    assert counts.decoding()["host_synchronisations"] == 1
    assert 1 < counts.decoding()["bytes_moved_over_needed"] <= 1.3
    assert peak.holders["weights"] == pytest.approx(4 * MATRICES, rel=1e-3)
    assert peak.holders["optimizer state"] == pytest.approx(8 * MATRICES, rel=1e-3)
    assert programs["update"].memory_analysis().temp_size_in_bytes < 0.1 * MATRICES
    assert hlo(programs["fill"]).calls_of(CUDNN) == LAYERS


@pytest.mark.long
@pytest.mark.parametrize("checkpointing", [None, True])
def test_a_tree_is_not_padded_and_runs_cudnn_forward_once(checkpointing, programs):
    counts = walked(MODEL | {"head_dim": 96}, "sft", SHAPE, activation_checkpointing=checkpointing).counts
    assert counts.slots / counts.tokens <= 1.25
    assert 4 * TOKENS / counts.work >= 0.8
    assert hlo(programs["forward"]).calls_of(CUDNN) == LAYERS
    assert hlo(programs["backward"]).calls_of(f"{CUDNN}Backward") == LAYERS
    assert hlo(programs["backward"]).calls_of(CUDNN) == 0


@pytest.mark.long
@pytest.mark.parametrize(("family", "cudnn_calls"), [("gemma3_text", LAYERS), ("gemma2", 0)])
def test_a_model_with_windows_has_the_same_budgets(family, cudnn_calls, programs):
    """Gemma 2 caps its scores, which cuDNN cannot do."""
    model = WINDOWS | {"model_type": family}
    peak, _, counts = walked(model, "grpo", (512, 16, 256))
    assert counts.slots / counts.tokens <= 1.25
    assert counts.decoding()["host_synchronisations"] == 1
    assert 1 < counts.decoding()["bytes_moved_over_needed"] <= 1.3
    assert peak.holders["weights"] == pytest.approx(4 * MATRICES, rel=1e-3)
    assert hlo(programs["fill"]).calls_of(CUDNN) == cudnn_calls

    counts = walked(model, "sft", SHAPE).counts
    assert counts.slots / counts.tokens <= 1.25
    assert 4 * TOKENS / counts.work >= 0.8
    assert hlo(programs["forward"]).calls_of(CUDNN) == cudnn_calls
    assert hlo(programs["backward"]).calls_of(CUDNN) == 0
    for name in ("fill", "pull_piece", "forward", "backward"):
        assert hlo(programs[name]).host_synchronisations() == 0, name


@pytest.mark.long
@pytest.mark.parametrize("family", PLAIN)
def test_every_family_is_estimated(family, tmp_path):
    model = tiny_config(family) | {"vocab_size": 128}
    report = estimate(step_config(tmp_path, model, "grpo", (8, 2, 4)), device="h100")
    assert report["fits"]
    assert report["decoding_step"]["exchanged_gb"] == 0


@pytest.mark.long
def test_four_query_heads_to_a_key_head_do_not_multiply_the_bytes_moved():
    counts = walked(MODEL | {"num_attention_heads": 32}, "grpo", (512, 16, 1024)).counts
    assert counts.decoding()["bytes_moved_over_needed"] <= 1.6


@pytest.mark.long
def test_a_frozen_base_is_held_once_in_bfloat16():
    peak = walked(MODEL, "grpo", SHAPE, use_peft=True, beta=0.1).peak
    held = sum(size for name, size in peak.holders.items() if "weights" in name)
    assert held == pytest.approx(2 * MATRICES, rel=0.02)


def test_four_cards_exchange_nothing_while_they_decode(programs):
    peak, _, counts = walked(MODEL, "grpo", SHAPE, prompts=4, cards=4)
    assert counts.decoding()["exchanged_gb"] == 0
    assert counts.decoding()["host_synchronisations"] == 1
    assert hlo(programs["gathered"]).bytes_exchanged() == pytest.approx(2 * MATRICES, rel=0.01)
    assert peak.holders["optimizer state"] == pytest.approx(8 * MATRICES / 4, rel=0.01)


@pytest.mark.long
def test_a_hybrid_decodes_without_copying_its_states(programs):
    counts = walked(HYBRID, "grpo", (512, 16, 256)).counts
    assert counts.slots / counts.tokens <= 1.25
    assert counts.decoding()["host_synchronisations"] == 1
    assert 1 < counts.decoding()["bytes_moved_over_needed"] <= 1.3
    assert hlo(programs["fill"]).calls_of(CUDNN) == 1
    for name in ("fill", "fold", "pull_piece"):
        assert hlo(programs[name]).host_synchronisations() == 0, name
    # Moving one row's snapshot must cost less than reading those of all rows.
    assert hlo(programs["fold"]).bytes_moved() < programs["empty_states"].memory_analysis().output_size_in_bytes


@pytest.mark.long
def test_a_hybrids_tree_is_not_padded_and_waits_for_the_host_in_no_layer(programs):
    counts = walked(HYBRID, "sft", SHAPE).counts
    assert counts.slots / counts.tokens <= 1.25
    assert 4 * TOKENS / counts.work >= 0.8
    assert hlo(programs["forward"]).calls_of(CUDNN) == 1
    assert hlo(programs["backward"]).calls_of(CUDNN) == 0
    for name in ("forward", "backward"):
        assert hlo(programs[name]).host_synchronisations() == 0, name


@pytest.mark.long
def test_four_cards_exchange_nothing_while_a_hybrid_decodes(programs):
    counts = walked(HYBRID, "grpo", SHAPE, prompts=4, cards=4).counts
    assert counts.decoding()["exchanged_gb"] == 0
    assert hlo(programs["fold"]).bytes_exchanged() == 0


@pytest.mark.long
def test_experts_decode_without_copying_their_matrices(programs):
    counts = walked(EXPERTS, "grpo", (512, 16, 256)).counts
    assert counts.slots / counts.tokens <= 1.25
    assert counts.decoding()["host_synchronisations"] == 1
    assert 1 < counts.decoding()["bytes_moved_over_needed"] <= 1.3
    assert hlo(programs["fill"]).calls_of(CUDNN) == LAYERS
    for name in ("fill", "pull_piece"):
        assert hlo(programs[name]).host_synchronisations() == 0, name


@pytest.mark.long
def test_a_tree_with_experts_is_not_padded_and_two_cards_hold_half_of_them_each(programs):
    peak, _, counts = walked(EXPERTS, "sft", SHAPE, cards=2, mesh={"expert": 2})
    assert counts.slots / counts.tokens <= 1.25
    assert 4 * TOKENS / counts.work >= 0.8
    assert hlo(programs["forward"]).calls_of(CUDNN) == LAYERS
    assert hlo(programs["backward"]).calls_of(CUDNN) == 0
    for name in ("forward", "backward"):
        assert hlo(programs[name]).host_synchronisations() == 0, name

    in_experts = LAYERS * 128 * 3 * 2048 * 768
    elsewhere = 2 * 32_768 * 2048 + LAYERS * 2048 * (2 * 4096 + 2 * 2048 + 128)
    assert peak.holders["weights"] == pytest.approx(4 * (elsewhere + in_experts / 2), rel=1e-3)
    assert hlo(programs["forward"]).bytes_exchanged() < 0.05 * in_experts


@pytest.mark.long
def test_a_t4_waits_for_the_host_in_no_layer(programs):
    walked(MODEL, "grpo", SHAPE, card="t4")
    for name in ("fill", "step", "pull_piece"):
        assert hlo(programs[name]).host_synchronisations() == 0, name


@pytest.mark.parametrize("name", ["rltt", "dpo", "choice", "ctc", "lfmmi"])
@pytest.mark.long
def test_the_other_tasks_compile(name, programs, tmp_path):
    report = estimate(config_of(name, tmp_path), device="l4")
    assert report["fits"]
    assert programs.keys() >= {"update", *TASKS[name].programs}


@pytest.mark.long
def test_episodes_that_branch_are_estimated(programs):
    report = estimate("guess_number", "branching=[4,2]", "data.max_eval_rows=128", device="l4")
    assert report["fits"]
    assert programs.keys() >= {"step", "pull_piece", "update"}


@pytest.mark.long
def test_a_run_that_does_not_fit_names_keys_under_which_it_does(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", str(12 * MATRICES / CARDS["h100"].memory))
    (tmp_path / "run.yaml").write_text(json.dumps(step_config(tmp_path, MODEL, "sft", SHAPE)))

    def run(*overrides):
        with pytest.raises(SystemExit, match="0"):
            main(["estimate", str(tmp_path / "run.yaml"), *overrides, "--device", "h100"])
        return json.loads(capsys.readouterr().out)

    report = run()
    assert not report["fits"]
    assert math.isclose(sum(report["memory_gb"].values()), report["peak_gb"], abs_tol=0.01)
    assert run(*report["would_fit_with"])["fits"]
