"""Prefix programs: a tree's saved work, bound to the model that did it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self, Unpack

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxprefix.binding import Gradients, Model, Stamp, refusal
from jaxprefix.compiling import is_traced
from jaxprefix.errors import InputError, UnsupportedError
from jaxprefix.kernels.filters import Filters
from jaxprefix.kernels.readout import Readout
from jaxprefix.models import Architecture, Conditioning, DepthOptions, Depths, as_tokens
from jaxprefix.programs.autodiff import constant, detached
from jaxprefix.programs.balancing import ExpertLoad, rows_through
from jaxprefix.programs.boundary import Boundary
from jaxprefix.programs.plan import Plan
from jaxprefix.programs.prompt_ends import PromptEnds
from jaxprefix.programs.replay import Replay
from jaxprefix.programs.rows import Prompts, as_rows, plan_rows
from jaxprefix.programs.stems import Stems
from jaxprefix.programs.targets import from_targets, to_targets
from jaxprefix.programs.tree import Options, Tree
from jaxprefix.sharding import lane_count

__all__ = ["Prefill", "Program", "prefill_of", "prefix_program", "score", "score_after"]

_NO_LATENT_GRADIENT = "A replay has no derivative in its latent. For that, differentiate model.logits."


class Program(struct.PyTreeNode):
    """One or more prompts that have been run once, to be continued any number of times by the model that ran them.

    With Q prompts, pass Q times G rows: rows 0 to G - 1 continue prompt 0, and so on. The depth and the readout are
    fixed when the program is made, and other values raise `BindingError`. For Huginn, a continuation takes its prompt's
    key as its `latent`, unless it is given its own.

    Example:
        >>> program = jp.prefix_program(actor, [1, 9, 4])
        >>> replay = program(actor, np.array([[7, 2], [8, 2]]), np.ones((2, 2), bool))
        >>> replay.logprobs.shape
        (2, 2)
    """

    _stamp: Stamp
    _tree: Tree
    _prompt_ends: PromptEnds
    _inherited: Conditioning | None = None  # What continuations take from the prompts, if they can.

    def __call__(
        self,
        model: Model,
        tokens: Int[ArrayLike, "G R"],
        mask: Bool[ArrayLike, "G R"],
        *,
        latent: ArrayLike | None = None,
        **options: Unpack[DepthOptions],
    ) -> Replay:
        """Score continuations, padded on the right. They share their own common prefixes too.

        Args:
            model: The model that made the program.
            tokens, mask: The continuations, and which of their positions hold a token.
            latent, options: As in `score`.

        Raises:
            BindingError: If `model` is not, in its present state, the one that made the program.
        """
        return self._checked(model, "program", **options)._replay(model, tokens, mask, latent, gaps=False)

    def score(
        self,
        model: Model,
        tokens: Int[ArrayLike, "G R"],
        scored: Bool[ArrayLike, "G R"],
        *,
        latent: ArrayLike | None = None,
    ) -> Replay:
        """Score continuations only at the `scored` positions, as the function `score` does. A row ends at its last."""
        return self._checked(model, "program")._replay(model, tokens, scored, latent, gaps=True)

    def extend(
        self, model: Model, tokens: Prompts, *, latent: ArrayLike | None = None, **options: Unpack[DepthOptions]
    ) -> Self:
        """Make a program for this one followed by `tokens`, or by each of a list. It shares this one's arrays."""
        return self._checked(model, "program", **options)._extend(model, tokens, latent)

    def _checked(self, model: Model, work: str, **options: Any) -> Self:
        """Refuse another model, other depth options or another mesh than the program was made with."""
        stamp = self._stamp.check(Stamp.of(detached(model)), work)
        made = self._tree.options.depths
        asked = Depths.choose(model.module.arch, **dataclasses.asdict(made) | options) if options else made
        for name in options:
            if getattr(asked, name) != getattr(made, name):
                raise refusal(work, f"it was made with {name}={getattr(made, name)!r}, not {getattr(asked, name)!r}")
        if len(self._prompt_ends.lanes) != lane_count():
            raise InputError(f"This {work} was made under another mesh. Use it within the same `jax.set_mesh`.")
        return self.replace(_stamp=stamp)

    def _conditioning(self, arch: Architecture, given: Any, shape: tuple[int, ...]) -> Conditioning:
        """The conditioning of rows of this `shape` that continue the prompts."""
        if given is not None or not self._tree.nodes:
            return Conditioning.of(arch, constant(given, _NO_LATENT_GRADIENT), shape)
        if self._inherited is None:
            raise InputError("The program's latent was given as states, so its continuations need their own `latent`.")
        prompt_of_row = np.arange(shape[0]) * len(self._prompt_ends.lengths) // shape[0]
        return Conditioning.of(arch, self._inherited.at(prompt_of_row), shape)

    def _grow(
        self, model: Model, tokens: ArrayLike, mask: ArrayLike, latent: Any, *, read: bool, **layout: Any
    ) -> tuple[Self, list[Readout], Plan]:
        """Plan rows below the prompts, and run them. `layout` has the options of `plan_rows`."""
        arch = model.module.arch
        rows = as_tokens(tokens, ndim=2)
        prompt_ends = self._prompt_ends.for_rows(len(rows))
        conditioning = self._conditioning(arch, latent, rows.shape)
        sizing = self._tree.options.sizing(arch)
        plan, is_valid = plan_rows(
            arch, rows, mask, conditioning, prompt_ends=prompt_ends, read=read, sizing=sizing, **layout
        )
        tree, readouts = self._tree.grow(detached(model), plan, prompt_ends, conditioning, read=read)

        stamp = self._stamp
        if is_valid is not True:
            stamp = stamp.replace(valid=stamp.valid & is_valid)
        inherited = conditioning if conditioning.extends else None
        return type(self)(stamp, tree, prompt_ends, inherited), readouts, plan

    def _extend(self, model: Model, prompts: Prompts, latent: Any) -> Self:
        rows, mask = as_rows(prompts, len(self._prompt_ends.lengths))
        empty = np.flatnonzero(~mask.any(axis=1))
        if empty.size and not self._tree.nodes:
            which = "The prompt" if len(rows) == 1 else f"Prompt {empty[0]}"
            raise InputError(f"{which} is empty; a continuation's first token needs one to be predicted from.")
        is_one_prompts_states = np.ndim(latent) == 2 and jnp.issubdtype(jnp.asarray(latent).dtype, jnp.floating)
        if is_one_prompts_states:
            latent = jnp.broadcast_to(latent, (len(rows), *np.shape(latent)))
        grown, _, plan = self._grow(model, rows, mask, latent, read=False, gaps=False)
        return grown.replace(_prompt_ends=grown._prompt_ends.extended(plan, mask.sum(axis=1)))

    def _replay(self, model: Model, tokens: ArrayLike, mask: ArrayLike, latent: Any, **layout: Any) -> Replay:
        grown, readouts, plan = self._grow(model, tokens, mask, latent, read=True, **layout)
        depths = self._tree.options.depths
        depth_axis = (depths.depth,) if depths.all_depths else ()
        has_exits = depths.all_depths and model.module.arch.exit_threshold is not None
        readout = from_targets(readouts, plan.results, depth_axis, has_exits)
        return Replay._of(model, grown._stamp.poison(readout), _ScoredTree(grown, plan.results, len(self._tree.nodes)))


class _ScoredTree(struct.PyTreeNode):
    """The `Work` behind a program's replay. The nodes from `first_own` on have targets; `results` is the plan's."""

    program: Program
    results: Int[np.ndarray | Array, "B S"]
    first_own: int = struct.field(pytree_node=False)
    of_routers: Sequence[Float[np.ndarray, "E T"]] = ()

    def tokens_run(self) -> Int[Array, ""]:
        return jnp.asarray(sum(node.batch.size.sum() for node in self.program._tree.nodes))

    def gradient(self, model: Model, cotangent: Readout) -> Gradients:
        program = self.program._checked(model, "replay")
        targets = [node.batch.targets for node in program._tree.nodes[self.first_own :]]
        of_targets = to_targets(cotangent, self.results, targets) if targets else []
        grads = program._tree.pull_back(model, of_targets, self.of_routers)
        return Gradients(program._stamp.poison(grads), program._stamp)

    def balanced(self, model: Model, coefficient: float) -> tuple[float, Self]:
        if is_traced(self):
            raise UnsupportedError("The balancing loss is counted on the host, so it cannot be used inside jax.jit.")
        nodes = self.program._checked(model, "replay")._tree.nodes
        counts = rows_through(nodes, self.first_own, np.asarray(self.results))
        load = ExpertLoad.of(model.module.arch.router.experts, [node.routing for node in nodes if node.routing], counts)
        slope = coefficient * load.slope
        return load.loss, self.replace(of_routers=[np.outer(slope, each).astype(np.float32) for each in counts])


def prefix_program(
    model: Model,
    prompt: Prompts,
    *,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    token_budget: int | None = None,
    activation_checkpointing: bool | None = None,
    latent: ArrayLike | None = None,
    **options: Unpack[DepthOptions],
) -> Program:
    """Run a prompt once, and bind the result to `model` as it is now.

    Args:
        model: A language model.
        prompt: Token ids, or a list of prompts, which then share their own common prefixes.
        temperature, top_k, top_p, min_p: The distribution that continuations are scored under, as in `score`.
        token_budget, activation_checkpointing, latent, options: As in `score`.

    Example:
        >>> system = jp.prefix_program(actor, [1, 9, 4])
        >>> replay = system(actor, np.array([[7, 2], [8, 2]]), np.ones((2, 2), bool))
        >>> int(replay.tokens_run)  # The prompt's 3 tokens, and the first of each continuation.
        5
    """
    program = _program_with(model, temperature, top_k, top_p, min_p, token_budget, activation_checkpointing, **options)
    return program._extend(model, prompt, latent)


def score(
    model: Model,
    tokens: Int[ArrayLike, "B S"],
    scored: Bool[ArrayLike, "B S"],
    *,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    token_budget: int | None = None,
    activation_checkpointing: bool | None = None,
    latent: ArrayLike | None = None,
    **options: Unpack[DepthOptions],
) -> Replay:
    """Compute `log p(tokens[b, s] | tokens[b, :s])` where `scored`, running each distinct prefix of the rows once.

    A row ends at its last scored position. The tree is found on the host, so tokens traced by `jax.jit` share nothing.
    `jax.grad` in the model's parameters gives what `Replay.backward` gives, with the same sharing.

    Args:
        model: A language model.
        tokens: Whole sequences. What follows a row's last scored position is ignored.
        scored: The positions to score.
        temperature: Divides the logits. Use the one that the tokens were sampled at.
        top_k, top_p, min_p: Score under the distribution that `sample` draws from with these filters. A scored token
            that they would drop is added to those that pass, so its log-probability stays finite.
        token_budget: The most tokens in one microbatch, on each data shard. It is only a cap: a microbatch takes one of
            a few sizes near its own. By default 8192 on a CPU, and 2048 on an accelerator.
        activation_checkpointing: Recompute each layer's products in the backward pass, which is slower and takes a
            fifth of the activations. By default they are recomputed only if there is no memory to keep them.
        latent: For Huginn: a key, one key for each row, or each position's initial state; by default the key of seed
            0. Rows share a prefix only where they share its latent.
        options: `depth`, `backprop_depth`, `all_depths`, `readout` and `threshold`; see `DepthOptions`.

    Example:
        >>> tokens = np.array([[1, 9, 4, 7, 2], [1, 9, 4, 8, 2]])
        >>> scored = np.array([[0, 0, 0, 1, 1], [0, 0, 0, 1, 1]], bool)
        >>> int(jp.score(actor, tokens, scored).tokens_run)  # Apart, the two rows would run 8.
        5
        >>> def loss(params):
        ...     return -jp.score(actor.replace(params=params), tokens, scored).logprobs.sum()
        >>> jax.grad(loss)(actor.params)["embedding"].shape
        (23, 16)
    """
    program = _program_with(model, temperature, top_k, top_p, min_p, token_budget, activation_checkpointing, **options)
    return program._replay(model, tokens, scored, latent, gaps=True)


def score_after(
    model: Model,
    stems: Stems,
    tokens: Int[np.ndarray, "B R"],
    mask: Bool[np.ndarray, "B R"],
    conditioning: Conditioning,
    root: Program | None,
    **options: Any,
) -> Replay:
    """`score` for rows that come after `stems`, in a `root` if there is one. The replay has the shape of `tokens`."""
    program = root._checked(model, "program") if root else _program_with(model, **options)
    return program._replay(model, tokens, mask, conditioning, gaps=False, stems=stems)


class Prefill(NamedTuple):
    """What sampling reads of a program.

    Attributes:
        ends: Those of each node's `Microbatch`.
        conditioning: That of each prompt.
    """

    stamp: Stamp
    options: Options
    temperature: Float[Array, ""]
    boundaries: list[Boundary]
    ends: list[Int[np.ndarray, " _"]]
    prompt_ends: PromptEnds
    conditioning: Conditioning


def prefill_of(program: Program, model: Model, **options: Any) -> Prefill:
    """Check `model`, and open the program."""
    if is_traced(program._prompt_ends):
        raise UnsupportedError("Sampling is planned on the host, so its program cannot be an argument of jax.jit.")
    nodes = program._tree.nodes
    return Prefill(
        stamp=program._checked(model, "program", **options)._stamp,
        options=program._tree.options,
        temperature=program._tree.temperature,
        boundaries=[node.boundary for node in nodes if node.boundary],
        ends=[np.asarray(node.batch.ends) for node in nodes],
        prompt_ends=program._prompt_ends,
        conditioning=program._conditioning(model.module.arch, None, (len(program._prompt_ends.lengths), 1)),
    )


def _program_with(
    model: Model,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    token_budget: int | None = None,
    activation_checkpointing: bool | None = None,
    **depth_options: Unpack[DepthOptions],
) -> Program:
    """A program that has run nothing yet."""
    depths = Depths.choose(model.module.arch, **depth_options)
    options = Options(depths, Filters.of(top_k, top_p, min_p), token_budget, activation_checkpointing)
    if not is_traced(temperature) and not 0 < temperature < math.inf:
        raise InputError(f"Scoring needs a positive, finite temperature, got {temperature}.")
    temperature = constant(temperature, "A replay has no derivative in its temperature.")
    tree = Tree(options, jnp.asarray(temperature, jnp.float32))
    return Program(Stamp.of(detached(model)), tree, PromptEnds.empty())
