"""The planner's rewrites. Each gives the unfused plan's results with fewer passes over memory.

A layer takes part through the `fusion` that it declares. What a rewrite decides goes into the nodes, never the layers.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor

from ..layers import AffineLayer, LayerNormLayer, SoftmaxCELayer, StackLayer
from ..layers.affine_kernels import has_update_kernel, updates_last
from ..ops import bare
from ..ops.activation import activation_code
from .flat import FlatGraph, Node, Value
from .operations import LayerOperation, Operation, Step, Wiring

FUSIONS = ("activation", "dropout", "loss", "update")


def _layer(node: Node | None, *fusions: str) -> Any:
    """The node's layer, if it declares one of these."""
    return node.layer if node and node.layer and node.layer.fusion in fusions else None


def _activation(node: Node) -> str:
    """That of an affine or activation layer's node."""
    return node.activation or _layer(node, "affine", "activation").activation


def fold_activations(graph: FlatGraph) -> None:
    """An affine layer applies, along with its bias, the activation that alone reads it."""
    readers = graph.readers()
    for node in list(graph.nodes):
        if not (activation := _layer(node, "activation")):
            continue
        (value,) = node.inputs
        if activation.needs_input or not activation.keeps_finite or len(readers[value]) > 1 or value in graph.outputs:
            continue
        if (product := value.producer) and _layer(product, "affine") and _activation(product) == "linear":
            product.activation, product.outputs = activation.activation, node.outputs
            product.outputs[0].producer = product
            product.folded.append(node.name)
            graph.nodes.remove(node)


def fold_activation_gradients(graph: FlatGraph) -> None:
    """An affine layer that alone reads another's output takes the error back through that one's activation too."""
    for value, (node, *others) in graph.readers().items():
        before, after, port = value.producer, _layer(node, "affine"), node.inputs.index(value) + 1
        alone = not others and value not in graph.outputs
        if before and _layer(before, "affine") and after and alone and port not in after.diagonal:
            node.input_activations[port], before.given_delta = _activation(before), True


def drop_in_place(graph: FlatGraph) -> dict[Value, Value]:
    """The dropout outputs that can overwrite their inputs, each with that input.

    They follow a relu, whose gradient asks only whether its output was positive: where dropout has changed the answer,
    it has made the error zero too. A plain affine layer's gradient does not read its output at all.
    """
    readers, shared = graph.readers(), {}
    for node in graph.nodes:
        if _layer(node, "dropout"):
            (value,) = node.inputs
            before = value.producer
            blind = before and _layer(before, "affine", "activation") and _activation(before) in ("linear", "relu")
            if blind and len(readers[value]) == 1 and value not in graph.outputs:
                shared[node.outputs[0]] = value
    return shared


def is_plain_sum(node: Node) -> bool:
    """Whether the node only adds its inputs, as at the end of a residual block."""
    combiner = _layer(node, "sum")
    return bool(combiner) and len(node.outputs) == 1 and set(combiner.lambdas) == {1}


class PlainSum(LayerOperation):
    """Its inputs' errors are its own, so there is nothing to copy."""

    def backward(self, t: int | None) -> Iterator[Step]:
        yield from Operation.backward(self, t)


class Window(LayerOperation):
    """Keeps its history out of the way."""

    layer: StackLayer

    def forward(self, t: int | None) -> Iterator[Step]:
        (x,), (y,) = self.wiring.inputs, self.wiring.outputs
        yield Step(self.name, "forward", partial(self.layer.gather, x, y))
        if self.layer.state:
            yield Step(self.name, "forward", partial(self.layer.carry, x), aside=True, independent=True)


class OnePassLoss(LayerOperation):
    """The forward pass over the logits writes their gradient too, and the totals are added up out of the way."""

    layer: SoftmaxCELayer

    @property
    def note(self) -> str:
        return "softmax, loss, accuracy and gradient in one pass"

    def forward(self, t: int | None) -> Iterator[Step]:
        inputs, (output,) = self.wiring.inputs, self.wiring.outputs
        yield Step(self.name, "forward", partial(self.layer.score, inputs, output, self.wiring.input_errors[0]))
        yield Step(self.name, "forward", partial(self.layer.count, inputs, output), aside=True)

    def backward(self, t: int | None) -> Iterator[Step]:
        yield from ()


class InHalves(LayerOperation):
    """Passes the error on first. The weights' gradients follow out of the way, and on a cycle once, after the loop."""

    layer: AffineLayer | LayerNormLayer

    def backward(self, t: int | None) -> Iterator[Step]:
        yield from Operation.backward(self, t)
        err, y = self.at(t, [*self.errors, *self.wiring.outputs])
        input_errors, inputs = self.at(t, self.wiring.input_errors), self.at(t, self.wiring.inputs)
        yield Step(self.name, "backward", partial(self.pass_error, err, input_errors, inputs, y), t)

    def pass_error(self, err: Tensor, input_errors: list[Any], inputs: list[Tensor], y: Tensor) -> None:
        self.layer.pass_error(err, input_errors, inputs)

    def finish(self) -> Iterator[Step]:
        if self.trained:
            run = partial(self.layer.add_gradients, self.errors[0], self.wiring.inputs)
            aside = self.wiring.sets_aside
            yield Step(self.name, "backward", run, aside=aside, independent=aside and not self.updates)
        yield from super().finish()


class Affine(InHalves):
    """Applies the activations that were folded into its node. The error before its own replaces the one after it."""

    layer: AffineLayer

    @property
    def note(self) -> str:
        return "gradient, momentum, decay and update in one pass" if self._one_pass else super().note

    @property
    def _one_pass(self) -> bool:
        updater = self.wiring.updater
        return updater is not None and self.layer.updates_in_one_pass(len(self.wiring.outputs[0]), updater)

    def forward(self, t: int | None) -> Iterator[Step]:
        inputs, (y,) = self.at(t, self.wiring.inputs), self.at(t, self.wiring.outputs)
        yield Step(self.name, "forward", partial(self.layer.forward, inputs, y, _activation(self.wiring.node)), t)

    def pass_error(self, err: Tensor, input_errors: list[Any], inputs: list[Tensor], y: Tensor) -> None:
        node = self.wiring.node
        if _activation(node) != "linear" and not node.given_delta:
            bare.act_grad(err, y, activation_code(_activation(node)), err)
        self.layer.pass_error(err, input_errors, inputs, node.input_activations)

    def finish(self) -> Iterator[Step]:
        if self.wiring.updater is None:
            yield from super().finish()
            return
        context, err = self.layer.context, self.errors[0]
        update = self.layer.update_in_one_pass if self._one_pass else self.layer.update_in_turn
        run = partial(update, err, self.wiring.inputs, self.wiring.updater)
        # Any other way calls cuBLAS, which would need a workspace on each stream.
        own_kernel = self._one_pass and has_update_kernel(context, err)
        last = own_kernel and updates_last(context, err)
        yield Step(self.name, "update", run, aside=True, independent=own_kernel, last=last)


class UpdatingEmbedding(LayerOperation):
    """Never builds the table's gradient."""

    @property
    def note(self) -> str:
        return "updates the rows used, straight from their errors"

    def backward(self, t: int | None) -> Iterator[Step]:
        yield from Operation.backward(self, t)

    def finish(self) -> Iterator[Step]:
        wiring = self.wiring
        assert wiring.updater
        rows = wiring.inputs[0][:, 0], self.errors[0], wiring.node.axis.mask
        yield Step(self.name, "update", partial(wiring.updater.apply_rows, self.updates[0], *rows), aside=True)


def choose(wiring: Wiring, fusions: frozenset[str]) -> LayerOperation:
    """The operation for a layer's node."""
    node = wiring.node
    if _layer(node, "affine"):
        return Affine(wiring)
    if wiring.passes_error:
        return PlainSum(wiring)
    if _layer(node, "window"):
        return Window(wiring)
    if _layer(node, "halves"):
        return InHalves(wiring)
    if _layer(node, "embedding") and wiring.updater:
        return UpdatingEmbedding(wiring)
    one_pass = "loss" in fusions and wiring.output_errors and wiring.unit_error
    if _layer(node, "softmax_ce") and one_pass and wiring.input_errors[1] is None:
        return OnePassLoss(wiring)
    return LayerOperation(wiring)
