"""Train an acoustic model on a manifest."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jaxprefix.automata.buckets import bucket
from jaxprefix.binding import Gradients, Model, Stamp
from jaxprefix.checkpoints import RunFolder, checksum, copy_companions, digests, load_pretrained, model_files
from jaxprefix.data.files import check_exists
from jaxprefix.errors import InputError, UnsupportedError
from jaxprefix.extras import speech_library
from jaxprefix.models import draw_params
from jaxprefix.models.acoustic import tdnn
from jaxprefix.run_config import RunConfig
from jaxprefix.sharding import lane_count
from jaxprefix.speech.audio import Recording, read_manifest
from jaxprefix.speech.batches import epoch_batches, padded, spec_augment
from jaxprefix.speech.config import SpeechConfig
from jaxprefix.speech.criteria import Criterion
from jaxprefix.speech.grammars import Grammar
from jaxprefix.speech.recognizer import Recognizer
from jaxprefix.speech.units import Units, plain_words, read_lexicon
from jaxprefix.tasks.protocol import Progress, Report

__all__ = ["Speech"]

logger = logging.getLogger(__name__)

T = TypeVar("T")
_CACHE_BYTES = 2**30
_FAULTS_SHOWN = 10


class _Utterance(NamedTuple):
    recording: Recording
    words: tuple[str, ...]
    frames: int


class Speech:
    """CTC, HMM or LF-MMI training; see `Task`. A row that cannot be used is reported, counted and skipped."""

    Config: type[RunConfig] = SpeechConfig

    def __init__(self, config: SpeechConfig, saved: Path | None) -> None:
        self._config, self._faults = config, set[str]()
        data = config.data
        train = read_manifest(check_exists(data.train, "data.train", data.origin))
        self._eval = read_manifest(check_exists(data.eval, "data.eval", data.origin)) if data.eval else []
        self._recognizer = Recognizer.load(saved) if saved else self._new_recognizer(train)
        units, usable = self._recognizer.units, list(self._usable(train, self._checked))
        if usable:
            self._criterion = Criterion(config, self._recognizer.module, units, [u.words for u in usable])
        self._train = list(self._usable(usable, self._sayable))
        self._unusable = len(train) - len(self._train)
        if not self._train:
            raise InputError(f"{data.train}: none of the {len(train)} rows can be trained on.")
        if self._unusable:
            logger.warning("Skipping %d of the %d rows of %s.", self._unusable, len(train), data.train)

        self.fingerprints = {
            "data.train": checksum([(u.recording.name, u.recording.offset, *u[1:]) for u in self._train]),
            "recordings": checksum([u.recording.sample_of_bytes() for u in self._train]),
        }
        transcripts, decode = [u.words for u in self._train], config.decode
        if not saved:
            self._recognizer = self._recognizer.decoding(decode)
            if decode.ngram or not (units.spells or self._recognizer.grammar):
                grammar = Grammar.of_transcripts(units, transcripts, decode.ngram or 1, decode.lm_weight)
                self._recognizer = dataclasses.replace(self._recognizer, grammar=grammar)

        arch, size = self._recognizer.module.arch, config.per_device_train_batch_size
        buckets = np.array([bucket(u.frames + 1, per_doubling=2, smallest=16) for u in self._train])
        self._epoch = functools.lru_cache(1)(functools.partial(epoch_batches, buckets, size, config.seed))
        self._rows = size + -size % lane_count()
        self._steps_per_epoch = -(-len(self._train) // size)
        self.max_steps = config.steps(self._steps_per_epoch)
        cached = int(_CACHE_BYTES / (4 * buckets.mean() * arch.hop * (arch.num_mel_bins or 1)))
        self._inputs = functools.lru_cache(cached)(lambda index: self._recognizer.inputs(self._train[index].recording))
        self._worker, self._ahead = concurrent.futures.ThreadPoolExecutor(1), dict[int, concurrent.futures.Future]()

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
            raise UnsupportedError("A resumed run can take up a grammar only from decode.words, arpa or graph.")
        Recognizer.load(folder).decoding(config.decode).save(folder)

    def step(self, model: Model, state: dict, step: int) -> tuple[Gradients, dict, Report]:
        rows, batch = (self._ahead.get(step) or self._worker.submit(self._prepare, step)).result()
        self._ahead.clear()
        self._ahead[step + 1] = self._worker.submit(self._prepare, step + 1)
        loss, used, grads = self._criterion.gradient(model.params, *batch)
        metrics = {"loss": float(loss), "skipped_rows": rows - int(used), "epoch": (step + 1) / self._steps_per_epoch}
        return Gradients(grads, Stamp.of(model)), state, Report(metrics, [])

    def evaluate(self, model: Model, state: dict, step: int, progress: Progress) -> Report:
        recordings, recognizer = self._eval[: self._config.data.max_eval_rows], self._recognizer

        def predict(numbered: tuple[int, Recording]) -> dict[str, str]:
            progress(numbered[0], len(recordings))
            text = recognizer.transcribe(recognizer.scores(model, recognizer.inputs(recording := numbered[1])))
            return {"audio_filepath": recording.name, "text": text, "reference": recording.text}

        rows = list(self._usable(enumerate(recordings), predict))
        metrics: dict[str, float] = {} if step else {"data/train_rows_dropped": self._unusable}
        if rows:
            wanted, got = ([" ".join(plain_words(row[name])) for row in rows] for name in ("reference", "text"))
            metrics["eval/wer"] = speech_library("jiwer").wer(wanted, got)
        return Report(metrics | ({"eval/skipped_rows": len(recordings) - len(rows)} if recordings else {}), rows)

    def heaviest_steps(self) -> list[int]:
        """The first epoch's step with the longest recording."""
        return [int(np.argmax([max(self._train[index].frames for index in batch) for batch in self._epoch(0)]))]

    def initial_state(self) -> dict[str, Any]:
        return {}

    def without_unfinished_work(self, state: dict) -> dict:
        return state

    def restore(self, state: dict[str, Any], model: Model) -> tuple[Model, dict]:
        """The order and the masks follow from the seed and the step. The source is only compared, if it is there."""
        if self._config.model.source:
            with contextlib.suppress(InputError):
                self.initial_model()
        return model, state

    def _new_recognizer(self, train: list[Recording]) -> Recognizer:
        config = self._config
        lexicon = read_lexicon(config.lexicon) if config.lexicon else None
        if config.model.source:
            recognizer = Recognizer.load(model_files(config.model.pinned))
            if config.task == ("ctc" if recognizer.units.blank is None else "hmm"):
                raise UnsupportedError(f"task={config.task} does not fit the outputs that {config.model.source} has.")
            units = dataclasses.replace(recognizer.units, lexicon=lexicon or recognizer.units.lexicon)
            return dataclasses.replace(recognizer, units=units, grammar=None)
        words = {word for text in self._usable(train, lambda recording: recording.text) for word in plain_words(text)}
        units = Units.new(words, lexicon, None if config.task == "ctc" else config.model.states_per_token)
        sizes = config.model.model_dump(exclude={"source", "revision", "family", "states_per_token"})
        return Recognizer(tdnn.build({"model_type": "tdnn", "vocab_size": units.columns, **sizes}), units)

    def _checked(self, recording: Recording) -> _Utterance:
        """What can be told from the transcript and the file's header."""
        module, seconds, limit = self._recognizer.module, recording.seconds(), self._config.data.max_duration
        if seconds > limit:
            raise InputError(f"{recording.place}: it lasts {seconds:.1f} s, more than data.max_duration={limit:g}.")
        frames = module.frames(round(seconds / module.arch.frame_seconds * module.arch.hop))
        return _Utterance(recording, tuple(self._recognizer.check_fits(recording, frames)), frames)

    def _sayable(self, utterance: _Utterance) -> _Utterance:
        self._criterion.check(utterance.words, utterance.recording.place)
        return utterance

    def _prepare(self, step: int) -> tuple[int, tuple]:
        """How many rows the step has, and the arrays of those that could be read."""
        config, arch = self._config, self._recognizer.module.arch
        indices = self._epoch(step // self._steps_per_epoch)[step % self._steps_per_epoch].tolist()
        random = np.random.RandomState([config.seed, step, 1])
        masks = config.num_masks, config.time_mask_share, config.frequency_mask_share
        rows = list(
            self._usable(indices, lambda i: (spec_augment(random, self._inputs(i), *masks), self._train[i].words))
        )
        nothing = np.zeros((0, *filter(None, [arch.num_mel_bins])), np.float32), ()
        inputs, transcripts = zip(*rows or [nothing], strict=True)
        length = arch.hop * bucket(-(-max(map(len, inputs)) // arch.hop), per_doubling=2, smallest=16)
        return len(indices), (*padded(inputs, self._rows, length), self._criterion.targets(transcripts, self._rows))

    def _usable(self, items: Iterable[Any], use: Callable[[Any], T]) -> Iterator[T]:
        for item in items:
            try:
                yield use(item)
            except InputError as error:
                if str(error) not in self._faults and len(self._faults) < _FAULTS_SHOWN:
                    self._faults.add(str(error))
                    logger.warning("Skipped %s", error)
