"""Sample completions for a batch of prompts."""

from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Int, PRNGKeyArray

from jaxprefix.binding import Model
from jaxprefix.errors import InputError
from jaxprefix.models import as_tokens
from jaxprefix.programs import pad_rows
from jaxprefix.programs.blocks import capacity_for
from jaxprefix.programs.plan import plan_tree
from jaxprefix.programs.tree import grow
from jaxprefix.sampling.loop import ROWS, Completions, decode
from jaxprefix.sampling.tokens import Sampler

__all__ = ["generate"]


def generate(
    key: PRNGKeyArray,
    model: Model,
    prompts: Sequence[Int[ArrayLike, " _"] | Sequence[int]],
    *,
    max_new_tokens: int,
    num_generations: int = 1,
    stop_tokens: Collection[int] = (),
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    token_budget: int | None = None,
) -> Completions:
    """Sample `num_generations` completions for each prompt, in consecutive rows, running shared prefixes once.

    The filters are those of `sample`, and `token_budget` is that of `score`. No cache outlives the call, so none can
    meet other weights.
    """
    sampler, arch = Sampler(temperature, top_k, top_p, min_p), model.module.arch
    if min(len(prompts), max_new_tokens, num_generations) < 1:
        raise InputError("The number of prompts, max_new_tokens and num_generations must each be at least 1.")
    tokens, mask = pad_rows([np.asarray(as_tokens(prompt, ndim=1)) for prompt in prompts])
    lengths = mask.sum(axis=1, dtype=np.int32)
    if not lengths.all():
        raise InputError(f"Prompt {lengths.argmin()} is empty.")
    arch.check_tokens(tokens)
    arch.check_length(lengths.max() + max_new_tokens, f"Prompt {lengths.argmax()}, with {max_new_tokens} new tokens,")

    plan = plan_tree(tokens, lengths, None, token_budget)
    nodes = [
        node.replace(pullback=None, sources=()) for node in grow(model, (), plan, jnp.float32(1), keep_open=True)[0]
    ]
    count = len(prompts) * num_generations
    padding = (0, capacity_for(count, ROWS) - count)
    completions = decode(
        model.module,
        model.params,
        nodes,
        np.pad(plan.tips.repeat(num_generations, axis=1), [(0, 0), padding], constant_values=-1),
        np.pad(lengths.repeat(num_generations), padding),
        np.isin(np.arange(arch.vocab_size), list(stop_tokens)),
        key,
        sampler=sampler,
        max_new_tokens=max_new_tokens,
    )
    return jax.tree.map(lambda x: x[:count], completions)
