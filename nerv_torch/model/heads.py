"""Which of a graph's values is the model's output.

It is the prediction that the first loss in the list of layers scores, however the losses are wired to the graph's
outputs: the class counts are that loss's. A graph with no loss gives its first output.
"""

from __future__ import annotations

import math
from typing import Literal, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from ..layers import BlockSoftmaxLayer, ConcatLayer, DropoutLayer, Layer, LossLayer, MSELayer, SelectLayer, SoftmaxLayer
from ..layers.trellis import SequenceLossLayer
from ..network.flat import FlatGraph, Node, Value, flatten, prediction, remove_copies
from ..recipe.schema import Table
from .graph import build, without_softmax
from .model import Model

Output = Literal["loglikes", "posteriors", "network", "path"]
OUTPUTS = ("loglikes", "posteriors", "network", "path")

_PRIOR_FLOOR = 1e-10  # as in Kaldi, a rarer class counts as never seen
_UNSEEN_LOG_PRIOR = math.sqrt(torch.finfo(torch.float32).max)


class Head(NamedTuple):
    """A graph's main output `value` within the flattened `graph`, and the `loss` that scores it."""

    graph: FlatGraph
    value: Value
    loss: LossLayer | None

    @property
    def is_probabilities(self) -> bool:
        """Whether every column has been through a softmax."""
        return self.loss is None and _is_probabilities(self.value)


class Readout:
    """How a model gives one of `OUTPUTS`: the `graph` to run, and what is left to do with its first output."""

    def __init__(self, model: Model, output: str) -> None:
        if output not in OUTPUTS:
            raise ValueError(f"the output must be one of {', '.join(OUTPUTS)}, not {output!r}")
        self.output, self._counts, loss = output, model.class_counts, main_head(model.build()).loss
        self.path_loss = loss if isinstance(loss, SequenceLossLayer) else None
        if output != "network" and loss and not loss.reads_logits and not (output == "path" and self.path_loss):
            other = "`path` or `network`" if self.path_loss else "`network`"
            raise ValueError(f"a model trained with {loss} has no {output}; ask for the output {other}")
        self.graph = prediction_first(model.graph) if output == "network" or loss else without_softmax(model.graph)
        self.has_softmax = main_head(build(self.graph)).is_probabilities  # as from a block_softmax

    def log_priors(self, classes: int) -> Tensor | None:
        """What `loglikes` takes from the log posteriors, as float64; None for the other outputs."""
        if self.output != "loglikes":
            return None
        if (counts := self._counts) is None:
            raise ValueError(
                "the model has no class counts, which log-likelihoods need: give --class-frame-counts, or another "
                "--output"
            )
        if (shape := np.shape(counts)) != (classes,):
            raise ValueError(f"the model has {classes} classes, but the class counts have the shape {shape}")
        if not (np.isfinite(counts).all() and counts.min() >= 0 and counts.any()):
            raise ValueError("the class counts must be finite, not negative and not all zero")
        priors = torch.tensor(counts, dtype=torch.float64) / float(counts.sum(dtype=np.float64))
        return torch.where(priors < _PRIOR_FLOOR, _UNSEEN_LOG_PRIOR, priors.log())


def main_head(root: Layer) -> Head:
    """The model's output in a built graph."""
    graph = _flattened(root)
    if not (losses := graph.losses()):
        return Head(graph, graph.outputs[0], None)
    value = losses[0].inputs[1] if _target_is_first(graph, losses[0]) else prediction(graph, losses[0])
    return Head(graph, value, cast(LossLayer, losses[0].layer))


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
