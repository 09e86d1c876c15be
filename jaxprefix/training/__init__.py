"""One loop for every task: its config, schedule, logs and resume."""

from jaxprefix.training.from_trl import from_trl
from jaxprefix.training.loop import train

__all__ = ["from_trl", "train"]
