"""Sample completions for a batch of prompts."""

from collections.abc import Collection, Sequence
from typing import Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Int, PRNGKeyArray

from jaxprefix.binding import Model, merge_weights
from jaxprefix.errors import InputError
from jaxprefix.models import DepthOptions, Depths, as_latent, as_tokens, is_key
from jaxprefix.programs import pad_rows
from jaxprefix.programs.blocks import capacity_for
from jaxprefix.programs.plan import plan_tree
from jaxprefix.programs.rows import latent_kinds
from jaxprefix.programs.tree import Tree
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
    latent: PRNGKeyArray | None = None,
    **options: Unpack[DepthOptions],
) -> Completions:
    """Sample `num_generations` completions for each prompt, in consecutive rows, running shared prefixes once.

    The filters are those of `sample`, and the options after them are those of `score`; `latent` is a key, or one for
    each completion. No cache outlives the call, so none can meet other weights.
    """
    sampler, arch = Sampler.of(temperature, top_k, top_p, min_p), model.module.arch
    if min(len(prompts), max_new_tokens, num_generations) < 1:
        raise InputError("The number of prompts, max_new_tokens and num_generations must each be at least 1.")
    tokens, mask = pad_rows([np.asarray(as_tokens(prompt, ndim=1)) for prompt in prompts])
    lengths = mask.sum(axis=1, dtype=np.int32)
    if not lengths.all():
        raise InputError(f"Prompt {lengths.argmin()} is empty.")
    arch.check_tokens(tokens)
    arch.check_length(lengths.max() + max_new_tokens, f"Prompt {lengths.argmax()}, with {max_new_tokens} new tokens,")

    tokens, lengths = tokens.repeat(num_generations, axis=0), lengths.repeat(num_generations)
    depths, keys = Depths.choose(arch, **options), as_latent(arch, latent, tokens.shape)
    if depths.all_depths or not (keys is None or is_key(keys)):
        raise InputError("Sampling reads one depth, and takes its latent as keys.")

    plan = plan_tree(tokens, lengths, None, token_budget, latent_kinds(keys))
    tree, _ = Tree(depths, jnp.float32(1)).grow(model, plan, keys, keep_open=True)
    nodes = [node.replace(pullback=None, sources=(), latent=None) for node in tree.nodes]
    del tree
    count = len(tokens)
    padding = (0, capacity_for(count, ROWS) - count)
    completions = decode(
        model.module,
        depths,
        merge_weights(model.params, model.frozen),
        nodes,
        np.pad(plan.tips, [(0, 0), padding], constant_values=-1),
        np.pad(lengths, padding),
        np.isin(np.arange(arch.vocab_size), list(stop_tokens)),
        key,
        keys[np.pad(np.arange(count), padding), 0] if keys is not None and keys.ndim else keys,
        sampler=sampler,
        max_new_tokens=max_new_tokens,
    )
    return jax.tree.map(lambda x: x[:count], completions)
