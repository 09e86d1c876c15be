"""Transcribe or align the rows of a manifest. A row that fails is reported, and the other rows are still run."""

import dataclasses
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jaxprefix.checkpoints import load_pretrained, model_files
from jaxprefix.errors import InputError
from jaxprefix.speech import formats
from jaxprefix.speech.audio import Recording, read_manifest
from jaxprefix.speech.config import Decoding
from jaxprefix.speech.grammars import Grammar
from jaxprefix.speech.outputs import OutputFolder
from jaxprefix.speech.recognizer import Recognizer
from jaxprefix.speech.units import read_lexicon
from jaxprefix.text import user_path

__all__ = ["align_file", "transcribe_file"]

logger = logging.getLogger(__name__)

# A lexicon's entries for noise, silence and disambiguation start with one of these: <unk>, [noise], !SIL, ++UM++, #0.
_NON_WORD_PREFIXES = ("<", "[", "!", "+", "#")


def transcribe_file(
    source: str, manifest: Path, lexicon: Path | None, best_path: bool, **grammar: Any
) -> Iterator[dict]:
    """Yield the text of each row of `manifest`.

    `grammar` holds keys of `Decoding`. If no option chooses a grammar, the one that was saved with the model is used.
    """
    decode = Decoding.parse(grammar, {})
    recordings = read_manifest(manifest)
    recognizer = _load_recognizer(source, lexicon)
    recognizer = _choose_grammar(recognizer, decode, lexicon, best_path)
    model = load_pretrained(source)

    def transcribe(_: int, recording: Recording) -> dict[str, Any]:
        scores = recognizer.scores(model, recognizer.inputs(recording))
        return {"audio_filepath": recording.name, "text": recognizer.transcribe(scores)}

    return _run_each(recordings, transcribe)


def align_file(source: str, manifest: Path, lexicon: Path | None, form: str, plot: bool, folder: Path) -> Iterator[Any]:
    """Yield the timed words of each row, as a dictionary or as CTM text. TextGrids and plots go into `folder`."""
    recordings = read_manifest(manifest)
    recognizer = _load_recognizer(source, lexicon)
    model = load_pretrained(source)
    outputs = OutputFolder(user_path(folder))

    suffixes = []
    if plot:
        suffixes.append(".png")
    if form == "textgrid":
        suffixes.append(".TextGrid")

    def output_files(number: int, recording: Recording) -> dict[str, Path]:
        # `recording.name` would raise for a row without a path, and that row must fail alone, when it is aligned.
        stem = Path(str(recording.row.columns.get("audio_filepath"))).stem
        return {suffix: outputs.path / f"{number}_{stem}{suffix}" for suffix in suffixes}

    for number, recording in enumerate(recordings, start=1):
        outputs.check_overwritable(output_files(number, recording).values())

    def align(number: int, recording: Recording) -> Any:
        inputs = recognizer.inputs(recording)
        # Refuse a bad transcript before the model is run, which is the slow part.
        recognizer.check_fits(recording, recognizer.module.frames(len(inputs)))
        scores = recognizer.scores(model, inputs)
        words = recognizer.align(recording, scores)

        files = output_files(number, recording)
        if files:
            outputs.path.mkdir(parents=True, exist_ok=True)
        if plot:
            formats.plot(recognizer, recording, scores, words, str(files[".png"]))
        if form == "textgrid":
            formats.write_textgrid(words, recording.offset + recording.seconds(), str(files[".TextGrid"]))
        for file in files.values():
            outputs.record(file)

        if form == "ctm":
            return formats.ctm(Path(recording.name).stem, words)
        return {"audio_filepath": recording.name, "words": [word._asdict() for word in words]}

    return _run_each(recordings, align)


def _load_recognizer(source: str, lexicon: Path | None) -> Recognizer:
    recognizer = Recognizer.load(model_files(source))
    if not lexicon:
        return recognizer
    units = dataclasses.replace(recognizer.units, lexicon=read_lexicon(lexicon))
    return dataclasses.replace(recognizer, units=units)


def _choose_grammar(recognizer: Recognizer, decode: Decoding, lexicon: Path | None, best_path: bool) -> Recognizer:
    """Give `recognizer` the grammar that the options of `transcribe` ask for."""
    names_grammar = bool(decode.words or decode.arpa)
    if best_path:
        if names_grammar or not recognizer.units.spells:
            raise InputError("--best-path takes no grammar or lexicon, and needs a model that spells with CTC.")
        return dataclasses.replace(recognizer, grammar=None)
    if lexicon and not names_grammar:
        entries = recognizer.units.lexicon or {}
        words = [word for word in entries if not word.startswith(_NON_WORD_PREFIXES)]
        word_loop = Grammar.of_words(recognizer.units, words, str(lexicon), decode.lm_weight)
        return dataclasses.replace(recognizer, grammar=word_loop)
    if decode.lm_weight != 1 and (decode.graph or not names_grammar):
        raise InputError("--lm-weight needs --words, --arpa or --lexicon; a graph has its own weights.")
    return recognizer.decoding(decode)


def _run_each(recordings: list[Recording], run: Callable[[int, Recording], Any]) -> Iterator[Any]:
    """Yield `run(number, recording)` for each row, counting from 1. If any row failed, raise after the last one."""
    num_failures = 0
    for number, recording in enumerate(recordings, start=1):
        try:
            yield run(number, recording)
        except InputError as error:
            num_failures += 1
            logger.error("%s", error)
    if num_failures:
        raise InputError(f"{num_failures} of the {len(recordings)} rows failed.")
