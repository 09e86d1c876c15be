"""Train an acoustic model on a manifest of recordings."""

import contextlib
import logging
from pathlib import Path
from typing import Any

import jax

from jaxprefix.binding import Gradients, Model
from jaxprefix.checkpoints import RunFolder, checksum, copy_companions, digests, load_pretrained
from jaxprefix.errors import InputError, UnsupportedError
from jaxprefix.models import draw_params
from jaxprefix.speech.building import add_grammar, new_recognizer
from jaxprefix.speech.config import SpeechConfig
from jaxprefix.speech.corpus import corpus_fingerprints, read_manifests, select_utterances
from jaxprefix.speech.evaluation import predict, word_error_rate
from jaxprefix.speech.loader import BatchLoader
from jaxprefix.speech.recognizer import Recognizer
from jaxprefix.speech.skipping import RowSkipper
from jaxprefix.tasks.protocol import Progress, Report

__all__ = ["Speech"]

logger = logging.getLogger(__name__)


class Speech:
    """The task for CTC, HMM and LF-MMI training. A row that cannot be used is reported, counted and skipped."""

    Config = SpeechConfig

    def __init__(self, config: SpeechConfig, saved: Path | None) -> None:
        skipper = RowSkipper()
        train, held_out = read_manifests(config.data)
        recognizer = Recognizer.load(saved) if saved else new_recognizer(config, train, skipper)
        utterances, criterion = select_utterances(config, recognizer, train, skipper)
        if not saved:
            recognizer = add_grammar(recognizer, config.decode, utterances)
        unused = _keys_without_effect(config, recognizer)
        if unused:
            logger.warning("These keys have no effect in this run: %s.", ", ".join(unused))

        self._config = config
        self._skipper = skipper
        self._held_out = held_out
        self._recognizer = recognizer
        self._criterion = criterion
        self._num_dropped = len(train) - len(utterances)
        self._loader = BatchLoader(config, recognizer, criterion, utterances, skipper)
        self.max_steps = config.steps(self._loader.steps_per_epoch)
        self.fingerprints = corpus_fingerprints(utterances)

    def initial_model(self) -> Model:
        if self._config.model.source:
            model = load_pretrained(self._config.model.pinned)
            self.fingerprints["model.source"] = checksum(digests(model.params))
            return model
        module = self._recognizer.module
        return Model.create(module, draw_params(module, jax.random.key(self._config.seed)))

    def save_model_files(self, run: RunFolder, model: Model) -> None:
        run.write_model_files(model, None)
        if self._config.model.source:
            copy_companions(self._config.model.pinned, run.model_files)
        self._recognizer.save(run.model_files)

    @staticmethod
    def amend_model_files(config: SpeechConfig, folder: Path) -> None:
        if not (config.decode.words or config.decode.arpa):
            raise UnsupportedError(
                "A resumed run can change its grammar only to one from decode.words, decode.arpa or decode.graph."
            )
        Recognizer.load(folder, with_grammar=False).decoding(config.decode).save(folder)

    def initial_state(self) -> dict[str, Any]:
        """Return an empty state, since a step's rows and masks follow from the seed and the step's number."""
        return {}

    def step(self, model: Model, state: dict[str, Any], step: int) -> tuple[Gradients, dict[str, Any], Report]:
        batch = self._loader.load(step)
        loss, num_used, grads = self._criterion.gradient(model.params, batch.inputs, batch.lengths, batch.targets)
        metrics = {
            "loss": float(loss),
            "skipped_rows": batch.num_rows - int(num_used),
            "epoch": (step + 1) / self._loader.steps_per_epoch,
        }
        return Gradients.of(model, grads), state, Report(metrics, [])

    def evaluate(self, model: Model, state: dict[str, Any], step: int, progress: Progress) -> Report:
        predictions = predict(self._recognizer, model, self._held_out, self._skipper, progress)
        metrics: dict[str, float] = {}
        if step == 0:
            metrics["data/train_rows_dropped"] = self._num_dropped
        if predictions:
            metrics["eval/wer"] = word_error_rate(predictions, self._recognizer.units.turkish)
        if self._held_out:
            metrics["eval/skipped_rows"] = len(self._held_out) - len(predictions)
        return Report(metrics, predictions)

    def heaviest_steps(self) -> list[int]:
        return [self._loader.step_with_longest_recording()]

    def restore(self, state: dict[str, Any], model: Model) -> tuple[Model, dict[str, Any]]:
        if self._config.model.source:
            # The source is loaded only for its fingerprint. A run can resume without it.
            with contextlib.suppress(InputError):
                self.initial_model()
        return model, state

    def without_unfinished_work(self, state: dict[str, Any]) -> dict[str, Any]:
        """Return `state` unchanged, since a step leaves no work for the next."""
        return state


def _keys_without_effect(config: SpeechConfig, recognizer: Recognizer) -> list[str]:
    """The keys that differ from their defaults, although this task, model or grammar does not read them."""
    has_effect = {
        "prior_scale": config.task == "hmm",
        "denominator_order": config.task == "lfmmi" and not config.denominator,
        "freeze_feature_encoder": not recognizer.module.arch.num_mel_bins,
    }
    changed = config.model_dump(include=set(has_effect), exclude_defaults=True)
    unused = [key for key in changed if not has_effect[key]]
    if config.decode.graph or not recognizer.grammar:
        weights = config.decode.model_dump(include={"lm_weight", "word_bonus"}, exclude_defaults=True)
        unused += [f"decode.{key}" for key in weights]
    return unused
