"""Sample completions for a batch of prompts, or from a program that has run them."""

from collections.abc import Collection, Sequence
from typing import Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int, PRNGKeyArray

from jaxprefix.binding import Model, merge_weights
from jaxprefix.errors import InputError
from jaxprefix.models import DepthOptions, as_latent, as_tokens
from jaxprefix.programs import Program, prefix_program
from jaxprefix.programs.blocks import capacity_for
from jaxprefix.programs.lanes import deal_evenly
from jaxprefix.programs.program import Prefill, prefill_of
from jaxprefix.sampling.loop import Completions, Starts, decode
from jaxprefix.sampling.step import ROWS
from jaxprefix.sampling.tokens import Sampler

__all__ = ["generate"]


def generate(
    key: PRNGKeyArray,
    model: Model,
    prompts: Program | Sequence[Int[ArrayLike, " _"] | Sequence[int]],
    *,
    max_new_tokens: int,
    num_generations: int = 1,
    stop_tokens: Collection[int] = (),
    temperature: float | None = None,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    token_budget: int | None = None,
    latent: PRNGKeyArray | None = None,
    **options: Unpack[DepthOptions],
) -> Completions:
    """Sample `num_generations` completions for each prompt, in consecutive rows, running shared prefixes once.

    Given a program, it runs no prompt at all, and that program can then score and differentiate the completions.
    The filters are those of `sample`; the temperature is by default the program's, or 1. The options after them are
    those of `score`, where `latent` is a key, or one for each completion.

    Raises:
        BindingError: If `model` is not, in its present state, the one that made the program. Under `jax.jit`
            the completions are then empty, with an entropy of NaN.
    """
    if min(max_new_tokens, num_generations) < 1 or not (isinstance(prompts, Program) or len(prompts)):
        raise InputError("The number of prompts, max_new_tokens and num_generations must each be at least 1.")
    if isinstance(prompts, Program):
        if token_budget or latent is not None:
            raise InputError("A program has its own token_budget and latent.")
        prefill = prefill_of(prompts, model, num_generations, **options)
        _check_room(model, prefill.trunk.lengths[::num_generations], max_new_tokens)
        temperature = float(np.asarray(prefill.temperature)) if temperature is None else temperature
    else:
        rows = [np.asarray(as_tokens(prompt, ndim=1)) for prompt in prompts]
        _check_room(model, np.array([len(row) for row in rows]), max_new_tokens)
        keys = as_latent(model.module.arch, latent, (len(rows) * num_generations, 1))
        # Completions with keys of their own each need their own run of the prompt.
        each = 1 if keys is not None and keys.ndim else num_generations
        rows = [row for row in rows for _ in range(num_generations // each)]
        prefill = prefill_of(
            prefix_program(model, rows, token_budget=token_budget, latent=latent, **options), model, each
        )

    starts, places = _starts(prefill)
    drawn = decode(
        model.module,
        prefill.depths,
        merge_weights(model.params, model.frozen),
        prefill.boundaries,
        prefill.ends,
        starts,
        np.isin(np.arange(model.module.arch.vocab_size), list(stop_tokens)),
        key,
        sampler=Sampler.of(1.0 if temperature is None else temperature, top_k, top_p, min_p),
        max_new_tokens=max_new_tokens,
    )
    return _in_order(drawn, places, prefill.stamp.valid)


def _check_room(model: Model, lengths: Int[ArrayLike, " Q"], new: int) -> None:
    model.module.arch.check_length(np.max(lengths) + new, f"Prompt {np.argmax(lengths)}, with {new} new tokens,")


def _starts(prefill: Prefill) -> tuple[Starts, Int[np.ndarray, " rows"]]:
    """Lay out the rows in the lanes that hold their prompts, and give each row's place."""
    trunk, count = prefill.trunk, len(prefill.trunk.lengths)
    lanes = deal_evenly(trunk.homes)
    capacity = capacity_for(int(lanes.sum(axis=1).max()), ROWS)
    places = (capacity * np.arange(len(lanes))[:, None] + lanes.cumsum(axis=1) - 1).T[lanes.T]
    numbers, used = np.zeros((2, capacity * len(lanes)), np.int32)
    numbers[places], used[places] = np.arange(count), 1
    tips = np.where(used, np.asarray(trunk.tips)[:, np.arange(len(used)) // capacity, numbers], -1)
    keys = None if prefill.keys is None else jnp.broadcast_to(prefill.keys, (count, 1))[numbers, 0]
    return Starts(list(tips), used * np.asarray(trunk.lengths)[numbers], numbers, keys), places


@jax.jit
def _in_order(drawn: Completions, places: Int[np.ndarray, " rows"], valid: Bool[Array, ""]) -> Completions:
    return jax.tree.map(lambda x, void: jnp.where(valid, x[places], void), drawn, Completions(0, 0, jnp.nan))  # type: ignore[arg-type]
