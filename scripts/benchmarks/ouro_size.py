"""Export, load and score a random model that has the published Ouro-1.4B's config."""

import resource
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
from shapes import OURO_1_4B, random_model
from timing import print_table

import jaxprefix as jp

if __name__ == "__main__":
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        jp.save_pretrained(random_model(OURO_1_4B), folder, dtype="bfloat16")
        model = jp.load_pretrained(folder)
        size = Path(folder, "model.safetensors").stat().st_size
    tokens = np.array([[*range(12), 20, 21], [*range(12), 30, 31]])
    shared = jp.score(model, tokens, tokens >= 20).logprobs[:, 12:]
    log_p = jax.nn.log_softmax(model.logits(tokens)[:, 11:-1])
    dense = np.take_along_axis(log_p, tokens[:, 12:, None], axis=-1)[..., 0]
    figures = {
        "Parameters": f"{sum(x.size for x in jax.tree.leaves(model.params)):,}",
        "Bytes of the bfloat16 export": f"{size:,}",
        "Largest difference of shared and dense log-probabilities": f"{np.abs(shared - dense).max():.1e}",
        "Seconds": f"{time.perf_counter() - started:.0f}",
        "Peak memory, GB": f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.1f}",
    }
    print_table(["Measure", "Result"], figures.items())
