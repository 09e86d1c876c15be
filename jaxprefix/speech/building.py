"""Build a recognizer: that of a new run from its config, or that of a stored model from the decoding options."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxprefix.checkpoints import model_files
from jaxprefix.errors import InputError, UnsupportedError
from jaxprefix.models.acoustic import tdnn
from jaxprefix.speech.audio import Recording
from jaxprefix.speech.beam_search import BeamSearch
from jaxprefix.speech.config import Decoding, SpeechConfig
from jaxprefix.speech.corpus import Utterance
from jaxprefix.speech.grammars import Grammar
from jaxprefix.speech.normalizing import is_turkish_text, plain_words
from jaxprefix.speech.recognizer import Recognizer
from jaxprefix.speech.searches import DEFAULT_BEAM, Search, load_search, named_search, word_loop
from jaxprefix.speech.skipping import RowSkipper
from jaxprefix.speech.units import Lexicon, Units, read_lexicon
from jaxprefix.speech.vocabulary import lexicon_words

__all__ = ["add_grammar", "new_recognizer", "recognizer_for_decoding", "recognizer_with_lexicon"]


def new_recognizer(config: SpeechConfig, train: Sequence[Recording], skipper: RowSkipper) -> Recognizer:
    """Load the recognizer of `model.source`, or build one for the training transcripts. It has no grammar yet."""
    lexicon = read_lexicon(config.lexicon) if config.lexicon else None
    if config.model.source:
        return _pretrained_recognizer(config, lexicon)

    texts = skipper.map(lambda recording: recording.text, train)
    turkish = is_turkish_text(texts)
    words: set[str] = set()
    for text in texts:
        words.update(plain_words(text, turkish))
    states_per_token = None if config.task == "ctc" else config.model.states_per_token
    units = Units.new(words, lexicon, states_per_token, turkish)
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
    grammar = Grammar.of_transcripts(recognizer.units, transcripts, decode.ngram or 1, decode)
    return dataclasses.replace(recognizer, grammar=grammar)


def recognizer_with_lexicon(source: str | Path, lexicon: str | Path | None) -> Recognizer:
    """Load a model's recognizer without its grammar. If `lexicon` is given, it replaces the model's own spelling."""
    recognizer = Recognizer.load(model_files(source), with_grammar=False)
    if not lexicon:
        return recognizer
    return dataclasses.replace(recognizer, units=recognizer.units.with_lexicon(read_lexicon(lexicon)))


def recognizer_for_decoding(
    source: str | Path, lexicon: str | Path | None, best_path: bool, options: dict[str, Any], *, needs_beam: bool
) -> Recognizer:
    """Load a model's recognizer with the grammar that the options of `transcribe` ask for, or else with its own.

    `options` holds keys of `Decoding`, with None for those that were not given. An n-best list `needs_beam`.
    """
    given = {key: value for key, value in options.items() if value is not None}
    decode = Decoding.parse(given, {})
    names_grammar = bool(decode.words or decode.arpa)
    if needs_beam and decode.beam is None:
        decode = decode.model_copy(update={"beam": DEFAULT_BEAM})
    changes_weights = decode.lm_weight != 1 or decode.word_bonus != 0
    recognizer = recognizer_with_lexicon(source, lexicon)
    units = recognizer.units

    grammar: Search | None = None
    if best_path:
        if names_grammar or not units.spells:
            raise InputError("--best-path takes no grammar or lexicon, and needs a model that spells with CTC.")
    elif names_grammar:
        grammar = named_search(units, decode)
    elif lexicon:
        grammar = word_loop(units, lexicon_words(units), str(lexicon), decode)
    else:
        grammar = load_search(units, model_files(source))
        if isinstance(grammar, BeamSearch) and given:
            if decode.beam == 0:
                raise InputError(f"{source} decodes with a beam. For the exact search, name its grammar with --arpa.")
            grammar = dataclasses.replace(grammar, **decode.model_dump(include=set(given)))

    if not isinstance(grammar, BeamSearch):
        if needs_beam or decode.beam:
            raise InputError("--n-best and --beam need --words, --arpa or --lexicon, no --graph, and a beam above 0.")
        if changes_weights and (decode.graph or not (names_grammar or lexicon)):
            raise InputError(
                "--lm-weight and --word-bonus need --words, --arpa or --lexicon; a graph has its own weights."
            )
    return dataclasses.replace(recognizer, grammar=grammar)


def _pretrained_recognizer(config: SpeechConfig, lexicon: Lexicon | None) -> Recognizer:
    recognizer = Recognizer.load(model_files(config.model.pinned), with_grammar=False)
    has_blank = recognizer.units.blank is not None
    fitting_task = "ctc" if has_blank else "hmm"
    if config.task not in (fitting_task, "lfmmi"):
        raise UnsupportedError(
            f"task={config.task} does not fit the outputs that {config.model.source} has. "
            f"Use task={fitting_task} or task=lfmmi."
        )
    return dataclasses.replace(recognizer, units=recognizer.units.with_lexicon(lexicon))
