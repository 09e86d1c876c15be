"""Check the rows that a caller gives, and plan them, also when they are traced."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int

from jaxprefix.compiling import is_traced
from jaxprefix.errors import InputError
from jaxprefix.kernels.blocks import capacity_for
from jaxprefix.models import Architecture, Conditioning, as_tokens
from jaxprefix.programs.plan import Plan, plan_tree
from jaxprefix.programs.prompt_ends import PromptEnds
from jaxprefix.programs.stems import Stems

__all__ = ["Prompts", "as_rows", "pad_rows", "plan_rows"]

_WIDTH_STEP = 64

Prompts = Int[ArrayLike, " P"] | Sequence[int] | Sequence[Int[ArrayLike, " _"] | Sequence[int]]


def pad_rows(
    rows: Sequence[Sequence[int] | np.ndarray], width: int | None = None
) -> tuple[Int[np.ndarray, "B S"], Bool[np.ndarray, "B S"]]:
    """Pad `rows` on the right to `width`, by default a bucket that holds them, and mask them by their lengths."""
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(width or capacity_for(int(lengths.max(initial=1)), _WIDTH_STEP)) < lengths[:, None]
    tokens = np.zeros(mask.shape, int)
    tokens[mask] = np.concatenate(rows)
    return tokens, mask


def as_rows(prompts: Any, count: int) -> tuple[Int[np.ndarray | Array, "Q P"], Bool[np.ndarray, "Q P"]]:
    """Pad a list of prompts, or repeat a single one `count` times; and mask them by their lengths."""
    if hasattr(prompts, "ndim"):
        is_a_list = prompts.ndim == 2
    else:
        is_a_list = isinstance(prompts, Sequence) and len(prompts) > 0 and np.ndim(prompts[0]) > 0
    rows = [as_tokens(row, ndim=1) for row in (prompts if is_a_list else [prompts] * count)]
    if not rows:
        raise InputError("There are no prompts.")
    xp = jnp if is_traced(rows) else np
    lengths = np.array([len(row) for row in rows])
    tokens = xp.stack([xp.pad(row, (0, lengths.max() - len(row))).astype(int) for row in rows])
    return tokens, np.arange(lengths.max()) < lengths[:, None]


def plan_rows(
    arch: Architecture,
    tokens: Int[np.ndarray | Array, "B S"],
    mask: Bool[ArrayLike, "B S"],
    conditioning: Conditioning,
    *,
    prompt_ends: PromptEnds,
    read: bool,
    gaps: bool,
    stems: Stems | None = None,
    **options: Any,
) -> tuple[Plan, Bool[Array, ""] | bool]:
    """Plan rows that each continue their prompt in `prompt_ends`. Each ends with the last true entry of its `mask`.

    Args:
        read: Score the masked positions. Otherwise run the rows whole.
        gaps: Allow false entries before a row's end.
        stems: Tokens that come between a row's prompt and the row. They are on the host, and have been checked.
        options: Those of `plan_tree`.

    Returns:
        The plan, and whether the rows are valid; that is false only under `jax.jit`, where a fault cannot raise.
    """
    start = prompt_ends.lengths + (stems.lengths[stems.owners] if stems else 0)
    options |= {"allowed": prompt_ends.homes}
    is_on_host = not is_traced(tokens, mask, start, None if conditioning.is_shared else conditioning)
    xp = np if is_on_host else jnp
    mask = jnp.asarray(mask, bool) if is_traced(mask) else np.asarray(mask, bool)
    if mask.shape != tokens.shape:
        raise InputError(f"The mask has the shape {mask.shape}, but the tokens have {tokens.shape}.")
    used = xp.cumsum(mask[:, ::-1], axis=1)[:, ::-1] > 0
    lengths = used.sum(axis=1)
    scores_first = mask[:, :1].any(axis=1) & (start == 0) & read
    has_gap = (used & ~mask).any(axis=1) & (not gaps)

    if not is_on_host:
        is_unknown_token = used & ((tokens < 0) | (tokens >= arch.vocab_size))
        is_too_long = start + lengths > arch.max_length
        is_valid = ~(scores_first | has_gap | is_unknown_token.any(axis=1) | is_too_long).any()
        return _plan_unseen(jnp.where(used, tokens, 0), mask, read, options), is_valid

    if scores_first.any():
        row = scores_first.argmax()
        raise InputError(f"Row {row} scores position 0, which has nothing before it to be predicted from.")
    if has_gap.any():
        row = has_gap.argmax()
        raise InputError(f"Row {row} of the mask has a gap. Pad on the right, or use `score` to skip positions.")
    if len(lengths):
        row = np.argsort(start + lengths)[-1]
        arch.check_length(start[row] + lengths[row], f"Row {row}")
    arch.check_tokens(np.asarray(tokens), used)

    # Equal tokens are one prefix only below the same prompt, and under the same conditioning.
    prompts = prompt_ends.ranks()[:, None] if prompt_ends.tips.size else 0
    kinds = conditioning.kinds() * len(tokens) + prompts
    scored = np.asarray(mask) if read else None
    return plan_tree(np.asarray(tokens), lengths, scored, kinds=kinds, stems=stems, **options), True


def _plan_unseen(tokens: Int[Array, "B S"], mask: Any, read: bool, options: dict[str, Any]) -> Plan:
    """Plan for tokens whose values are not known: as rows that share nothing. Only prompts' lengths are known."""
    places = np.arange(tokens.size).reshape(tokens.shape)
    lengths = np.full(len(tokens), tokens.shape[1]) if read else np.sum(mask, axis=1)
    plan = plan_tree(places, lengths, np.ones(tokens.shape, bool) if read else None, **options)
    flat = tokens.ravel().astype(jnp.int32)
    microbatches = [part._replace(tokens=flat[part.tokens], targets=flat[part.targets]) for part in plan.microbatches]
    return plan._replace(microbatches=microbatches, results=jnp.where(mask, plan.results, -1))
