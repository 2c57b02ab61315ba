"""The planner's rewrites. Each gives the unfused plan's results with fewer passes over memory."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from ..layers import ActivationLayer, AffineLayer, DropoutLayer, EmbeddingLayer, Layer, SoftmaxCELayer
from ..layers.affine_kernels import has_update_kernel, updates_last
from .flat import FlatGraph, Node, Value
from .operations import LayerOperation, Operation, Step, Wiring

FUSIONS = ("activation", "dropout", "loss", "update")


def fold_activations(graph: FlatGraph) -> None:
    """An affine layer applies, along with its bias, the activation that alone reads it."""
    readers = graph.readers()
    for node in list(graph.nodes):
        activation = node.layer
        if not (isinstance(activation, ActivationLayer) and activation.built_in):
            continue
        (value,) = node.inputs
        if activation.needs_input or not activation.keeps_finite or len(readers[value]) > 1 or value in graph.outputs:
            continue
        product = value.producer
        if product and (affine := _affine(product)) and affine.activation == "linear":
            affine.activation, affine.folded = activation.activation, True
            product.outputs = node.outputs
            product.outputs[0].producer = product
            product.folded.append(node.name)
            graph.nodes.remove(node)


def fold_activation_gradients(graph: FlatGraph) -> None:
    """An affine layer that alone reads another's output takes the error back through that one's activation too."""
    for value, (node, *others) in graph.readers().items():
        before, after, port = _affine(value.producer), _affine(node), node.inputs.index(value) + 1
        if before and after and not others and value not in graph.outputs and port not in after.diagonal:
            after.input_activations = {**after.input_activations, port: before.activation}
            before.given_delta = True


def _affine(node: Node | None) -> AffineLayer | None:
    return node.layer if node and isinstance(node.layer, AffineLayer) and node.layer.built_in else None


def drop_in_place(graph: FlatGraph) -> dict[Value, Value]:
    """The dropout outputs that can overwrite their inputs, each with that input.

    They follow a relu, whose gradient asks only whether its output was positive: where dropout has changed the answer,
    it has made the error zero too. A plain affine layer's gradient does not read its output at all.
    """
    readers, shared = graph.readers(), {}
    for node in graph.nodes:
        if isinstance(node.layer, DropoutLayer) and node.layer.built_in:
            (value,) = node.inputs
            before = value.producer and value.producer.layer
            blind = (
                isinstance(before, AffineLayer | ActivationLayer)
                and before.built_in
                and before.activation in ("linear", "relu")
            )
            if blind and len(readers[value]) == 1 and value not in graph.outputs:
                shared[node.outputs[0]] = value
    return shared


class OnePassLoss(LayerOperation):
    """The forward pass over the logits writes their gradient too, and the totals are added up out of the way."""

    note = "softmax, loss, accuracy and gradient in one pass"
    layer: SoftmaxCELayer

    @staticmethod
    def fits(wiring: Wiring) -> bool:
        return isinstance(wiring.node.layer, SoftmaxCELayer) and wiring.unit_error and wiring.input_errors[1] is None

    def forward(self, t: int | None) -> Iterator[Step]:
        inputs, (output,) = self.wiring.inputs, self.wiring.outputs
        yield Step(self.name, "forward", partial(self.layer.score, inputs, output, self.wiring.input_errors[0]))
        yield Step(self.name, "forward", partial(self.layer.count, inputs, output), aside=True)

    def backward(self, t: int | None) -> Iterator[Step]:
        yield from ()


class Updating(LayerOperation):
    """Updates its weights as soon as its backward pass has read them, which is safe where nothing else uses them."""

    note = "updated in the backward pass"
    kind: type = Layer

    def __init__(self, wiring: Wiring) -> None:
        super().__init__(wiring)
        self.updates = [weight for weight in self.layer.weights.values() if not weight.frozen]

    @classmethod
    def fits(cls, wiring: Wiring) -> bool:
        layer = wiring.node.layer
        assert layer
        trained = [weight for weight in layer.weights.values() if not weight.frozen]
        return isinstance(layer, cls.kind) and bool(trained) and all(weight.uses == 1 for weight in trained)

    def finish(self) -> Iterator[Step]:
        # Small ones first, so that the next layer's backward pass gets the GPU before the large ones do.
        for weight in sorted(self.updates, key=lambda weight: weight.trans.numel()):
            yield Step(self.name, "update", weight.update, aside=True, independent=True)


class UpdatingAffine(Updating):
    """On a cycle only the error is stepped: the weights' gradient is one product over the chunk, after the loop."""

    kind = AffineLayer
    layer: AffineLayer

    def __init__(self, wiring: Wiring) -> None:
        super().__init__(wiring)
        self._one_pass = self.layer.updates_in_one_pass(len(wiring.outputs[0]))
        if self._one_pass:
            self.note = "gradient, momentum, decay and update in one pass"

    def backward(self, t: int | None) -> Iterator[Step]:
        yield from Operation.backward(self, t)
        err, y = self.at(t, [*self.errors, *self.wiring.outputs])
        input_errors, inputs = self.at(t, self.wiring.input_errors), self.at(t, self.wiring.inputs)
        yield Step(self.name, "backward", partial(self.layer.pass_error, err, input_errors, inputs, y), t)

    def finish(self) -> Iterator[Step]:
        update = self.layer.update_in_one_pass if self._one_pass else self.layer.update_in_turn
        run = partial(update, self.errors[0], self.wiring.inputs)
        # Any other way calls cuBLAS, which would need a workspace on each stream.
        own_kernel = self._one_pass and has_update_kernel(self.context, self.errors[0])
        last = own_kernel and updates_last(self.context, self.errors[0])
        yield Step(self.name, "update", run, aside=True, independent=own_kernel, last=last)


class UpdatingEmbedding(Updating):
    """Never builds the table's gradient."""

    note = "updates the rows used, straight from their errors"
    kind = EmbeddingLayer

    def backward(self, t: int | None) -> Iterator[Step]:
        yield from Operation.backward(self, t)

    def finish(self) -> Iterator[Step]:
        update = partial(self.updates[0].update_rows, self.wiring.inputs[0][:, 0], self.errors[0], self.context.mask)
        yield Step(self.name, "update", update, aside=True)


_REWRITES: dict[str, tuple[type[OnePassLoss | Updating], ...]] = {
    "loss": (OnePassLoss,),
    "update": (UpdatingAffine, UpdatingEmbedding, Updating),
}


def choose(wiring: Wiring, fusions: frozenset[str]) -> LayerOperation:
    """The operation for a layer's node."""
    if wiring.output_errors and wiring.node.layer and wiring.node.layer.built_in:
        for name, rewrites in _REWRITES.items():
            for rewrite in rewrites:
                if name in fusions and rewrite.fits(wiring):
                    return rewrite(wiring)
    return LayerOperation(wiring)
