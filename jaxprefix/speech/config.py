"""The config keys of the speech tasks."""

from typing import Literal, Self

import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from jaxprefix.checkpoints.source_config import SourceConfig
from jaxprefix.models.acoustic.wav2vec2 import in_feature_encoder
from jaxprefix.run_config import RunConfig
from jaxprefix.settings import Section

__all__ = ["Decoding", "Manifests", "SpeechConfig"]


class AcousticConfig(SourceConfig):
    source: str | None = None
    """The model to start from: the hub id or folder of a wav2vec2 or HuBERT CTC model, or a speech run."""
    family: Literal["tdnn"] = "tdnn"
    """The architecture that starts from random weights if `model.source` is not set: a small convolutional encoder."""
    sampling_rate: int = Field(default=16_000, ge=8000, le=96_000, multiple_of=100)
    """The rate in hertz to which recordings are resampled for a randomly initialised model."""
    num_mel_bins: int = Field(default=40, ge=4, le=80)
    """The number of mel filter banks that a randomly initialised model reads."""
    hidden_size: PositiveInt = 128
    """The width of a randomly initialised model."""
    num_hidden_layers: PositiveInt = 6
    """The number of residual blocks in a randomly initialised model."""
    states_per_token: PositiveInt = 1
    """The number of HMM states for each letter or phone of a randomly initialised model, under `hmm` and `lfmmi`."""


class Manifests(Section):
    train: str
    """The training manifest, whose rows have `audio_filepath`, `text` and optionally `offset` and `duration`."""
    eval: str | None = None
    """The manifest of held-out recordings to evaluate on."""
    max_eval_rows: PositiveInt | None = None
    """Evaluate on only this many rows from the top of `data.eval`."""
    origin: str | None = None
    """A note on where to get the manifests, which is shown if one of them is missing."""
    max_duration: float = Field(default=30, gt=0)
    """Skip training recordings that are longer than this many seconds."""


class Decoding(Section):
    words: str | None = None
    """A file with one word a line, any sequence of which is recognised. With `decode.graph`, its output symbols."""
    arpa: str | None = None
    """An ARPA language model over words to decode with."""
    graph: str | None = None
    """An OpenFst text graph to decode with, from the model's output columns to the words of `decode.words`."""
    ngram: PositiveInt | None = None
    """Decode with the training transcripts' word n-grams of this order. By default 1, or none for CTC on letters."""
    lm_weight: NonNegativeFloat = 1.0
    """The weight of the language model's log-probabilities in decoding, relative to the acoustic model's scores."""
    word_bonus: float = Field(default=0.0, allow_inf_nan=False)
    """A score that decoding adds for each word. It offsets the language model's preference for fewer words."""
    beam: int | None = Field(default=None, ge=0, le=1_000_000)
    """The hypotheses that a beam search keeps, or 0 for the exact search. By default a large ARPA model gets 100."""

    @pydantic.model_validator(mode="after")
    def _names_one_grammar(self) -> Self:
        grammars = [value for value in (self.words, self.arpa, self.ngram) if value]
        lacks_symbols = self.graph and not self.words
        if len(grammars) > 1 or lacks_symbols:
            raise ValueError("give only one of words, arpa and ngram; a graph goes with words, its symbol table.")
        if self.beam and (self.graph or self.ngram):
            raise ValueError("a beam search takes words or arpa. A graph or ngram is always searched exactly.")
        return self


class SpeechConfig(RunConfig):
    task: Literal["ctc", "hmm", "lfmmi"]
    """The loss: CTC, the full sum over HMMs with optional silence, or lattice-free MMI."""
    model: AcousticConfig = AcousticConfig()
    data: Manifests
    decode: Decoding = Decoding()
    lexicon: str | None = None
    """A file with the pronunciations of words. Without a lexicon, words are spelled in letters."""
    prior_scale: NonNegativeFloat = 0.7
    """`hmm` divides posteriors by their batch mean to this power, so that no token takes nearly every frame."""
    denominator_order: PositiveInt = 3
    """The order of the token n-grams that `lfmmi` estimates from the training transcripts as its denominator."""
    denominator: str | None = None
    """A file with the denominator of `lfmmi`: an `.arpa` model over tokens, or OpenFst text over output columns."""
    leak: NonNegativeFloat = 0.0
    """The leaky HMM coefficient of the denominator of `lfmmi`."""
    per_device_train_batch_size: PositiveInt = 32
    """The number of recordings in a step, over all devices together."""
    learning_rate: NonNegativeFloat = 1e-3
    """The peak learning rate."""
    freeze_feature_encoder: bool = False
    """Leave the convolutional feature encoder of a wav2vec2 or HuBERT model untrained."""
    num_masks: NonNegativeInt = 2
    """The number of SpecAugment masks in time, and also in frequency. A waveform is masked only in time."""
    time_mask_share: float = Field(default=0.1, ge=0, le=1)
    """The largest share of a recording's length that one SpecAugment mask covers."""
    frequency_mask_share: float = Field(default=0.15, ge=0, le=1)
    """The largest share of the filter banks that one SpecAugment mask covers."""

    def decays(self, name: str) -> bool:
        if self.freeze_feature_encoder and in_feature_encoder(name):
            return False
        return super().decays(name)

    @pydantic.model_validator(mode="after")
    def _options_apply(self) -> Self:
        if self.task != "lfmmi" and (self.denominator or self.leak):
            raise ValueError("denominator and leak need task=lfmmi.")
        if self.decode.beam and not (self.decode.words or self.decode.arpa):
            raise ValueError("decode.beam needs decode.words or decode.arpa.")
        if self.task == "ctc" and self.model.states_per_token > 1:
            raise ValueError("model.states_per_token needs task=hmm or task=lfmmi.")
        return self
