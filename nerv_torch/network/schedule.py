"""The order of work: a node on no cycle runs once on the whole chunk, and the nodes of a cycle step through time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

from .flat import Node


@dataclass
class Stage:
    """One node, or the nodes of a loop. In round `r` of a loop, a node runs its step `r - lags[node]`."""

    nodes: list[Node]
    lags: dict[Node, float] | None = None
    backwards: bool = False  # the loop runs from the chunk's last step to its first

    def calls(self) -> list[tuple[Node, int | None]]:
        """Each node with the step that it runs, or None for the whole chunk, in forward order."""
        if (lags := self.lags) is None:
            return [(self.nodes[0], None)]
        steps = self.nodes[0].axis.steps
        calls = sorted(((node, t) for node in self.nodes for t in range(steps)), key=lambda c: c[1] + lags[c[0]])
        return [(node, steps - 1 - t if self.backwards else t) for node, t in calls]


def schedule(nodes: Sequence[Node]) -> list[Stage]:
    """Sorts the nodes, merging each cycle that the sort runs into, until there is none left."""
    leader = {node: node for node in nodes}
    while True:
        sorter: TopologicalSorter[Node] = TopologicalSorter()
        for node in nodes:
            sorter.add(leader[node], *(leader[s] for s in node.sources if leader[s] is not leader[node]))
        try:
            order = list(sorter.static_order())
            break
        except CycleError as error:
            cycle = error.args[1]
            leader = {node: cycle[0] if first in cycle else first for node, first in leader.items()}
    groups: dict[Node, list[Node]] = {first: [] for first in order}
    for node in nodes:
        groups[leader[node]].append(node)
    return [_loop(g) if len(g) > 1 or g[0] in g[0].sources else Stage(g) for g in groups.values()]


def look_ahead(nodes: Sequence[Node]) -> float:
    """How many future frames of the input any node needs; inf if that has no bound."""
    needs = _longest_paths(
        nodes, lambda node: (node.layer.look_ahead if node.layer else -node.shift) * node.axis.stride
    )
    return math.inf if needs is None else max(needs.values(), default=0)


def _loop(nodes: list[Node]) -> Stage:
    """Lags the nodes so that none reads a step still to come, and sorts those that meet within a round."""
    culprits = nodes
    for direction in (1, -1):
        lags = _longest_paths(nodes, lambda node, sign=-direction: sign * node.shift)  # type: ignore[misc]
        if lags is None or (direction < 0 and any(node.layer and node.layer.state for node in nodes)):
            continue
        same_round = {n: [s for s in n.sources if lags.get(s) == lags[n] + direction * n.shift] for n in nodes}
        try:
            order = list(TopologicalSorter(same_round).static_order())
        except CycleError as error:
            culprits = error.args[1]
            break
        for node in order:
            if node.layer and node.layer.whole_chunk:
                raise ValueError(f"{node.layer} needs the whole chunk at once, so it cannot be on a cycle")
        return Stage(order, lags, backwards=direction < 0)
    edges = dict.fromkeys(
        f"{value.name} -> {node.name}[{i}]"
        for node in culprits
        if node.layer
        for i, value in enumerate(node.inputs, 1)
        if value.producer in culprits
    )
    raise ValueError(f"a cycle has no delay, so a step would depend on itself: {', '.join(edges)}")


def _longest_paths(nodes: Sequence[Node], cost: Callable[[Node], float]) -> dict[Node, float] | None:
    """The dearest path that ends at each node, and at least 0. None if a cycle makes paths ever dearer."""
    paths: dict[Node, float] = dict.fromkeys(nodes, 0)
    for _ in range(len(nodes) + 1):
        before = dict(paths)
        for node in nodes:
            longest = max((paths[source] for source in node.sources if source in paths), default=0)
            paths[node] = max(paths[node], longest + cost(node))
        if paths == before:
            return paths
    return None
