"""What all language tasks do alike: start, order their rows, keep a reference, and take a loss's cotangents."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PyTree

from jaxprefix.binding import Model
from jaxprefix.checkpoints import RunFolder, checksum
from jaxprefix.compiling import compiled
from jaxprefix.data import Example, batch_indices, prefix_groups
from jaxprefix.data.order import WORTH_SHARING, shared_length
from jaxprefix.errors import ChangedInputError
from jaxprefix.language.config import LanguageConfig
from jaxprefix.language.scorer import Ids, Scorer
from jaxprefix.language.start import StartingPoint
from jaxprefix.models import base_model
from jaxprefix.tasks.task import Progress

__all__ = ["LanguageTask", "differentiate", "eval_means"]


class LanguageTask:
    """The base of a `Task` that trains a language model. A subclass calls `_schedule` once its rows are tokenized."""

    def __init__(
        self,
        config: LanguageConfig,
        model_files: Path | None,
        train: Sequence[Example],
        held_out: Sequence[Example],
        texts: Iterable[str] = (),
    ) -> None:
        """`texts` are any besides the examples' that a new character tokenizer must be able to write."""
        columns = ("answer", "completion", "chosen", "rejected")
        own = (f"{e.prompt}{e.columns.get(name) or ''}" for e in (*train, *held_out) for name in columns)
        self.fingerprints = {"data.train": checksum([checksum([each.prompt, each.columns]) for each in train])}
        self._start = StartingPoint.open(config, model_files, (text for part in (own, texts) for text in part))
        self._tokenizer, self._arch = self._start.tokenizer, self._start.module.arch
        self._is_new_adapter = False
        self._reference_params: PyTree = None
        self._reference_model: Model | None = None
        self._reference_scorer: Scorer | None = None
        self._num_tokens = 0

    def initial_model(self) -> Model:
        model, self.fingerprints["model.source"], self._is_new_adapter = self._start.model()
        if self._needs_first_params:
            self._reference_params = self._start.reference_params(model)
        return model

    def save_model_files(self, run: RunFolder, model: Model) -> None:
        self._start.save(run, model, self.fingerprints["model.source"])

    @staticmethod
    def amend_model_files(config: LanguageConfig, folder: Path) -> None:
        StartingPoint.amend(config, folder)

    def state(self, step: int) -> dict[str, Any]:
        return {"num_tokens": self._num_tokens, "is_new_adapter": self._is_new_adapter}

    def drop_unfinished_work(self) -> None:
        """A step leaves nothing for the next."""

    def restore(self, state: dict[str, Any], model: Model) -> Model:
        self._num_tokens = state["num_tokens"]
        self._is_new_adapter = state.get("is_new_adapter", self._start.config.use_peft)
        if self._needs_first_params:
            first = self.initial_model()
            if jax.tree.map(np.shape, first.params) != jax.tree.map(np.shape, model.params):
                raise ChangedInputError(
                    "model.source now has other shapes than the run, so it cannot be its reference."
                )
        else:
            fingerprint = self._start.source_fingerprint()
            self.fingerprints |= {"model.source": fingerprint} if fingerprint else {}
        return self._start.in_precision(model)

    @property
    def _needs_first_params(self) -> bool:
        """Under a new adapter the reference is the base, which the model has with it."""
        return self._start.config.uses_reference and not self._is_new_adapter

    def heaviest_steps(self) -> list[int]:
        """Those of the first epoch's batch with the most tokens, and of its batch with the longest row."""
        count = math.ceil(min(self._steps_per_epoch, max(self.max_steps, 1)) / self._steps_per_batch)
        lengths = [self._row_lengths[self._batch(batch)] for batch in range(count)]
        batches = {int(np.argmax([measure(own) for own in lengths])) for measure in (np.sum, np.max)}
        repeats = range(min(self._steps_per_batch, 2))
        return [batch * self._steps_per_batch + repeat for batch in sorted(batches) for repeat in repeats]

    def _schedule(
        self, rows: Sequence[np.ndarray], prompts: Sequence[np.ndarray], rows_per_batch: int, steps_per_batch: int = 1
    ) -> None:
        """Set the order and the length of the run.

        Args:
            rows: Each training row's tokens.
            prompts: The tokens before the first scored one, of every sequence that is trained on or evaluated.
        """
        config = self._start.config
        groups = prefix_groups(rows) if config.group_by_prefix else None
        seed = config.seed if config.shuffle_dataset else None
        self._batch = functools.partial(batch_indices, len(rows), rows_per_batch, seed=seed, groups=groups)
        self._steps_per_epoch = len(rows) / rows_per_batch * steps_per_batch
        self._steps_per_batch = steps_per_batch
        self._row_lengths = np.array([len(row) for row in rows])
        self.max_steps = config.steps(self._steps_per_epoch)
        common = min(config.token_budget, *(shared_length(prompts[0], prompt) for prompt in prompts))
        self._opening = prompts[0][: common if common >= WORTH_SHARING else 0]

    def _totals(self, step: int) -> dict[str, float]:
        return {"num_tokens": self._num_tokens, "epoch": (step + 1) / self._steps_per_epoch}

    def _reference(self, actor: Model) -> Model:
        if self._reference_model is None:
            start = base_model(actor)
            if not self._is_new_adapter:
                start = Model.create(actor.module, self._reference_params, frozen=actor.frozen)
            self._reference_model = start.with_role("reference")
        return self._reference_model

    def _latent(self, batch: int) -> Array | None:
        """The key of a batch's latent, for a model that has one. Evaluation uses the default key."""
        if not self._arch.has_latent:
            return None
        return jax.random.fold_in(jax.random.key(self._start.config.seed), 2**31 + batch)

    def _scorer(self, model: Model, opening: Ids = (), **more: Any) -> Scorer:
        config = self._start.config
        options = {
            "token_budget": config.token_budget,
            "backprop_depth": config.backprop_depth,
            "activation_checkpointing": config.activation_checkpointing,
        }
        return Scorer(model, opening, **options | more)

    def _frozen_scorer(self, actor: Model, **more: Any) -> Scorer:
        """The reference, which runs the rows' common opening once in the whole run, unless each step has its latent."""
        if self._reference_scorer is None:
            opening = () if self._arch.has_latent else self._opening
            self._reference_scorer = self._scorer(
                self._reference(actor), opening, activation_checkpointing=True, **more
            )
        return self._reference_scorer

    def _template_options(self, example: Example) -> dict[str, Any]:
        return example.template_options(self._start.config.chat_template_kwargs)

    def _eval_batches(self, model: Model, rows: list, progress: Progress) -> Iterator[tuple[Scorer, list]]:
        """Several batches run their common opening once between them."""
        size = self._start.config.per_device_eval_batch_size
        scorer = self._scorer(model, self._opening if len(rows) > size else (), activation_checkpointing=True)
        for start in range(0, len(rows), size):
            progress(start, len(rows))
            yield scorer, rows[start : start + size]


def eval_means(batches: Sequence[tuple[int, dict[str, float]]]) -> dict[str, float]:
    """Average each batch's metrics by its number of rows."""
    rows = sum(count for count, _ in batches)
    return {f"eval/{name}": sum(n * m[name] for n, m in batches) / rows for name in (batches[0][1] if batches else ())}


def differentiate(
    loss: Callable[..., Any], readouts: dict[str, Any], **constants: Any
) -> tuple[dict[str, float], dict]:
    """Evaluate `loss(**readouts, **constants)`, and give its metrics and each readout's cotangent on the host."""
    (value, metrics), cotangents = jax.device_get(_value_and_grad(loss, readouts, constants))
    return {name: float(x) for name, x in {"loss": value, **metrics}.items()}, cotangents


@compiled(static=["loss"])
def _value_and_grad(loss: Callable[..., Any], readouts: dict[str, Any], constants: dict[str, Any]) -> Any:
    return jax.value_and_grad(lambda readouts: loss(**readouts, **constants), has_aux=True)(readouts)
