"""The interface that all acoustic models share."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

__all__ = ["AcousticModel", "Acoustics", "frame_mask"]

_FILTER_BANKS_PER_SECOND = 100


@dataclasses.dataclass(frozen=True)
class Acoustics:
    """The inputs and outputs of an acoustic model.

    Attributes:
        vocab_size: The number of output columns at each frame.
        sampling_rate: The rate in hertz to which audio is resampled.
        num_mel_bins: The number of filter banks that the model reads 100 times a second, or None for the waveform.
        hop: The number of inputs, either filter-bank vectors or samples, from one output frame to the next.
        hf_config: The Hugging Face config that the model was built from, as JSON. It is kept for export.
    """

    vocab_size: int
    sampling_rate: int
    num_mel_bins: int | None
    hop: int
    hf_config: str = dataclasses.field(repr=False)

    @property
    def frame_seconds(self) -> float:
        """The time from one output frame to the next."""
        inputs_per_second = _FILTER_BANKS_PER_SECOND if self.num_mel_bins else self.sampling_rate
        return self.hop / inputs_per_second

    def input_shape(self, length: int) -> tuple[int, ...]:
        """Return the shape of one recording's inputs, if there are `length` of them."""
        if self.num_mel_bins:
            return (length, self.num_mel_bins)
        return (length,)


class AcousticModel(nn.Module):
    """The base class. A subclass's `__call__(inputs, lengths)` gives logits `[B, T, V]` that ignore the padding."""

    arch: Acoustics

    @nn.nowrap
    def frames(self, lengths: Any) -> Any:
        """Return the number of output frames for inputs of these lengths, which are an integer or an array."""
        raise NotImplementedError

    @nn.nowrap
    def init_params(self, key: PRNGKeyArray) -> PyTree:
        """Draw random parameters."""
        length = 4 * self.arch.hop  # Any length that gives at least one frame will do.
        inputs = jnp.zeros((1, *self.arch.input_shape(length)))
        return self.init(key, inputs, jnp.array([length]))["params"]

    @nn.nowrap
    def logits(
        self, params: PyTree, inputs: Float[Array, "B N *bins"], lengths: Int[Array, " B"] | None = None
    ) -> Float[Array, "B T V"]:
        """Run the model. Without `lengths`, the rows are taken to have no padding."""
        if lengths is None:
            lengths = jnp.full(len(inputs), inputs.shape[1])
        return jnp.asarray(self.apply({"params": params}, jnp.asarray(inputs), jnp.asarray(lengths)))

    @nn.nowrap
    def tensor_name(self, path: Sequence[str]) -> str:
        """Return the name in a checkpoint of the submodule at `path`, with `{}` for the layer if it is in a stack."""
        return ".".join(path)

    @nn.nowrap
    def usual_name(self, stored: str) -> str | None:
        """Return the name by which a stored tensor is looked up, or None for a tensor that is not read."""
        return stored

    @nn.nowrap
    def buffers(self, params: PyTree) -> dict[str, Array]:
        """Return the tensors that an exported file needs besides the parameters."""
        return {}


def frame_mask(x: Float[Array, "B T C"], lengths: Int[Array, " B"]) -> Bool[Array, "B T 1"]:
    """Mark the frames of `x` that are not padding."""
    is_real = jnp.arange(x.shape[1])[None] < lengths[:, None]
    return is_real[..., None]
