"""What a node contributes to a plan: calls with their buffers already bound."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..layers import Context, Layer, LossLayer, Weight
from ..ops import bare
from ..optim.updaters import MomentumUpdater
from .flat import Node, Value
from .gradients import DeferredGradients
from .shift import Shift


class Step(NamedTuple):
    name: str
    phase: str  # "forward", "backward" or "update"
    run: Callable[[], Any]
    t: int | None = None
    aside: bool = False  # no later step but another such reads its results or writes its arguments: it may overlap them
    independent: bool = False  # no later step of the same pass does
    last: bool = False  # an independent step that is better run after the backward pass


@dataclass
class Wiring:
    """A node's whole-chunk buffers. Each reader of a value writes an error for it, and the producer adds these up.

    A layer may overwrite its `totals`, unless it is `in_place`: then it writes only its `input_errors`.
    """

    node: Node
    context: Context
    inputs: list[Tensor]
    outputs: list[Tensor]
    input_errors: list[Tensor | None]
    output_errors: list[list[Tensor]]  # for each output, one from each reader; empty if the node passes no error back
    totals: list[Tensor] = field(default_factory=list)  # for each output, the sum of those; perhaps the only one itself
    passes_error: bool = False  # it is a plain sum, so its total is also the error of each input
    unit_error: bool = False  # the only error is 1 for each row: the node is a loss, minimised as it is
    adds_errors: bool = False  # its kernel adds up its output's errors, so `totals` is just those
    window: Wiring | None = None  # that of the window that it fills

    # In a training step, a layer that shares no weight gets one of these.
    updater: MomentumUpdater | None = None  # to update its weights beside the backward pass
    deferred: DeferredGradients | None = None  # or else to list its gradients in


class Operation:
    """A stage runs `prepare`, `forward` at each step, and `carry`; later `turn`, `backward` likewise, and `finish`."""

    updates: Sequence[Weight] = ()  # the weights that it updates itself

    def __init__(self, wiring: Wiring) -> None:
        self.wiring, self.name, self.context = wiring, wiring.node.name, wiring.context
        self.errors = wiring.totals

    @property
    def note(self) -> str:
        """For the printout of the plan."""
        return "updated in the backward pass" if self.updates else ""

    def prepare(self) -> Iterator[Step]:
        yield from ()

    def forward(self, t: int | None) -> Iterator[Step]:
        yield from ()

    def carry(self) -> Iterator[Step]:
        yield from ()

    def turn(self) -> Iterator[Step]:
        yield from ()

    def backward(self, t: int | None) -> Iterator[Step]:
        for parts, total in zip(self.wiring.output_errors, self.errors, strict=True):
            if not (len(parts) == 1 and parts[0] is total):
                yield Step(self.name, "backward", partial(_add_up, *self.at(t, [total, *parts])), t)

    def finish(self) -> Iterator[Step]:
        yield from ()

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
        yield Step(self.name, "forward", partial(self.layer.propagate, inputs, outputs), t)
        yield from self._clear_padding("forward", t, outputs, self.wiring.node.outputs)

    def backward(self, t: int | None) -> Iterator[Step]:
        yield from super().backward(t)
        wiring = self.wiring
        lists = [self.at(t, buffers) for buffers in (self.errors, wiring.input_errors, wiring.inputs, wiring.outputs)]
        yield Step(self.name, "backward", partial(self.layer.back_propagate, *lists), t)
        yield from self._clear_padding("backward", t, lists[1], wiring.node.inputs)

    def finish(self) -> Iterator[Step]:
        # Small ones first, so that the next layer's backward pass gets the GPU before the large ones do.
        for weight in sorted(self.updates, key=lambda weight: weight.trans.numel()):
            assert self.wiring.updater
            yield Step(self.name, "update", partial(self.wiring.updater.apply, weight), aside=True, independent=True)

    def _clear_padding(
        self, phase: str, t: int | None, matrices: Sequence[Tensor | None], values: Sequence[Value]
    ) -> Iterator[Step]:
        for matrix, value in zip(matrices, values, strict=True):
            if matrix is not None and not (self.layer.native and self.layer.keeps_finite):
                (mask,) = self.at(t, [value.axis.scored if isinstance(self.layer, LossLayer) else value.axis.mask])
                yield Step(self.name, phase, partial(bare.mask_rows, matrix, mask, 0.0, matrix), t)


class ShiftOperation(Operation):
    def __init__(self, wiring: Wiring, shift: Shift) -> None:
        super().__init__(wiring)
        self._shift = shift

    def prepare(self) -> Iterator[Step]:
        yield Step(self.name, "forward", self._shift.link)

    def forward(self, t: int | None) -> Iterator[Step]:
        yield Step(self.name, "forward", self._shift.forward, t)

    def carry(self) -> Iterator[Step]:
        if len(self._shift.history):
            yield Step(self.name, "forward", self._shift.carry)

    def turn(self) -> Iterator[Step]:
        yield Step(self.name, "backward", self._shift.unread(self._source_error).zero_)

    def backward(self, t: int | None) -> Iterator[Step]:
        yield from super().backward(t)
        yield Step(self.name, "backward", partial(self._shift.backward, self.errors[0], self._source_error), t)

    @property
    def _source_error(self) -> Tensor:
        (error,) = self.wiring.input_errors
        assert error is not None
        return error


def _add_up(total: Tensor, *parts: Tensor) -> None:
    if len(parts) > 1:
        torch.add(parts[0], parts[1], out=total)
    elif parts:
        total.copy_(parts[0])
    for other in parts[2:]:
        total.add_(other)
