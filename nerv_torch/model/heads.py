"""Which of a graph's values is the model's output.

It is the prediction that the first loss in the list of layers scores, however the losses are wired to the graph's
outputs: the class counts are that loss's. A graph with no loss gives its first output.
"""

from __future__ import annotations

from typing import NamedTuple, cast

from ..layers import BlockSoftmaxLayer, ConcatLayer, DropoutLayer, Layer, LossLayer, MSELayer, SelectLayer, SoftmaxLayer
from ..network.flat import FlatGraph, Node, Value, flatten, remove_copies
from ..recipe.schema import Table
from .graph import build


class Head(NamedTuple):
    """A graph's main output `value` within the flattened `graph`, and the `loss` that scores it."""

    graph: FlatGraph
    value: Value
    loss: LossLayer | None

    @property
    def is_probabilities(self) -> bool:
        """Whether every column has been through a softmax."""
        return self.loss is None and _is_probabilities(self.value)


def main_head(root: Layer) -> Head:
    """The model's output in a built graph."""
    graph = _flattened(root)
    if not (losses := graph.losses()):
        return Head(graph, graph.outputs[0], None)
    return Head(
        graph, losses[0].inputs[1 if _target_is_first(graph, losses[0]) else 0], cast(LossLayer, losses[0].layer)
    )


def prediction_first(description: Table) -> Table:
    """The same graph, in which each `mse` has the prediction at its first input, where a `Network` takes it from."""
    graph = _flattened(build(description))
    for node in graph.losses():
        if _target_is_first(graph, node):
            description = _swap_inputs(description, node.name)
    return description


def _flattened(root: Layer) -> FlatGraph:
    graph = flatten(root)
    remove_copies(graph)
    return graph


def _target_is_first(graph: FlatGraph, loss: Node) -> bool:
    """An `mse` treats its inputs alike. The target is the one that no layer computes."""
    computed = [any(source.layer for source in graph.upstream([value])) for value in loss.inputs]
    return isinstance(loss.layer, MSELayer) and computed == [False, True]


def _swap_inputs(graph: Table, path: str) -> Table:
    id, _, rest = path.partition("/")
    if rest:
        return {**graph, "layers": [_swap_inputs(sub, rest) if sub["id"] == id else sub for sub in graph["layers"]]}
    edges = [
        [str(source), str(to._replace(number=3 - to.number) if to.owner == id else to), shift]
        for source, to, shift in build(graph).connections
    ]
    return {**graph, "connections": edges}


def _is_probabilities(value: Value) -> bool:
    node = value.producer
    if node and isinstance(node.layer, ConcatLayer | SelectLayer | DropoutLayer):
        return all(map(_is_probabilities, node.inputs))
    return node is not None and isinstance(node.layer, SoftmaxLayer | BlockSoftmaxLayer)
