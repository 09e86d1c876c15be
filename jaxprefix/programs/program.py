"""Prefix programs and replays: a tree's saved work, bound to the model that did it."""

import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxprefix.binding import Gradients, Model, Stamp, is_traced
from jaxprefix.errors import InputError
from jaxprefix.models import as_tokens
from jaxprefix.programs.readout import Readout
from jaxprefix.programs.rows import plan_rows
from jaxprefix.programs.tree import Node, grow, pull_back

__all__ = ["Program", "Replay", "prefix_program", "score"]


class Replay(struct.PyTreeNode):
    """Scored sequences, and what their backward pass needs.

    Attributes:
        logprobs: Each scored token's log-probability; 0 elsewhere.
        entropy: The entropy, in nats, of the distribution that each scored token was predicted from; 0 elsewhere.
    """

    logprobs: Float[Array, "*depth B S"]
    entropy: Float[Array, "*depth B S"]
    _program: "Program"
    _results: Int[Array, "B S"]
    _first_own: int = struct.field(pytree_node=False)

    @property
    def tokens_run(self) -> Int[Array, ""]:
        """How many tokens went through the model, those of enclosing programs included."""
        return self._program._size

    def backward(
        self, model: Model, cotangent: Float[ArrayLike, "..."], *, entropy: Float[ArrayLike, "..."] | None = None
    ) -> Gradients:
        """Turn the cotangent of `logprobs`, and optionally that of `entropy`, into the parameters' gradient.

        Cotangents at unscored positions are ignored. It can be called again with others.

        Raises:
            BindingError: If `model` is not, in its present state, the one that was replayed.
        """
        program = self._program._checked(model, "replay")
        given = cotangent, np.zeros(self.entropy.shape, np.float32) if entropy is None else entropy
        for array in given:
            if np.shape(array) != self.logprobs.shape:
                raise InputError(f"A cotangent must have the shape {self.logprobs.shape}, got {np.shape(array)}.")
        targets = [node.batch.targets for node in program._nodes[self._first_own :]]
        cotangents = _to_targets(Readout(*map(jnp.asarray, given)), self._results, targets) if targets else []
        grads = pull_back(model, program._nodes, program._temperature, cotangents)
        return Gradients(program._stamp.poison(grads), program._stamp)


class Program(struct.PyTreeNode):
    """A prefix that has been run once, to be continued any number of times by the model that ran it."""

    _stamp: Stamp
    _temperature: Float[Array, ""]
    _all_depths: bool = struct.field(pytree_node=False)
    _token_budget: int | None = struct.field(pytree_node=False)
    _nodes: tuple[Node, ...] = ()

    def __call__(self, model: Model, tokens: Int[ArrayLike, "G R"], mask: Bool[ArrayLike, "G R"]) -> Replay:
        """Score continuations of the prefix, padded on the right. They share their own common prefixes too.

        Raises:
            BindingError: If `model` is not, in its present state, the one that made the program.
        """
        return self._checked(model, "program")._replay(model, tokens, mask, gaps=False)

    def extend(self, model: Model, tokens: Int[ArrayLike, " P"]) -> Self:
        """Make a program for this prefix followed by `tokens`. It reads this one's keys and values in place."""
        return self._checked(model, "program")._extend(model, tokens)

    @property
    def _size(self) -> Int[Array, ""]:
        return jnp.asarray(sum(node.batch.size for node in self._nodes))

    def _checked(self, model: Model, work: str) -> Self:
        return self.replace(_stamp=self._stamp.check(Stamp.of(model), work))

    def _grow(self, model: Model, tokens: ArrayLike, mask: ArrayLike, *, read: bool, gaps: bool) -> tuple:
        start = self._size if self._nodes else 0
        plan, sound = plan_rows(
            model.module.arch, tokens, mask, start=start, read=read, gaps=gaps, token_budget=self._token_budget
        )
        nodes, readouts = grow(model, self._nodes, plan, self._temperature, keep_open=not read)
        stamp = self._stamp.replace(valid=self._stamp.valid & sound)
        return self.replace(_stamp=stamp, _nodes=nodes), readouts, plan.results

    def _extend(self, model: Model, tokens: Int[ArrayLike, " P"]) -> Self:
        row = as_tokens(tokens, ndim=1)[None]
        if not row.size and not self._nodes:
            raise InputError("The prompt is empty; a continuation's first token needs one to be predicted from.")
        return self._grow(model, row, np.ones(row.shape, bool), read=False, gaps=False)[0]

    def _replay(self, model: Model, tokens: ArrayLike, mask: ArrayLike, *, gaps: bool) -> Replay:
        grown, readouts, results = self._grow(model, tokens, mask, read=True, gaps=gaps)
        logprobs, entropy = grown._stamp.poison(_from_targets(readouts, results))
        if self._all_depths:
            logprobs, entropy = logprobs[None], entropy[None]
        return Replay(logprobs, entropy, grown, jnp.asarray(results), len(self._nodes))


def prefix_program(
    model: Model,
    prompt: Int[ArrayLike, " P"],
    *,
    temperature: float = 1.0,
    all_depths: bool = False,
    token_budget: int | None = None,
) -> Program:
    """Run `prompt` once, and bind the result to `model` as it is now. The options are those of `score`."""
    return _empty_program(model, temperature, all_depths, token_budget)._extend(model, prompt)


def score(
    model: Model,
    tokens: Int[ArrayLike, "B S"],
    scored: Bool[ArrayLike, "B S"],
    *,
    temperature: float = 1.0,
    all_depths: bool = False,
    token_budget: int | None = None,
) -> Replay:
    """Compute `log p(tokens[b, s] | tokens[b, :s])` where `scored`, running each distinct prefix of the rows once.

    A row ends at its last scored position. The tree is found on the host, so tokens traced by `jax.jit` share nothing.

    Args:
        temperature: Divides the logits. Use the one that the tokens were sampled at.
        all_depths: Give the readouts a leading axis over the model's depths; a plain transformer has one.
        token_budget: The most tokens in one microbatch. Setting it also fixes the shapes that are compiled.
            By default, the smallest power of two that holds the tree, up to 8192.
    """
    return _empty_program(model, temperature, all_depths, token_budget)._replay(model, tokens, scored, gaps=True)


def _empty_program(model: Model, temperature: float, all_depths: bool, token_budget: int | None) -> Program:
    if not is_traced(temperature) and not 0 < temperature < math.inf:
        raise InputError(f"Scoring needs a positive, finite temperature, got {temperature}.")
    return Program(Stamp.of(model), jnp.asarray(temperature, jnp.float32), all_depths, token_budget)


@jax.jit
def _from_targets(readouts: list[Readout], results: Int[Array, "B S"]) -> Readout:
    """Hand each position its target's readout. The index -1 of an unscored position finds the 0 put last."""
    return jax.tree.map(lambda *parts: jnp.concatenate(parts)[results], *readouts, Readout(*jnp.zeros((2, 1))))


@jax.jit
def _to_targets(cotangent: Readout, results: Int[Array, "B S"], targets: list[Int[Array, " T"]]) -> list[Readout]:
    """The transpose of `_from_targets`: sum the cotangents of the positions that share a target."""
    readouts = [Readout(*jnp.zeros((2, len(part)))) for part in targets]
    cotangent = jax.tree.map(lambda x: x.astype(jnp.float32).reshape(results.shape), cotangent)
    return jax.vjp(lambda readouts: _from_targets(readouts, results), readouts)[1](cotangent)[0]
