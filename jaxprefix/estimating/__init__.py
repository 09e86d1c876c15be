"""Say what a run would take on a GPU that is not there, by walking the trainer's code and compiling its programs."""

from jaxprefix.estimating.report import estimate

__all__ = ["estimate"]
