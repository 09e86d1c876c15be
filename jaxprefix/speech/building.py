"""Build the recognizer of a new run from its config."""

import dataclasses
from collections.abc import Sequence

from jaxprefix.checkpoints import model_files
from jaxprefix.errors import UnsupportedError
from jaxprefix.models.acoustic import tdnn
from jaxprefix.speech.audio import Recording
from jaxprefix.speech.config import Decoding, SpeechConfig
from jaxprefix.speech.corpus import Utterance
from jaxprefix.speech.grammars import Grammar
from jaxprefix.speech.recognizer import Recognizer
from jaxprefix.speech.skipping import RowSkipper
from jaxprefix.speech.units import Lexicon, Units, plain_words, read_lexicon

__all__ = ["add_grammar", "new_recognizer"]


def new_recognizer(config: SpeechConfig, train: Sequence[Recording], skipper: RowSkipper) -> Recognizer:
    """Load the recognizer of `model.source`, or build one for the training transcripts. It has no grammar yet."""
    lexicon = read_lexicon(config.lexicon) if config.lexicon else None
    if config.model.source:
        return _pretrained_recognizer(config, lexicon)

    words: set[str] = set()
    for text in skipper.map(lambda recording: recording.text, train):
        words.update(plain_words(text))
    states_per_token = None if config.task == "ctc" else config.model.states_per_token
    units = Units.new(words, lexicon, states_per_token)
    sizes = config.model.model_dump(exclude={"source", "revision", "family", "states_per_token"})
    module = tdnn.build({"model_type": "tdnn", "vocab_size": units.columns, **sizes})
    return Recognizer(module, units)


def add_grammar(recognizer: Recognizer, decode: Decoding, utterances: Sequence[Utterance]) -> Recognizer:
    """Give `recognizer` the grammar that the run evaluates with: one from files, or the transcripts' n-grams."""
    recognizer = recognizer.decoding(decode)
    # Only CTC on letters can be decoded without a grammar. Other models fall back on the transcripts' unigrams.
    can_decode = recognizer.units.spells or recognizer.grammar is not None
    if can_decode and not decode.ngram:
        return recognizer
    transcripts = [utterance.words for utterance in utterances]
    grammar = Grammar.of_transcripts(recognizer.units, transcripts, decode.ngram or 1, decode.lm_weight)
    return dataclasses.replace(recognizer, grammar=grammar)


def _pretrained_recognizer(config: SpeechConfig, lexicon: Lexicon | None) -> Recognizer:
    recognizer = Recognizer.load(model_files(config.model.pinned))
    has_blank = recognizer.units.blank is not None
    fitting_task = "ctc" if has_blank else "hmm"
    if config.task not in (fitting_task, "lfmmi"):
        raise UnsupportedError(
            f"task={config.task} does not fit the outputs that {config.model.source} has. "
            f"Use task={fitting_task} or task=lfmmi."
        )
    units = dataclasses.replace(recognizer.units, lexicon=lexicon or recognizer.units.lexicon)
    return dataclasses.replace(recognizer, units=units, grammar=None)
