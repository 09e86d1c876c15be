"""Score, generate and choose for the rows of a file. Every row is checked before the first is run."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxprefix.binding import Model
from jaxprefix.checkpoints import RunFolder, load_pretrained, model_files, read_module
from jaxprefix.data import Example, Tokenizer, checked_prompt, read_choices, read_rows
from jaxprefix.data.examples import warn_of_unused_columns
from jaxprefix.errors import InputError
from jaxprefix.language.candidates import CandidateCompiler, as_texts, score_candidates, totals_of, with_total_one
from jaxprefix.language.completer import Completer, check_ids
from jaxprefix.language.scorer import Scorer
from jaxprefix.models import Decoder
from jaxprefix.sampling import generate
from jaxprefix.text import user_path

__all__ = ["choose_file", "generate_file", "score_file"]

_ROWS_PER_BATCH = 64
_CANDIDATES_PER_BATCH = 2048
_COMPLETIONS_PER_BATCH = 256  # Several times the rows of a decoding step, so that those that end are replaced.


def score_file(source: str, path: Path, **options: Any) -> Iterator[dict[str, Any]]:
    """Give each row's completions their summed log-probabilities, with the `options` of `score`."""
    examples = _read_examples(path, ["prompt", "completions"])
    model, tokenizer, trained = _load(source)

    def encode(example: Example) -> tuple[list[int], list[list[int]]]:
        place = example.place
        prompt = tokenizer.encode_prompt(example.prompt, place, **_options(example, trained))
        completions = [tokenizer.encode_text_answer(prompt, text, place, close=False) for text in _completions(example)]
        longest = max(map(len, completions), default=0)
        check_ids(model.module.arch, prompt, place, "the prompt with a completion", longest)
        for ids in filter(None, completions):
            check_ids(model.module.arch, ids, place, "a completion")
        return prompt, completions

    scorer = Scorer(model, activation_checkpointing=True, **options)
    for batch in _batches([encode(example) for example in examples], _ROWS_PER_BATCH):
        prompts, lists = zip(*batch, strict=True)
        owners = np.repeat(np.arange(len(batch)), [len(own) for own in lists])
        sums = np.zeros(0)
        if len(owners):
            replay = scorer.score_after(prompts, owners, [ids for own in lists for ids in own])
            sums = np.asarray(replay.logprobs).sum(axis=1, dtype=float)
        for number in range(len(batch)):
            yield {"logprobs": sums[owners == number].tolist()}


def generate_file(
    source: str, path: Path, max_new_tokens: int, num_generations: int, stop: Sequence[str], seed: int, **options: Any
) -> Iterator[dict[str, Any]]:
    """Complete each row's prompt, with the `options` of `generate`."""
    examples = _read_examples(path, ["prompt"])
    model, tokenizer, trained = _load(source)
    completer = Completer(model.module.arch, tokenizer, max_new_tokens, stop, options.get("kv_budget"))
    options |= {"max_new_tokens": max_new_tokens, "num_generations": num_generations, "stop_tokens": completer.stops}
    prompts = [completer.encode(e.prompt, e.place, **_options(e, trained)) for e in examples]
    for number, batch in enumerate(_batches(prompts, max(_COMPLETIONS_PER_BATCH // num_generations, 1))):
        key = jax.random.fold_in(jax.random.key(seed), number)
        for group in _batches(completer.read(generate(key, model, batch, **options)), num_generations):
            yield {"completions": [completion.text for completion in group]}


def choose_file(
    source: str, path: Path, choices: Path, stop: Sequence[str], **options: Any
) -> Iterator[dict[str, Any]]:
    """Give each row's candidates their normalised probabilities, with the `options` of `score`.

    On a run folder, candidates are opened and closed as that run's were, unless `stop` is given.
    """
    examples = _read_examples(path, ["prompt"])
    texts = as_texts(read_choices(choices), str(choices), "the list")
    model, tokenizer, trained = _load(source)
    delimiter = trained["data"]["target_delimiter"] if trained else " "
    compiler = CandidateCompiler(model.module.arch, tokenizer, stop or trained.get("stop_strings", ()), delimiter)
    questions = [compiler(example, texts, **_options(example, trained)) for example in examples]
    scorer = Scorer(model, activation_checkpointing=True, **options)
    for batch in _batches(questions, max(_CANDIDATES_PER_BATCH // len(texts), 1)):
        for shares in with_total_one(totals_of(score_candidates(scorer, batch), batch)):
            yield {
                "completions": [texts[shares.argmax()]],
                "probabilities": dict(zip(texts, shares.tolist(), strict=True)),
            }


def _load(source: str) -> tuple[Model, Tokenizer, dict[str, Any]]:
    """The model, its tokenizer and, for a run, the config that it was trained under."""
    read_module(model_files(source), Decoder)
    run = RunFolder(user_path(source))
    trained = run.record(run.find(None))["trainer"]["config"] if run.is_ours() else {}
    return load_pretrained(source), Tokenizer.load(source), trained


def _options(example: Example, trained: dict[str, Any]) -> dict[str, Any]:
    return example.template_options(trained.get("chat_template_kwargs", {}))


def _read_examples(path: Path, needed: Sequence[str]) -> list[Example]:
    rows = read_rows(path, needed)
    examples = [Example(place, checked_prompt(columns["prompt"], place), columns) for place, columns in rows]
    warn_of_unused_columns(examples)
    return examples


def _completions(example: Example) -> list[str]:
    completions = example.columns["completions"]
    if not isinstance(completions, list) or any(type(text) not in (str, int, float) for text in completions):
        raise InputError(f"{example.place}: completions must be a list of texts, got {completions!r:.80}.")
    return [str(text) for text in completions]


def _batches(items: list, size: int) -> Iterator[list]:
    return (items[start : start + size] for start in range(0, len(items), size))
