"""Speech: train with the automaton loss, transcribe and align."""

from jaxprefix.tasks.speech.task import Speech

__all__ = ["Speech"]
