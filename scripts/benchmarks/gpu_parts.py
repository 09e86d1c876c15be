"""The parts of `gpu.py`. Each prints rows of a table, at the precision that a run would choose on this device."""

import functools
import sys
from collections.abc import Iterator
from typing import NamedTuple

import automata_speed
import jax
import numpy as np
import optax
import trainer_speed
from decoding_speed import GENERATE, bandwidth, decoder, prompt_for
from gradients import dense, distance, group, shared
from prefix_speed import fastest, torch_peer
from shapes import QWEN3_0_6B, random_model
from timing import alone, installed, race, rounds, table_row

import jaxprefix as jp
from jaxprefix.kernels.platform import Platform

Rows = Iterator[list[str]]


class Scale(NamedTuple):
    """A group is a prompt's length, its completions and their length. CTC has a batch, frames, classes and labels."""

    name: str
    model: dict
    parity_prompt: int
    gradient_groups: list[tuple[int, int, int]]
    decoding_groups: list[tuple[int, int, int]]
    grpo_group: tuple[int, int, int]
    ctc: tuple[int, int, int, int]
    repeats: int


SMALL = QWEN3_0_6B | {
    "vocab_size": 1024,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
FULL = Scale(
    name="Qwen3-0.6B",
    model=QWEN3_0_6B,
    parity_prompt=2200,  # TF32 cannot hold a position past 2,048.
    gradient_groups=[(512, 8, 32), (1024, 8, 256)],
    decoding_groups=[(2048, 16, 128), (512, 64, 128)],
    grpo_group=(512, 16, 128),
    ctc=(32, 1000, 84, 200),
    repeats=3,
)
TINY = Scale("a tiny model", SMALL, 20, [(20, 4, 8)], [(20, 4, 8)], (20, 4, 8), (2, 20, 8, 4), repeats=1)


def parity(_: str, scale: Scale) -> Rows:
    """Compare a program's and a cache's gradient with the dense one in full float32, on a small model."""
    exact = random_model(SMALL)
    modes = [("float32", False, "highest", 2e-5)]
    if not Platform.current().is_cpu:
        modes.append(("float32 at JAX's default precision", False, "default", 1e-2))
    if Platform.current().has_bf16:
        modes.append(("bfloat16", True, "default", 4e-2))
    prompt = prompt_for(exact, scale.parity_prompt)
    passed = True
    for name, bf16, precision, bound in modes:
        model = random_model(SMALL, bf16=bf16)
        with jax.default_matmul_precision(precision):
            cache = jp.prefix_cache(model, [prompt]).select([0] * 4)
            cache, _ = cache.generate(jax.random.key(0), model, max_new_tokens=8)
            cotangent = np.float32([[1], [-1], [2], [0.5]]) * cache.sampled
            replay = cache.replay(model)
            grads = {
                "cache": replay.backward(model, cotangent).params,
                "program": shared(model, cache.tokens, cotangent),
            }
        with jax.default_matmul_precision("highest"):
            wanted = dense(exact, cache.tokens, cotangent)()
            log_p = jax.nn.log_softmax(exact.logits(cache.tokens)[:, :-1])
        logprobs = np.take_along_axis(np.asarray(log_p), cache.tokens[:, 1:, None], axis=-1)[..., 0]
        errors = {f"A {source}'s gradient": distance(got, wanted) for source, got in grads.items()}
        errors["Sampled log-probabilities"] = distance(replay.logprobs[:, 1:], logprobs * cache.sampled[:, 1:])
        for what, error in errors.items():
            passed &= error < bound
            yield [f"{what} in {name}", "Dense JAX in float32", f"{error:.1e}", f"{bound:.0e}"]
    if not passed:
        sys.exit("An error is past its bound.")


def gradient(source: str, scale: Scale) -> Rows:
    bf16 = Platform.current().has_bf16
    model = jp.load_pretrained(source, bf16=bf16)
    peer = torch_peer(source)
    ways = {"torch, packed row": peer.packed, "torch, differentiable cache": peer.cached} if peer else {}
    for shape in scale.gradient_groups:
        batch = group(model.module.arch.vocab_size, *shape)
        contenders = {"ours": functools.partial(shared, model, *batch), "Dense JAX": dense(model, *batch)}
        contenders |= {name: functools.partial(way, *batch, shape[0], bf16) for name, way in ways.items()}
        seconds = rounds(contenders, scale.repeats)
        for name in ["Dense JAX", fastest(seconds, list(ways))] if ways else ["Dense JAX"]:
            yield race(f"Gradient, {_named(shape)}", name, seconds["ours"], seconds[name])


def decoding(source: str, scale: Scale) -> Rows:
    bf16 = Platform.current().has_bf16
    model = jp.load_pretrained(source, bf16=bf16)
    peer = torch_peer(source, "bfloat16" if bf16 else "float32")
    size = sum(x.size for x in jax.tree.leaves(model.params)) * (2 if bf16 else 4)
    rate = bandwidth(size)
    for shape in scale.decoding_groups:
        prompt_length, rows, length = shape
        prompt = prompt_for(model, prompt_length)
        contenders = {"ours": decoder(model, np.full(rows, length), prompt_length=prompt_length)}
        if peer:
            contenders[GENERATE] = functools.partial(peer.generate, prompt, peer.prefill(prompt, rows), rows, length)
        seconds = rounds(contenders, repeats=1)
        seconds[f"Reading the weights at {rate / 1e9:.0f} GB/s"] = [length * size / rate]
        ours = seconds.pop("ours")
        for name, theirs in seconds.items():
            yield race(f"Decoding, {_named(shape)}", name, ours, theirs)


def ctc(_: str, scale: Scale) -> Rows:
    batch, frames, classes, length = scale.ctc
    logits = automata_speed.normal(batch, frames, classes)
    labels = np.random.default_rng(0).integers(1, classes, (batch, length))
    arguments = logits, np.zeros((batch, frames)), labels, np.zeros(labels.shape)
    contenders = {
        "ours": automata_speed.differentiated(jp.automata.ctc_loss, *arguments),
        "optax": automata_speed.differentiated(optax.ctc_loss, *arguments),
    }
    if installed("torch"):
        import torch_peers

        contenders |= {"torch": torch_peers.ctc(logits, labels)} if torch_peers.USABLE else {}
    results: dict[str, tuple] = {}
    seconds = rounds(contenders, scale.repeats, results)
    ours = seconds.pop("ours")
    for name, theirs in seconds.items():
        np.testing.assert_allclose(results["ours"][0], results[name][0], rtol=1e-3)
        yield race(f"CTC and its gradient, {batch} rows of {frames} frames", name, ours, theirs)


def grpo(source: str, scale: Scale) -> Rows:
    """Each trainer has a process of its own, and this one holds none of the card."""
    prompt_length, rows, length = scale.grpo_group
    keys = {
        "per_device_train_batch_size": rows,
        "num_generations": rows,
        "max_completion_length": length,
        "max_steps": 1 + scale.repeats,
        "bf16": alone(Platform.current).has_bf16,
    }
    case = source, "grpo", [{"prompt": trainer_speed.words(prompt_length, 0)}], keys
    ours, _ = alone(trainer_speed.measured, trainer_speed.ours, *case)
    work = f"A GRPO step, {_named(scale.grpo_group)}"
    if alone(trainer_speed.trl_can_race):
        theirs, _ = alone(trainer_speed.measured, trainer_speed.trl, *case)
        yield race(work, "TRL", ours, theirs)
    else:
        yield race(work, "TRL, which is not installed for this device", ours, [np.nan] * len(ours))


def _named(shape: tuple[int, int, int]) -> str:
    return "prompt {:,}, {} completions of {}".format(*shape)


if __name__ == "__main__":
    name, folder, size = sys.argv[1:]
    part = {f.__name__: f for f in (parity, gradient, decoding, ctc, grpo)}[name]
    for row in part(folder, {"tiny": TINY, "full": FULL}[size]):
        print(table_row(row), end="", flush=True)
