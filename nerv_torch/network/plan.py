"""A plan: the steps of one kind of pass. Only errors that lead from the objective to something wanted are computed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterator
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from ..layers import Context, Layer
from ..optim.updaters import MomentumUpdater
from . import fused
from .batch import clear_padding
from .flat import Node, Value
from .fusions import is_plain_sum
from .gradients import DeferredGradients
from .learner import Learner
from .operations import Operation, ShiftOperation, Step, Wiring
from .program import Program

_NETWORK = "<network>"  # the name of the steps that belong to no layer


def updates_itself(layer: Layer) -> bool:
    """Whether a user's layer has an `update` of its own, which the network then calls."""
    return type(layer).update is not Layer.update


class Plan:
    """`objective` says where errors start: nowhere, as 1 at the losses, or at the outputs as the caller gives them.

    With `step`, the three lists of steps always run together, so gradients and updates may overlap the backward pass.
    `average` comes after them.
    """

    def __init__(
        self,
        program: Program,
        learner: Learner,
        objective: Literal["losses", "outputs"] | None,
        *,
        step: bool = False,
        fusions: frozenset[str] = frozenset(),
    ) -> None:
        self._program, self._learner, graph = program, learner, program.graph
        self._errors: dict[Value, list[Tensor]] = defaultdict(list)
        self.output_errors: list[Tensor | None] = []  # for the caller to fill
        if objective == "losses" and not graph.losses():
            raise ValueError("the network has no loss layer; give back_propagate the errors of its outputs")
        ones = {value: self._new_error(value) for value in program.objective} if objective == "losses" else {}
        if objective == "outputs":
            self.output_errors = [None if value.ids else self._new_error(value) for value in graph.outputs]

        wirings = self._wire(input_errors=objective is not None and not step)
        self.input_errors = [self._errors[value] for value in graph.inputs]  # to be added up
        self.operations: dict[Node, Operation] = {}
        updater, deferred = learner.fusable if "update" in fusions else None, DeferredGradients(program.context.tf32)
        for node, wiring in wirings.items():
            wiring.unit_error = all(value in ones and len(self._errors[value]) == 1 for value in node.outputs)
            if step and node.layer and wiring.output_errors and self._owns_its_weights(node.layer):
                wiring.updater, wiring.deferred = (updater, None) if updater else (None, deferred)
            self.operations[node] = (
                ShiftOperation(wiring, program.shifts[node]) if node.shift else fused.choose(wiring, fusions)
            )

        seeds = [
            Step(value.producer.name, "backward", partial(error.copy_, value.axis.mask[:, None]))
            for value, error in ones.items()
            if value.producer and not isinstance(self.operations[value.producer], fused.OnePassLoss)
        ]
        if objective == "losses" and (learner.updater.takes_mean or not step):
            count = partial(torch.sum, program.loss_axis.scored, 0, True, dtype=torch.float64, out=program.ledger.rows)
            seeds.append(Step(_NETWORK, "backward", count, aside=step))
        self.forward = list(self._forward())
        self.backward = sorted([*seeds, *self._backward()], key=lambda step: step.last)
        if deferred:
            self.backward.append(Step(_NETWORK, "backward", deferred.compute))
        self.update, self.average = list(self._update()), list(self._average())

    def _owns_its_weights(self, layer: Layer) -> bool:
        trained = [weight for weight in layer.weights.values() if not weight.frozen]
        alone = bool(trained) and all(self._program.uses[weight] == 1 for weight in trained)
        return alone and layer.native and not updates_itself(layer)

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
        wirings: dict[Node, Wiring] = {}
        windows: dict[Node, Wiring] = {}  # by the layer norm that fills each
        shared: set[Tensor] = set()  # the errors that several nodes read, so that none may overwrite them
        for stage in reversed(program.stages):
            for node in reversed(stage.nodes):
                inputs, outputs = ([program.buffers[value] for value in side] for side in (node.inputs, node.outputs))
                wiring = wirings[node] = Wiring(node, program.context, inputs, outputs, [], [])
                if node.filled_by:
                    windows[node.filled_by] = wiring
                wiring.window = windows.get(node)
                if node not in reached or (node not in learners and wanted.isdisjoint(node.inputs)):
                    continue
                parts, *_ = wiring.output_errors = [self._errors[value] for value in node.outputs]  # a loop adds more
                native = node.layer is None or node.layer.native
                sole = len(readers[node.outputs[0]]) <= 1 and len(parts) == 1 and node.outputs[0] not in graph.outputs
                if node.filled_by:
                    wiring.input_errors = [None]
                elif stage.lags is None and is_plain_sum(node):
                    wiring.totals, wiring.passes_error = [self._total(node.outputs[0], ())], True
                    shared.update(wiring.totals)
                    wiring.input_errors = [*wiring.totals] * len(node.inputs)
                    for value in node.inputs:
                        self._errors[value] += wiring.totals
                elif native and node.layer and node.layer.in_place and sole and parts[0] not in shared:
                    wiring.input_errors = [*parts]
                    self._errors[node.inputs[0]] += parts
                else:
                    wiring.input_errors = [
                        self._new_error(value) if value in wanted or not (native or value.ids) else None
                        for value in node.inputs
                    ]
        for node, wiring in wirings.items():
            if node.chain and wiring.output_errors and len(parts := wiring.output_errors[0]) <= 2:
                wiring.totals, wiring.adds_errors = parts, True
            elif wiring.output_errors and not wiring.totals:
                kept = () if node.layer and node.layer.in_place else shared
                wiring.totals = [self._total(value, kept) for value in node.outputs]
        return wirings

    def _total(self, value: Value, kept: Container[Tensor]) -> Tensor:
        """Where a value's errors are added up: in the only one, unless that must be `kept` as it is."""
        parts = self._errors[value]
        if len(parts) == 1 and parts[0] not in kept:
            return parts[0]
        return self._program.context.zeros(*self._program.buffers[value].shape)

    def _new_error(self, value: Value) -> Tensor:
        error = self._program.context.zeros(*self._program.buffers[value].shape)
        self._errors[value].append(error)
        return error

    def _forward(self) -> Iterator[Step]:
        program, context = self._program, self._program.context
        for axis in program.time.family():
            if axis.tracked or axis.parent:
                yield Step(_NETWORK, "forward", axis.prepare)
        for value in program.graph.inputs:
            if value.axis is not program.time:
                yield Step(_NETWORK, "forward", partial(clear_padding, program.buffers[value], value.axis))
        if name := next((name for name, layer in program.layers.items() if layer.draws == "dropout"), None):
            yield Step(name, "forward", partial(_next_masks, context))
        for stage in self._program.stages:
            operations = [self.operations[node] for node in stage.nodes]
            yield from (step for operation in operations for step in operation.prepare())
            for node, t in stage.calls():
                yield from self.operations[node].forward(t)
            yield from (step for operation in operations for step in operation.carry())
        for value in self._program.weighted:
            assert value.producer
            yield Step(value.producer.name, "forward", partial(self._program.tally, value))

    def _backward(self) -> Iterator[Step]:
        for stage in reversed(self._program.stages):
            active = {node: op for node in stage.nodes if (op := self.operations[node]).wiring.output_errors}
            yield from (step for operation in active.values() for step in operation.turn())
            for node, t in reversed(stage.calls()):
                if node in active:
                    yield from active[node].backward(t)
            yield from (step for operation in active.values() for step in operation.finish())

    def _update(self) -> Iterator[Step]:
        """The weights that no operation and no layer updates itself."""
        layers, updater = self._program.layers, self._learner.updater
        if updater.needs_whole_gradient:
            yield Step(_NETWORK, "update", self._learner.step)
        if not isinstance(updater, MomentumUpdater):
            return
        done = {weight for operation in self.operations.values() for weight in operation.updates}
        done |= {weight for layer in layers.values() if updates_itself(layer) for weight in layer.weights.values()}
        for name, layer in layers.items():
            for weight in layer.weights.values():
                if weight not in done and not weight.frozen:
                    done.add(weight)
                    yield Step(name, "update", partial(updater.apply, weight), aside=True, independent=True)

    def _average(self) -> Iterator[Step]:
        learner = self._learner
        if learner.averages:
            yield Step(_NETWORK, "update", learner.begin_average)
            for weight in learner.weights:
                yield Step(_NETWORK, "update", partial(learner.average, weight), aside=True, independent=True)


def _next_masks(context: Context) -> None:
    if context.training:
        context.random.next_step()
