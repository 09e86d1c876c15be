"""The config keys of the speech tasks."""

from typing import Literal, Self

import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from jaxprefix.checkpoints.source_config import SourceConfig
from jaxprefix.run_config import RunConfig
from jaxprefix.settings import Section

__all__ = ["Decoding", "SpeechConfig"]


class AcousticConfig(SourceConfig):
    source: str | None = None
    """A wav2vec2 CTC model's hub id or folder, or a speech run. It takes the place of the other `model` keys."""
    family: Literal["tdnn"] = "tdnn"
    """Otherwise a small convolutional encoder starts from random weights."""
    sampling_rate: int = Field(default=16_000, ge=8000, le=96_000, multiple_of=100)
    """Recordings are resampled to this rate."""
    num_mel_bins: int = Field(default=40, ge=4, le=80)
    """Its filter banks."""
    hidden_size: PositiveInt = 128
    """Its width."""
    num_hidden_layers: PositiveInt = 6
    """Its residual blocks."""
    states_per_token: PositiveInt = 1
    """The HMM states of each letter or phone, for `hmm` and `lfmmi`."""


class Manifests(Section):
    train: str
    """A manifest: rows of `audio_filepath`, `text` and optionally `offset` and `duration`."""
    eval: str | None = None
    """A held-out manifest."""
    max_eval_rows: PositiveInt | None = None
    """Evaluate only this many of its rows, from the top."""
    origin: str | None = None
    """Where to get the files; shown when one is missing."""
    max_duration: float = Field(default=30, gt=0)
    """Skip training recordings that are longer than this many seconds."""


class Decoding(Section):
    words: str | None = None
    """Recognise any sequence of the words in this file, one a line. With `decode.graph`, its output symbol table."""
    arpa: str | None = None
    """Or follow this ARPA model over words."""
    graph: str | None = None
    """Or search this OpenFst text, from the model's columns to words."""
    ngram: PositiveInt | None = None
    """Or follow the training transcripts' word n-grams of this order. By default 1, or none for CTC on letters."""
    lm_weight: NonNegativeFloat = 1.0
    """Scales the words' log-probabilities against the model's scores."""

    @pydantic.model_validator(mode="after")
    def _names_one_grammar(self) -> Self:
        if sum(map(bool, (self.words, self.arpa, self.ngram))) > 1 or (self.graph and not self.words):
            raise ValueError("give only one of words, arpa and ngram; a graph goes with words, its symbol table.")
        return self


class SpeechConfig(RunConfig):
    task: Literal["ctc", "hmm", "lfmmi"]
    """CTC; the full sum over HMMs with optional silence; or that sum against a denominator."""
    model: AcousticConfig = AcousticConfig()
    data: Manifests
    decode: Decoding = Decoding()
    lexicon: str | None = None
    """Words' pronunciations. Without them, words are spelled in letters."""
    prior_scale: NonNegativeFloat = 0.7
    """For `hmm`, divide by the batch's mean posteriors to this power, or one token would take nearly every frame."""
    denominator_order: PositiveInt = 3
    """For `lfmmi`, the order of the token n-grams that are estimated from the training transcripts."""
    denominator: str | None = None
    """Or a file: an `.arpa` model over tokens, or OpenFst text over the model's columns."""
    leak: NonNegativeFloat = 0.0
    """The denominator's leaky HMM coefficient."""
    per_device_train_batch_size: PositiveInt = 32
    """Recordings in a step, whatever the mesh."""
    learning_rate: NonNegativeFloat = 1e-3
    """AdamW's peak learning rate."""
    freeze_feature_encoder: bool = False
    """Give wav2vec2's convolutions no gradient."""
    num_masks: NonNegativeInt = 2
    """SpecAugment's masks on a recording, in time and again in frequency; a waveform gets only those in time."""
    time_mask_share: float = Field(default=0.1, ge=0, le=1)
    """The largest share of a recording's length that a mask takes."""
    frequency_mask_share: float = Field(default=0.15, ge=0, le=1)
    """The largest share of the filter banks that a mask takes."""

    def decays(self, name: str) -> bool:
        return super().decays(name) and not (self.freeze_feature_encoder and name.startswith("feature_extractor"))

    @pydantic.model_validator(mode="after")
    def _options_apply(self) -> Self:
        if self.task != "lfmmi" and (self.denominator or self.leak):
            raise ValueError("denominator and leak need task=lfmmi.")
        if self.task == "ctc" and self.model.states_per_token > 1:
            raise ValueError("model.states_per_token needs task=hmm or task=lfmmi.")
        return self
