"""Tasks: each has a config, and turns batches into gradients, metrics or predictions."""

from jaxprefix.data import Example
from jaxprefix.data.turns import Marked
from jaxprefix.language.loss_inputs import Batch
from jaxprefix.tasks.choice import Choice
from jaxprefix.tasks.distill import Distill
from jaxprefix.tasks.dpo import DPO
from jaxprefix.tasks.grpo import GRPO
from jaxprefix.tasks.policy_gradient import PolicyGradient
from jaxprefix.tasks.protocol import Report, State, Trainable
from jaxprefix.tasks.rloo import RLOO
from jaxprefix.tasks.rltt import RLTT
from jaxprefix.tasks.sft import SFT
from jaxprefix.tasks.speech import Speech
from jaxprefix.tasks.task import Task

__all__ = ["TASKS", "Batch", "Example", "Marked", "Report", "State", "Task", "Trainable"]

TASKS: dict[str, type[Trainable]] = {
    "grpo": GRPO,
    "rloo": RLOO,
    "rltt": RLTT,
    "policy_gradient": PolicyGradient,
    "distill": Distill,
    "sft": SFT,
    "dpo": DPO,
    "choice": Choice,
    "ctc": Speech,
    "hmm": Speech,
    "lfmmi": Speech,
}
