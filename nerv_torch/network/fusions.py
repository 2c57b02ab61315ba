"""The planner's rewrites. Each gives the unfused plan's results with fewer passes over memory.

A layer takes part through the `fusion` that it declares. What a rewrite decides goes into the nodes, never the layers.
"""

from __future__ import annotations

from typing import Any

from ..layers.norm import NormChain
from .flat import FlatGraph, Node, Value
from .schedule import schedule

FUSIONS = ("activation", "cycle", "dropout", "loss", "norm", "update")
ON_REQUEST = ("every_cycle",)  # not part of `fuse=True`


def layer_of(node: Node | None, *fusions: str) -> Any:
    """The node's layer, if it declares one of these."""
    return node.layer if node and node.layer and node.layer.fusion in fusions else None


def activation_of(node: Node) -> str:
    """That of an affine or activation layer's node."""
    return node.activation or layer_of(node, "affine", "activation").activation


def fold_activations(graph: FlatGraph) -> None:
    """An affine layer applies, along with its bias, the activation that alone reads it."""
    readers = graph.readers()
    for node in list(graph.nodes):
        if not (activation := layer_of(node, "activation")):
            continue
        (value,) = node.inputs
        if activation.needs_input or not activation.keeps_finite or len(readers[value]) > 1 or value in graph.outputs:
            continue
        if (product := value.producer) and layer_of(product, "affine") and activation_of(product) == "linear":
            product.activation = activation.activation
            _take_over(graph, product, node)


def fold_dropouts(graph: FlatGraph) -> None:
    """An embedding or a pooling layer applies the dropout that alone reads it."""
    readers = graph.readers()
    for node in [node for node in graph.nodes if layer_of(node, "dropout")]:
        (value,) = node.inputs
        before, alone = value.producer, len(readers[value]) == 1 and value not in graph.outputs
        if alone and before and layer_of(before, "embedding", "pool") and not before.dropout:
            before.dropout = layer_of(node, "dropout")
            _take_over(graph, before, node)


def fold_into_norms(graph: FlatGraph) -> None:
    """A layer norm that is on no cycle takes over the relu, dropout and residual sum after it, and fills a window.

    The residual becomes its second input. The window keeps its node, which still owns its output and its history.
    """
    free = {stage.nodes[0] for stage in schedule(graph.nodes) if stage.lags is None}
    for node in [node for node in graph.nodes if node in free and layer_of(node, "layer_norm")]:
        node.chain = chain = NormChain()
        readers = graph.readers()
        for kind in "activation", "dropout", "sum":
            (value,) = node.outputs
            after = readers[value][0] if len(readers[value]) == 1 and value not in graph.outputs else None
            if after is None or after not in free or not (layer := layer_of(after, kind)):
                continue
            if kind == "activation" and layer.activation == "relu":
                chain.relu = True
            elif kind == "dropout":
                chain.dropout = layer
            elif is_plain_sum(after) and len(after.inputs) == 2:
                node.inputs += [other for other in after.inputs if other is not value]
            else:
                continue
            _take_over(graph, node, after)
        for window in readers[node.outputs[0]]:
            if (layer := layer_of(window, "window")) and window.outputs[0].axis is node.axis:
                chain.window, window.filled_by = layer, node
                break


def _take_over(graph: FlatGraph, node: Node, after: Node) -> None:
    """`node` writes the output of `after`, which leaves the graph."""
    node.outputs = after.outputs
    node.outputs[0].producer = node
    node.folded.append(after.name)
    graph.nodes.remove(after)


def fold_activation_gradients(graph: FlatGraph) -> None:
    """The one reader of an affine layer's output takes the gradient back through that layer's activation too.

    An affine layer can do that for any activation, a pooling layer for the usual ones, and a layer norm for a relu.
    """
    for value, (node, *others) in graph.readers().items():
        before, port = value.producer, node.inputs.index(value) + 1
        if others or value in graph.outputs or not (before and layer_of(before, "affine")):
            continue
        activation, affine, pool = activation_of(before), layer_of(node, "affine"), layer_of(node, "pool")
        if (
            (affine and port not in affine.diagonal)
            or (pool and activation in pool.passes_through)
            or (node.chain and port == 1 and activation == "relu")
        ):
            node.input_activations[port], before.given_delta = activation, True


def drop_in_place(graph: FlatGraph) -> dict[Value, Value]:
    """The dropout outputs that can overwrite their inputs, each with that input.

    They follow a relu, whose gradient asks only whether its output was positive: where dropout has changed the answer,
    it has made the gradient zero too. A plain affine layer's gradient does not read its output at all.
    """
    readers, shared = graph.readers(), {}
    for node in graph.nodes:
        if layer_of(node, "dropout"):
            (value,) = node.inputs
            before = value.producer
            blind = before and layer_of(before, "affine", "activation") and activation_of(before) in ("linear", "relu")
            if blind and len(readers[value]) == 1 and value not in graph.outputs:
                shared[node.outputs[0]] = value
    return shared


def is_plain_sum(node: Node) -> bool:
    """Whether the node only adds its inputs, as at the end of a residual block."""
    combiner = layer_of(node, "sum")
    return bool(combiner) and len(node.outputs) == 1 and set(combiner.lambdas) == {1}
