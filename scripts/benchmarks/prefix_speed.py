"""Shared-prefix gradients and scores, against the machine's limit, the dense path and torch."""

import argparse
import functools
import statistics
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gradients import assert_close, by_jax_grad, dense, distance, group, shared
from timing import RACE, installed, print_table, race, rounds, scratch_bytes

import jaxprefix as jp
from jaxprefix.binding import Stamp
from jaxprefix.models import Architecture

PROMPT = 512
ROWS = 8
LENGTH = 32
Rows = Iterator[list[str]]


def torch_peer(source: str, dtype: str = "float32") -> Any:
    """None unless torch is installed, and runs on the device that JAX does."""
    if not installed("torch"):
        return None
    import torch_peers

    return torch_peers.Peer(source, dtype) if torch_peers.USABLE else None


def necessary_flops(arch: Architecture) -> float:
    """Forward and backward, of every distinct token once, with no recomputation and no masked pair of tokens."""
    width = arch.hidden_size
    heads = arch.num_attention_heads * arch.head_dim
    keys_values = 2 * width * arch.num_key_value_heads * arch.head_dim
    rest = 2 * width * heads + 3 * width * arch.intermediate_size
    contexts = np.concatenate([np.arange(PROMPT), np.tile(PROMPT + np.arange(LENGTH - 1), ROWS)]) + 1
    per_token = rest + 2 * heads * contexts
    layers = arch.num_hidden_layers * (keys_values + per_token).sum() - per_token[: PROMPT - 1].sum()
    return 6.0 * (layers + (1 + ROWS * (LENGTH - 1)) * width * arch.vocab_size)


def best_rate() -> float:
    """The FLOP/s of the fastest of some single float32 products."""
    shapes = (768, 576, 1536), (1536, 1536, 1536), (2048, 2048, 2048)
    products = {2 * m * k * n: functools.partial(jnp.matmul, jnp.ones((m, k)), jnp.ones((k, n))) for m, k, n in shapes}
    return max(flops / min(runs) for flops, runs in rounds(products).items())


def fastest(seconds: dict[str, list[float]], names: list[str]) -> str:
    return min(names, key=lambda name: statistics.median(seconds[name]))


def gradient(source: str, repeats: int) -> Rows:
    peer = torch_peer(source)
    results = {}
    exact = None
    for bf16, precision in ((False, "float32"), (True, "bfloat16")):
        model = jp.load_pretrained(source, bf16=bf16)
        batch = group(model.module.arch.vocab_size, PROMPT, ROWS, LENGTH)
        ways = {"torch, packed row": peer.packed, "torch, differentiable cache": peer.cached} if peer else {}
        contenders = {
            "by default": functools.partial(shared, model, *batch),
            "recomputed": functools.partial(shared, model, *batch, activation_checkpointing=True),
            **{name: functools.partial(way, *batch, PROMPT, bf16) for name, way in ways.items()},
        }
        rates = list[float]()
        contenders["products"] = lambda rates=rates: rates.append(best_rate())
        seconds = rounds(contenders, repeats, results)
        work = f"Gradient in {precision}"
        seconds |= rounds({"dense": dense(model, *batch)}, 1, results)
        if not bf16:
            exact = results["dense"]
            for name in ("by default", "recomputed"):
                assert_close(results[name], exact, 2e-5)
            for way in ways.values():
                way(*batch, PROMPT, bf16)
                assert_close(jp.to_hf_tensors(model, exact), peer.gradient(), 2e-4)
            rate = max(rates)
            limit = [necessary_flops(model.module.arch) / rate] * repeats
            yield race(f"{work}, by default", f"The limit, at {rate / 1e9:.0f} GFLOP/s", seconds["by default"], limit)
        for name in ("by default", "recomputed") if ways else ():
            theirs = fastest(seconds, list(ways))
            yield race(f"{work}, {name}", theirs, seconds[name], seconds[theirs])
        yield race(f"{work}, recomputed", "Dense", [statistics.median(seconds["recomputed"])], seconds["dense"])
    errors = (
        f"{name} {distance(results[key], exact):.2e}" for name, key in (("shared", "by default"), ("dense", "dense"))
    )
    yield [f"Distance of the bfloat16 gradient from the float32 one: {', '.join(errors)}", *[""] * 5]


def autodiff(source: str, repeats: int) -> Rows:
    """`jax.grad` through `jp.score`, against the explicit backward pass."""
    for prompt, rows, length in ((PROMPT, ROWS, LENGTH), (64, 4, 16)):
        model = jp.load_pretrained(source)
        batch = group(model.module.arch.vocab_size, prompt, rows, length)
        results = {}
        contenders = {way.__name__: functools.partial(way, model, *batch) for way in (by_jax_grad, shared)}
        seconds = rounds(contenders, repeats, results)
        assert_close(results["by_jax_grad"], results["shared"], 1e-6)
        work = f"jax.grad, prompt {prompt}, {rows} completions of {length}"
        yield race(work, "replay.backward", seconds["by_jax_grad"], seconds["shared"])


def costs(source: str, repeats: int) -> Rows:
    model = jp.load_pretrained(source)
    batch = group(model.module.arch.vocab_size, PROMPT, ROWS, LENGTH)
    stamp = Stamp.of(model)
    for name, checkpointing in (("recomputed", True), ("kept", False)):
        step = jax.jit(lambda model, flag=checkpointing: shared(model, *batch, activation_checkpointing=flag))
        yield [
            f"Scratch of the float32 gradient, activations {name}: {scratch_bytes(step, model) / 1e6:.0f} MB",
            *[""] * 5,
        ]
    (seconds,) = rounds({"check": lambda: stamp.check(Stamp.of(model), "program")}).values()
    yield ["One binding check", "", f"{statistics.median(seconds):.3f}", "", "", ""]


def labels(source: str, repeats: int) -> Rows:
    """The shape of scoring BANKING77's intents after a block of examples."""
    model = jp.load_pretrained(source)
    peer = torch_peer(source)
    results = {}
    tokens, cotangent = group(model.module.arch.vocab_size, 500, 77, 5)
    contenders = {"ours": lambda: jp.score(model, tokens, cotangent != 0).logprobs}
    if peer:
        seconds = rounds(contenders | {"theirs": lambda: peer.logprobs(tokens[:2], 5)}, repeats, results)
        np.testing.assert_allclose(results["ours"][:2, 500:], results["theirs"], atol=2e-3)
        theirs = np.multiply(seconds["theirs"], 77 / 2)
        yield race(
            "Scores of 77 labels of 5 tokens after 500", "transformers, scaled from two rows", seconds["ours"], theirs
        )


if __name__ == "__main__":
    benchmarks = {f.__name__: f for f in (gradient, autodiff, costs, labels)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="A hub id or a folder.")
    parser.add_argument("names", nargs="*", default=list(benchmarks), help=", ".join(benchmarks))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print_table(RACE, (row for name in arguments.names for row in benchmarks[name](arguments.model, arguments.repeats)))
