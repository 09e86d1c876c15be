"""A GRPO step on episodes with a tool, against TRL's trainer with the same tool, each in a process of its own.

Random weights would never write a call. So the embeddings and the head are set such that each token of a turn decides
the next, up to a free choice among a few words. Both trainers sample for themselves, and play equally long episodes.
"""

import argparse
import itertools
import math
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from timing import RACE, alone, print_table, race
from trainer_speed import measured, ours, trl, trl_can_race, words

TURNS = 5
EPISODES = 8
PROMPT = 1024
# The tokens that may stand at each place of a turn, after the one that opens it.
FREE_WORDS = [[f"w{1000 + 8 * place + choice}" for choice in range(8)] for place in range(14)]
CALL = [["<tool_call>"], ['{"name":'], ['"lookup",'], ['"arguments":'], ['{"key":'], list("12345678"), ["}}"]]
TURN = [["assistant"], *FREE_WORDS, *CALL, ["</tool_call>"], ["<end>"]]

CHAT_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for m in messages %}{{ m.role }} {{ m.content }} {% for call in m.tool_calls or [] %}"
    '<tool_call> {"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}} '
    "</tool_call> {% endfor %}<end> {% endfor %}{{ 'assistant ' if add_generation_prompt }}"
)
RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "assistant",
    "fields": {
        "content": {"close": "<end>", "content": "text"},
        "tool_calls": {
            "open": "<tool_call>",
            "close": "</tool_call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
    },
}


def lookup(key: int) -> str:
    """Look up an entry.

    Args:
        key: The entry's number.
    """
    return words(16, key)


def reward(completions: list[list[dict[str, Any]]], **_: Any) -> list[float]:
    """Every episode gets a gradient. This also checks that both trainers play all the turns."""
    assert all(len(messages) == 2 * TURNS - 1 for messages in completions), completions[0]
    return [float(number) for number in range(len(completions))]


def save_caller(folder: Path, layers: int) -> None:
    """Save a model in SmolLM2-135M's shapes that calls `lookup` at every turn.

    With fewer layers it has a smaller vocabulary too, so that the head keeps its share of the work.
    """
    import tokenizers
    import transformers
    from shapes import SMOLLM2_135M, random_model

    import jaxprefix as jp

    own_words = ["<end>", "w0", "user", "tool", "lookup", *itertools.chain(*TURN)]
    size = SMOLLM2_135M["vocab_size"] * layers // SMOLLM2_135M["num_hidden_layers"]
    all_words = dict.fromkeys([*own_words, *(f"w{n}" for n in range(size))])
    vocabulary = dict(zip(all_words, range(size), strict=False))
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", pad_token="<end>", chat_template=CHAT_TEMPLATE
    )
    tokenizer.response_template = RESPONSE_TEMPLATE

    sizes = {"num_hidden_layers": layers, "vocab_size": size, "tie_word_embeddings": False}
    model = random_model(SMOLLM2_135M | sizes | {"eos_token_id": 0, "bos_token_id": None})
    embedding = np.array(model.params["embedding"])
    head = np.array(model.params["head"])
    for place, (present, following) in enumerate(itertools.pairwise(TURN)):
        embedding[[vocabulary[word] for word in present], place] = 100  # No layer adds nearly as much.
        head[[vocabulary[word] for word in following], place] = 2
    jp.save_pretrained(model.with_params({**model.params, "embedding": embedding, "head": head}), folder)
    tokenizer.save_pretrained(folder)


def compare(layers: int, prompt: int) -> list[str]:
    # The template adds the tool's name, two roles and an end token.
    rows = [{"prompt": [{"role": "user", "content": words(prompt - 4, 0)}]}]
    keys = {
        "tools": [lookup],
        "reward_funcs": [reward],
        "max_tool_calling_iterations": TURNS - 1,
        "per_device_train_batch_size": EPISODES,
        "num_generations": EPISODES,
        "max_completion_length": 256,
    }
    with tempfile.TemporaryDirectory() as source:
        alone(save_caller, Path(source), layers)
        our_seconds, our_memory = alone(measured, ours, source, "grpo", rows, keys)
        their_seconds, their_memory = [math.nan], math.nan
        if alone(trl_can_race):
            their_seconds, their_memory = alone(measured, trl, source, "grpo", rows, keys)
    work = f"GRPO with a tool, {layers} layers, prompt {prompt}, {EPISODES} episodes of {TURNS} turns"
    return [*race(work, "TRL", our_seconds, their_seconds), f"{our_memory:.2f}", f"{their_memory:.2f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=30, help="Fewer than SmolLM2-135M's 30 finish sooner.")
    parser.add_argument("--prompt", type=int, default=PROMPT, help="Its length in tokens.")
    arguments = parser.parse_args()
    print_table([*RACE, "Ours, GB", "Theirs, GB"], [compare(arguments.layers, arguments.prompt)])
