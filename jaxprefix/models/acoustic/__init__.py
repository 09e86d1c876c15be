"""Acoustic models: from audio to a score for each frame and column."""

from jaxprefix.models.acoustic.model import AcousticModel

__all__ = ["AcousticModel"]
