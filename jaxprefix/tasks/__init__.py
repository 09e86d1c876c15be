"""Tasks: each has a config, and turns batches into gradients, metrics or predictions."""

from jaxprefix.tasks.grpo import GRPO
from jaxprefix.tasks.task import Report, RunConfig, Task

__all__ = ["TASKS", "Report", "RunConfig", "Task"]

TASKS: dict[str, type[Task]] = {"grpo": GRPO}
