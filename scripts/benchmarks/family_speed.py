"""The shared gradient against the dense one, for a model of about 100M parameters with each kind of layer."""

import argparse
import functools
from collections.abc import Iterator

import jax
from gradients import assert_close, dense, group, shared
from shapes import QWEN3_5_2B, random_model
from timing import median_seconds, print_table

PROMPT = 512
ROWS = 8
LENGTH = 32
# A row's last token is scored without being run.
TOKEN_RATIO = ROWS * (PROMPT + LENGTH - 1) / (PROMPT + ROWS * (LENGTH - 1))

MODELS = {
    # A small Qwen3 mixture, in which a token goes to 4 of 32 experts.
    "experts": {
        "model_type": "qwen3_moe",
        "vocab_size": 49_152,
        "hidden_size": 512,
        "intermediate_size": 1536,
        "num_hidden_layers": 6,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 256,
        "norm_topk_prob": True,
        "tie_word_embeddings": True,
    },
    # Gemma 3 270M with 12 of its 18 layers and a smaller vocabulary. Its window is cut to a quarter of the prompt.
    "window": {
        "model_type": "gemma3_text",
        "vocab_size": 49_152,
        "hidden_size": 640,
        "intermediate_size": 2048,
        "num_hidden_layers": 12,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "sliding_window": 128,
    },
    # Qwen3.5-2B at a quarter of its width, with 16 of its 24 layers, half of its heads and a smaller vocabulary.
    "hybrid": {
        **QWEN3_5_2B,
        "vocab_size": 49_152,
        "hidden_size": 512,
        "intermediate_size": 1536,
        "num_hidden_layers": 16,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "linear_num_key_heads": 8,
        "linear_num_value_heads": 8,
    },
}
HEADER = ["Model", "Parameters", "Dense, s", "Shared, s", "Speed-up", "Of the token ratio"]


def speed_ups(names: list[str], repeats: int) -> Iterator[list[str]]:
    for name in names:
        model = random_model(MODELS[name])
        batch = group(model.module.arch.vocab_size, PROMPT, ROWS, LENGTH)
        ways = {
            "by default": functools.partial(shared, model, *batch),
            "recomputed": functools.partial(shared, model, *batch, activation_checkpointing=True),
        }
        results: dict[str, object] = {}
        seconds = median_seconds(ways, repeats, results)
        seconds |= median_seconds({"dense": dense(model, *batch)}, 1, results)
        parameters = sum(x.size for x in jax.tree.leaves(model.params))
        for way in ways:
            assert_close(results[way], results["dense"], 1e-4)
            speed_up = seconds["dense"] / seconds[way]
            times = f"{seconds['dense']:.3g}", f"{seconds[way]:.3g}"
            ratios = f"{speed_up:.2f}", f"{speed_up / TOKEN_RATIO:.2f}"
            yield [f"{MODELS[name]['model_type']}, {way}", f"{parameters / 1e6:.0f}M", *times, *ratios]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS), help=f"By default all: {', '.join(MODELS)}.")
    parser.add_argument("--repeats", type=int, default=3, help="How often the shared gradient is timed.")
    arguments = parser.parse_args()
    print(f"Dense rows have {TOKEN_RATIO:.2f} times the tokens of the tree.")
    print_table(HEADER, speed_ups(arguments.names, arguments.repeats))


if __name__ == "__main__":
    main()
