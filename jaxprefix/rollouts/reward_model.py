"""Score completions with a reward model: a decoder whose final state goes through a head with one output."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jaxprefix.binding import Model
from jaxprefix.checkpoints import checksum, has_adapter, model_files, pinned_revision, read_json
from jaxprefix.checkpoints.huggingface import blame, open_weights
from jaxprefix.checkpoints.integrity import file_checksum
from jaxprefix.checkpoints.peft import split_revision
from jaxprefix.data import Example, Tokenizer
from jaxprefix.errors import InputError, RewardError, UnsupportedError
from jaxprefix.language.completer import Completion, check_ids
from jaxprefix.models import Decoder, build_module, from_hf_tensors, place_in_bf16
from jaxprefix.sampling.states import states_after
from jaxprefix.sharding import place_weight
from jaxprefix.text import user_path

__all__ = ["RewardModel", "reward_model_fingerprint"]

_HEAD = "score.weight"
_FILES_THAT_ARE_READ = (
    "config.json",
    "model*.safetensors*",
    "*token*",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*",
)


class RewardModel:
    """A `...ForSequenceClassification` checkpoint with its own tokenizer, which scores rows as TRL's trainers do.

    Args:
        source: A folder, or a hub id that may end in `@` and a revision.
        bf16: Hold the decoder's matrices in bfloat16, and multiply in it.
        chat_template_kwargs: Passed to the reward model's chat template.

    Attributes:
        name: The last part of `source`, under which the rewards are logged.
    """

    def __init__(
        self, source: str, *, bf16: bool = False, chat_template_kwargs: Mapping[str, Any] | None = None
    ) -> None:
        self.name = Path(split_revision(source)[0]).absolute().name
        self._template_options = dict(chat_template_kwargs or {})
        try:
            if has_adapter(source):
                raise UnsupportedError(f"{source} is a LoRA adapter. Merge it into its base to use it as a reward.")
            self._model, self._head = _read_classifier(model_files(source), bf16)
            self._tokenizer = Tokenizer.load(source)
        except InputError as error:
            raise type(error)(f"reward_funcs: {error}") from None

    def score(self, examples: Sequence[Example], completions: Sequence[Completion]) -> Float[np.ndarray, " B"]:
        """The reward of each completion. A prefix that several rows have in common, such as a prompt, is run once.

        Raises:
            RewardError: If a row is too long for the model, or cannot be scored for another reason.
        """
        try:
            rows = [self._encode(e, completion) for e, completion in zip(examples, completions, strict=True)]
        except InputError as error:
            raise RewardError(f"The reward model {self.name} cannot score {error}") from None
        rewards = np.asarray(states_after(self._model, rows)) @ self._head
        for example, reward in zip(examples, rewards, strict=True):
            if not np.isfinite(reward):
                raise RewardError(f"{example.place}: the reward model {self.name} gave {reward}, not a finite number.")
        return rewards

    def _encode(self, example: Example, completion: Completion) -> list[int]:
        """The ids of a prompt and its completion, up to the token whose state is scored."""
        if isinstance(example.prompt, str):
            text = example.prompt + completion.text
        else:
            messages = [*example.prompt, *completion.as_messages]
            text = self._tokenizer.apply_template(messages, example.place, **self._template_options)
        ids = list(self._tokenizer.encode(text, example.place))
        if not ids:
            raise InputError(f"{example.place}: the prompt with its completion has no tokens.")

        # transformers scores the last token that is not the padding token, even where the text itself ends with one.
        # TRL pads with the end token if the tokenizer has no padding token.
        backend = self._tokenizer.backend
        padding = backend.eos_token_id if backend.pad_token_id is None else backend.pad_token_id
        while len(ids) > 1 and ids[-1] == padding:
            ids.pop()
        check_ids(self._model.module.arch, ids, example.place, "the prompt with its completion")
        return ids


def reward_model_fingerprint(source: str) -> str | None:
    """A hub model's commit, or the checksum of a folder's weights, config and tokenizer. None if it is not there."""
    folder = user_path(source)
    if not folder.is_dir():
        with contextlib.suppress(InputError):  # Loading the model reports the cause.
            return pinned_revision(source)
        return None
    checksums = {}
    for pattern in _FILES_THAT_ARE_READ:
        for file in folder.glob(pattern):
            checksums[file.relative_to(folder).as_posix()] = file_checksum(file)
    return checksum(checksums)


def _read_classifier(folder: Path, bf16: bool) -> tuple[Model, Float[np.ndarray, " D"]]:
    """Read the decoder, and the weights of the head."""
    module = _decoder_of(folder).with_arch(bf16=bf16)
    with open_weights(module, folder) as readers:
        if _HEAD not in readers:
            raise InputError(f"a reward model needs the tensor {_HEAD}, which is missing.")
        head = readers[_HEAD]().astype(np.float32)
        wanted = (1, module.arch.hidden_size)
        if head.shape != wanted:
            raise InputError(f"a reward model has one label, so {_HEAD} must be {wanted}, but it is {head.shape}.")
        names = readers.keys() - {_HEAD, "lm_head.weight"}
        shapes = jax.eval_shape(module.init_params, jax.random.key(0))
        place = place_in_bf16 if bf16 else place_weight
        params = from_hf_tensors(module, shapes, names, lambda name: readers[name](), place)
    return Model.create(module, params), head[0]


def _decoder_of(folder: Path) -> Decoder:
    config = read_json(folder / "config.json")
    with blame(folder / "config.json"):
        classes = config.get("architectures") or []
        if not any(name.endswith("ForSequenceClassification") for name in classes):
            raise InputError(f"a reward model must be a ...ForSequenceClassification, but architectures is {classes}.")
        # A classifier has no head over the vocabulary. With a tied one, the decoder does not look for that matrix.
        module = build_module(config | {"tie_word_embeddings": True})
        if not isinstance(module, Decoder):
            raise InputError(f"a reward model must be a language model, not {config['model_type']}.")
    return module
