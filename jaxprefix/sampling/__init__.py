"""Token filters, and decoding below a tree of prompts."""

from jaxprefix.sampling.completions import generate
from jaxprefix.sampling.loop import Completions
from jaxprefix.sampling.tokens import sample

__all__ = ["Completions", "generate", "sample"]
