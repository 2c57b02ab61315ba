"""The operations of the layers that declare a `fusion`. They call a layer's parts, in place of its two methods."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from ..layers import AffineLayer, LayerNormLayer, SoftmaxCELayer, StackLayer, Weight
from ..layers.affine_kernels import has_update_kernel, updates_last
from ..layers.large_output import DecisionLossLayer
from ..layers.norm import NormChain
from ..layers.row_sparse import RowSparseLayer
from ..ops import bare
from ..ops.activation import activation_code
from ..optim.updaters import MomentumUpdater
from .cycles import CompiledCycle
from .fusions import activation_of, layer_of
from .operations import LayerOperation, Operation, Step
from .wiring import Wiring


class PlainSum(LayerOperation):
    """Its inputs' gradients are its own, so there is nothing to copy."""

    def backward(self, t: int | None) -> Iterator[Step]:
        yield from Operation.backward(self, t)


class Window(LayerOperation):
    """Keeps its history on a side stream. A layer norm that fills it also takes its gradient back."""

    layer: StackLayer

    @property
    def note(self) -> str:
        norm = self.wiring.node.filled_by
        return f"filled by {norm.name}" if norm else ""

    def forward(self, t: int | None) -> Iterator[Step]:
        (x,), (y,) = self.wiring.inputs, self.wiring.outputs
        if not self.wiring.node.filled_by:
            yield Step(self.name, "forward", partial(self.layer.gather, x, y))
        if self.layer.state:
            yield Step(self.name, "forward", partial(self.layer.carry, x), aside=True, independent=True)


class OnePassLoss(LayerOperation):
    """The forward pass over the logits writes their gradient too, and the totals are added up on a side stream."""

    layer: SoftmaxCELayer

    @property
    def note(self) -> str:
        return "softmax, loss, accuracy and gradient in one pass"

    def forward(self, t: int | None) -> Iterator[Step]:
        inputs, (output,) = self.wiring.inputs, self.wiring.outputs
        yield Step(self.name, "forward", partial(self.layer.score, inputs, output, self.wiring.input_grads[0]))
        yield Step(self.name, "forward", partial(self.layer.count, inputs, output), aside=True)

    def backward(self, t: int | None) -> Iterator[Step]:
        yield from ()


class Norm(LayerOperation):
    """One kernel each way for a layer norm and its node's chain."""

    layer: LayerNormLayer

    def __init__(self, wiring: Wiring, chain: NormChain) -> None:
        super().__init__(wiring)
        self._chain = chain

    def forward(self, t: int | None) -> Iterator[Step]:
        (x, *others), (y,), window = self.wiring.inputs, self.wiring.outputs, self.wiring.window
        residual, stacked = others[0] if others else None, window.outputs[0] if window else None
        yield Step(self.name, "forward", partial(self.layer.forward, self._chain, x, y, residual, stacked))

    def backward(self, t: int | None) -> Iterator[Step]:
        wiring, x = self.wiring, self.wiring.inputs[0]
        if not wiring.adds_grads:
            yield from Operation.backward(self, t)
        self._sums = self.layer.new_partial_sums(len(x))
        stacked_grad = wiring.window.totals[0] if wiring.window and wiring.window.totals else None
        arguments = x, wiring.totals, wiring.input_grads, self._sums, stacked_grad, bool(wiring.node.input_activations)
        yield Step(self.name, "backward", partial(self.layer.backward, self._chain, *arguments))

    def after_backward(self) -> Iterator[Step]:
        if (deferred := self.wiring.deferred) is not None:
            deferred.add(self.layer.weights["scale"], None, self._sums[:, 0])
            deferred.add(self.layer.weights["bp"], None, self._sums[:, 1])
            if (x_grad := self.wiring.input_grads[0]) is not None:
                deferred.column_sums[x_grad] = self._sums[:, 2]
        elif self.trained:
            run = partial(self.layer.add_gradients, self._sums)
            yield Step(self.name, "backward", run, aside=bool(self.updates))
        yield from super().after_backward()


class Affine(LayerOperation):
    """Applies the activations that were folded into its node, and passes the gradient on before it sees to its weights.

    The gradient before its own activation overwrites the one after it. On a cycle, the weights' turn comes once, after
    the loop.
    """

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
        yield Step(self.name, "forward", partial(self.layer.forward, inputs, y, activation_of(self.wiring.node)), t)

    def backward(self, t: int | None) -> Iterator[Step]:
        yield from Operation.backward(self, t)
        wiring, node = self.wiring, self.wiring.node
        grad, y = self.at(t, [*wiring.totals, *wiring.outputs])
        if self._differentiates_activation:
            code = activation_code(activation_of(node))
            yield Step(self.name, "backward", partial(bare.act_grad, grad, y, code, grad), t)
        buffers = self.at(t, wiring.input_grads), self.at(t, wiring.inputs)
        yield Step(self.name, "backward", partial(self.layer.pass_gradient, grad, *buffers, node.input_activations), t)

    def after_backward(self) -> Iterator[Step]:
        if self.trained:
            yield self._update(self.wiring.updater) if self.wiring.updater else self._gradients()

    @property
    def _differentiates_activation(self) -> bool:
        return activation_of(self.wiring.node) != "linear" and not self.wiring.node.given_delta

    def _gradients(self) -> Step:
        """Defers the gradients that are small. The others get a side stream, if the layer shares no weight."""
        inputs, grad, deferred = self.wiring.inputs, self.wiring.totals[0], self.wiring.deferred
        if deferred is None:
            return Step(self.name, "backward", partial(self.layer.add_gradients, grad, inputs))
        for weight, x in self.layer.small_gradients(inputs).items():
            deferred.add(weight, x, grad)
        if self.layer.biased and grad in deferred.column_sums and not self._differentiates_activation:
            deferred.add(self.layer.weights["bp"], None, deferred.column_sums[grad])
        run = partial(self.layer.add_gradients, grad, inputs, deferred)
        rest = any(weight not in deferred for weight in self.trained)
        return Step(self.name, "backward", run, aside=rest, independent=rest)

    def _update(self, updater: MomentumUpdater) -> Step:
        context, grad = self.layer.context, self.wiring.totals[0]
        update = self.layer.update_in_one_pass if self._one_pass else self.layer.update_in_turn
        run = partial(update, grad, self.wiring.inputs, updater)
        # Any other way calls cuBLAS, which would need a workspace on each stream.
        own_kernel = self._one_pass and has_update_kernel(context, grad)
        last = own_kernel and updates_last(context, grad)
        return Step(self.name, "update", run, aside=True, independent=own_kernel, last=last)


class UpdatingEmbedding(LayerOperation):
    """Never builds the table's gradient."""

    @property
    def note(self) -> str:
        return "updates the rows used, straight from their gradients"

    def backward(self, t: int | None) -> Iterator[Step]:
        yield from Operation.backward(self, t)

    def after_backward(self) -> Iterator[Step]:
        wiring = self.wiring
        assert wiring.updater
        rows = wiring.inputs[0][:, 0], wiring.totals[0], wiring.node.axis.mask
        yield Step(self.name, "update", partial(wiring.updater.apply_rows, self.updates[0], *rows), aside=True)


class UpdatingRows(LayerOperation):
    """The same for a layer whose rows each select several rows of a table."""

    layer: RowSparseLayer
    note = UpdatingEmbedding.note

    def backward(self, t: int | None) -> Iterator[Step]:
        yield from Operation.backward(self, t)
        wiring = self.wiring
        buffers = (self.at(t, each) for each in (wiring.totals, wiring.input_grads, wiring.inputs))
        yield Step(self.name, "backward", partial(self.layer.pass_gradient, *buffers), t)

    def after_backward(self) -> Iterator[Step]:
        run = partial(self.layer.learn, self.wiring.totals, self.wiring.inputs, self.wiring.updater)
        yield Step(self.name, "update", run, aside=True, independent=True)


class Cycle(LayerOperation):
    """The backward pass leaves the gradients of several weights side by side, and each is taken from there."""

    layer: CompiledCycle

    @property
    def note(self) -> str:
        return f"runs {', '.join(self.layer.members)} in one time loop"

    def after_backward(self) -> Iterator[Step]:
        phase, alone = "update" if self.updates else "backward", bool(self.updates) or self.wiring.deferred is not None
        for weight in self.trained:
            yield Step(self.name, phase, partial(self._take_gradient, weight), aside=alone, independent=alone)

    def _take_gradient(self, weight: Weight) -> None:
        if self.wiring.updater:
            self.wiring.updater.apply_gradient(weight, self.layer.gradients[weight])
        else:
            weight.add_grad(weight.blank_grad().copy_(self.layer.gradients[weight]))


class UpdatingDecisions(UpdatingRows):
    """Its ids are sorted on a side stream while the loss and its gradient are computed."""

    layer: DecisionLossLayer

    def forward(self, t: int | None) -> Iterator[Step]:
        yield Step(self.name, "forward", partial(self.layer.decide, self.wiring.inputs))
        yield Step(self.name, "update", self.layer.sort, aside=True)
        yield Step(self.name, "forward", partial(self.layer.score, self.wiring.inputs, self.wiring.outputs))


def choose(wiring: Wiring, one_pass_loss: bool) -> LayerOperation:
    """The operation for a layer's node."""
    node = wiring.node
    if layer_of(node, "affine"):
        return Affine(wiring)
    if layer_of(node, "cycle"):
        return Cycle(wiring)
    if wiring.passes_grad:
        return PlainSum(wiring)
    if layer_of(node, "window"):
        return Window(wiring)
    if node.chain:
        return Norm(wiring, node.chain)
    if layer_of(node, "embedding") and wiring.updater:
        return UpdatingEmbedding(wiring)
    if layer_of(node, "row_sparse") and wiring.updater:
        return (UpdatingDecisions if isinstance(node.layer, DecisionLossLayer) else UpdatingRows)(wiring)
    one_pass = one_pass_loss and wiring.output_grads and wiring.unit_grad
    if layer_of(node, "softmax_ce") and one_pass and wiring.input_grads[1] is None:
        return OnePassLoss(wiring)
    return LayerOperation(wiring)
