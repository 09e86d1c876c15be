"""One loop for every task: its config, schedule, logs and resume."""

from jaxprefix.training.loop import train
from jaxprefix.training.trl_config import from_trl

__all__ = ["from_trl", "train"]
