"""Acoustic models, which read audio and give a score for each output column at each frame."""

from jaxprefix.models.acoustic.model import AcousticModel

__all__ = ["AcousticModel"]
