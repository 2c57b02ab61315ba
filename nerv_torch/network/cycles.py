"""Replaces a cycle of affine and elementwise layers by one layer, which runs in the built-in cells' time loops."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..extension.toolchain import BuildError
from ..layers import Context, Layer, Weight
from ..layers.layer import Errors, Tensors
from ..layers.padding import TILE
from ..ops.scan.errors import Unsupported
from ..ops.scan.graph import StepGraph
from ..ops.scan.layout import Layout
from ..ops.scan.loop import CompiledCell
from .cycle_step import CycleStep, Feed
from .flat import FlatGraph, Node, Value
from .schedule import schedule

# A build takes seconds. It is for a chunk with this many elements of state, which in training comes again and again.
ELEMENTS_WORTH_A_BUILD = {"train": 1 << 14, "predict": 1 << 20}
STEPS_WORTH_A_BUILD = 4


def compile_cycles(graph: FlatGraph, use: str | None) -> None:
    """`use` is "train" or "predict", or None to compile a cycle of any size. One that stays gets a `why_stepped`."""
    for nodes in (stage.nodes for stage in schedule(graph.nodes) if stage.lags is not None):
        axis, width = nodes[0].axis, max(node.inputs[0].width for node in nodes if node.shift)
        try:
            if use and (axis.steps < STEPS_WORTH_A_BUILD or axis.rows * width < ELEMENTS_WORTH_A_BUILD[use]):
                raise Unsupported("the chunk is too small to repay a build")
            _replace(graph, [node for node in graph.nodes if node in nodes])
        except (Unsupported, BuildError, OSError) as error:
            for node in nodes:
                node.why_stepped = str(error).splitlines()[-1]


def _replace(graph: FlatGraph, nodes: list[Node]) -> None:
    others = [node for node in graph.nodes if node not in nodes]
    read = [*graph.outputs, *(value for node in others for value in node.inputs)]
    if not (outputs := [value for value in dict.fromkeys(read) if value.producer in nodes]):
        raise Unsupported("nothing reads it")
    layer = CompiledCycle(nodes, outputs)
    node = Node(layer.context.name or "", layer, layer.inputs, outputs)
    node.axis = nodes[0].axis
    for value in outputs:
        value.producer = node
    before = [value.producer for value in layer.step.before.values() if value.producer]
    graph.nodes = [*others, *(made for last in before for made in (last.sources[0], last)), node]


class _Product:
    """Computes a feed for the whole chunk, and takes its gradient back."""

    def __init__(self, feed: Feed, inputs: Sequence[Value], context: Context) -> None:
        self.width, self._weights, self._context = sum(feed.widths), feed.weights, context
        self._ports = [inputs.index(value) for value in feed.values]
        self._matrices = [context.zeros(weights[0].shape[0], self.width) for weights in feed.weights]
        self._result = context.zeros(context.axis.rows if feed.weights else 0, self.width)

    def forward(self, input: Tensors) -> Tensor:
        if not self._weights:
            return input[self._ports[0]]
        for term, (port, weights, matrix) in enumerate(zip(self._ports, self._weights, self._matrices, strict=True)):
            torch.cat([weight.operand for weight in weights], 1, out=matrix)
            self._context.multiply(input[port], matrix, self._result, add=term > 0)
        return self._result

    def backward(
        self, grad: Tensor, input: Tensors, input_grads: Errors, written: set[int]
    ) -> Iterator[tuple[list[Weight], Tensor]]:
        """Adds to the `written` ones of `input_grads`, overwrites the others, and gives the matrices' gradients."""
        context = self._context
        if self._weights and (self.width % TILE or grad.stride(1) != 1):
            grad = self._result.copy_(grad)  # GEMMs read the zeros beyond a padded matrix's edge
        for term, port in enumerate(self._ports):
            if (dx := input_grads[port]) is not None and self._weights:
                context.multiply(grad, self._matrices[term], dx, transposed=True, add=port in written)
            elif dx is not None:
                dx.add_(grad) if port in written else dx.copy_(grad)
            written.add(port)
            if self._weights and not all(weight.frozen for weight in self._weights[term]):
                context.correlate(input[port], grad, self._gradients[term], add=False)
                yield self._weights[term], self._gradients[term]

    @functools.cached_property
    def _gradients(self) -> list[Tensor]:
        return [self._context.zeros(len(matrix), self.width, self._context.master_dtype) for matrix in self._matrices]


class CompiledCycle(Layer):
    """The nodes of a cycle as one layer. Its `state` has the history of each shift, as the stepped cycle keeps it.

    Attributes:
        gradients: those of the trained weights in the last backward pass, which the plan applies or adds up.
    """

    native = True
    fusion = "cycle"

    def __init__(self, nodes: Sequence[Node], outputs: list[Value]) -> None:
        first, axis = next(node.layer for node in nodes if node.layer), nodes[0].axis
        self.context = context = first.context.for_layer(f"<cycle of {first.context.name}>", axis, (), {})
        self.step = step = CycleStep(nodes, outputs, context.dtype)
        self.members = [node.name for node in nodes if node.layer]
        self.inputs = list(dict.fromkeys(value for feed in step.feeds for value in feed.values))
        super().__init__("cycle", *([value.width for value in side] for side in (self.inputs, outputs)))
        self._reverse = step.shifts[0].shift < 0
        self.look_ahead = math.inf if self._reverse else 0
        self._cell  # noqa: B018  A refusal comes now, before the graph is changed.

        self._products = [_Product(feed, self.inputs, context) for feed in step.feeds]
        groups = [*step.parameters, *(weights for feed in step.feeds for weights in feed.weights)]
        self.weights = {weight.id: weight for weights in groups for weight in weights}
        new = functools.partial(torch.zeros, dtype=context.master_dtype, device=context.device)
        self.state = {n.name: new(n.shift, axis.streams, n.inputs[0].width) for n in step.shifts if n.shift > 0}
        self._states = [
            self.state[state[0].name][-state[1]] if state and self.state else new(axis.streams, step.width_of(state))
            for state in step.states
        ]
        self.gradients: dict[Weight, Tensor] = {}
        self._recorded: tuple[Tensor, Tensor, list[Tensor]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy traces the step again."""
        return {name: item for name, item in vars(self).items() if name != "_cell"} | {"_recorded": None}

    def propagate(self, input: Tensors, output: Tensors) -> None:
        axis, recording = self.context.axis, self.context.run.differentiable
        parts = [product.forward(input) for product in self._products]
        x, parameters = (parts[0] if len(parts) == 1 else torch.cat(parts, 1)).detach(), self._parameters()
        layout = Layout(axis.steps, axis.streams, axis.rows, self._reverse, axis.lengths, axis.reset)
        with torch.set_grad_enabled(recording):
            y, final = self._cell(x.requires_grad_(recording), self._states, parameters, layout)
        self._recorded = (y, x, parameters) if recording else None
        for own, part in zip(output, y.split(self.dim_out, 1), strict=True):
            own.copy_(part)
        if self.state and axis.advance is not None:
            _, final = self._cell(x, self._states, parameters, layout._replace(lengths=axis.advance))
        for state, own, last in zip(self.step.states, self._states, final, strict=True):
            if state and self.state:
                own.copy_(last)

    def back_propagate(self, bp_err: Tensors, next_bp_err: Errors, input: Tensors, output: Tensors) -> None:
        assert self._recorded
        (y, x, parameters), self._recorded = self._recorded, None
        trained = [pair for pair in zip(self.step.parameters, parameters, strict=True) if pair[1].requires_grad]
        dy = bp_err[0] if len(bp_err) == 1 else torch.cat(list(bp_err), 1)
        leaves = [x, *(leaf for _, leaf in trained)]
        with torch.autograd.set_multithreading_enabled(False), torch.autocast(x.device.type, enabled=False):
            dx, *grads = torch.autograd.grad(y, leaves, dy.to(y.dtype), materialize_grads=True)
        found = [
            (weights, grad.to(self.context.master_dtype)) for (weights, _), grad in zip(trained, grads, strict=True)
        ]
        written: set[int] = set()
        for product, grad in zip(self._products, dx.split([part.width for part in self._products], 1), strict=True):
            found += product.backward(grad, input, next_bp_err, written)
        self.gradients = {}
        for weights, matrix in found:
            for weight, grad in zip(weights, matrix.split([weight.shape[1] for weight in weights], 1), strict=True):
                self.gradients[weight] = self.gradients[weight] + grad if weight in self.gradients else grad

    def _parameters(self) -> list[Tensor]:
        """The step's, as new leaves for autograd."""
        leaves = []
        for index, weights in enumerate(self.step.parameters):
            parts = [weight.operand if index < self.step.gemms else weight.trans for weight in weights]
            leaf = parts[0].detach() if len(parts) == 1 else torch.cat(parts, 1)
            leaves.append(leaf.requires_grad_(not all(weight.frozen for weight in weights)))
        return leaves

    @functools.cached_property
    def _cell(self) -> CompiledCell:
        context, step, parameters = self.context, self.step, self._parameters()
        ones = functools.partial(torch.ones, context.batch_size, device=context.device)
        x = ones(sum(sum(feed.widths) for feed in step.feeds), dtype=context.dtype)
        states = [ones(step.width_of(state), dtype=context.master_dtype) for state in step.states]
        with torch.autocast(context.device.type, enabled=False):
            graph = StepGraph(functools.partial(step, parameters), x, states, parameters, len(parameters))
        if not all(map(graph.is_zero_for_zero_states, graph.operands[0] if graph.operands else ())):
            raise Unsupported("after a reset, its first GEMM may multiply something other than zeros")
        return CompiledCell(graph, parameters, context.tf32 and x.is_cuda)
