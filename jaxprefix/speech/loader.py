"""Prepare each step's batch on a background thread, while the device works on the step before."""

import functools
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxprefix.automata.buckets import bucket
from jaxprefix.sharding import lane_count
from jaxprefix.speech.batches import ceil_div, epoch_batches, pad_rows, spec_augment
from jaxprefix.speech.config import SpeechConfig
from jaxprefix.speech.corpus import Utterance
from jaxprefix.speech.criteria import Criterion, Words
from jaxprefix.speech.losses import Targets
from jaxprefix.speech.recognizer import Recognizer
from jaxprefix.speech.skipping import RowSkipper

__all__ = ["Batch", "BatchLoader"]

_CACHE_BYTES = 2**30
_FLOAT32_BYTES = 4


class Batch(NamedTuple):
    """The padded arrays of one step.

    Attributes:
        num_rows: The number of recordings that the step was given, including any that could not be read.
    """

    inputs: Float[np.ndarray, "B N *bins"]
    lengths: Int[np.ndarray, " B"]
    targets: Targets
    num_rows: int


class BatchLoader:
    """Loads the batch of any step. A batch's rows and masks depend only on the seed and the step's number."""

    def __init__(
        self,
        config: SpeechConfig,
        recognizer: Recognizer,
        criterion: Criterion,
        utterances: Sequence[Utterance],
        skipper: RowSkipper,
    ) -> None:
        self._config = config
        self._recognizer = recognizer
        self._criterion = criterion
        self._utterances = utterances
        self._skipper = skipper

        batch_size = config.per_device_train_batch_size
        self.steps_per_epoch = ceil_div(len(utterances), batch_size)
        # Every lane of the mesh must get the same number of rows.
        self._padded_rows = ceil_div(batch_size, lane_count()) * lane_count()

        # A frame count comes from the file's header and leaves out a last partial frame, so one frame is added.
        buckets = np.array([_padded_frames(utterance.num_frames + 1) for utterance in utterances])
        self._epoch_batches = functools.lru_cache(1)(functools.partial(epoch_batches, buckets, batch_size, config.seed))

        arch = recognizer.module.arch
        mean_input_bytes = _FLOAT32_BYTES * buckets.mean() * arch.hop * (arch.num_mel_bins or 1)
        self._cached_inputs = functools.lru_cache(int(_CACHE_BYTES / mean_input_bytes))(self._read_inputs)

        self._worker = ThreadPoolExecutor(1)
        self._prefetched: dict[int, Future[Batch]] = {}

    def load(self, step: int) -> Batch:
        """Return the batch of `step`, and start to prepare the batch of the next step."""
        pending = self._prefetched.get(step)
        if pending is None:
            pending = self._worker.submit(self._prepare, step)
        batch = pending.result()
        self._prefetched = {step + 1: self._worker.submit(self._prepare, step + 1)}
        return batch

    def step_with_longest_recording(self) -> int:
        """Return the step of the first epoch whose batch holds the longest recording."""
        num_frames = np.array([utterance.num_frames for utterance in self._utterances])
        longest_by_step = [num_frames[indices].max() for indices in self._epoch_batches(0)]
        return int(np.argmax(longest_by_step))

    def _read_inputs(self, index: int) -> Float[np.ndarray, "N *bins"]:
        return self._recognizer.inputs(self._utterances[index].recording)

    def _prepare(self, step: int) -> Batch:
        config = self._config
        arch = self._recognizer.module.arch
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        indices = self._epoch_batches(epoch)[step_in_epoch].tolist()
        # The last number keeps these draws apart from the shuffle's, which is seeded with the seed and the epoch.
        random = np.random.RandomState([config.seed, step, 1])

        def read_row(index: int) -> tuple[np.ndarray, Words]:
            inputs = self._cached_inputs(index)
            masked = spec_augment(random, inputs, config.num_masks, config.time_mask_share, config.frequency_mask_share)
            return masked, self._utterances[index].words

        rows = self._skipper.map(read_row, indices)
        if not rows:
            # One row of length 0 gives the arrays their shapes, and the loss ignores it.
            rows = [(np.zeros(arch.input_shape(0), np.float32), ())]
        inputs, transcripts = zip(*rows, strict=True)

        max_frames = ceil_div(max(map(len, inputs)), arch.hop)
        padded, lengths = pad_rows(inputs, self._padded_rows, arch.hop * _padded_frames(max_frames))
        targets = self._criterion.targets(transcripts, self._padded_rows)
        return Batch(padded, lengths, targets, num_rows=len(indices))


def _padded_frames(num_frames: int) -> int:
    return bucket(num_frames, per_doubling=2, smallest=16)
