"""Compute the loss of a speech batch and its gradient on the device."""

from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from jaxprefix import automata
from jaxprefix.automata import Automaton
from jaxprefix.compiling import compiled
from jaxprefix.models.acoustic import AcousticModel
from jaxprefix.models.acoustic.model import frame_mask
from jaxprefix.models.acoustic.wav2vec2 import in_feature_encoder
from jaxprefix.sharding import LANES, as_weights, constrain
from jaxprefix.speech.recognizer import log_probabilities

__all__ = ["LossOptions", "Targets", "gradient"]

Targets = Automaton | tuple[Any, Any]
"""A stack of graphs over frames, one for each row. CTC on letters takes padded labels and their lengths instead."""


class LossOptions(NamedTuple):
    """The settings that are fixed when the loss is compiled.

    Attributes:
        blank: The id of CTC's blank token, or None for HMMs.
        prior_scale: The power of the prior by which posteriors are divided, or 0 for no prior.
    """

    module: AcousticModel
    blank: int | None
    leak: float
    prior_scale: float
    freeze_feature_encoder: bool


@compiled(static=["options"], gives=("other", "other", "gradient"))
def gradient(
    options: LossOptions,
    params: PyTree,
    inputs: Float[Array, "B N *bins"],
    lengths: Int[Array, " B"],
    targets: Targets,
    denominator: Automaton | None,
) -> tuple[Float[Array, ""], Int[Array, ""], PyTree]:
    """Return the mean loss over the rows that have a path, the number of those rows, and the loss's gradient."""

    def mean_loss(params: PyTree) -> tuple[Array, Array]:
        scores = _scores(options, params, inputs, lengths)
        num_frames = options.module.frames(lengths)
        if options.prior_scale:
            scores -= options.prior_scale * _log_prior(scores, num_frames)
        losses = _row_losses(options, scores, num_frames, targets, denominator)
        # A padding row has no frames, and a row whose graph has no path of its length has an infinite loss.
        is_used = (num_frames > 0) & (losses != jnp.inf)
        total = jnp.where(is_used, losses, 0).sum()
        return total / jnp.maximum(is_used.sum(dtype=jnp.float32), 1), is_used.sum()

    inputs, lengths = constrain((inputs, lengths), LANES)
    (loss, num_used), grads = jax.value_and_grad(mean_loss, has_aux=True)(params)
    return loss, num_used, as_weights(grads)


def _scores(
    options: LossOptions, params: PyTree, inputs: Float[Array, "B N *bins"], lengths: Int[Array, " B"]
) -> Float[Array, "B T V"]:
    if options.freeze_feature_encoder:
        params = {name: lax.stop_gradient(x) if in_feature_encoder(name) else x for name, x in params.items()}
    return constrain(log_probabilities(options.module, params, inputs, lengths), LANES)


def _log_prior(scores: Float[Array, "B T V"], num_frames: Int[Array, " B"]) -> Float[Array, "1 1 V"]:
    """Estimate each column's prior as its mean posterior over the batch. No gradient flows through the estimate."""
    prior = jnp.exp(scores).mean(axis=(0, 1), keepdims=True, where=frame_mask(scores, num_frames))
    # The mean is NaN if the batch has no frames at all.
    return lax.stop_gradient(jnp.log(jnp.nan_to_num(prior) + 1e-6))


def _row_losses(
    options: LossOptions,
    scores: Float[Array, "B T V"],
    num_frames: Int[Array, " B"],
    targets: Targets,
    denominator: Automaton | None,
) -> Float[Array, " B"]:
    if not isinstance(targets, Automaton):
        labels, num_labels = targets
        blank = cast(int, options.blank)  # Only CTC has labels for targets, and CTC always has a blank.
        return automata.ctc_loss(scores, _paddings(scores, num_frames), labels, _paddings(labels, num_labels), blank)
    if denominator is not None:
        return automata.lfmmi_loss(scores, num_frames, targets, denominator, leak=options.leak)
    return -automata.forward_backward(targets, scores, num_frames).log_total


def _paddings(rows: Array, lengths: Int[Array, " B"]) -> Float[Array, "B N"]:
    """Mark the positions past each row's length with 1, as `ctc_loss` expects."""
    return (jnp.arange(rows.shape[1])[None] >= lengths[:, None]).astype(jnp.float32)
