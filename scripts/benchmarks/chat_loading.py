"""What checking each chat against its template adds to the processor time that an SFT run takes to read its rows."""

import argparse
import contextlib
import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import tokenizers
import transformers
from timing import print_table

from jaxprefix.data.alphabet import Alphabet
from jaxprefix.data.template_check import Parsed, TemplateCheck
from jaxprefix.tasks import TASKS
from jaxprefix.training.config import load_config

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)


def random_chats(count: int) -> Iterator[list[dict[str, str]]]:
    """Chats of one or two exchanges, with 12 words in a question and 24 in an answer. Half have a system message."""
    random = np.random.default_rng(0)
    words = ["".join(random.choice(list("etaoinshrdlu"), random.integers(2, 8))) for _ in range(2000)]

    def message(role: str, length: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(words[index] for index in random.integers(len(words), size=length))}

    for number in range(count):
        messages = [{"role": "system", "content": "You are a helpful assistant."}] if number % 2 else []
        for _ in range(random.integers(1, 3)):
            messages += [message("user", 12), message("assistant", 24)]
        yield messages


def save_tokenizer(folder: Path) -> None:
    """Write a byte-pair tokenizer that is trained on the chats, and the config of a model. No weights are read."""
    core = tokenizers.ByteLevelBPETokenizer()
    texts = (message["content"] for messages in random_chats(1000) for message in messages)
    core.train_from_iterator(texts, 4000, show_progress=False, special_tokens=["<|im_start|>", "<|im_end|>"])
    backend = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", chat_template=TEMPLATE
    )
    backend.save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": len(backend), **sizes}))


def _skip(*_: object) -> None:
    """A mock would record each call, which takes longer than the check."""


@contextlib.contextmanager
def without_the_check() -> Iterator[None]:
    """Look neither for the messages' texts nor for lost characters, and do not take the messages apart."""
    with (
        mock.patch.object(TemplateCheck, "history", _skip),
        mock.patch.object(TemplateCheck, "reply", _skip),
        mock.patch.object(Alphabet, "warn_of_lost", _skip),
        mock.patch.object(Parsed, "of", lambda number, fields: Parsed(number, fields, [], None)),
    ):
        yield


def seconds_to_read(model: Path, file: Path) -> float:
    config = load_config({"task": "sft", "output_dir": "", "model.source": str(model), "data.train": str(file)})
    started = time.process_time()
    TASKS["sft"](config, None)
    return time.process_time() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chats", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()
    checked = []
    unchecked = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_tokenizer(folder)
        for file, count in (("few.jsonl", 10), ("all.jsonl", arguments.chats)):
            lines = (json.dumps({"messages": messages}) + "\n" for messages in random_chats(count))
            (folder / file).write_text("".join(lines))
        seconds_to_read(folder, folder / "few.jsonl")  # This imports and compiles what both will need.
        for _ in range(arguments.repeats):
            checked.append(seconds_to_read(folder, folder / "all.jsonl"))
            with without_the_check():
                unchecked.append(seconds_to_read(folder, folder / "all.jsonl"))
    with_check = statistics.median(checked)
    without = statistics.median(unchecked)
    row = [f"{arguments.chats:,}", f"{with_check:.3g}", f"{without:.3g}", f"{with_check / without:.2f}"]
    print_table(["Chats", "With the check, s", "Without it, s", "Ratio"], [row])


if __name__ == "__main__":
    main()
