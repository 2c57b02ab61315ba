"""A plan: the steps of one kind of pass."""

from __future__ import annotations

from collections.abc import Container, Iterator
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from ..layers import Layer
from ..optim.updaters import MomentumUpdater
from . import fused
from .batch import clear_padding
from .flat import Node, Value
from .fusions import layer_of
from .gradients import DeferredGradients
from .learner import Learner
from .operations import Operation, ShiftOperation, Step
from .program import Program
from .wiring import GradientFlow, updates_itself

Kind = Literal["step", "forward", "losses", "outputs"]
_NETWORK = "<network>"  # the name of the steps that belong to no layer


class Plan:
    """The lists of steps `forward`, `backward`, `update` and `average`, which run in that order.

    Args:
        kind: "forward" has no backward pass. That of "losses" starts at the losses, and that of "outputs" at the
            `output_grads` that the caller fills; both go on to the `input_grads`, which the caller adds up. A "step"
            starts at the losses, and its lists always run together, so updates may overlap the backward pass.
        fusions: those that a step may use.
    """

    def __init__(self, program: Program, learner: Learner, kind: Kind, fusions: Container[str]) -> None:
        self._program, self._learner, graph = program, learner, program.graph
        step, from_losses = kind == "step", kind in ("step", "losses")
        if from_losses and not graph.losses():
            raise ValueError("the network has no loss layer; give back_propagate the errors of its outputs")
        flow = GradientFlow(program)
        ones = {value: flow.add(value) for value in program.objective if from_losses}
        self.output_grads: list[Tensor | None] = [
            None if value.ids else flow.add(value) for value in graph.outputs if kind == "outputs"
        ]
        wirings = flow.wire(to_inputs=kind in ("losses", "outputs"))
        self.input_grads = [flow.grads[value] for value in graph.inputs]

        self.operations: dict[Node, Operation] = {}
        updater, deferred = learner.fusable if "update" in fusions else None, DeferredGradients(program.context.tf32)
        for node, wiring in wirings.items():
            wiring.unit_grad = all(value in ones and len(flow.grads[value]) == 1 for value in node.outputs)
            if step and node.layer and wiring.output_grads and self._owns_its_weights(node.layer):
                wiring.updater, wiring.deferred = (updater, None) if updater else (None, deferred)
            if node.shift:
                self.operations[node] = ShiftOperation(wiring, program.shifts[node])
            else:
                self.operations[node] = fused.choose(wiring, one_pass_loss=step and "loss" in fusions)

        start = [
            Step(value.producer.name, "backward", partial(grad.copy_, value.axis.mask[:, None]))
            for value, grad in ones.items()
            if value.producer and not self.operations[value.producer].assumes_unit_grad
        ]
        if from_losses and (learner.updater.takes_mean or not step):
            count = partial(torch.sum, program.loss_axis.scored, 0, True, dtype=torch.float64, out=program.ledger.rows)
            start.append(Step(_NETWORK, "backward", count, aside=step, independent=step))
        self.forward = list(self._forward())
        self.backward = sorted([*start, *self._backward()], key=lambda step: step.last)
        if deferred:
            self.backward.append(Step(_NETWORK, "backward", deferred.compute))
        self.update, self.average = list(self._update()), list(self._average())

    def _owns_its_weights(self, layer: Layer) -> bool:
        trained = [weight for weight in layer.weights.values() if not weight.frozen]
        alone = bool(trained) and all(self._program.uses[weight] == 1 for weight in trained)
        return alone and layer.native and not updates_itself(layer)

    def _forward(self) -> Iterator[Step]:
        program, context = self._program, self._program.context
        drops = any(layer.draws == "dropout" for layer in program.layers.values())
        if drops or program.time.tracked:
            yield Step(_NETWORK, "forward", partial(context.begin_pass, program.time, drops))
        readers = program.graph.readers()
        for value in program.graph.inputs:
            never_read_padding = ("window", "softmax_ce", "embedding") if value.ids else ("window",)
            if not all(layer_of(node, *never_read_padding) for node in readers[value]):
                yield Step(_NETWORK, "forward", partial(self._clear_padding, value))
        for stage in self._program.stages:
            operations = [self.operations[node] for node in stage.nodes]
            yield from (step for operation in operations for step in operation.before_forward())
            for node, t in stage.calls():
                yield from self.operations[node].forward(t)
            yield from (step for operation in operations for step in operation.after_forward())
        for value in self._program.weighted:
            assert value.producer
            yield Step(value.producer.name, "forward", partial(self._program.tally, value))

    def _clear_padding(self, input: Value) -> None:
        program = self._program
        if input.axis is not program.time or program.context.run.has_lengths:
            clear_padding(program.buffers[input], input.axis)

    def _backward(self) -> Iterator[Step]:
        for stage in reversed(self._program.stages):
            active = {node: op for node in stage.nodes if (op := self.operations[node]).wiring.output_grads}
            yield from (step for operation in active.values() for step in operation.before_backward())
            for node, t in reversed(stage.calls()):
                if node in active:
                    yield from active[node].add_up(t)
                    yield from active[node].backward(t)
            yield from (step for operation in active.values() for step in operation.after_backward())

    def _update(self) -> Iterator[Step]:
        """Any updater but NERV's takes one step. That one gets the weights that no operation or layer updates."""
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
        """What follows every update: L1 decay, and then the weights' average."""
        if self._learner.l1:
            yield Step(_NETWORK, "update", self._learner.l1.apply)
        if average := self._learner.average:
            yield Step(_NETWORK, "update", average.advance)
            for weight in self._learner.weights:
                yield Step(_NETWORK, "update", partial(average.add, weight), aside=True, independent=True)
