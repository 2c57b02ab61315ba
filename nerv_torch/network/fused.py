"""The operations of the layers that declare a `fusion`. They call a layer's parts, in place of its two methods."""

from __future__ import annotations

from collections.abc import Iterator

from ..layers import AffineLayer, EmbeddingLayer, GlobalPoolLayer, LayerNormLayer, SoftmaxCELayer, StackLayer, Weight
from ..layers.affine_kernels import has_update_kernel, updates_last
from ..layers.large_output import DecisionLossLayer
from ..layers.row_sparse import RowSparseLayer
from ..ops import bare
from ..ops.activation import activation_code
from ..optim.updaters import MomentumUpdater
from .cycles import CompiledCycle
from .fusions import activation_of
from .operations import LayerOperation, Step
from .wiring import Wiring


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
            yield self.step("forward", self.layer.gather, x, y)
        if self.layer.state:
            yield self.step("forward", self.layer.carry, x, aside=True, independent=True)


class OnePassLoss(LayerOperation):
    """The forward pass over the logits writes their gradient too, and the totals are added up on a side stream."""

    layer: SoftmaxCELayer
    assumes_unit_grad = True

    @property
    def note(self) -> str:
        return "softmax, loss, accuracy and gradient in one pass"

    def forward(self, t: int | None) -> Iterator[Step]:
        inputs, (output,) = self.wiring.inputs, self.wiring.outputs
        yield self.step("forward", self.layer.score, inputs, output, self.wiring.input_grads[0])
        yield self.step("forward", self.layer.count, inputs, output, aside=True)

    def backward(self, t: int | None) -> Iterator[Step]:
        yield from ()


class Norm(LayerOperation):
    """One kernel each way for a layer norm and its node's chain."""

    layer: LayerNormLayer

    def forward(self, t: int | None) -> Iterator[Step]:
        (x, *others), (y,), window = self.wiring.inputs, self.wiring.outputs, self.wiring.window
        residual, stacked = others[0] if others else None, window.outputs[0] if window else None
        yield self.step("forward", self.layer.forward, self.wiring.node.chain, x, y, residual, stacked)

    def backward(self, t: int | None) -> Iterator[Step]:
        wiring, x = self.wiring, self.wiring.inputs[0]
        self._sums = self.layer.new_partial_sums(len(x))
        stacked_grad = wiring.window.totals[0] if wiring.window and wiring.window.totals else None
        arguments = x, wiring.totals, wiring.input_grads, self._sums, stacked_grad, bool(wiring.node.input_activations)
        yield self.step("backward", self.layer.backward, wiring.node.chain, *arguments)

    def after_backward(self) -> Iterator[Step]:
        if (deferred := self.wiring.deferred) is not None:
            deferred.add(self.layer.weights["scale"], None, self._sums[:, 0])
            deferred.add(self.layer.weights["bp"], None, self._sums[:, 1])
            if (x_grad := self.wiring.input_grads[0]) is not None:
                deferred.column_sums[x_grad] = self._sums[:, 2]
        elif self.trained:
            yield self.step("backward", self.layer.add_gradients, self._sums, aside=bool(self.updates))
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
        yield self.step("forward", self.layer.forward, inputs, y, activation_of(self.wiring.node), t=t)

    def backward(self, t: int | None) -> Iterator[Step]:
        wiring, node = self.wiring, self.wiring.node
        grad, y = self.at(t, [*wiring.totals, *wiring.outputs])
        if self._differentiates_activation:
            code = activation_code(activation_of(node))
            yield self.step("backward", bare.act_grad, grad, y, code, grad, t=t)
        buffers = self.at(t, wiring.input_grads), self.at(t, wiring.inputs)
        yield self.step("backward", self.layer.pass_gradient, grad, *buffers, node.input_activations, t=t)

    def after_backward(self) -> Iterator[Step]:
        if updater := self.wiring.updater:
            yield from self._update(updater)
        elif self.trained:
            yield self._gradients()

    @property
    def _differentiates_activation(self) -> bool:
        return activation_of(self.wiring.node) != "linear" and not self.wiring.node.given_delta

    def _gradients(self) -> Step:
        """Defers the gradients that are small. The others get a side stream, if the layer shares no weight."""
        inputs, grad, deferred = self.wiring.inputs, self.wiring.totals[0], self.wiring.deferred
        if deferred is None:
            return self.step("backward", self.layer.add_gradients, grad, inputs)
        for weight, x in self.layer.small_gradients(inputs).items():
            deferred.add(weight, x, grad)
        if self.layer.biased and grad in deferred.column_sums and not self._differentiates_activation:
            deferred.add(self.layer.weights["bp"], None, deferred.column_sums[grad])
        rest = any(weight not in deferred for weight in self.trained)
        return self.step("backward", self.layer.add_gradients, grad, inputs, deferred, aside=rest, independent=rest)

    def _update(self, updater: MomentumUpdater) -> Iterator[Step]:
        context, grad = self.layer.context, self.wiring.totals[0]
        update = self.layer.update_in_one_pass if self._one_pass else self.layer.update_in_turn
        own_kernel = self._one_pass and has_update_kernel(context, grad)
        last = own_kernel and updates_last(context, grad)
        streams = {"aside": True, "independent": True, "calls_cublas": not own_kernel, "last": last}
        yield self.step("update", update, grad, self.wiring.inputs, updater, **streams)
        if not self._one_pass:
            yield self.step("update", self.layer.update_bias, grad, updater, aside=True, independent=True)


class Pool(LayerOperation):
    """Applies the dropout after it, and the gradient of the activation before it."""

    layer: GlobalPoolLayer

    def forward(self, t: int | None) -> Iterator[Step]:
        wiring = self.wiring
        yield self.step("forward", self.layer.forward, *wiring.inputs, *wiring.outputs, wiring.node.dropout)

    def backward(self, t: int | None) -> Iterator[Step]:
        wiring, node = self.wiring, self.wiring.node
        if (x_grad := wiring.input_grads[0]) is not None:
            folded = node.dropout, node.input_activations.get(1, "linear")
            yield self.step("backward", self.layer.backward, wiring.totals[0], wiring.inputs[0], x_grad, *folded)


class RowSparse(LayerOperation):
    """In a training step, a table that no other layer shares has its ids sorted on a side stream, in the forward pass.

    NERV's rule then updates the rows used, and never builds the table's gradient.
    """

    layer: RowSparseLayer

    def __init__(self, wiring: Wiring) -> None:
        super().__init__(wiring)
        self._aside = wiring.updater is not None or wiring.deferred is not None
        self._grads = wiring.totals

    @property
    def note(self) -> str:
        return "updates the rows used, straight from their gradients" if self.updates else ""

    def after_forward(self) -> Iterator[Step]:
        if self._aside:
            yield self.step("backward", self._prepare, aside=True)

    def backward(self, t: int | None) -> Iterator[Step]:
        wiring = self.wiring
        grads, input_grads, inputs = (self.at(t, each) for each in (self._grads, wiring.input_grads, wiring.inputs))
        if dropout := wiring.node.dropout:
            yield self.step("backward", dropout.back_propagate, grads, grads, grads, grads, t=t)
        yield self.step("backward", self.layer.pass_gradient, grads, input_grads, inputs, t=t)

    def after_backward(self) -> Iterator[Step]:
        if self.trained:
            phase = "update" if self.updates else "backward"
            yield self.step(phase, self._learn, aside=self._aside, independent=self._aside)

    def _prepare(self) -> None:
        self._order = self.layer.sort(self.wiring.inputs)
        for weight in self.trained:
            if weight.sparse and not self.updates:
                weight.grad  # noqa: B018 (which zeroes it)

    def _learn(self) -> None:
        wiring = self.wiring
        order = self._order if self._aside else self.layer.sort(wiring.inputs)
        self.layer.learn(self._grads, wiring.inputs, order, wiring.updater)


class Embedding(RowSparse):
    """Applies the dropout after it."""

    layer: EmbeddingLayer

    def forward(self, t: int | None) -> Iterator[Step]:
        ids, y = self.at(t, [*self.wiring.inputs, *self.wiring.outputs])
        yield self.step("forward", self.layer.forward, ids, y, self.wiring.node.dropout, t=t)


class Decisions(RowSparse):
    """Its ids are known, and sorted, before the loss is computed."""

    layer: DecisionLossLayer

    def __init__(self, wiring: Wiring) -> None:
        super().__init__(wiring)
        if wiring.unit_grad:
            self.assumes_unit_grad, self._grads = True, []

    def forward(self, t: int | None) -> Iterator[Step]:
        yield self.step("forward", self.layer.decide, self.wiring.inputs)
        yield from super().after_forward()
        yield self.step("forward", self.layer.score, self.wiring.inputs, self.wiring.outputs)
        yield self.step("forward", self.layer.count, self.wiring.outputs, aside=self._aside)

    def after_forward(self) -> Iterator[Step]:
        yield from ()


class Cycle(LayerOperation):
    """The backward pass leaves the gradients of several weights side by side, and each is taken from there."""

    layer: CompiledCycle

    @property
    def note(self) -> str:
        return f"runs {', '.join(self.layer.members)} in one time loop"

    def after_backward(self) -> Iterator[Step]:
        phase, alone = "update" if self.updates else "backward", bool(self.updates) or self.wiring.deferred is not None
        for weight in self.trained:
            yield self.step(phase, self._take_gradient, weight, aside=alone, independent=alone)

    def _take_gradient(self, weight: Weight) -> None:
        if self.wiring.updater:
            self.wiring.updater.apply_gradient(weight, self.layer.gradients[weight])
        else:
            weight.add_grad(weight.blank_grad().copy_(self.layer.gradients[weight]))


_BY_FUSION: dict[str | None, type[LayerOperation]] = {
    "affine": Affine,
    "cycle": Cycle,
    "decisions": Decisions,
    "embedding": Embedding,
    "pool": Pool,
    "row_sparse": RowSparse,
    "window": Window,
}


def choose(wiring: Wiring, one_pass_loss: bool) -> LayerOperation:
    """The operation for a layer's node."""
    node = wiring.node
    assert node.layer
    one_pass = one_pass_loss and wiring.output_grads and wiring.unit_grad
    if node.layer.fusion == "softmax_ce" and one_pass and wiring.input_grads[1] is None:
        return OnePassLoss(wiring)
    return Norm(wiring) if node.chain else _BY_FUSION.get(node.layer.fusion, LayerOperation)(wiring)
