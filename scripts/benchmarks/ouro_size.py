"""Export, load and score a random model that has the published Ouro-1.4B's config."""

import resource
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
from timing import print_table

import jaxprefix as jp
from jaxprefix.models import build_module

CONFIG = {
    "model_type": "ouro",
    "vocab_size": 49_152,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "head_dim": 128,
    "total_ut_steps": 4,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "rope_scaling": None,
    "max_position_embeddings": 65_536,
    "tie_word_embeddings": False,
    "early_exit_threshold": 1.0,
    "hidden_act": "silu",
    "attention_dropout": 0.0,
    "use_sliding_window": False,
    "layer_types": ["full_attention"] * 24,
}

if __name__ == "__main__":
    started, module = time.perf_counter(), build_module(CONFIG)
    with tempfile.TemporaryDirectory() as folder:
        jp.save_pretrained(
            jp.Model.create(module, jax.jit(module.init_params)(jax.random.key(0))), folder, dtype="bfloat16"
        )
        model, size = jp.load_pretrained(folder), Path(folder, "model.safetensors").stat().st_size
    tokens = np.array([[*range(12), 20, 21], [*range(12), 30, 31]])
    shared = jp.score(model, tokens, tokens >= 20).logprobs[:, 12:]
    dense = np.take_along_axis(jax.nn.log_softmax(model.logits(tokens)[:, 11:-1]), tokens[:, 12:, None], axis=-1)[
        ..., 0
    ]
    figures = {
        "Parameters": f"{sum(x.size for x in jax.tree.leaves(model.params)):,}",
        "Bytes of the bfloat16 export": f"{size:,}",
        "Largest difference of shared and dense log-probabilities": f"{np.abs(shared - dense).max():.1e}",
        "Seconds": f"{time.perf_counter() - started:.0f}",
        "Peak memory, GB": f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.1f}",
    }
    print_table(["Measure", "Result"], figures.items())
