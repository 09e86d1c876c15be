"""The prefix cache: rows that fork, grow and are differentiated, bound to the model that samples them."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, Self, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxprefix.binding import Gradients, Model, Stamp
from jaxprefix.compiling import is_traced
from jaxprefix.errors import BindingError, InputError, UnsupportedError
from jaxprefix.kernels.filters import Filters
from jaxprefix.kernels.readout import Readout
from jaxprefix.models import Conditioning, DepthOptions, Depths
from jaxprefix.programs import Replay
from jaxprefix.programs.autodiff import detached
from jaxprefix.programs.balancing import ExpertLoad
from jaxprefix.programs.trie import distinct_tokens
from jaxprefix.sampling.completions import TokenRows
from jaxprefix.sampling.gradient import pull_back
from jaxprefix.sampling.rows import Rows, checked_rows, lanes_for
from jaxprefix.sampling.scheduler import Request, sample_turn
from jaxprefix.sampling.scoring import score_turn
from jaxprefix.sampling.sizes import Budgets, Workload
from jaxprefix.sampling.step import Sampler
from jaxprefix.sampling.stops import Stops, StopTokens
from jaxprefix.sampling.storage import Storage
from jaxprefix.sampling.tokens import as_temperature
from jaxprefix.sharding import lane_count, to_host

__all__ = [
    "PrefixCache",
    "Turn",
    "expert_load",
    "open_cache",
    "prefix_cache",
    "replay_of",
    "reserve",
    "rows_of",
    "with_given_turn",
]


class Turn(NamedTuple):
    """What one call of `PrefixCache.generate` drew, padded on the right with 0.

    Attributes:
        lengths: Each includes the stop, if one was drawn.
        logprobs: Under the distribution that drew each token, filters included.
        entropy: In nats, of the distribution before each token and before any filter.

    Example:
        >>> _, turn = jp.prefix_cache(actor, [[1, 2], [3]]).generate(jax.random.key(0), actor, max_new_tokens=[4, 2])
        >>> turn.tokens.shape, turn.lengths.tolist()
        ((2, 4), [4, 2])
    """

    tokens: Int[np.ndarray, "R N"]
    lengths: Int[np.ndarray, " R"]
    logprobs: Float[np.ndarray, "R N"]
    entropy: Float[np.ndarray, "R N"]


@dataclasses.dataclass(eq=False)
class _Shared:
    """What a cache has in common with its successors and its replays. `version` is that of the latest cache."""

    storage: Storage
    stamp: Stamp
    temperature: float
    version: int = 0

    def check(self, model: Model, work: str) -> None:
        _refuse_jit(model)
        if len(self.storage.indices) != lane_count():
            raise InputError(f"This {work} was made under another mesh. Use it within the same `jax.set_mesh`.")
        if not _is_made_of(model, self.storage.model):
            self.stamp.check(Stamp.of(model), work)
            self.storage.model = model


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PrefixCache:
    """Growing rows of tokens with their keys and values. Make one with `prefix_cache`.

    Every method but `replay` returns the next cache and supersedes this one, whose tokens can then only be read. A call
    that raises an error supersedes nothing. A method that takes the model raises `BindingError` unless it is, in its
    present state, the one that the cache was made with.

    Example:
        >>> cache = jp.prefix_cache(actor, [[1, 2, 3]]).select([0, 0])
        >>> cache, turn = cache.generate(jax.random.key(0), actor, max_new_tokens=4)
        >>> cache = cache.append(actor, [[5, 6], []])
        >>> cache.lengths.tolist()
        [9, 7]
    """

    _shared: _Shared
    _rows: Rows
    _dropped: tuple[Rows, ...] = ()
    _version: int = 0

    @property
    def tokens(self) -> Int[np.ndarray, "R S"]:
        """The whole rows, padded on the right with 0."""
        return self._rows.records["id"].copy()

    @property
    def sampled(self) -> Bool[np.ndarray, "R S"]:
        """Which of `tokens` were drawn by `generate`."""
        return self._rows.records["sampled"].copy()

    @property
    def lengths(self) -> Int[np.ndarray, " R"]:
        """The number of tokens in each row."""
        return self._rows.lengths.astype(np.int32)

    def __repr__(self) -> str:
        rows, width = self._rows.records.shape
        return f"PrefixCache({rows} rows of up to {width} tokens)"

    def select(self, rows: Int[ArrayLike, " _"] | Sequence[int]) -> Self:
        """Keep these rows, in this order. A row that is named twice is forked, and nothing is copied on the device.

        A row that is not named is dropped. If it has sampled tokens, `with_dropped` can bring it back.
        """
        self._check_latest()
        count = len(self._rows)
        chosen = np.asarray(rows)
        if chosen.ndim != 1 or (chosen.size and not np.issubdtype(chosen.dtype, np.integer)):
            raise InputError(f"select takes a list of row numbers, got {chosen.dtype} of the shape {chosen.shape}.")
        chosen = chosen.astype(int)
        if ((chosen < 0) | (chosen >= count)).any():
            raise InputError(f"The cache has {count} rows, numbered from 0, so it cannot select {chosen.tolist()}.")
        left = np.setdiff1d(np.flatnonzero(self._rows.records["sampled"].any(axis=1)), chosen)
        dropped = (*self._dropped, self._rows.select(left)) if left.size else self._dropped
        return self._next(self._rows.select(chosen).balanced(lane_count()), dropped)

    def with_dropped(self) -> Self:
        """Add, after the present rows, those with sampled tokens that `select` has dropped, in the order they left.

        This is how finished episodes are trained on: drop each as it ends, and replay them all at the end.
        """
        self._check_latest()
        return self._next(self._rows.followed_by(self._dropped), ())

    def append(self, model: Model, tokens: TokenRows) -> Self:
        """Go on with tokens that were not sampled, such as a tool's: one list for each row, which may be empty.

        They are run when a later turn needs them.
        """
        self._check(model)
        if len(tokens) != len(self._rows):
            raise InputError(f"The cache has {len(self._rows)} rows, so append needs as many lists, not {len(tokens)}.")
        rows = self._rows.with_tokens(checked_rows(model.module.arch, tokens, may_be_empty=True))
        _check_lengths(self._shared.storage, rows.lengths, "Row")
        return self._next(rows, self._dropped)

    def generate(
        self,
        key: PRNGKeyArray,
        model: Model,
        *,
        max_new_tokens: int | Sequence[int] | Int[ArrayLike, " R"],
        stop_tokens: StopTokens = (),
        temperature: float | None = None,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
    ) -> tuple[Self, Turn]:
        """Sample one turn for every row. What a row draws depends on `key` and its number, and not on other rows.

        Args:
            max_new_tokens: One limit for all rows, or one for each. A row whose limit is 0 sits this turn out.
            stop_tokens: Token ids, or sequences of them, that end a row's turn.
            temperature: For this turn; by default the cache's. At 0 the likeliest tokens are taken, and are scored at
                the cache's temperature with no filter.
            top_k, top_p, min_p: As in `sample`.
        """
        self._check(model)
        _refuse_jit(key)
        rows = self._rows
        storage = self._shared.storage
        limits = _limits(max_new_tokens, len(rows))
        default = self._shared.temperature
        filters = Filters.of(top_k, top_p, min_p)
        sampler = Sampler.of(key, default if temperature is None else temperature, filters, len(rows), default or 1)
        request = Request(rows.ragged_inputs(), rows.lanes, limits, Stops.of(stop_tokens))
        reserve(storage, rows, limits)
        with storage.in_use():
            records, lengths = sample_turn(storage, request, sampler)
        turn = Turn(records["id"], lengths.astype(np.int32), records["logprobs"][..., -1], records["entropy"][..., -1])
        return self._next(rows.with_records(records, lengths), self._dropped), jax.tree.map(np.copy, turn)

    def replay(self, model: Model) -> Replay:
        """Score the sampled tokens, each under the distribution that drew it. This runs nothing.

        The replay is that of `score(model, cache.tokens, cache.sampled)`, and stays valid when the cache moves on.
        `jax.grad` passes through it, outside `jax.jit`.
        """
        self._check(detached(model))
        all_depths = self._shared.storage.network.depths.all_depths

        def readout(name: str) -> Any:
            by_depth = np.moveaxis(self._rows.records[name], -1, 0)
            return jax.device_put(by_depth.copy() if all_depths else by_depth[0].copy())

        has_exits = all_depths and model.module.arch.exit_threshold is not None
        readouts = Readout(
            logprobs=readout("logprobs"),
            entropy=readout("entropy"),
            accuracy=readout("accuracy"),
            exit_distribution=readout("exit_distribution") if has_exits else None,
        )
        return Replay._of(model, readouts, _SampledRows(self))

    def _check(self, model: Model) -> None:
        self._check_latest()
        self._shared.check(model, "cache")

    def _check_latest(self) -> None:
        if self._version != self._shared.version:
            raise BindingError(
                "This cache has been superseded by a later call of select, append, generate or with_dropped. "
                "Go on from the cache that the call returned. To keep a row as it is, fork it with select."
            )

    def _next(self, rows: Rows, dropped: tuple[Rows, ...]) -> Self:
        self._shared.version += 1
        return type(self)(self._shared, rows, dropped, self._shared.version)


class _SampledRows(struct.PyTreeNode):
    """The `Work` behind a cache's replay. `slope` is that of any balancing loss, as in `pull_back`."""

    cache: PrefixCache = struct.field(pytree_node=False)
    slope: Float[np.ndarray, " E"] | None = None

    def tokens_run(self) -> Int[Array, ""]:
        rows = self.cache._rows
        return jnp.asarray(np.int32(distinct_tokens(rows.inputs(), _before_last_sampled(rows))))

    def balanced(self, model: Model, coefficient: float) -> tuple[float, Self]:
        self.cache._shared.check(model, "replay")
        load = expert_load(self.cache)
        return load.loss, self.replace(slope=coefficient * load.slope)

    def gradient(self, model: Model, cotangent: Readout) -> Gradients:
        shared = self.cache._shared
        rows = self.cache._rows
        shared.check(model, "replay")
        by_depth = rows.records["logprobs"].shape[-1], *rows.records.shape
        on_host = jax.tree.map(lambda x: to_host(x).astype(np.float32).reshape(by_depth), cotangent)
        is_wanted = rows.records["sampled"] & np.any([x != 0 for x in jax.tree.leaves(on_host)], axis=(0, 1))
        if self.slope is not None:
            is_wanted = rows.records["sampled"]
        of_wanted = jax.tree.map(lambda x: x[:, is_wanted], on_host)
        with shared.storage.in_use():
            return Gradients(pull_back(shared.storage, rows, is_wanted, of_wanted, self.slope), shared.stamp)


def prefix_cache(
    model: Model,
    prompts: TokenRows,
    kv_budget: int | None = None,
    temperature: float = 1.0,
    *,
    token_budget: int | None = None,
    activation_checkpointing: bool | None = None,
    latent: PRNGKeyArray | None = None,
    **options: Unpack[DepthOptions],
) -> PrefixCache:
    """Begin a row with each of `prompts`, and bind the cache to `model` as it is now.

    A prefix that rows have in common is stored and run once, at any depth.

    Args:
        model: A language model.
        prompts: A list of token ids for each row.
        kv_budget: The most tokens that are stored at once, on each data shard. Rows that do not fit wait their turn,
            and are run again if they were evicted. By default the cache grows up to a quarter of the device's memory.
        temperature: The default of every turn.
        token_budget: The most tokens in one pass over prompts, or in one microbatch of the gradient.
        activation_checkpointing: False stores every product of sampling, so that the gradient repeats none. True stores
            less, and the gradient recomputes each layer once. By default products are stored if there is memory for
            them and no `kv_budget` is given.
        latent: For Huginn: a key, or one for each prompt. A fork keeps its row's key.
        options: `depth`, `backprop_depth`, `all_depths`, `readout` and `threshold`, as in `score`.

    Example:
        >>> cache = jp.prefix_cache(actor, [[1, 2, 3], [1, 2, 4]]).select([0, 0, 1, 1])
        >>> cache, turn = cache.generate(jax.random.key(0), actor, max_new_tokens=8, stop_tokens=[2])
        >>> replay = cache.replay(actor)
        >>> grads = replay.backward(actor, -1.0 * cache.sampled)
    """
    budgets = Budgets(kv_budget, token_budget, activation_checkpointing)
    cache, storage = open_cache(model, prompts, temperature, budgets, latent, **options)
    _prefill(storage, cache._rows)
    return cache


def open_cache(
    model: Model,
    prompts: TokenRows,
    temperature: float,
    budgets: Budgets,
    latent: ArrayLike | Conditioning | None,
    workload: Workload | None = None,
    recycled: Storage | None = None,
    **options: Unpack[DepthOptions],
) -> tuple[PrefixCache, Storage]:
    """A cache that has run nothing yet, and its storage; see `Storage` for `workload` and `recycled`."""
    _refuse_jit(model)
    arch = model.module.arch
    depths = Depths.choose(arch, **options)
    if not len(prompts):
        raise InputError("There are no prompts.")
    conditioning = Conditioning.for_sampling(arch, latent, len(prompts))
    rows = Rows.empty(conditioning.first_alike(len(prompts)), depths).with_tokens(checked_rows(arch, prompts))
    rows = dataclasses.replace(rows, lanes=lanes_for(rows.ragged_inputs(), lane_count()))
    storage = Storage(model, depths, conditioning, budgets, workload, recycled)
    _check_lengths(storage, rows.lengths, "Prompt")
    return PrefixCache(_Shared(storage, Stamp.of(model), as_temperature(temperature)), rows), storage


def with_given_turn(cache: PrefixCache, turns: Sequence[Sequence[int]], filters: Filters) -> PrefixCache:
    """Go on as if `generate` had drawn `turns`, one for each row, at the cache's temperature and under `filters`."""
    cache._check_latest()
    storage = cache._shared.storage
    counts = np.array([len(turn) for turn in turns])
    reserve(storage, cache._rows, counts)
    with storage.in_use():
        records = score_turn(storage, cache._rows, turns, cache._shared.temperature, filters)
    return cache._next(cache._rows.with_records(records, counts), cache._dropped)


def rows_of(cache: PrefixCache) -> Rows:
    return cache._rows


def replay_of(cache: PrefixCache, rows: Rows, model: Model) -> Replay:
    """The replay of `rows` that were sampled in the cache's storage, in place of its own."""
    return dataclasses.replace(cache, _rows=rows).replay(model)


def expert_load(cache: PrefixCache) -> ExpertLoad:
    """How sampling has spread the tokens of the cache's rows over the model's experts."""
    route_log = cache._shared.storage.route_log
    assert route_log
    return route_log.load(cache._rows.inputs(), _before_last_sampled(cache._rows))


def _before_last_sampled(rows: Rows) -> Int[np.ndarray, " R"]:
    """Count each row's tokens before its last sampled one."""
    sampled = rows.records["sampled"]
    return np.where(sampled, np.arange(sampled.shape[1]), 0).max(axis=1)


def _prefill(storage: Storage, rows: Rows) -> None:
    """Run the prompts now if they fit together. Otherwise each is run when its turn comes."""
    if reserve(storage, rows, np.zeros(len(rows), int)) > storage.sizes.capacity:
        return
    paths: list[list[np.ndarray]] = [[] for _ in storage.indices]
    for inputs, lane in zip(rows.ragged_inputs(), rows.lanes, strict=True):
        paths[lane].append(storage.indices[lane].claim(inputs))
    storage.fill(paths)
    for index, own in zip(storage.indices, paths, strict=True):
        for path in own:
            index.release(path)


def reserve(storage: Storage, rows: Rows, limits: Int[np.ndarray, " R"]) -> int:
    """Make room for the rows to grow by `limits`, and say how many tokens the fullest lane would then have."""
    _check_lengths(storage, rows.lengths, "Row", limits)
    tokens = 0
    for lane in np.unique(rows.lanes):
        own = rows.lanes == lane
        tokens = max(tokens, distinct_tokens(rows.inputs()[own], rows.lengths[own]) + int(limits[own].sum()))
    storage.reserve(tokens, int((rows.lengths + limits).max(initial=0)))
    return tokens


def _check_lengths(storage: Storage, lengths: np.ndarray, name: str, limits: np.ndarray | None = None) -> None:
    totals = lengths if limits is None else lengths + limits
    if not len(totals):
        return
    row = totals.argmax()
    what = f"{name} {row}" if limits is None else f"{name} {row}, with {limits[row]} new tokens,"
    storage.model.module.arch.check_length(totals[row], what)
    storage.budgets.check_length(totals[row], what)


def _limits(max_new_tokens: Any, count: int) -> Int[np.ndarray, " count"]:
    limits = np.asarray(max_new_tokens)
    if not count:
        raise InputError("The cache has no rows to continue. with_dropped brings back those that were dropped.")
    if limits.shape not in ((), (count,)) or not np.issubdtype(limits.dtype, np.integer):
        raise InputError(f"max_new_tokens must be an integer, or one for each of {count} rows, got {max_new_tokens}.")
    if limits.min() < 0 or limits.max() < 1:
        raise InputError(f"max_new_tokens must be at least 1 for some row, and never negative, got {max_new_tokens}.")
    return np.broadcast_to(limits, count).astype(int)


def _refuse_jit(*arguments: Any) -> None:
    if is_traced(arguments, jnp.zeros(())):
        raise UnsupportedError(
            "A prefix cache is scheduled on the host, so it cannot be used inside jax.jit, and only its replay can be "
            "used inside jax.grad. Its own passes are compiled already."
        )


def _is_made_of(model: Model, known: Model) -> bool:
    """Whether `model` has the very arrays of `known`. JAX's are immutable, so it then needs no second fingerprint."""
    leaves, structure = jax.tree.flatten(model)
    known_leaves, known_structure = jax.tree.flatten(known)
    are_immutable = all(isinstance(leaf, jax.Array) and not leaf.is_deleted() for leaf in leaves)
    return are_immutable and structure == known_structure and all(map(operator.is_, leaves, known_leaves))  # type: ignore[operator]
