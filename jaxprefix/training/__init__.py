"""One loop for every task: its config, schedule, logs and resume."""

from jaxprefix.training.loop import train

__all__ = ["train"]
