"""wav2vec2 on real speech: its scores against transformers', and its word times against a reference."""

import argparse
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
from timing import print_table, resident_bytes

import jaxprefix as jp

RATE = 16_000
TOLERANCE = 0.12 + 1e-6  # Seconds.

Rows = Iterator[tuple[str, str]]


class Clip(NamedTuple):
    samples: np.ndarray
    text: str


def read_rows(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def read_clips(manifest: Path) -> list[Clip]:
    clips = []
    for row in read_rows(manifest):
        samples, _ = soundfile.read(manifest.parent / row["audio_filepath"], dtype="float32")
        clips.append(Clip(samples, row["text"]))
    return clips


def reference_starts(folder: Path) -> list[np.ndarray]:
    """The word starts of each LibriVox clip."""
    starts = []
    for row in read_rows(folder / "librivox_word_times.jsonl"):
        starts.append(np.array([word["start"] for word in row["words"] if not word["word"].startswith(("<", "["))]))
    return starts


def count_close(words: list[jp.speech.Word], expected: np.ndarray) -> str:
    errors = np.abs([word.start for word in words] - expected)
    return f"{np.sum(errors <= TOLERANCE)} of {len(errors)}"


def transcription(speech: jp.speech.SpeechModel, arguments: argparse.Namespace) -> Rows:
    import torch
    import transformers

    clips = read_clips(arguments.clips / "librivox.jsonl") + read_clips(arguments.clips / "ljspeech.jsonl")
    peer = transformers.AutoModelForCTC.from_pretrained(arguments.model)
    processor = transformers.AutoProcessor.from_pretrained(arguments.model)

    @torch.inference_mode()
    def peer_scores(clip: Clip, dtype: torch.dtype) -> np.ndarray:
        inputs = processor(clip.samples, sampling_rate=RATE, return_tensors="pt").input_values
        return peer.to(dtype)(inputs.to(dtype)).logits[0].log_softmax(-1).numpy()

    scores = {
        "ours": [speech.scores(clip.samples, sampling_rate=RATE) for clip in clips],
        "transformers": [peer_scores(clip, torch.float32) for clip in clips],
        "transformers in float64": [peer_scores(clip, torch.float64) for clip in clips],
    }
    for first, second in itertools.combinations(scores, 2):
        difference = np.abs(np.concatenate(scores[first]) - np.concatenate(scores[second])).max()
        yield f"Largest difference in a log-probability, {first} and {second}", f"{difference:.1e}"
    num_equal = 0
    for clip, theirs in zip(clips, scores["transformers"], strict=True):
        num_equal += speech.transcribe(clip.samples, sampling_rate=RATE) == processor.decode(theirs.argmax(-1))
    yield "Transcripts equal to transformers'", f"{num_equal} of {len(clips)}"


def alignment(speech: jp.speech.SpeechModel, arguments: argparse.Namespace) -> Rows:
    clips = read_clips(arguments.clips / "librivox.jsonl")
    starts = reference_starts(arguments.clips)
    words = []
    for clip in clips:
        words += speech.align(clip.samples, clip.text, sampling_rate=RATE)
    yield "Word starts within 0.12 s of the reference, each clip alone", count_close(words, np.concatenate(starts))

    # Another speaker's sentence comes before each clip.
    parts = []
    expected = []
    for other, clip, clip_starts in zip(read_clips(arguments.clips / "ljspeech.jsonl"), clips, starts, strict=False):
        parts.append(other.samples)
        expected.append(clip_starts + sum(map(len, parts)) / RATE)
        parts.append(clip.samples)
    text = " ".join(clip.text for clip in clips)
    with_numeral = text.replace(" to ", " 2 ")
    words = speech.align(np.concatenate(parts), with_numeral, sampling_rate=RATE)
    label = f"With other speech before each clip, and {sum(word.wildcard for word in words)} words as numerals"
    yield label, count_close(words, np.concatenate(expected))
    yield "Of those words, the spelled ones with a confidence below 0.5", count_doubtful(words)

    words = []
    for clip, other in itertools.permutations(clips, 2):
        words += speech.align(clip.samples, " ".join(other.text.split()[:6]), sampling_rate=RATE)
    yield "Words from another clip with a confidence below 0.5", count_doubtful(words)


def count_doubtful(words: list[jp.speech.Word]) -> str:
    confidences = np.array([word.confidence for word in words if not word.wildcard])
    return f"{np.sum(confidences < 0.5)} of {len(confidences)}"


def long_recording(speech: jp.speech.SpeechModel, arguments: argparse.Namespace) -> Rows:
    clips = read_clips(arguments.clips / "librivox.jsonl")
    repeats = int(np.ceil(60 * arguments.minutes * RATE / sum(len(clip.samples) for clip in clips)))
    offset = 0.0
    expected = []
    for clip, clip_starts in zip(clips * repeats, reference_starts(arguments.clips) * repeats, strict=True):
        expected.append(offset + clip_starts)
        offset += len(clip.samples) / RATE
    samples = np.concatenate([clip.samples for clip in clips * repeats])
    words = speech.align(samples, " ".join(clip.text for clip in clips * repeats), sampling_rate=RATE)
    label = f"Word starts within 0.12 s, the clips repeated for {offset / 60:.1f} minutes"
    yield label, count_close(words, np.concatenate(expected))
    yield "Peak memory so far", f"{resident_bytes('VmHWM') / 1e9:.2f} GB"


def main() -> None:
    benchmarks = {function.__name__: function for function in (alignment, long_recording, transcription)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", type=Path, help="The folder of librivox.jsonl, its word times and ljspeech.jsonl.")
    parser.add_argument("names", nargs="*", default=list(benchmarks), help=", ".join(benchmarks))
    parser.add_argument("--model", default="facebook/wav2vec2-base-960h")
    parser.add_argument("--minutes", type=float, default=5)
    arguments = parser.parse_args()
    speech = jp.speech.load(arguments.model)
    results = (benchmarks[name](speech, arguments) for name in arguments.names)
    print_table(["Measure", "Result"], itertools.chain.from_iterable(results))


if __name__ == "__main__":
    main()
