"""The map from a built graph back to the graphs that it was built from, through which their weights are learned."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxprefix.automata.arrays import AnyArray, namespace, readable
from jaxprefix.errors import InputError

__all__ = ["Origins", "Weights"]

# The index that stands where an original has nothing to give.
NONE = -1


class Weights(NamedTuple):
    """The three kinds of weight of a graph."""

    weights: Float[AnyArray, "*batch arcs"]
    initial: Float[AnyArray, "*batch states"]
    final: Float[AnyArray, "*batch states"]

    def sizes(self) -> Int[np.ndarray, " 2"]:
        """Return the numbers of arcs and of states."""
        return np.array([np.shape(self.weights)[-1], np.shape(self.initial)[-1]], np.int32)


class Origins(NamedTuple):
    """Where the weights of a graph come from. Each is the sum of the builders' own part and a weight of each original.

    Attributes:
        arcs: The arc of each original whose weight each arc takes, or -1 if it takes none.
        states: The state of each original whose initial and final weights each state takes, or -1 for padding.
        sizes: The numbers of arcs and of states of each original, or -1 once the graph's weights have been replaced.
        own: The builders' own part of the weights, such as an HMM's transitions.
    """

    arcs: Int[AnyArray, "*batch originals arcs"]
    states: Int[AnyArray, "*batch originals states"]
    sizes: Int[AnyArray, "*batch originals 2"]
    own: Weights

    @classmethod
    def identity(cls, weights: Weights) -> Self:
        """Return the origins of a single graph that is its own original."""
        num_arcs, num_states = weights.sizes()
        own = Weights(*(np.zeros(np.shape(values), np.float32) for values in weights))
        arcs = np.arange(num_arcs, dtype=np.int32)
        states = np.arange(num_states, dtype=np.int32)
        return cls(arcs[None], states[None], weights.sizes()[None], own)

    def outdated(self) -> Self:
        """Mark that the graph's weights no longer follow from its originals'. The pytree keeps its structure."""
        return self._replace(sizes=np.full(self.sizes.shape, NONE, np.int32))

    def through(self, parents: Sequence["Origins"]) -> "Origins":
        """Follow a single graph's map one step further back, given the origins of each of its originals."""
        arcs = []
        states = []
        for parent, parent_arcs, parent_states in zip(parents, self.arcs, self.states, strict=True):
            arcs.append(np.where(parent_arcs == NONE, NONE, np.asarray(parent.arcs)[:, parent_arcs]))
            states.append(np.asarray(parent.states)[:, parent_states])
        sizes = [parent.sizes for parent in parents]
        own = self.weights_from([parent.own for parent in parents])
        return Origins(np.concatenate(arcs), np.concatenate(states), np.concatenate(sizes), own)

    def weights_from(self, originals: Sequence[Weights]) -> Weights:
        """Compute the graph's weights from its originals', which may be traced.

        If an original does not have the recorded size, and those sizes are traced, then the weights are NaN.
        """
        self._check(originals)
        xp = namespace(*jax.tree.leaves((self, originals)))
        totals = list(self.own)
        for index, original in enumerate(originals):
            arcs = self.arcs[..., index, :]
            states = self.states[..., index, :]
            fits = _fits(original, self.sizes[..., index, :])
            for kind, (values, places) in enumerate(zip(original, (arcs, states, states), strict=True)):
                values = xp.asarray(values, np.float32)
                values = xp.broadcast_to(values, (*places.shape[:-1], values.shape[-1]))
                taken = xp.where(places == NONE, 0, xp.take_along_axis(values, places, axis=-1))
                totals[kind] = xp.where(fits[..., None], totals[kind] + taken, np.nan)
        return Weights(*totals)

    def _check(self, originals: Sequence[Weights]) -> None:
        *batch, num_originals, _ = self.sizes.shape
        if readable(self.sizes) and (np.asarray(self.sizes) == NONE).all():
            raise InputError("The graph's weights were replaced, so they no longer follow from its originals' weights.")
        if len(originals) != num_originals:
            raise InputError(f"The graph has {num_originals} originals, but {len(originals)} were given.")
        for index, original in enumerate(originals):
            shape = np.shape(original.weights)
            if shape[:-1] not in ((), tuple(batch)):
                raise InputError(f"Original {index} is a stack of {shape[0]}, but the graph is not a stack of as many.")
            if not readable(self.sizes):
                continue
            sizes = np.asarray(self.sizes)[..., index, :]
            misfits = sizes[~_fits(original, sizes)]
            if len(misfits):
                num_arcs, num_states = original.sizes()
                raise InputError(
                    f"Original {index} had {misfits[0, 0]} arcs and {misfits[0, 1]} states, but the graph that was "
                    f"given for it has {num_arcs} arcs and {num_states} states."
                )


def _fits(original: Weights, sizes: Int[AnyArray, "*batch 2"]) -> AnyArray:
    """Say whether an original has the recorded sizes. A stack of originals is padded, so it may be larger."""
    given = np.broadcast_to(original.sizes(), sizes.shape)
    is_stack = np.ndim(original.weights) > 1
    matches = (sizes <= given) & (sizes != NONE) if is_stack else sizes == given
    return matches.all(-1)
