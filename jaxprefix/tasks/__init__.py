"""Tasks: each has a config, and turns batches into gradients, metrics or predictions."""

from jaxprefix.tasks.choice import Choice
from jaxprefix.tasks.dpo import DPO
from jaxprefix.tasks.grpo import GRPO
from jaxprefix.tasks.rltt import RLTT
from jaxprefix.tasks.sft import SFT
from jaxprefix.tasks.speech import Speech
from jaxprefix.tasks.task import Report, Task

__all__ = ["TASKS", "Report", "Task"]

TASKS: dict[str, type[Task]] = {
    "grpo": GRPO,
    "rltt": RLTT,
    "sft": SFT,
    "dpo": DPO,
    "choice": Choice,
    "ctc": Speech,
    "hmm": Speech,
    "lfmmi": Speech,
}
