"""The loss that spreads tokens evenly over a model's experts (Fedus et al., 2021), as transformers computes it.

It is a mean over the tokens of all rows, so a token that rows share counts once for each row through it. Those counts
and the loss itself are worked out on the host.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

from jaxprefix.models.routing import UNKNOWN, Routing
from jaxprefix.programs.tree import Node
from jaxprefix.sharding import to_host

__all__ = ["ExpertLoad", "rows_through"]


class ExpertLoad(NamedTuple):
    """Sums over the tokens of all rows, each averaged over the layers that have experts.

    Attributes:
        chosen: How often each expert was chosen.
        probabilities: The probability that the routers gave it.
    """

    tokens: float
    chosen: Float[np.ndarray, " E"]
    probabilities: Float[np.ndarray, " E"]

    @classmethod
    def of(cls, experts: int, routings: Sequence[Routing], row_counts: Sequence[Int[np.ndarray, " T"]]) -> Self:
        """Sum the `routings`, in which each token stands for this many rows. Padding stands for none."""
        tokens = 0.0
        chosen = np.zeros(experts)
        probabilities = np.zeros(experts)
        for routing, counts in zip(routings, row_counts, strict=True):
            used = np.flatnonzero(counts)
            if not used.size:
                continue
            routes = to_host(routing.routes)[..., used]
            routes = routes[routes[:, 0, 0] != UNKNOWN]
            weights = np.broadcast_to(counts[used], routes.shape)
            tokens += counts.sum()
            chosen += np.bincount(routes.ravel(), weights.ravel(), experts) / len(routes)
            probabilities += to_host(routing.probabilities)[:, used] @ counts[used]
        return cls(tokens, chosen, probabilities)

    @property
    def slope(self) -> Float[np.ndarray, " E"]:
        """The loss's derivative in the probabilities of one row's token. The choices have none."""
        return len(self.chosen) * self.chosen / max(self.tokens, 1) ** 2

    @property
    def loss(self) -> float:
        """Under an even load, this is the number of experts that a token goes to."""
        return float(self.slope @ self.probabilities)


def rows_through(
    nodes: Sequence[Node], first_own: int, results: Int[np.ndarray, "B S"]
) -> list[Int[np.ndarray, " lanes*capacity"]]:
    """Count, for each slot of each node, the rows that run its token.

    Args:
        first_own: The first of the nodes that have targets.
        results: The target of each scored position, as in `Plan`.
    """
    if not nodes:
        return []
    lanes = len(nodes[0].batch.size)
    capacities = [len(node.batch.ends) // lanes for node in nodes]

    # Count the rows whose last scored token is each target, and give each node its own part of those counts.
    last_scored = np.where(results >= 0, np.arange(results.shape[1]), 0).argmax(axis=1)
    last_targets = results[np.arange(len(results)), last_scored]
    target_counts = lanes * np.array(capacities) * (np.arange(len(nodes)) >= first_own)
    ending = np.bincount(last_targets[last_targets >= 0], minlength=target_counts.sum())
    ending_by_node = np.split(ending, target_counts.cumsum()[:-1])

    places = np.split(np.arange(sum(capacities)), np.cumsum(capacities)[:-1])
    counts = np.array([_rows_in_lane(nodes, places, ending_by_node, lane) for lane in range(lanes)])
    return [counts[:, own_places].ravel() for own_places in places]


def _rows_in_lane(
    nodes: Sequence[Node], places: list[np.ndarray], ending_by_node: list[np.ndarray], lane: int
) -> Int[np.ndarray, " slots"]:
    """Count the rows through each of one lane's slots, which `places` numbers across all nodes.

    The rows through a token are those that leave the node within the token's subtree: by ending there, or by going on
    into a later node. So the nodes are taken from the last to the first.
    """
    leaving = np.zeros(sum(map(len, places)), int)
    counts = np.zeros_like(leaving)
    for index in reversed(range(len(nodes))):
        batch = nodes[index].batch
        own_places = places[index]
        in_lane = slice(lane * len(own_places), (lane + 1) * len(own_places))
        sources = _sources_as_read(nodes[index], places, lane)

        # A row's last scored token is not run, so the row ends at that token's parent.
        ending = ending_by_node[index][in_lane]
        targets = np.flatnonzero(ending)
        readable = np.concatenate([*sources, own_places])
        np.add.at(leaving, readable[batch.read_from[in_lane][targets]], ending[targets])

        # A subtree is a run of slots. That of padding is empty.
        leaving_here = leaving[own_places]
        leaving_before = np.concatenate([[0], leaving_here.cumsum()])
        counts[own_places] = np.maximum(leaving_before[batch.ends[in_lane]] - leaving_before[:-1], 0)

        # These rows came into the node from their deepest ancestor outside it.
        entrances = np.full(len(own_places), -1)
        for source, anchors in zip(sources, batch.anchors[:, in_lane], strict=True):
            entrances = np.where(anchors < 0, entrances, source[anchors])
        has_entrance = entrances >= 0
        np.add.at(leaving, entrances[has_entrance], leaving_here[has_entrance])
    return counts


def _sources_as_read(node: Node, places: list[np.ndarray], lane: int) -> list[Int[np.ndarray, " _"]]:
    """For each buffer that the node reads, give each slot's place among those of all nodes."""
    sources = [places[source] for source in node.sources[node.packed :]]
    if node.context is None:
        return sources
    slots = node.context.places[lane]
    packed = np.zeros(len(node.context.ends) // len(node.context.places), int)
    packed[slots[slots >= 0]] = np.flatnonzero(slots >= 0)
    return [packed, *sources]
