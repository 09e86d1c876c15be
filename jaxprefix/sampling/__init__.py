"""Token filters, and decoding below a tree of prompts."""

from jaxprefix.sampling.decode import Completions
from jaxprefix.sampling.generate import generate
from jaxprefix.sampling.tokens import sample

__all__ = ["Completions", "generate", "sample"]
