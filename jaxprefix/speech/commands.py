"""Transcribe and align the rows of a manifest. A row that fails is reported, and the others go on."""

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

# How a lexicon's entries for noise, silence and disambiguation begin: <unk>, [noise], !SIL, ++UM++, #0.
_MARKERS = ("<", "[", "!", "+", "#")


def transcribe_file(
    source: str, manifest: Path, lexicon: Path | None, best_path: bool, **grammar: Any
) -> Iterator[dict]:
    """Decode through the grammar that the keys of `Decoding` name, or else as the model's run evaluated."""
    decode, recordings = Decoding.parse(grammar, {}), read_manifest(manifest)
    recognizer = _recognizer(source, lexicon)
    named = decode.words or decode.arpa
    if best_path and (named or not recognizer.units.spells):
        raise InputError("--best-path takes no grammar or lexicon, and needs a model that spells with CTC.")
    if best_path:
        recognizer = dataclasses.replace(recognizer, grammar=None)
    elif lexicon and not named:
        words = [word for word in recognizer.units.lexicon or () if not word.startswith(_MARKERS)]
        loop = Grammar.of_words(recognizer.units, words, str(lexicon), decode.lm_weight)
        recognizer = dataclasses.replace(recognizer, grammar=loop)
    elif decode.lm_weight != 1 and (decode.graph or not named):
        raise InputError("--lm-weight needs --words, --arpa or --lexicon; a graph has its own weights.")
    recognizer, model = recognizer.decoding(decode), load_pretrained(source)

    def transcribe(_: int, recording: Recording) -> dict[str, Any]:
        text = recognizer.transcribe(recognizer.scores(model, recognizer.inputs(recording)))
        return {"audio_filepath": recording.name, "text": text}

    return _each(recordings, transcribe)


def align_file(source: str, manifest: Path, lexicon: Path | None, form: str, plot: bool, folder: Path) -> Iterator[Any]:
    """Give each row's words as an object, or as CTM text. TextGrids and pictures go into `folder`."""
    recordings, recognizer, model = read_manifest(manifest), _recognizer(source, lexicon), load_pretrained(source)

    outputs = OutputFolder(user_path(folder))
    suffixes = [*([".png"] if plot else []), *([".TextGrid"] if form == "textgrid" else [])]

    def files_of(number: int, recording: Recording) -> dict[str, Path]:
        stem = Path(str(recording.row.columns.get("audio_filepath"))).stem
        return {suffix: outputs.path / f"{number}_{stem}{suffix}" for suffix in suffixes}

    outputs.check(file for numbered in enumerate(recordings, start=1) for file in files_of(*numbered).values())

    def align(number: int, recording: Recording) -> Any:
        inputs = recognizer.inputs(recording)
        recognizer.check_fits(recording, recognizer.module.frames(len(inputs)))
        words = recognizer.align(recording, scores := recognizer.scores(model, inputs))
        files = files_of(number, recording)
        if files:
            outputs.path.mkdir(parents=True, exist_ok=True)
        if plot:
            formats.plot(recognizer, recording, scores, words, str(files[".png"]))
        if form == "textgrid":
            formats.write_textgrid(words, recording.offset + recording.seconds(), str(files[".TextGrid"]))
        for file in files.values():
            outputs.note(file)
        if form == "ctm":
            return formats.ctm(Path(recording.name).stem, words)
        return {"audio_filepath": recording.name, "words": [word._asdict() for word in words]}

    return _each(recordings, align)


def _recognizer(source: str, lexicon: Path | None) -> Recognizer:
    recognizer = Recognizer.load(model_files(source))
    units = dataclasses.replace(recognizer.units, lexicon=read_lexicon(lexicon)) if lexicon else recognizer.units
    return dataclasses.replace(recognizer, units=units)


def _each(recordings: list[Recording], run: Callable[[int, Recording], Any]) -> Iterator[Any]:
    failures = 0
    for number, recording in enumerate(recordings, start=1):
        try:
            yield run(number, recording)
        except InputError as error:
            failures += 1
            logger.error("%s", error)
    if failures:
        raise InputError(f"{failures} of the {len(recordings)} rows failed.")
