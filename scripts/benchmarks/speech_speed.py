"""wav2vec2's forward pass against transformers', and the beam search with a large trigram. All inputs are generated."""

import argparse
import json
import string
import tempfile
import time
from pathlib import Path

import numpy as np
from timing import RACE, alone, installed, print_table, race, resident_bytes, rounds

import jaxprefix as jp
from jaxprefix.speech.config import Decoding
from jaxprefix.speech.evaluation import word_error_rate
from jaxprefix.speech.searches import named_search
from jaxprefix.speech.units import Units

RATE = 16_000
FRAMES_PER_SECOND = 50
LETTERS = Units.new([string.ascii_lowercase], None, None)
# These lengths are padded by 4.1% in all, which is the mean over all lengths from 2 to 10 seconds.
CLIP_SECONDS = (2.0, 3.4, 5.5, 7.4, 9.2)


def forward(arguments: argparse.Namespace) -> None:
    if not installed("torch"):
        print("The forward pass is skipped: it needs torch.")
        return
    import torch
    import transformers

    peer = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config()).eval()
    with tempfile.TemporaryDirectory() as folder:
        peer.save_pretrained(folder)
        Path(folder, "vocab.json").write_text(json.dumps(LETTERS.tokens))
        speech = jp.speech.load(folder)
    random = np.random.default_rng(0)
    clips = [random.normal(size=round(seconds * RATE)).astype(np.float32) for seconds in CLIP_SECONDS]
    extract = transformers.Wav2Vec2FeatureExtractor()
    if torch.cuda.is_available():
        peer.cuda()

    @torch.inference_mode()
    def peer_scores(clip: np.ndarray) -> np.ndarray:
        inputs = extract(clip, sampling_rate=RATE, return_tensors="pt").input_values
        return peer(inputs.to(peer.device)).logits[0].log_softmax(-1).cpu().numpy()

    contenders = {
        "ours": lambda: np.concatenate([speech.scores(clip, sampling_rate=RATE) for clip in clips]),
        "theirs": lambda: np.concatenate([peer_scores(clip) for clip in clips]),
    }
    results: dict = {}
    seconds = rounds(contenders, arguments.repeats, results)
    np.testing.assert_allclose(results["ours"], results["theirs"], atol=1e-3)
    work = f"wav2vec2-base, {len(clips)} clips of {sum(CLIP_SECONDS):.0f} s in all"
    print_table(RACE, [race(work, "transformers", seconds["ours"], seconds["theirs"])])


def write_trigram(path: Path, num_words: int, num_ngrams: int) -> list[str]:
    """Write a model of random words with Zipf's frequencies, and return a text that is drawn from its unigrams."""
    random = np.random.default_rng(0)
    spellings: set[str] = set()
    while len(spellings) < num_words:
        spellings.add("".join(random.choice(list(string.ascii_lowercase), size=random.integers(2, 11))))
    words = sorted(spellings, key=lambda word: (len(word), word))
    frequencies = 1 / np.arange(1, num_words + 1)
    frequencies /= frequencies.sum()

    def distinct(rows: np.ndarray, count: int) -> np.ndarray:
        return random.permutation(np.unique(rows, axis=0))[:count]

    def draw(count: int) -> np.ndarray:
        return random.choice(num_words, size=count, p=frequencies)

    count = (num_ngrams - num_words) // 2
    bigrams = distinct(np.column_stack([draw(3 * count), draw(3 * count)]), count)
    trigrams = distinct(np.column_stack([random.choice(bigrams, 2 * count), draw(2 * count)]), count)
    with path.open("w") as file:
        print(f"\\data\\\nngram 1={num_words + 2}\nngram 2={len(bigrams)}\nngram 3={len(trigrams)}", file=file)
        print("\\1-grams:\n-99\t<s>\t0\n-1.3\t</s>", file=file)
        for order, ngrams in enumerate([np.arange(num_words)[:, None], bigrams, trigrams], start=1):
            if order > 1:
                print(f"\\{order}-grams:", file=file)
            backoff = "\t-0.3" if order < 3 else ""
            weights = np.log10(frequencies[ngrams[:, -1]]) + 0.3 * (order - 1)
            for weight, ngram in zip(weights.tolist(), ngrams.tolist(), strict=True):
                print(f"{weight:.4f}\t{' '.join(words[index] for index in ngram)}{backoff}", file=file)
        print("\\end\\", file=file)
    return [words[index] for index in draw(120)]


def noisy_scores(words: list[str], clarity: float) -> np.ndarray:
    """Each letter takes a frame, followed by two blanks. The right column stands `clarity` above noise of size 2."""
    columns = []
    for token in LETTERS.spelled(words, "text"):
        columns += [token, 0, 0]
    noise = np.random.default_rng(0).normal(size=(len(columns), LETTERS.columns))
    logits = clarity * np.eye(LETTERS.columns)[columns] + 2 * noise
    return (logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)).astype(np.float32)


def measure_search(path: Path, words: list[str]) -> list[tuple[str, str]]:
    start = time.perf_counter()
    search = named_search(LETTERS, Decoding(arpa=str(path)))
    rows = [(f"Loading {len(search.model.weights):,} n-grams", f"{time.perf_counter() - start:.1f} s")]

    def timed(label: str, scores: np.ndarray, count: int) -> str:
        start = time.perf_counter()
        text = search.n_best(scores, count)[0].text
        speed = len(scores) / FRAMES_PER_SECOND / (time.perf_counter() - start)
        rows.append((label, f"{speed:.1f} times as fast as real time"))
        return text

    scores = noisy_scores(words, clarity=8)
    texts = {"the best path": LETTERS.text(scores.argmax(axis=1).tolist())}
    texts["the search"] = timed(f"Searching noisy scores with a beam of {search.beam}", scores, 1)
    timed("The same for a 10-best list", scores, 10)
    timed("Searching pure noise", noisy_scores(words, clarity=0), 1)
    for name, text in texts.items():
        error_rate = word_error_rate([{"reference": " ".join(words), "text": text}], turkish=False)
        rows.append((f"Word error rate of {name} on the noisy scores", f"{error_rate:.0%}"))
    rows.append(("Peak memory of the process", f"{resident_bytes('VmHWM') / 1e9:.2f} GB"))
    return rows


def beam_search(arguments: argparse.Namespace) -> None:
    if not installed("flashlight"):
        print("The beam search is skipped: it needs flashlight-text.")
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trigram.arpa")
        words = write_trigram(path, arguments.words, arguments.ngrams)
        print_table([f"A trigram of {arguments.words:,} words", "Result"], alone(measure_search, path, words))


def main() -> None:
    benchmarks = {function.__name__: function for function in (forward, beam_search)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(benchmarks), help=", ".join(benchmarks))
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--words", type=int, default=20_000)
    parser.add_argument("--ngrams", type=int, default=1_000_000)
    arguments = parser.parse_args()
    for name in arguments.names:
        benchmarks[name](arguments)


if __name__ == "__main__":
    main()
