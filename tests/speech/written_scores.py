"""Frame scores that are written out by hand, and a recognizer of English letters for them."""

import string

import numpy as np

from jaxprefix.models.acoustic import tdnn
from jaxprefix.speech.recognizer import Recognizer
from jaxprefix.speech.units import Units

LETTERS = Units.new([string.ascii_uppercase + "'"], None, None)
MODULE = tdnn.build(
    {"vocab_size": 29, "sampling_rate": 8000, "num_mel_bins": 4, "hidden_size": 8, "num_hidden_layers": 4}
)
RECOGNIZER = Recognizer(MODULE, LETTERS)


def scores(path, units=LETTERS, certainty=0.9):
    """Most of each frame's probability is on one token; a dot is the blank."""
    columns = units.columns_of(units.tokens["<pad>" if token == "." else token] for token in path)
    rest = (1 - certainty) / (units.columns - 1)
    return np.log(np.where(np.eye(units.columns)[columns], certainty, rest), dtype=np.float32)
