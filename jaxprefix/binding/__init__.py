"""Binding: saved work records the model it came from, and refuses every other."""

from jaxprefix.binding.fingerprint import fingerprints
from jaxprefix.binding.gradients import Gradients
from jaxprefix.binding.model import Model, leaf_names, merge_weights
from jaxprefix.binding.stamp import Stamp, refusal
from jaxprefix.binding.update import apply_gradients

__all__ = [
    "Gradients",
    "Model",
    "Stamp",
    "apply_gradients",
    "fingerprints",
    "leaf_names",
    "merge_weights",
    "refusal",
]
