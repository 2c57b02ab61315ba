"""Which parameter each layer's slots use, in a graph whose nested graphs repeat layer ids."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container

from .flat import FlatGraph


def parameter_ids(graph: FlatGraph, stored: Container[str] = ()) -> dict[str, dict[str, str]]:
    """By each layer's path, the `params` that keep its parameters apart from those of other layers with its id.

    Where several layers would take the id `affine0_ltp`, each takes its path, as in `graph1/affine0_ltp`. A layer that
    names `affine0_ltp` itself gets the nearest of them. If the `stored` parameters have `affine0_ltp` and none of the
    others, they were trained as one, and stay so. A layer object that is used twice is one layer.
    """
    uses = {node.name: node.layer for node in graph.nodes if node.layer}
    first_use = {id(layer): path for path, layer in reversed(uses.items())}
    layers = {path: uses[path] for path in first_use.values()}
    counts = Counter(layer.id for layer in layers.values())
    claims: dict[str, dict[str, tuple[str, str]]] = defaultdict(dict)  # by the short id, then by the long one
    for path, layer in layers.items():
        for slot, short in layer.slot_ids().items() if counts[layer.id] > 1 else ():
            if slot not in layer.param_ids:
                claims[short][path.removesuffix(layer.id) + short] = path, slot
    contested = {short: owners for short, owners in claims.items() if len(owners) > 1}
    tied = {
        short
        for short, owners in contested.items()
        if short in stored and not any(long in stored for long in owners if long != short)
    }

    ids = {
        path: {
            slot: _nearest(path, list(contested[name])) if name in contested and name not in tied else name
            for slot, name in layer.param_ids.items()
        }
        for path, layer in layers.items()
    }
    for short, owners in contested.items():
        for long, (path, slot) in owners.items():
            ids[path][slot] = short if short in tied else long
    return {path: ids[first_use[id(layer)]] for path, layer in uses.items()}


def _nearest(path: str, ids: list[str]) -> str:
    """The one of `ids` in the same graph as the layer at `path`, or else in the closest graph around it."""
    while path:
        path = path.rpartition("/")[0]
        for id in ids:
            if id.rpartition("/")[0] == path:
                return id
    raise ValueError(f"the parameter {ids[0].rpartition('/')[2]!r} could be any of {', '.join(sorted(ids))}; name one")
