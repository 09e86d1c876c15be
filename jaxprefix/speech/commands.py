"""Transcribe or align the rows of a manifest. A row that fails is reported, and the other rows are still run."""

import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jaxprefix.checkpoints import load_pretrained
from jaxprefix.errors import InputError
from jaxprefix.speech import formats
from jaxprefix.speech.alignment import Transcript
from jaxprefix.speech.audio import Recording, read_manifest
from jaxprefix.speech.beam_search import BeamSearch
from jaxprefix.speech.building import recognizer_for_decoding, recognizer_with_lexicon
from jaxprefix.speech.outputs import OutputFolder
from jaxprefix.text import user_path

__all__ = ["align_file", "transcribe_file"]

logger = logging.getLogger(__name__)


def transcribe_file(
    source: str, manifest: Path, lexicon: Path | None, best_path: bool, n_best: int | None = None, **grammar: Any
) -> Iterator[dict]:
    """Yield the text of each row of `manifest`, and with `n_best` also that many hypotheses.

    `grammar` holds keys of `Decoding`. If no option chooses a grammar, the one that was saved with the model is used.
    """
    recordings = read_manifest(manifest)
    recognizer = recognizer_for_decoding(source, lexicon, best_path, grammar, needs_beam=bool(n_best))
    model = load_pretrained(source)

    def transcribe(_: int, recording: Recording) -> dict[str, Any]:
        scores = recognizer.scores(model, recognizer.inputs(recording))
        if not n_best:
            return {"audio_filepath": recording.name, "text": recognizer.transcribe(scores)}
        assert isinstance(recognizer.grammar, BeamSearch)
        hypotheses = [hypothesis._asdict() for hypothesis in recognizer.grammar.n_best(scores, n_best)]
        return {"audio_filepath": recording.name, "text": hypotheses[0]["text"], "hypotheses": hypotheses}

    return _run_each(recordings, transcribe)


def align_file(
    source: str,
    manifest: Path,
    lexicon: Path | None,
    form: str,
    plot: bool,
    folder: Path,
    *,
    wildcards: bool = True,
    skip: bool = True,
) -> Iterator[Any]:
    """Yield the timed words of each row, as a dictionary or as CTM text. TextGrids and plots go into `folder`."""
    recordings = read_manifest(manifest)
    recognizer = recognizer_with_lexicon(source, lexicon)
    model = load_pretrained(source)
    # `recording.name` would raise for a row without a path, and that row must fail alone, when it is aligned.
    paths = [str(recording.row.columns.get("audio_filepath")) for recording in recordings]
    ctm_names = formats.ctm_names(paths)
    outputs = OutputFolder(user_path(folder))

    suffixes = []
    if plot:
        suffixes.append(".png")
    if form == "textgrid":
        suffixes.append(".TextGrid")

    def output_files(number: int) -> dict[str, Path]:
        stem = Path(paths[number - 1]).stem
        return {suffix: outputs.path / f"{number}_{stem}{suffix}" for suffix in suffixes}

    for number in range(1, len(recordings) + 1):
        outputs.check_overwritable(output_files(number).values())

    def align(number: int, recording: Recording) -> Any:
        inputs = recognizer.inputs(recording)
        # Refuse a bad transcript before the model is run, which is the slow part.
        transcript = Transcript.spell(recognizer.units, recording.text, recording.place, wildcards)
        transcript.check_fits(recognizer.module.frames(len(inputs)))
        scores = recognizer.scores(model, inputs)
        words = transcript.align(scores, recording.offset, recognizer.module.arch.frame_seconds, skip)

        files = output_files(number)
        if files:
            outputs.path.mkdir(parents=True, exist_ok=True)
        if plot:
            formats.plot(recognizer, recording, scores, words, str(files[".png"]))
        if form == "textgrid":
            formats.write_textgrid(words, recording.offset + recording.seconds(), str(files[".TextGrid"]))
        for file in files.values():
            outputs.record(file)

        if form == "ctm":
            return formats.ctm(ctm_names[recording.name], words)
        return {"audio_filepath": recording.name, "words": [word._asdict() for word in words]}

    return _run_each(recordings, align)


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
