"""What a node contributes to a plan: calls with their buffers already bound."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..layers import Layer, LossLayer, Weight
from ..ops import bare
from .flat import Value
from .shift import Shift
from .wiring import Wiring


class Step(NamedTuple):
    """One call of a plan.

    Attributes:
        name, phase: the layer, and "forward", "backward" or "update", for the profile.
        t: the step of the chunk, on a cycle.
        aside: it may run on a side stream, because only other such steps later read its results or write its arguments.
        independent: not even those do, so none waits for it.
        calls_cublas: it is independent, but keeps to one side stream, since each would need a workspace.
        last: it is independent, and faster after the backward pass than beside it.
    """

    name: str
    phase: str
    run: Callable[[], Any]
    t: int | None = None
    aside: bool = False
    independent: bool = False
    calls_cublas: bool = False
    last: bool = False


class Operation:
    """Gives a node's steps: `before_forward`, `forward` and `after_forward`, and the same for the backward pass.

    `forward` and `backward` are called for each step `t` on a cycle, and elsewhere once with None. Each `backward`
    comes after an `add_up`.
    """

    updates: Sequence[Weight] = ()  # the weights that it updates itself
    assumes_unit_grad = False  # it is a loss that takes its gradient to be 1, and so reads none

    def __init__(self, wiring: Wiring) -> None:
        self.wiring, self.name = wiring, wiring.node.name

    @property
    def note(self) -> str:
        """For the printout of the plan."""
        return "updated in the backward pass" if self.updates else ""

    def before_forward(self) -> Iterator[Step]:
        yield from ()

    def forward(self, t: int | None) -> Iterator[Step]:
        yield from ()

    def after_forward(self) -> Iterator[Step]:
        yield from ()

    def before_backward(self) -> Iterator[Step]:
        yield from ()

    def add_up(self, t: int | None) -> Iterator[Step]:
        """Sums each output's gradients, one from each of its readers, into its total."""
        if self.wiring.adds_grads:
            return
        for parts, total in zip(self.wiring.output_grads, self.wiring.totals, strict=True):
            if not (len(parts) == 1 and parts[0] is total):
                yield self.step("backward", _add_up, *self.at(t, [total, *parts]), t=t)

    def backward(self, t: int | None) -> Iterator[Step]:
        yield from ()

    def after_backward(self) -> Iterator[Step]:
        yield from ()

    def step(self, phase: str, call: Callable[..., Any], *arguments: Any, **options: Any) -> Step:
        """A step of this node that calls `call(*arguments)`. `options` are the other fields of `Step`."""
        return Step(self.name, phase, partial(call, *arguments), **options)

    def at(self, t: int | None, buffers: Sequence[Any]) -> list[Any]:
        """Step `t`'s rows of each buffer."""
        rows = self.wiring.node.axis.streams
        return [b if b is None or t is None else b[t * rows : (t + 1) * rows] for b in buffers]


class LayerOperation(Operation):
    """Calls the layer's two methods. The padding rows of what an unknown layer writes are cleared after it."""

    def __init__(self, wiring: Wiring) -> None:
        super().__init__(wiring)
        self.trained = [weight for weight in self.layer.weights.values() if not weight.frozen]
        self.updates = self.trained if wiring.updater else []

    @property
    def layer(self) -> Layer:
        assert self.wiring.node.layer
        return self.wiring.node.layer

    def forward(self, t: int | None) -> Iterator[Step]:
        inputs, outputs = self.at(t, self.wiring.inputs), self.at(t, self.wiring.outputs)
        yield self.step("forward", self.layer.propagate, inputs, outputs, t=t)
        yield from self._clear_padding("forward", t, outputs, self.wiring.node.outputs)

    def backward(self, t: int | None) -> Iterator[Step]:
        wiring = self.wiring
        if wiring.passes_grad:
            return
        lists = [self.at(t, buffers) for buffers in (wiring.totals, wiring.input_grads, wiring.inputs, wiring.outputs)]
        yield self.step("backward", self.layer.back_propagate, *lists, t=t)
        yield from self._clear_padding("backward", t, lists[1], wiring.node.inputs)

    def after_backward(self) -> Iterator[Step]:
        # Small ones first, so that the next layer's backward pass gets the GPU before the large ones do.
        for weight in sorted(self.updates, key=lambda weight: weight.trans.numel()):
            assert self.wiring.updater
            yield self.step("update", self.wiring.updater.apply, weight, aside=True, independent=True)

    def _clear_padding(
        self, phase: str, t: int | None, matrices: Sequence[Tensor | None], values: Sequence[Value]
    ) -> Iterator[Step]:
        for matrix, value in zip(matrices, values, strict=True):
            if matrix is not None and not (self.layer.native and self.layer.keeps_finite):
                (mask,) = self.at(t, [value.axis.scored if isinstance(self.layer, LossLayer) else value.axis.mask])
                yield self.step(phase, bare.mask_rows, matrix, mask, 0.0, matrix, t=t)


class ShiftOperation(Operation):
    def __init__(self, wiring: Wiring, shift: Shift) -> None:
        super().__init__(wiring)
        self._shift = shift

    def before_forward(self) -> Iterator[Step]:
        yield self.step("forward", self._shift.link)

    def forward(self, t: int | None) -> Iterator[Step]:
        yield self.step("forward", self._shift.forward, t=t)

    def after_forward(self) -> Iterator[Step]:
        if len(self._shift.history):
            yield self.step("forward", self._shift.carry)

    def before_backward(self) -> Iterator[Step]:
        yield self.step("backward", self._shift.unread(self._source_grad).zero_)

    def backward(self, t: int | None) -> Iterator[Step]:
        yield self.step("backward", self._shift.backward, self.wiring.totals[0], self._source_grad, t=t)

    @property
    def _source_grad(self) -> Tensor:
        (grad,) = self.wiring.input_grads
        assert grad is not None
        return grad


def _add_up(total: Tensor, *parts: Tensor) -> None:
    if len(parts) > 1:
        torch.add(parts[0], parts[1], out=total)
    elif parts:
        total.copy_(parts[0])
    for other in parts[2:]:
        total.add_(other)
