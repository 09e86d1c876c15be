"""Read the manifests of a run, and select the rows that can be trained on."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from jaxprefix.checkpoints import checksum
from jaxprefix.data.files import check_exists
from jaxprefix.errors import InputError
from jaxprefix.speech.audio import Recording, read_manifest
from jaxprefix.speech.config import Manifests, SpeechConfig
from jaxprefix.speech.criteria import Criterion
from jaxprefix.speech.recognizer import Recognizer
from jaxprefix.speech.skipping import RowSkipper

__all__ = ["Utterance", "corpus_fingerprints", "read_manifests", "select_utterances"]

logger = logging.getLogger(__name__)


class Utterance(NamedTuple):
    """A training recording, with its normalised transcript and the number of frames that the model gives for it."""

    recording: Recording
    words: tuple[str, ...]
    num_frames: int


def read_manifests(data: Manifests) -> tuple[list[Recording], list[Recording]]:
    """Read the recordings to train on, and those to evaluate on."""
    train = read_manifest(check_exists(data.train, "data.train", data.origin))
    if not data.eval:
        return train, []
    held_out = read_manifest(check_exists(data.eval, "data.eval", data.origin))
    return train, held_out[: data.max_eval_rows]


def select_utterances(
    config: SpeechConfig, recognizer: Recognizer, recordings: Sequence[Recording], skipper: RowSkipper
) -> tuple[list[Utterance], Criterion]:
    """Return the recordings that can be trained on, and the loss to train them with.

    The two depend on each other. An LF-MMI denominator is estimated from the transcripts that pass the first checks,
    and a denominator that is read from a file may rule out more transcripts.
    """
    none_usable = f"{config.data.train}: none of the {len(recordings)} rows can be trained on."

    candidates = skipper.map(lambda recording: _utterance(recording, recognizer, config.data.max_duration), recordings)
    if not candidates:
        raise InputError(none_usable)
    transcripts = [utterance.words for utterance in candidates]
    criterion = Criterion(config, recognizer.module, recognizer.units, transcripts)

    def check_denominator(utterance: Utterance) -> Utterance:
        criterion.check(utterance.words, utterance.recording.place)
        return utterance

    utterances = skipper.map(check_denominator, candidates)
    if not utterances:
        raise InputError(none_usable)
    num_dropped = len(recordings) - len(utterances)
    if num_dropped:
        logger.warning("Skipping %d of the %d rows of %s.", num_dropped, len(recordings), config.data.train)
    return utterances, criterion


def corpus_fingerprints(utterances: Sequence[Utterance]) -> dict[str, str]:
    """Return checksums of the training rows and of their audio, by which a resumed run notices a change."""
    rows = [(recording.name, recording.offset, words, num_frames) for recording, words, num_frames in utterances]
    audio = [utterance.recording.fingerprint() for utterance in utterances]
    return {"data.train": checksum(rows), "recordings": checksum(audio)}


def _utterance(recording: Recording, recognizer: Recognizer, max_duration: float) -> Utterance:
    """Check a recording as far as its transcript and its file's header allow, without decoding any audio."""
    seconds = recording.seconds()
    if seconds > max_duration:
        raise InputError(
            f"{recording.place}: the recording lasts {seconds:.1f} s, more than data.max_duration={max_duration:g}."
        )
    arch = recognizer.module.arch
    num_inputs = round(seconds / arch.frame_seconds * arch.hop)
    num_frames = recognizer.module.frames(num_inputs)
    words = recognizer.check_fits(recording, num_frames)
    return Utterance(recording, tuple(words), num_frames)
