"""What all language tasks do alike: start, resume, count their tokens and keep a reference."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxprefix.binding import Gradients, Model
from jaxprefix.checkpoints import RunFolder, checksum
from jaxprefix.data import Example, Tokenizer
from jaxprefix.data.messages import texts_in
from jaxprefix.data.turns import Marked
from jaxprefix.errors import ChangedInputError, InputError
from jaxprefix.language.config import LanguageConfig
from jaxprefix.language.counts import RowCounts, TokenCounts
from jaxprefix.language.order import Batches
from jaxprefix.language.reference import Reference
from jaxprefix.language.scorer import Ids, Scorer
from jaxprefix.language.start import StartingPoint
from jaxprefix.models import Conditioning, base_model
from jaxprefix.models.config_keys import warn_once
from jaxprefix.models.routing import Router
from jaxprefix.programs.replay import Replay, balanced
from jaxprefix.tasks.protocol import Progress, State

__all__ = ["LanguageTask", "eval_means"]

_ANSWER_COLUMNS = ("answer", "completion", "chosen", "rejected")
_HEAVY_BALANCING = 0.1  # transformers' default is 0.001, and gpt-oss is published with 0.9.


class LanguageTask:
    """The base of a `Trainable` task on a language model. A subclass makes `_batches` from its tokenized rows.

    Args:
        texts: Any texts besides the examples' that a new character tokenizer must be able to write.
    """

    _batches: Batches

    def __init__(
        self,
        config: Any,
        model_files: Path | None,
        train: Sequence[Example],
        held_out: Sequence[Example],
        texts: Iterable[str] = (),
    ) -> None:
        self.config = config
        self.fingerprints = {"data.train": checksum([checksum([each.prompt, each.columns]) for each in train])}
        self._start = StartingPoint.open(config, model_files, _all_texts([*train, *held_out], texts))
        self._tokenizer = self._start.tokenizer
        self._arch = self._start.module.arch
        _check_experts(config, self._arch.router)
        self._row_counts = [RowCounts("train", len(train)), RowCounts("eval", len(held_out))]
        self._is_new_adapter = False
        # Under a new adapter the reference is the base, which the model has with it.
        self._reference = Reference(base_model)

    @property
    def max_steps(self) -> int:
        return self._batches.max_steps

    def initial_model(self) -> Model:
        model, self.fingerprints["model.source"], self._is_new_adapter = self._start.model()
        if self._needs_first_params:
            params = self._start.reference_params(model)
            self._reference = Reference(lambda actor: Model.create(actor.module, params, frozen=actor.frozen))
        return model

    def initial_state(self) -> State:
        return {"num_tokens": 0, "is_new_adapter": self._is_new_adapter}

    def restore(self, state: State, model: Model) -> tuple[Model, State]:
        self._is_new_adapter = state.get("is_new_adapter", self.config.use_peft)
        if self._needs_first_params:
            first = self.initial_model()
            if jax.tree.map(np.shape, first.params) != jax.tree.map(np.shape, model.params):
                raise ChangedInputError(
                    "model.source now has other shapes than the run, so it cannot be its reference."
                )
        else:
            fingerprint = self._start.source_fingerprint()
            if fingerprint:
                self.fingerprints["model.source"] = fingerprint
        # A state of an earlier format may lack some of today's entries, and have others.
        state = {name: state.get(name, first_value) for name, first_value in self.initial_state().items()}
        return self._start.in_precision(model), state

    def compare_with_start_of(self, config: LanguageConfig) -> None:
        """Take as the reference the model that a run of `config` starts from, to evaluate a model of that run."""
        if not self._uses_reference:
            return
        start = StartingPoint(config, self._start.module, self._tokenizer)
        if config.model.source:
            start = StartingPoint.open(config, None, ())
        self._reference = Reference(lambda _: start.model().model)

    def save_model_files(self, run: RunFolder, model: Model) -> None:
        self._start.save(run, model, self.fingerprints["model.source"])

    @staticmethod
    def amend_model_files(config: LanguageConfig, folder: Path) -> None:
        StartingPoint.amend(config, folder)

    def without_unfinished_work(self, state: State) -> State:
        return state

    def heaviest_steps(self) -> list[int]:
        return self._batches.heaviest_steps()

    def training_sequences(self) -> tuple[Tokenizer, list[Marked]]:
        """The tokenizer, and the training sequences. Of sequences that are sampled, only the prompts are known."""
        return self._tokenizer, self._known_sequences()

    def data_counts(self, with_causes: bool = True) -> list[str]:
        """Sentences that count the rows that were cut and dropped, and the tokens that are learned and shared."""
        lines = []
        for counts in self._row_counts:
            if counts.total:
                lines.append(counts.summary())
            if with_causes:
                lines.extend(counts.causes())
        return [*lines, self._token_counts.summary()]

    def _known_sequences(self) -> list[Marked]:
        return [Marked(np.asarray(ids), np.zeros(len(ids), bool)) for ids in self._batches.rows]

    @functools.cached_property
    def _token_counts(self) -> TokenCounts:
        return TokenCounts.of(self._known_sequences())

    @property
    def _uses_reference(self) -> bool:
        """Whether the loss compares the model with the one of step 0."""
        return False

    @property
    def _needs_first_params(self) -> bool:
        return self._uses_reference and not self._is_new_adapter

    @property
    def _balancing_weight(self) -> float:
        """The weight of the balancing loss, which only a model with experts has."""
        if self._arch.router is None:
            return 0.0
        weight = self.config.router_aux_loss_coef
        return self._arch.router.aux_loss_coef if weight is None else weight

    def _backward(
        self, replay: Replay, model: Model, cotangent: Any, **others: Any
    ) -> tuple[Gradients, dict[str, float]]:
        """Call `replay.backward`, with any balancing loss added. That loss is the one metric."""
        metrics = {}
        if self._balancing_weight:
            metrics["aux_loss"], replay = balanced(replay, model, self._balancing_weight)
        return replay.backward(model, cotangent, **others), metrics

    def _counted(self, state: State, tokens: int, step: int) -> tuple[State, dict[str, float]]:
        """The state after a step that saw this many `tokens`, and the run's totals as metrics."""
        total = state["num_tokens"] + int(tokens)
        return state | {"num_tokens": total}, {"num_tokens": total, "epoch": (step + 1) / self._batches.steps_per_epoch}

    def _conditioning(self, batch: int) -> Conditioning:
        """That of a training batch. An evaluation uses the default, `Conditioning()`."""
        return Conditioning.of_batch(self._arch, self.config.seed, batch)

    def _scorer(self, model: Model, common_prefix: Ids = (), **more: Any) -> Scorer:
        return Scorer(model, common_prefix, **self._score_options | more)

    def _reference_scorer(self, actor: Model, **more: Any) -> Scorer:
        """It runs the rows' common prefix once in the whole run, unless each batch is conditioned anew."""
        common_prefix = self._batches.common_prefix if self._conditioning(0).is_empty else ()
        options = self._score_options | {"activation_checkpointing": True} | more
        return self._reference.scorer(actor, common_prefix, **options)

    @property
    def _score_options(self) -> dict[str, Any]:
        return self.config.model_dump(include={"token_budget", "backprop_depth", "activation_checkpointing"})

    def _template_options(self, example: Example) -> dict[str, Any]:
        return example.template_options(self.config.chat_template_kwargs)

    def _prompt_text(self, example: Example) -> str:
        return self._tokenizer.render(example.prompt, example.place, **self._template_options(example))

    def _eval_batches(self, model: Model, rows: list, progress: Progress) -> Iterator[tuple[Scorer, list]]:
        """Several batches run their common prefix once between them."""
        size = self.config.per_device_eval_batch_size
        common_prefix = self._batches.common_prefix if len(rows) > size else ()
        scorer = self._scorer(model, common_prefix, activation_checkpointing=True)
        for start in range(0, len(rows), size):
            progress(start, len(rows))
            yield scorer, rows[start : start + size]


def eval_means(batches: Sequence[tuple[int, dict[str, float]]]) -> dict[str, float]:
    """Average the metrics of an evaluation's batches, each of which comes with its weight."""
    if not batches:
        return {}
    total = sum(weight for weight, _ in batches)
    names = batches[0][1]
    return {f"eval/{name}": sum(weight * metrics[name] for weight, metrics in batches) / total for name in names}


def _check_experts(config: LanguageConfig, router: Router | None) -> None:
    """Refuse the keys for experts wherever they would have no effect, and warn of a heavy weight that nobody chose."""
    shards = config.mesh.expert
    if router is None and config.router_aux_loss_coef:
        raise InputError(f"router_aux_loss_coef is {config.router_aux_loss_coef}, but the model has no experts.")
    if router is None and shards > 1:
        raise InputError(f"mesh.expert is {shards}, but the model has no experts. Use mesh.fsdp or mesh.tensor.")
    if router and router.experts % shards:
        raise InputError(f"mesh.expert is {shards}, which does not divide the {router.experts} experts of a layer.")
    if router and config.router_aux_loss_coef is None and router.aux_loss_coef >= _HEAVY_BALANCING:
        warn_once(
            f"The model's config gives the experts' balancing loss a weight of {router.aux_loss_coef}, at which it may "
            "outweigh the task's own loss. Set router_aux_loss_coef to choose the weight: 0.001 is usual, and 0 turns "
            "that loss off."
        )


def _all_texts(examples: Sequence[Example], others: Iterable[str]) -> Iterator[str]:
    for example in examples:
        yield str(example.prompt)
        yield from (str(example.columns.get(name) or "") for name in _ANSWER_COLUMNS)
        # Python's text for a chat has escapes in place of some characters, and a template may write parts as JSON.
        parts = [example.prompt, *map(example.columns.get, _ANSWER_COLUMNS)]
        if any(isinstance(part, list) and part and isinstance(part[0], dict) for part in parts):
            yield from texts_in([*parts, example.columns.get("tools")])
    yield from others
