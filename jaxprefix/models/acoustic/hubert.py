"""HuBERT with a CTC head. It is pre-trained differently from wav2vec 2.0, but has the same layers."""

from typing import Any

from jaxprefix.models.acoustic import wav2vec2
from jaxprefix.models.acoustic.model import AcousticModel
from jaxprefix.models.config_keys import refuse_unless


def build(config: dict[str, Any]) -> AcousticModel:
    """Build the model that a `config.json` describes."""
    refuse_unless(config, conv_pos_batch_norm=(False,))
    return wav2vec2.build_named(config, base_name="hubert", class_name="HubertForCTC")
