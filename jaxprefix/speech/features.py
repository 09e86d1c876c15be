"""Turn a waveform into the inputs of an acoustic model."""

import numpy as np
from jaxtyping import Float

from jaxprefix.extras import speech_library
from jaxprefix.models.acoustic.model import Acoustics

__all__ = ["model_inputs"]

# Kaldi takes samples as a Python list, so a long waveform is converted this many samples at a time.
_BLOCK_SAMPLES = 2**20
# Kaldi expects samples in the range of 16-bit integers.
_INT16_SCALE = 2**15


def model_inputs(samples: Float[np.ndarray, " N"], arch: Acoustics, normalize: bool) -> Float[np.ndarray, "_ *bins"]:
    """Return what the model reads: Kaldi's log filter banks, or the waveform itself.

    With `normalize`, the inputs are shifted and scaled to mean 0 and variance 1 over the entire recording.
    """
    inputs = samples
    if arch.num_mel_bins:
        inputs = _filter_banks(samples, arch.sampling_rate, arch.num_mel_bins)
    if normalize and inputs.size:
        inputs = (inputs - inputs.mean()) / np.sqrt(inputs.var() + 1e-7)
    return inputs


def _filter_banks(samples: Float[np.ndarray, " N"], rate: int, num_bins: int) -> Float[np.ndarray, "T bins"]:
    kaldi = speech_library("kaldi_native_fbank")
    options = kaldi.FbankOptions()
    options.frame_opts.samp_freq = rate
    options.frame_opts.dither = 0
    options.frame_opts.snip_edges = False
    options.mel_opts.num_bins = num_bins

    extractor = kaldi.OnlineFbank(options)
    for start in range(0, len(samples), _BLOCK_SAMPLES):
        block = samples[start : start + _BLOCK_SAMPLES] * _INT16_SCALE
        extractor.accept_waveform(rate, block.tolist())
    extractor.input_finished()

    frames = [extractor.get_frame(index) for index in range(extractor.num_frames_ready)]
    log_energies = np.array(frames, np.float32).reshape(-1, num_bins)
    # A negative log energy is below the quantisation noise of 16-bit audio, so it counts as silence.
    return log_energies.clip(0)
