"""wav2vec2 against transformers on real speech, and word times against a reference and over a long recording."""

import argparse
import itertools
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile
from timing import median_seconds, print_table

RATE = 16_000


def transcription(arguments: argparse.Namespace) -> Iterator[tuple[str, str]]:
    import torch
    import transformers

    import jaxprefix as jp
    from jaxprefix.checkpoints import model_files
    from jaxprefix.speech.audio import read_manifest
    from jaxprefix.speech.recognizer import Recognizer

    recordings = [r for name in ("librivox", "ljspeech") for r in read_manifest(arguments.clips / f"{name}.jsonl")]
    model = jp.load_pretrained(arguments.model)
    recognizer = Recognizer.load(model_files(arguments.model))
    peer = transformers.AutoModelForCTC.from_pretrained(arguments.model)
    processor = transformers.AutoProcessor.from_pretrained(arguments.model)

    def ours() -> list:
        all_scores = (recognizer.scores(model, recognizer.inputs(recording)) for recording in recordings)
        return [(scores, recognizer.transcribe(scores)) for scores in all_scores]

    @torch.inference_mode()
    def theirs() -> list:
        inputs = (processor(r.samples(RATE), sampling_rate=RATE, return_tensors="pt").input_values for r in recordings)
        all_logits = (peer(x).logits[0] for x in inputs)
        return [(logits.log_softmax(-1).numpy(), processor.decode(logits.argmax(-1))) for logits in all_logits]

    results: dict = {}
    seconds = median_seconds({"ours": ours, "theirs": theirs}, arguments.repeats, results)
    pairs = list(zip(results["ours"], results["theirs"], strict=True))
    peer.double()
    with torch.inference_mode():
        inputs = (processor(r.samples(RATE), sampling_rate=RATE, return_tensors="pt").input_values for r in recordings)
        exact = [peer(x.double()).logits[0].log_softmax(-1).numpy() for x in inputs]
    scores = {name: np.concatenate([x for x, _ in rows]) for name, rows in results.items()} | {
        "float64": np.concatenate(exact)
    }
    for a, b in itertools.combinations(scores, 2):
        yield f"Largest difference in a log-probability, {a} and {b}", f"{np.abs(scores[a] - scores[b]).max():.1e}"
    yield "Equal transcripts", f"{sum(a[1] == b[1] for a, b in pairs)} of {len(pairs)}"
    yield (
        "Seconds: ours, transformers', speed-up",
        "{:.1f}, {:.1f}, {:.2f}".format(*seconds.values(), seconds["theirs"] / seconds["ours"]),
    )


def aligned(model: str, manifest: Path) -> list[list[dict]]:
    command = [sys.executable, "-m", "jaxprefix", "align", model, manifest]
    return [json.loads(line)["words"] for line in subprocess.check_output(command).splitlines()]


def alignment(arguments: argparse.Namespace) -> Iterator[tuple[str, str]]:
    rows, references = (
        [json.loads(line) for line in (arguments.clips / name).read_text().splitlines()]
        for name in ("librivox.jsonl", "librivox_word_times.jsonl")
    )
    clips = aligned(arguments.model, arguments.clips / "librivox.jsonl")
    wanted = [word["start"] for row in references for word in row["words"] if not word["word"].startswith(("<", "["))]
    errors = np.abs(np.subtract([word["start"] for words in clips for word in words], wanted))
    yield "Word starts within 0.12 s of the reference", f"{np.sum(errors <= 0.1201)} of {len(errors)}"

    sounds = [soundfile.read(arguments.clips / row["audio_filepath"], dtype="int16")[0] for row in rows]
    rounds = int(np.ceil(60 * arguments.minutes * RATE / sum(map(len, sounds))))
    offsets = np.cumsum([0, *map(len, sounds * rounds)]) / RATE
    with tempfile.TemporaryDirectory() as folder:
        soundfile.write(Path(folder, "long.wav"), np.concatenate(sounds * rounds), RATE)
        text = " ".join(row["text"] for row in rows * rounds)
        Path(folder, "long.jsonl").write_text(json.dumps({"audio_filepath": "long.wav", "text": text}))
        started = time.perf_counter()
        (joined,) = aligned(arguments.model, Path(folder, "long.jsonl"))
    seconds = time.perf_counter() - started
    memory = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9
    yield f"Aligning {offsets[-1] / 60:.1f} minutes", f"{seconds:.0f} s, {memory:.2f} GB"
    alone = [
        (offset + w["start"], w["duration"])
        for offset, words in zip(offsets, clips * rounds, strict=False)
        for w in words
    ]
    shifts = np.abs(np.cumsum([(w["start"], w["duration"]) for w in joined], axis=1) - np.cumsum(alone, axis=1))
    for edge, shift in zip(("starts", "ends"), shifts.T, strict=True):
        within = f"{np.sum(shift <= 0.1001)} of {len(shift)}; the farthest, {shift.max():.2f} s"
        yield f"Its word {edge} within 0.1 s of the clips' own", within


if __name__ == "__main__":
    benchmarks = {f.__name__: f for f in (alignment, transcription)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", type=Path, help="The folder of librivox.jsonl, its word times and ljspeech.jsonl.")
    parser.add_argument("names", nargs="*", default=list(benchmarks), help=", ".join(benchmarks))
    parser.add_argument("--model", default="facebook/wav2vec2-base-960h")
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()
    print_table(["Measure", "Result"], (row for name in arguments.names for row in benchmarks[name](arguments)))
