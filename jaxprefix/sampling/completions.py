"""Sample one turn of completions, for a batch of prompts or from a program that has run them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxprefix.binding import Model
from jaxprefix.compiling import is_traced
from jaxprefix.errors import InputError, UnsupportedError
from jaxprefix.kernels.filters import Filters
from jaxprefix.models import Conditioning, DepthOptions, Depths
from jaxprefix.programs import Program, pad_rows
from jaxprefix.programs.lanes import deal_evenly
from jaxprefix.programs.program import Prefill, prefill_of
from jaxprefix.programs.trie import distinct_tokens
from jaxprefix.sampling.rows import as_inputs, checked_rows, lanes_for, token_ids
from jaxprefix.sampling.scheduler import Request, sample_turn
from jaxprefix.sampling.sizes import Budgets, Workload
from jaxprefix.sampling.step import Sampler
from jaxprefix.sampling.stops import Stops, StopTokens
from jaxprefix.sampling.storage import Storage
from jaxprefix.sampling.traced import sample_traced
from jaxprefix.sharding import lane_count

__all__ = ["Completions", "Starts", "TokenRows", "complete", "generate", "starts_of_prompts"]

TokenRows = Sequence[Int[ArrayLike, " _"] | Sequence[int]]

# Below a program, the index knows a prompt by the program's slots. They are counted from beyond any vocabulary, or a
# drawn token whose id is the number of the next slot would be taken for the rest of a longer prompt.
_FIRST_SLOT_ID = 2**30


class Completions(NamedTuple):
    """Sampled tokens, padded on the right with 0.

    Attributes:
        lengths: Each includes the stop token, if one was drawn.
        entropy: In nats, of the distribution before each token, at the sampling temperature and before any filter.

    Example:
        >>> drawn = jp.generate(jax.random.key(0), actor, [[1, 2], [1, 3]], max_new_tokens=5, num_generations=4)
        >>> drawn.lengths.tolist()
        [5, 5, 5, 5, 5, 5, 5, 5]
    """

    tokens: Int[Array, "R N"]
    lengths: Int[Array, " R"]
    entropy: Float[Array, "R N"]


class Starts(NamedTuple):
    """Where each row of a turn begins.

    Attributes:
        inputs: From `as_inputs`. Below a program, its slots stand in for the tokens.
        each: How many consecutive rows a prompt has.
    """

    inputs: list[Int[np.ndarray, " _"]]
    lanes: Int[np.ndarray, " R"]
    each: int
    depths: Depths
    conditioning: Conditioning
    prefill: Prefill | None = None


def generate(
    key: PRNGKeyArray,
    model: Model,
    prompts: Program | TokenRows,
    *,
    max_new_tokens: int,
    num_generations: int = 1,
    stop_tokens: StopTokens = (),
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    kv_budget: int | None = None,
    token_budget: int | None = None,
    latent: PRNGKeyArray | None = None,
    **options: Unpack[DepthOptions],
) -> Completions:
    """Sample `num_generations` completions for each prompt, in consecutive rows, running shared prefixes once.

    This is one turn of a `prefix_cache` that is then let go; keep a cache to go on, or to train on what was drawn.
    Given a program, it runs no prompt at all.

    Args:
        key: The source of the randomness.
        model: A language model.
        prompts: Lists of token ids, or a program that has run the prompts.
        max_new_tokens: The most tokens in a completion.
        num_generations: The completions for each prompt.
        stop_tokens: Token ids, or sequences of them, that end a completion.
        temperature, top_k, top_p, min_p: As in `sample`. By default the program's, or else 1 and no filter.
        kv_budget: As in `prefix_cache`. A program's own tokens do not count. Under `jax.jit` no row can wait, so all
            must fit at once.
        token_budget, latent, options: As in `score`, where `latent` is a key, or one for each completion.

    Raises:
        BindingError: If `model` is not, in its present state, the one that made the program. Under `jax.jit`
            the completions are then empty, with an entropy of NaN.

    Example:
        >>> drawn = jp.generate(jax.random.key(0), actor, [[1, 2], [1, 3]], max_new_tokens=5, num_generations=4)
        >>> drawn.tokens.shape
        (8, 5)
    """
    if min(max_new_tokens, num_generations) < 1 or not (isinstance(prompts, Program) or len(prompts)):
        raise InputError("The number of prompts, max_new_tokens and num_generations must each be at least 1.")
    default_temperature: ArrayLike = 1.0
    default_filters = Filters()
    if isinstance(prompts, Program):
        if token_budget or latent is not None:
            raise InputError("A program has its own token_budget and latent.")
        prefill = prefill_of(prompts, model, **options)
        starts = _starts_below(prefill, num_generations)
        default_temperature = prefill.temperature
        default_filters = prefill.options.filters
    else:
        starts = starts_of_prompts(model, prompts, num_generations, latent, **options)
    given: dict[str, Any] = {"top_k": top_k, "top_p": top_p, "min_p": min_p}
    settings = dataclasses.asdict(default_filters) | {name: x for name, x in given.items() if x is not None}
    temperature_used = default_temperature if temperature is None else temperature
    sampler = Sampler.of(key, temperature_used, Filters.of(**settings), len(starts.inputs))
    budgets = Budgets(kv_budget, token_budget, differentiated=False)
    return complete(model, starts, sampler, max_new_tokens, Stops.of(stop_tokens), budgets)


def starts_of_prompts(
    model: Model, prompts: TokenRows, each: int, latent: ArrayLike | None, **options: Unpack[DepthOptions]
) -> Starts:
    """Check `prompts`, and begin `each` rows with every one."""
    arch = model.module.arch
    depths = dataclasses.replace(Depths.choose(arch, **options), all_depths=False)
    rows = checked_rows(arch, prompts)
    conditioning = Conditioning.for_sampling(arch, latent, len(rows) * each)
    kinds = conditioning.first_alike(len(rows) * each)
    inputs = [as_inputs(rows[row // each], kind) for row, kind in enumerate(kinds)]
    return Starts(inputs, lanes_for(inputs, lane_count()), each, depths, conditioning)


def complete(
    model: Model,
    starts: Starts,
    sampler: Sampler,
    max_new_tokens: int,
    stops: Stops,
    budgets: Budgets,
    *,
    most_rows: int | None = None,
    progress: Callable[[int], None] | None = None,
) -> Completions:
    """Sample one turn in a storage of its own, which has room for at most `most_rows` whole rows."""
    lengths = np.array([len(row) for row in starts.inputs])
    what = f"Prompt {lengths.argmax() // starts.each}, with {max_new_tokens} new tokens,"
    longest = int(lengths.max()) + max_new_tokens
    model.module.arch.check_length(longest, what)

    prompt_tokens = max(_distinct_tokens(starts, lane) for lane in range(lane_count()))
    rows = int(np.bincount(starts.lanes).max())
    tokens = prompt_tokens + rows * max_new_tokens
    budgets.check_length(max_new_tokens if starts.prefill else longest, what)
    if starts.prefill:
        # A program's tokens cannot be run again here, so they all stay.
        longest = prompt_tokens + max_new_tokens
        budgets = dataclasses.replace(budgets, kv_budget=budgets.kv_budget and budgets.kv_budget + prompt_tokens)
    is_under_jit = is_traced(model, sampler, starts.conditioning, jnp.zeros(()))
    if is_under_jit:
        if tokens > (budgets.kv_budget or tokens):
            raise UnsupportedError("Under jax.jit no row can wait for room, and these do not all fit in kv_budget.")
        longest = tokens
    workload = Workload(rows, min(tokens, (most_rows or rows) * longest), longest)
    storage = Storage(model, starts.depths, starts.conditioning, budgets, workload)
    if starts.prefill:
        _adopt(storage, starts, starts.prefill)

    request = Request(starts.inputs, starts.lanes, np.full(len(lengths), max_new_tokens), stops, progress)
    if not is_under_jit:
        records, counts = sample_turn(storage, request, sampler)
        return jax.device_put(Completions(records["id"], counts.astype(np.int32), records["entropy"][..., -1]))  # type: ignore[arg-type]
    drawn = Completions(*sample_traced(storage, request, sampler))
    is_valid = starts.prefill.stamp.valid if starts.prefill else True
    return jax.tree.map(lambda x, void: jnp.where(is_valid, x, void), drawn, Completions(0, 0, jnp.nan))  # type: ignore[arg-type]


def _distinct_tokens(starts: Starts, lane: int) -> int:
    rows = {starts.inputs[row].tobytes(): starts.inputs[row] for row in np.flatnonzero(starts.lanes == lane)}
    if not rows:
        return 0
    tokens, filled = pad_rows(list(rows.values()))
    return distinct_tokens(tokens, filled.sum(axis=1))


def _starts_below(prefill: Prefill, each: int) -> Starts:
    """Begin `each` rows below every prompt of a program, in the lanes that hold it."""
    prompt_ends = prefill.prompt_ends
    prompts = np.arange(len(prompt_ends.lengths)).repeat(each)
    lanes = deal_evenly(prompt_ends.homes[:, prompts]).argmax(axis=0)
    paths = [prompt_ends.paths(lane, prefill.ends) for lane in range(lane_count())]
    conditioning = prefill.conditioning.at(np.arange(len(prompt_ends.lengths)))
    kinds = conditioning.first_alike(len(prompt_ends.lengths))
    inputs = [
        as_inputs(_FIRST_SLOT_ID + paths[lane][prompt], kinds[prompt])
        for lane, prompt in zip(lanes, prompts, strict=True)
    ]
    depths = dataclasses.replace(prefill.options.depths, all_depths=False)
    return Starts(inputs, lanes, each, depths, conditioning, prefill)


def _adopt(storage: Storage, starts: Starts, prefill: Prefill) -> None:
    """Copy the rows' prompts from the program into the pool, where they are held until the storage is let go."""
    lanes = len(storage.indices)
    sizes = [len(ends) // lanes for ends in prefill.ends]
    slots = np.full((lanes, sum(sizes)), -1, np.int32)
    distinct = {(lane, row.tobytes()): row for lane, row in zip(starts.lanes, starts.inputs, strict=True)}
    for (lane, _), inputs in distinct.items():
        _, ids = token_ids(inputs)
        slots[lane, ids - _FIRST_SLOT_ID] = storage.indices[lane].claim(inputs)
    for boundary, own in zip(prefill.boundaries, np.split(slots, np.cumsum(sizes)[:-1], axis=1), strict=True):
        keys_values = storage.model.module.of_last_depth(boundary.keys_values, prefill.options.depths)
        storage.adopt(boundary._replace(keys_values=keys_values, states=boundary.states[-1:]), own.ravel())
