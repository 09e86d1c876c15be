"""Shared-prefix gradients and scores against the dense path and against torch, in float32."""

import argparse
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import jax
import numpy as np
import torch
import transformers
from gradients import assert_close, dense, group, shared
from timing import median_seconds, print_table, scratch_bytes

import jaxprefix as jp
from jaxprefix.binding import Stamp
from jaxprefix.data import Example, Tokenizer, load_examples, read_choices
from jaxprefix.programs import pad_rows
from jaxprefix.tasks.candidates import CandidateCompiler, ScoredCandidates
from jaxprefix.training.config import load_config

Row = tuple[str, str, str, str, str]


def row(work: str, peer: str, ours: float, theirs: float) -> Row:
    return work, peer, f"{ours:.2f}", f"{theirs:.2f}", f"{theirs / ours:.2f}"


def load_peer(source: str) -> torch.nn.Module:
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)


def gradient(model: jp.Model, arguments: argparse.Namespace) -> Iterator[Row]:
    tokens, cotangent = group(model.module.arch.vocab_size, prompt=512, completions=8, length=32)
    # Natural text, from Python's own manual. The completions' first tokens stay distinct.
    text = Tokenizer.load(arguments.model).encode(" ".join(topics["execmodel"].split()), "")
    tokens[:, :512], tokens[:, 513:] = text[:512], np.reshape(text[512 : 512 + 8 * 31], (8, 31))
    peer, ids, results = load_peer(arguments.model), torch.tensor(tokens), {}

    def cached() -> None:
        """The prompt is run once, and its cache, which autograd follows, is repeated for the completions."""
        peer.zero_grad()
        prompt = peer(ids[:1, :512], use_cache=True, logits_to_keep=1)
        prompt.past_key_values.batch_repeat_interleave(8)
        rest = peer(ids[:, 512:-1], past_key_values=prompt.past_key_values).logits
        log_p = torch.cat([prompt.logits.expand(8, -1, -1), rest], dim=1).log_softmax(-1)
        (log_p.gather(-1, ids[:, 512:, None])[..., 0] * torch.tensor(cotangent[:, 512:])).sum().backward()

    whole_rows = dense(model, tokens, cotangent)
    contenders = {"shared": lambda: shared(model, tokens, cotangent), "dense": whole_rows, "torch": cached}
    seconds = median_seconds(contenders, arguments.repeats, results)
    print(f"Seconds: {seconds}", file=sys.stderr)
    assert_close(results["shared"], results["dense"], 2e-5)
    theirs = {name: parameter.grad.numpy() for name, parameter in peer.named_parameters()}
    assert_close(jp.to_hf_tensors(model, results["shared"]), theirs, 2e-4)
    yield row("Gradient, prompt 512, 8 completions of 32", "dense", seconds["shared"], seconds["dense"])
    yield row("The same", "torch with a differentiable cache", seconds["shared"], seconds["torch"])
    scratch = scratch_bytes(jax.jit(lambda model: shared(model, tokens, cotangent)), model)
    stamp = Stamp.of(model)
    check = median_seconds({"check": lambda: stamp.check(Stamp.of(model), "program")})["check"]
    yield f"Its scratch memory is {scratch / 1e6:.0f} MB; one binding check", "", f"{check:.3f}", "", ""


def unshared(model: jp.Model, arguments: argparse.Namespace) -> Iterator[Row]:
    tokens, cotangent = group(model.module.arch.vocab_size, prompt=0, completions=4, length=250)
    cotangent[:, :-32] = 0
    contenders = {"shared": lambda: shared(model, tokens, cotangent), "dense": dense(model, tokens, cotangent)}
    yield row(
        "Gradient, 4 rows of 250 that share nothing", "dense", *median_seconds(contenders, arguments.repeats).values()
    )


def banking_examples(folder: Path) -> list[Example]:
    return load_examples(load_config("banking77_grpo", [f"data.train={folder}/train.csv", "data.eval=null"]).data)[0]


def banking(model: jp.Model, arguments: argparse.Namespace) -> Iterator[Row]:
    """The untrained model's samples, which are the most varied of a run; none is left out for having no advantage."""
    config, tokenizer = load_config("banking77_grpo"), Tokenizer.load(arguments.model)
    count, size = config.rows_per_step, config.num_generations
    examples = np.random.default_rng(0).permutation(np.array([e.prompt for e in banking_examples(arguments.banking77)]))
    prompts = [tokenizer.encode_prompt(str(prompt), "") for prompt in examples[: count // size]]
    options = {"temperature": config.temperature, "stop_tokens": tokenizer.stop_tokens(config.stop_strings)}
    drawn = jax.device_get(
        jp.generate(jax.random.key(0), model, prompts, max_new_tokens=8, num_generations=size, **options)
    )
    rows = [[*prompts[n // size], *drawn.tokens[n, : drawn.lengths[n]]] for n in range(count)]
    tokens, mask = pad_rows(rows, max(map(len, rows)))
    cotangent = (mask & (np.arange(mask.shape[1]) >= np.c_[[len(p) for p in prompts]].repeat(size, 0))).astype("f4")
    width = max(map(len, rows[:2]))
    contenders = {
        "shared": lambda: shared(model, tokens, cotangent),
        "dense": dense(model, tokens[:2, :width], cotangent[:2, :width]),
    }
    seconds = median_seconds(contenders, repeats=1)
    scaled = seconds["dense"] * mask.sum() / (2 * width)
    yield row(
        f"Gradient, a `banking77_grpo` batch of {count}", "dense, scaled from two rows", seconds["shared"], scaled
    )


def labels(model: jp.Model, arguments: argparse.Namespace) -> Iterator[Row]:
    texts = [name.replace("_", " ") for name in read_choices(arguments.banking77 / "categories.json")]
    compiler = CandidateCompiler(model.module.arch, Tokenizer.load(arguments.model), ["\n"], " ")
    question, peer, results = compiler(banking_examples(arguments.banking77)[0], texts), load_peer(arguments.model), {}
    ours = median_seconds({"ours": lambda: ScoredCandidates(model, [question]).totals[0]}, arguments.repeats, results)

    answers, mask = pad_rows(question.candidates.ids, max(map(len, question.candidates.ids)))
    ids = torch.tensor(np.hstack([np.tile(question.ids, (len(texts), 1)), answers]))
    started = time.perf_counter()
    with torch.no_grad():
        logits = torch.cat(
            [peer(part[:, :-1], logits_to_keep=mask.shape[1], use_cache=False).logits for part in ids.split(2)]
        )
        totals = (logits.log_softmax(-1).gather(-1, torch.tensor(answers)[..., None])[..., 0].numpy() * mask).sum(
            axis=1
        )
    theirs = time.perf_counter() - started
    np.testing.assert_allclose(results["ours"], totals, atol=2e-3)
    yield row(f"Scores of {len(texts)} labels after {len(question.ids)} tokens", "transformers", ours["ours"], theirs)


if __name__ == "__main__":
    benchmarks = {f.__name__: f for f in (gradient, unshared, banking, labels)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=benchmarks)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--banking77", type=Path, default="data/banking77", help="For `banking` and `labels`.")
    parser.add_argument("--repeats", type=int, default=2)
    arguments = parser.parse_args()
    model = jp.load_pretrained(arguments.model)
    rows = (row for name in arguments.names for row in benchmarks[name](model, arguments))
    print_table(["Work", "Against", "Ours, s", "Theirs, s", "Speed-up"], rows)
