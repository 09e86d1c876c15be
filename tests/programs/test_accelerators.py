"""What can be known of GPUs and TPUs without one: that each step lowers, and that the fused kernels are fed rightly."""

import functools
import re
import sys
import types

import jax
import numpy as np
import optax
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn

import jaxprefix as jp
from jaxprefix.binding import Stamp, is_traced
from jaxprefix.kernels import fused
from tests.runs import TINY, task_of
from tests.speech.tones import speech_config
from tests.tiny import dense_gradient, normal, relative_error, tiny_model

CUDNN_CALLS = "__cudnn$fmhaScaleBiasSoftmax", "__cudnn$fmhaScaleBiasSoftmaxBackward"
WIDE = TINY | {"hidden_size": 64, "num_attention_heads": 1}
ROWS = [
    {"prompt": "x" * 140 + letter, "completion": "a", "chosen": "a", "rejected": "b", "answer": "a"} for letter in "cd"
]
ROLLOUTS = {"reward_funcs": [lambda prompts, **_: range(len(prompts))], "max_completion_length": 3}
TASKS = {
    "grpo": ROLLOUTS | {"beta": 0.1},
    "rltt": ROLLOUTS | {"model": WIDE | {"family": "ouro", "depth": 2}},
    "sft": {"use_peft": True},
    "dpo": {},
    "choice": {"choices": ["a", "b"]},
    "ctc": None,
    "hmm": None,
    "lfmmi": None,
}


def pretend(platform, monkeypatch):
    card = types.SimpleNamespace(platform=platform, compute_capability="9.0" if platform == "gpu" else "")
    monkeypatch.setattr("jaxprefix.kernels.platform.jax", types.SimpleNamespace(local_devices=lambda: [card]))


@pytest.fixture
def exported(platform, monkeypatch):
    """Export each of the package's jitted functions when it is called, in place of running it, and keep the texts."""
    texts, name = {}, {"gpu": "cuda"}.get(platform, platform)
    # A compiled kernel's calling convention is promised only to the jaxlib that lowered it.
    kernels = [jax.export.DisabledSafetyCheck.custom_call(call) for call in CUDNN_CALLS]

    def export(jitted, *args, **kwargs):
        if is_traced(args):
            return jitted(*args, **kwargs)
        text = jax.export.export(jitted, platforms=[name], disabled_checks=kernels)(*args, **kwargs).mlir_module()
        texts[jitted.__name__] = texts.get(jitted.__name__, "") + text
        return jax.tree.map(lambda x: np.ones(x.shape, x.dtype), jitted.eval_shape(*args, **kwargs))

    modules = [module for name, module in sys.modules.items() if name.startswith("jaxprefix.")]
    for owner, attribute, value in [(m, *item) for m in modules for item in vars(m).items()] + [
        (Stamp, "of", Stamp.of)
    ]:
        if isinstance(value, jax.stages.Wrapped):
            exporting = functools.partial(export, value)
            exporting.eval_shape = value.eval_shape
            monkeypatch.setattr(owner, attribute, exporting)
    pretend(platform, monkeypatch)
    # JAX asks the installed cuDNN for its version while it traces.
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91_100)
    return texts


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
@pytest.mark.parametrize("name", TASKS)
def test_every_program_of_a_training_step_lowers_with_no_host_callback(name, platform, exported, tmp_path):
    language = {"task": name, "model": WIDE, "data": {"train": ROWS}, "output_dir": "", "bf16": True}
    task = task_of(speech_config(tmp_path, name) if TASKS[name] is None else language | TASKS[name])
    model, optimizer = task.initial_model(), optax.adamw(1e-3)
    jp.apply_gradients(model, task.gradients(model, 0)[0], optimizer, optimizer.init(model.params), donate=True)
    if TASKS[name] is None:
        attending = set()
        assert "_gradient" in exported
    elif name in ("grpo", "rltt"):
        attending = {"fill", "pull_piece"}
        assert "step" in exported
    else:
        attending = {"forward", "backward"}
    assert {"of", "_update"} <= exported.keys()
    assert not any(re.search(r"custom_call @\S*callback|stablehlo.(send|recv)", text) for text in exported.values())
    for program in attending:
        assert {"gpu": "__cudnn$fmha", "tpu": "tpu_custom_call"}[platform] in exported[program]


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_a_decoding_step_is_one_program_with_no_loop_and_a_bfloat16_cache(exported):
    model = tiny_model()
    model = model.replace(module=model.module.with_arch(bf16=True))
    jp.generate(jax.random.key(0), model, [[1, 2, 3], [1, 4]], max_new_tokens=1, num_generations=20)
    assert "stablehlo.while" not in exported["step"]
    assert re.search(r"tensor<2x2x\d+x8xbf16>", exported["step"])
    assert not re.search(r"tensor<2x2x\d{4,}x8xf32>", exported["step"])


@pytest.mark.parametrize(
    ("platform", "name", "options"),
    [("gpu", "cudnn", {"implementation": "xla"}), ("tpu", "splash", {"interpret": True})],
)
def test_a_fused_kernel_gives_the_trees_gradient(platform, name, options, monkeypatch):
    """The splash kernel is interpreted; cuDNN is stood in for by XLA's form of the same call."""
    kernel, calls = functools.partial(getattr(fused, name), **options), []
    monkeypatch.setattr(fused, name, lambda *arrays: calls.append(arrays[3].shape) or kernel(*arrays))
    pretend(platform, monkeypatch)
    model, random = tiny_model(head_dim=64, num_hidden_layers=1), np.random.default_rng(0)
    tokens = np.hstack([np.tile(random.integers(0, 23, 100), (4, 1)), random.integers(0, 23, (4, 25))])
    scored, cotangent = tokens * 0 + np.arange(125) >= 100, normal(random, tokens.shape)
    rounded = model.replace(module=model.module.with_arch(bf16=True))
    with jax.numpy_dtype_promotion("standard"):  # The stand-in mixes dtypes.
        grads = jp.score(rounded, tokens, scored, token_budget=128).backward(rounded, cotangent).params
    assert set(calls) == {(128, 128), (128, 256)}
    exact, dense = (dense_gradient(each, tokens, scored, cotangent) for each in (model, rounded))
    assert relative_error(grads, exact) < 1.5 * relative_error(dense, exact) < 0.1
