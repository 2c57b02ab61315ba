"""Which gradients a backward pass computes, and the buffers that they flow through.

Each reader of a value writes a gradient of its own for it, and the value's producer adds these up. Only gradients that
lead from the objective to something wanted get a buffer.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, field

from torch import Tensor

from ..layers import Layer
from ..optim.updaters import MomentumUpdater
from .flat import Node, Value
from .fusions import is_plain_sum
from .gradients import DeferredGradients
from .program import Program


@dataclass
class Wiring:
    """A node's whole-chunk buffers. A layer may overwrite its `totals`, unless it is `in_place`."""

    node: Node
    inputs: list[Tensor]
    outputs: list[Tensor]
    input_grads: list[Tensor | None] = field(default_factory=list)
    output_grads: list[list[Tensor]] = field(
        default_factory=list
    )  # by output, then reader; empty with no backward pass
    totals: list[Tensor] = field(default_factory=list)  # for each output, the sum of those; perhaps the only one itself
    passes_grad: bool = False  # it is a plain sum, so its total is also the gradient of each input
    adds_grads: bool = False  # its kernel adds up its output's gradients, so `totals` holds them as they are
    unit_grad: bool = False  # its only gradient is 1 for each row: it is a loss, minimised as it is
    window: Wiring | None = None  # of a layer norm: that of the window that it fills

    # In a training step, a layer that shares no weight gets one of these.
    updater: MomentumUpdater | None = None  # to update its weights beside the backward pass
    deferred: DeferredGradients | None = None  # or else to list its small gradients in


def updates_itself(layer: Layer) -> bool:
    """Whether a user's layer has an `update` of its own, which the network then calls."""
    return type(layer).update is not Layer.update


def _learns(node: Node) -> bool:
    layer = node.layer
    return layer is not None and (updates_itself(layer) or not all(w.frozen for w in layer.weights.values()))


class GradientFlow:
    """Call `add` for each value at which the backward pass starts, and then `wire`.

    Attributes:
        grads: for each value, the gradients that add up to its own.
    """

    def __init__(self, program: Program) -> None:
        self._program, self._readers = program, program.graph.readers()
        self.grads: dict[Value, list[Tensor]] = defaultdict(list)
        self._shared: set[Tensor] = set()  # those that several nodes read, so that none may overwrite them

    def add(self, value: Value) -> Tensor:
        """A new buffer for one more of the value's gradients."""
        self.grads[value].append(grad := self._zeros(value))
        return grad

    def wire(self, to_inputs: bool) -> dict[Node, Wiring]:
        """Each node's buffers. `to_inputs` asks for the gradients of the network's inputs as well as the weights'."""
        program, graph = self._program, self._program.graph
        learners = set(filter(_learns, graph.nodes))
        sources = [value for value in graph.inputs if to_inputs and not value.ids]
        wanted = graph.downstream([*sources, *(value for node in learners for value in node.outputs)])
        reached = graph.upstream(self.grads)
        buffer = program.buffers.__getitem__
        wirings = {
            node: Wiring(node, [*map(buffer, node.inputs)], [*map(buffer, node.outputs)]) for node in graph.nodes
        }
        for stage in reversed(program.stages):
            for node in reversed(stage.nodes):
                if node.filled_by:
                    wirings[node.filled_by].window = wirings[node]
                if node in reached and (node in learners or not wanted.isdisjoint(node.inputs)):
                    self._wire_inputs(wirings[node], wanted, on_cycle=stage.lags is not None)
        for wiring in wirings.values():  # only now, since the later steps of a cycle add gradients too
            if wiring.output_grads and not wiring.passes_grad:
                self._wire_totals(wiring)
        return wirings

    def _wire_inputs(self, wiring: Wiring, wanted: Container[Value], on_cycle: bool) -> None:
        node = wiring.node
        wiring.output_grads = [self.grads[value] for value in node.outputs]
        if node.filled_by:
            wiring.input_grads = [None]
        elif is_plain_sum(node) and not on_cycle:
            total = self._total(node.outputs[0], ())
            wiring.totals, wiring.input_grads, wiring.passes_grad = [total], [total] * len(node.inputs), True
            self._shared.add(total)
            for value in node.inputs:
                self.grads[value].append(total)
        elif self._works_in_place(node):
            wiring.input_grads = [*wiring.output_grads[0]]
            self.grads[node.inputs[0]] += wiring.output_grads[0]
        else:
            takes_none = node.layer is None or node.layer.native
            wiring.input_grads = [
                None if value not in wanted and (takes_none or value.ids) else self.add(value) for value in node.inputs
            ]

    def _works_in_place(self, node: Node) -> bool:
        """Whether it can turn its output's one gradient into its input's."""
        if not (node.layer and node.layer.native and node.layer.in_place):
            return False
        value = node.outputs[0]
        grads, alone = self.grads[value], len(self._readers[value]) <= 1 and value not in self._program.graph.outputs
        return alone and len(grads) == 1 and grads[0] not in self._shared

    def _wire_totals(self, wiring: Wiring) -> None:
        node = wiring.node
        if node.chain and len(wiring.output_grads[0]) <= 2:
            wiring.totals, wiring.adds_grads = wiring.output_grads[0], True
        else:
            protected = () if node.layer and node.layer.in_place else self._shared
            wiring.totals = [self._total(value, protected) for value in node.outputs]

    def _total(self, value: Value, protected: Container[Tensor]) -> Tensor:
        """Where a value's gradients are added up: in the only one, unless that is `protected` from writes."""
        grads = self.grads[value]
        return grads[0] if len(grads) == 1 and grads[0] not in protected else self._zeros(value)

    def _zeros(self, value: Value) -> Tensor:
        return self._program.context.zeros(*self._program.buffers[value].shape)
