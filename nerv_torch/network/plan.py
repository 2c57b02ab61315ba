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
        if objective == "losses" and not graph.losses():
            raise ValueError("the network has no loss layer; give back_propagate the errors of its outputs")
        ones = {value: self._new_error(value) for value in program.objective} if objective == "losses" else {}
        if objective == "outputs":
            self.output_errors = [None if value.ids else self._new_error(value) for value in graph.outputs]

        wirings = self._wire(input_errors)
        self.input_errors = [self._errors[value] for value in graph.inputs]  # to be added up
        self.operations: dict[Node, Operation] = {}
        for node, wiring in wirings.items():
            wiring.unit_error = all(value in ones and len(self._errors[value]) == 1 for value in node.outputs)
            self.operations[node] = (
                ShiftOperation(wiring, program.shifts[node]) if node.shift else rewrites.choose(wiring, fusions)
            )

        assert context.chunk_mask is not None
        seeds = [
            Step(value.producer.name, "backward", partial(error.copy_, context.chunk_mask[:, None]))
            for value, error in ones.items()
            if value.producer and not isinstance(self.operations[value.producer], rewrites.OnePassLoss)
        ]
        self.forward = list(self._forward())
        self.backward = sorted([*seeds, *self._backward()], key=lambda step: step.last)
        self.update = list(self._update())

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
        reached, readers = graph.upstream(self._errors), graph.readers()
        wirings = {}
        for node in (node for stage in reversed(program.stages) for node in reversed(stage.nodes)):
            inputs, outputs = ([program.buffers[value] for value in side] for side in (node.inputs, node.outputs))
            wiring = wirings[node] = Wiring(node, program.context, inputs, outputs, [], [])
            if node not in reached or (node not in learners and wanted.isdisjoint(node.inputs)):
                continue
            wiring.output_errors = [self._errors[value] for value in node.outputs]  # a loop still adds to these
            built_in = node.layer is None or node.layer.built_in
            sole_error = (
                len(readers[node.outputs[0]]) <= 1
                and len(wiring.output_errors[0]) == 1
                and node.outputs[0] not in graph.outputs
            )
            if built_in and node.layer and node.layer.in_place and sole_error:
                wiring.input_errors = [*wiring.output_errors[0]]
                self._errors[node.inputs[0]] += wiring.output_errors[0]
            else:
                wiring.input_errors = [
                    self._new_error(value) if value in wanted or not (built_in or value.ids) else None
                    for value in node.inputs
                ]
        return wirings

    def _new_error(self, value: Value) -> Tensor:
        error = self._program.context.zeros(*self._program.buffers[value].shape)
        self._errors[value].append(error)
        return error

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
        for value in self._program.weighted:
            assert value.producer
            yield Step(value.producer.name, "forward", partial(self._program.tally, value))

    def _backward(self) -> Iterator[Step]:
        for stage in reversed(self._program.stages):
            active = {node: self.operations[node] for node in stage.nodes if self.operations[node].errors}
            yield from (step for operation in active.values() for step in operation.turn())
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
