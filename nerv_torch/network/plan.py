"""A plan: the steps of one kind of pass. Only errors that lead from the objective to something wanted are computed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Literal

from torch import Tensor

from ..layers import DropoutLayer, Layer
from . import fusions as rewrites
from .flat import Node, Value
from .operations import Operation, ShiftOperation, Step, Wiring
from .program import Program


def updates_itself(layer: Layer) -> bool:
    """Whether a user's layer has an `update` of its own, which the network then calls."""
    return type(layer).update is not Layer.update


class Plan:
    """`objective` says where errors start: nowhere, as 1 at the losses, or at the outputs as the caller gives them."""

    def __init__(
        self,
        program: Program,
        objective: Literal["losses", "outputs"] | None,
        *,
        input_errors: bool = False,
        fusions: frozenset[str] = frozenset(),
    ) -> None:
        self._program, context, graph = program, program.context, program.graph
        self._errors: dict[Value, list[Tensor]] = defaultdict(list)
        self.output_errors: list[Tensor | None] = []  # for the caller to fill
        ones = context.zeros(context.chunk_size * context.batch_size, 1)
        if objective == "losses":
            for value in self._objective():
                self._errors[value].append(ones)
        elif objective == "outputs":
            self.output_errors = [None if value.ids else self._new_error(value) for value in graph.outputs]

        wirings = self._wire(input_errors)
        self.input_errors = [self._errors[value] for value in graph.inputs]  # to be added up
        self.operations: dict[Node, Operation] = {}
        for node, wiring in wirings.items():
            wiring.unit_error = [id(part) for parts in wiring.output_errors for part in parts] == [id(ones)]
            self.operations[node] = (
                ShiftOperation(wiring, program.shifts[node]) if node.shift else rewrites.choose(wiring, fusions)
            )

        self.forward = list(self._forward())
        self.backward = list(self._backward())
        if any(self._reads(operation, ones) for operation in self.operations.values()):
            assert context.chunk_mask is not None
            self.backward.insert(0, Step("<output>", "backward", partial(ones.copy_, context.chunk_mask[:, None])))
        self.update = list(self._update())

    def _objective(self) -> list[Value]:
        """The outputs computed from losses, and the losses that nothing reads."""
        graph = self._program.graph
        losses = [node.outputs[0] for node in graph.losses()]
        if not losses:
            raise ValueError("the network has no loss layer; give back_propagate the errors of its outputs")
        scored, readers = graph.downstream(losses), graph.readers()
        unread = [loss for loss in losses if not readers[loss]]
        return list(dict.fromkeys([*(value for value in graph.outputs if value in scored), *unread]))

    def _wire(self, input_errors: bool) -> dict[Node, Wiring]:
        """Gives each port an error buffer if an error reaches it and something before it wants one."""
        program, graph = self._program, self._program.graph
        learners = {
            node
            for node in graph.nodes
            if node.layer and (updates_itself(node.layer) or not all(w.frozen for w in node.layer.weights.values()))
        }
        wanted_inputs = [value for value in graph.inputs if input_errors and not value.ids]
        wanted = graph.downstream([*wanted_inputs, *(value for node in learners for value in node.outputs)])
        reached = graph.upstream(self._errors)
        wirings = {}
        for node in graph.nodes:
            inputs, outputs = ([program.buffers[value] for value in side] for side in (node.inputs, node.outputs))
            wiring = wirings[node] = Wiring(node, program.context, inputs, outputs, [], [])
            if node in reached and (node in learners or not wanted.isdisjoint(node.inputs)):
                takes_none = node.layer is None or node.layer.built_in
                wiring.input_errors = [
                    self._new_error(value) if value in wanted or not (takes_none or value.ids) else None
                    for value in node.inputs
                ]
                wiring.output_errors = [self._errors[value] for value in node.outputs]  # readers still add to these
        return wirings

    def _new_error(self, value: Value) -> Tensor:
        error = self._program.context.zeros(*self._program.buffers[value].shape)
        self._errors[value].append(error)
        return error

    @staticmethod
    def _reads(operation: Operation, error: Tensor) -> bool:
        parts = [part for parts in operation.wiring.output_errors for part in parts]
        return any(part is error for part in parts) and any(operation.backward(None))

    def _forward(self) -> Iterator[Step]:
        context = self._program.context
        for name, layer in self._program.layers.items():
            if isinstance(layer, DropoutLayer):
                yield Step(name, "forward", context.next_random)
                break
        for stage in self._program.stages:
            operations = [self.operations[node] for node in stage.nodes]
            yield from (step for operation in operations for step in operation.prepare())
            for node, t in stage.calls(context.chunk_size):
                yield from self.operations[node].forward(t)
            yield from (step for operation in operations for step in operation.carry())

    def _backward(self) -> Iterator[Step]:
        for stage in reversed(self._program.stages):
            active = {node: self.operations[node] for node in stage.nodes if self.operations[node].errors}
            for node, t in reversed(stage.calls(self._program.context.chunk_size)):
                if node in active:
                    yield from active[node].backward(t)
            yield from (step for operation in active.values() for step in operation.finish())

    def _update(self) -> Iterator[Step]:
        """The weights that no operation and no layer updates itself."""
        layers = self._program.layers
        done = {weight for operation in self.operations.values() for weight in operation.updates}
        done |= {weight for layer in layers.values() if updates_itself(layer) for weight in layer.weights.values()}
        for name, layer in layers.items():
            for weight in layer.weights.values():
                if weight not in done and not weight.frozen:
                    done.add(weight)
                    yield Step(name, "update", weight.update)
