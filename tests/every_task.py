"""A small config for every task, with heads and prompts that are large enough for the fused kernels."""

from typing import NamedTuple

from tests.runs import TINY, save_chat_model
from tests.speech.tones import speech_config

WIDE = TINY | {"hidden_size": 64, "num_attention_heads": 1}
ROWS = [
    {"prompt": "x" * 140 + letter, "completion": "a", "chosen": "a", "rejected": "b", "answer": "a"} for letter in "cd"
]
ROLLOUTS = {"reward_funcs": [lambda prompts, **_: range(len(prompts))], "max_completion_length": 3}


class Case(NamedTuple):
    """A task's own keys, which are None for speech, and the programs that its step must run."""

    keys: dict | None
    programs: tuple[str, ...]


TASKS = {
    "grpo": Case(ROLLOUTS | {"beta": 0.1}, ("fill", "step", "read", "pull_piece")),
    "distill": Case({"max_completion_length": 3}, ("fill", "step", "compare_block", "pull_piece")),
    "rltt": Case(ROLLOUTS | {"model": WIDE | {"family": "ouro", "depth": 2}}, ("fill", "step", "pull_piece")),
    "sft": Case({"use_peft": True}, ("forward", "backward")),
    "dpo": Case({}, ("forward", "backward")),
    "choice": Case({"choices": ["a", "b"]}, ("forward", "backward")),
    "ctc": Case(None, ("gradient",)),
    "hmm": Case(None, ("gradient",)),
    "lfmmi": Case(None, ("gradient",)),
}


def config_of(name, folder):
    keys = TASKS[name].keys
    if keys is None:
        return speech_config(folder, name)
    config = {"task": name, "model": WIDE, "data": {"train": ROWS, "eval": ROWS}, "output_dir": "", "bf16": True} | keys
    if name == "distill":
        teacher = save_chat_model(folder / "teacher", hidden_size=64, head_dim=64)
        config |= {"model": {"source": teacher}, "teacher_model_name_or_path": teacher}
    return config
