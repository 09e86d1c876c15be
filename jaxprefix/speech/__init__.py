"""Transcribe and align speech from Python. The other modules here are the parts of the speech tasks and commands."""

from jaxprefix.speech.alignment import Word
from jaxprefix.speech.beam_search import Hypothesis
from jaxprefix.speech.speech_model import SpeechModel, load

__all__ = ["Hypothesis", "SpeechModel", "Word", "load"]
