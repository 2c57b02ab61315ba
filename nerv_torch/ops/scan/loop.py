"""Runs a traced cell: torch's ops for what was moved out of the time loop, and one autograd node for the loop."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.nn import functional as F

from ... import extension
from .._library import kernel
from .._modes import is_ordinary, refuse_tangents
from ..product import gemm, matmul
from ..recurrent_pass import PATHS, empty, padded
from .errors import Unsupported, tracing
from .formulas import Blocks, Formulas
from .graph import Evaluator, StepGraph, Varies, name_of, over_steps
from .layout import Layout
from .stages import Passes

aten = torch.ops.aten

# `settings` is the batch, reverse, tf32, the path and whether the pass is backward. `wiring` is that of `Passes`,
# and `numbers` has the bits of doubles. Each stage has a weight and a matrix to publish into, with `batch` spare rows.
# `reads` and `writes` are the matrices that the wiring names. States are [batch, width], and constants and their
# gradients, the `sums`, are vectors. What is not wanted may be None, or empty.
_run_pass = kernel(
    "generated_pass",
    "int cell, int[] settings, int[] wiring, int[] numbers, Tensor? lengths, Tensor? reset, Tensor? starts, "
    "Tensor?[] weights, Tensor?[] constants, Tensor?[] reads, Tensor?[] initial, "
    "Tensor(a!)?[] published, Tensor(b!)?[] writes, Tensor(c!)?[] final, Tensor(d!)?[] sums",
)
_TYPES = {torch.float32: "float", torch.float64: "double", torch.float16: "Half", torch.bfloat16: "BFloat16"}


class CompiledCell:
    """Builds the kernels for a traced step, unless they are in the cache.

    Args:
        tensors: those that the graph was traced with.
        tf32: whether float32 GEMMs may use it.
    """

    def __init__(self, graph: StepGraph, tensors: Sequence[Tensor], tf32: bool) -> None:
        example = graph.examples[graph.gemms[0][0] if graph.gemms else graph.new_states[0]]
        self.graph, self.tf32 = graph, tf32 and example.dtype == torch.float32
        self.device = example.device
        self.dtype = example.dtype if example.is_cuda or example.itemsize > 2 else torch.float32
        made = [graph.examples[node] for node in graph.loop if isinstance(graph.examples[node], Tensor)]
        if self.dtype != torch.float64 and any(tensor.dtype == torch.float64 for tensor in made):
            raise Unsupported(f"it computes in both float64 and {example.dtype}, and the loops have one precision")
        casts = [graph.examples[node] for node in graph.loop if node.target is aten._to_copy.default]
        for made_as in (tensor.dtype for tensor in casts if tensor.is_floating_point()):
            if made_as.itemsize < example.itemsize:
                raise Unsupported(f"it rounds a value to fewer bits, as {made_as}, and the loops have one precision")
        exact = self.dtype.itemsize > 2 and not self.tf32
        with tracing():
            self.formulas = Formulas(graph, [self._needs_gradient(node, tensors) for node in graph.inputs], exact)
            self.passes = Passes(self.formulas)
        self.numbers = [struct.unpack("q", struct.pack("d", number))[0] for number in self.passes.numbers]
        self.allows_reset = all(map(graph.is_zero_for_zero_states, self.formulas.extra_operands))

        self.source = self.passes.source(_TYPES[self.dtype], on_tensor_cores=bool(graph.gemms) and not exact)
        try:
            self.id = extension.load_cell(self.source, example.device, self.dtype.itemsize)
        except extension.NoCompiler as error:
            raise Unsupported(f"its kernels cannot be built here. {error}") from error
        graph.forget_values()

    def describe(self) -> str:
        stages, graph = self.passes.stages, self.graph
        parts = [f"{('no GEMM', 'one GEMM', 'two GEMMs')[len(graph.gemms)]} with the state"]
        parts += [f"{rounds} round(s) of sums over units" for stage in stages if (rounds := len(stage.rounds))]
        widths = " and ".join(str(stage.width) for stage in stages)
        dtype = "tf32" if self.tf32 else str(self.dtype).removeprefix("torch.")
        names = {name_of(node) for node in graph.before_loop if graph.varies[node] == Varies.BY_INPUT}
        hoisted = ", ".join(sorted(names))
        step = f"a step has {' and '.join(parts)}, on {widths} units in {dtype}"
        return step + f". Before the loop, for all steps at once: {hoisted}" * bool(hoisted)

    def _needs_gradient(self, node: fx.Node, tensors: Sequence[Tensor]) -> bool:
        """A dropout mask does not, which spares the backward pass some work."""
        graph = self.graph
        sources = (tensors[graph.tensors[source]] for source in graph.ancestors([node]) if source in graph.tensors)
        wanted = graph.varies[node] == Varies.BY_INPUT or any(tensor.requires_grad for tensor in sources)
        return wanted and graph.examples[node].is_floating_point()

    def __call__(
        self, x: Tensor, states: Sequence[Tensor], tensors: Sequence[Tensor], layout: Layout, path: str = "fastest"
    ) -> tuple[Tensor, list[Tensor]]:
        """y and the final states. x and y have the layout's rows. States are in the order of the caller's streams."""
        if torch.is_autocast_enabled(device := "cuda" if x.is_cuda else "cpu"):
            with torch.autocast(device, enabled=False):  # The graph has the casts that it made.
                return self(x, states, tensors, layout, path)
        graph, cell = self.graph, self.formulas
        known = {node: tensors[index] for node, index in graph.tensors.items()}
        overrides: dict[Any, Callable[..., Any]] = {
            over_steps: functools.partial(_over_steps, layout),
            aten.mm.default: functools.partial(matmul, tf32=self.tf32),
        }
        hoisted = Evaluator(graph, known | {graph.x: x}, overrides)
        weights = [self._weight(stage, hoisted) for stage in range(len(graph.gemms))]
        constants = map(self._as_vector, map(hoisted, graph.constants), cell.constants)
        for node in graph.before_loop:  # On demand, a deep network would pass Python's recursion limit.
            hoisted(node)
        inputs = map(self._as_matrix, map(hoisted, graph.inputs), cell.inputs)
        at_start = Evaluator(graph, known | dict(zip(graph.states, states, strict=True)), {})
        initial = [
            block
            for state, blocks in zip([*states, *map(at_start, cell.extra_operands)], cell.states, strict=True)
            for block in _split(state if layout.order is None else state[layout.order], blocks.width)
        ]
        call = _Call(self, layout, PATHS.index(path), torch.is_grad_enabled())
        results = iter(_TimeLoop.apply(call, *weights, *constants, *inputs, *initial))
        y, *final = (
            _join([next(results) for _ in each.values]) for each in [self.passes.y, *cell.states[: len(states)]]
        )
        return y, final if layout.order is None else [state[layout.order.argsort()] for state in final]

    def _weight(self, stage: int, hoisted: Evaluator) -> Tensor:
        """All of a stage's GEMMs as one matrix, with a row for each accumulator and a column for each operand."""
        graph, cell = self.graph, self.formulas
        rows = []
        for node in graph.gemms[stage]:
            right: Any = node.args[1]
            own = hoisted(right.args[0]) if right.target is aten.t.default else hoisted(right).T
            parts = [
                own if operand is graph.operand_of[node] else own.new_zeros(len(own), graph.size(operand))
                for operand in graph.operands[stage]
            ]
            rows.append(_join(parts))
        weight = cast(_join(rows, 0), self.dtype)
        height, width = cell.accumulators[stage][0].width, cell.accumulators[stage - 1][0].width
        if padded(height) == height and padded(width) == width:
            return weight
        blocks = weight.unflatten(1, (-1, width)).unflatten(0, (-1, height))
        return F.pad(blocks, (0, padded(width) - width, 0, 0, 0, padded(height) - height)).flatten(2).flatten(0, 1)

    def _as_vector(self, constant: Tensor, blocks: Blocks) -> Tensor:
        if not constant.is_floating_point() or constant.device != self.device:  # A scalar may be on the CPU.
            constant = constant.to(self.device, self.dtype)
        constant = constant if constant.dim() == 1 else constant.flatten()
        return constant.expand(blocks.width) if blocks.repeated else constant

    def _as_matrix(self, value: Tensor, blocks: Blocks) -> Tensor:
        """An input with padded blocks and aligned rows."""
        value, missing = cast(value, self.dtype), padded(blocks.width) - blocks.width
        if blocks.repeated or missing or value.dim() != 2:
            value = value.reshape(value.shape[0], len(blocks.values), -1).expand(-1, -1, blocks.width)
            value = F.pad(value, (0, missing)).flatten(1)
        return _aligned(value)


class _Call(NamedTuple):
    cell: CompiledCell
    layout: Layout
    path: int
    grad_enabled: bool

    def run(self, backward: bool, *tensors: Sequence[Tensor | None]) -> None:
        cell, layout = self.cell, self.layout
        settings = [cell.graph.batch, int(layout.reverse), int(cell.tf32), self.path, int(backward)]
        wiring = cell.passes.backward if backward else cell.passes.forward
        if not is_ordinary(()):  # Functionalization fails on a None in a list that is written to.
            nothing = functools.partial(torch.empty, 0, device=cell.device)
            tensors = *tensors[:4], *([nothing() if item is None else item for item in each] for each in tensors[4:])
        _run_pass(cell.id, settings, wiring, cell.numbers, layout.lengths, layout.reset, layout.starts, *tensors)

    def divide(self, items: Sequence[Any]) -> tuple[Sequence[Any], ...]:
        """One item for each argument of `_TimeLoop`, as weights, constants, inputs and initial states."""
        graph = self.cell.graph
        constants = len(graph.gemms)
        states = (inputs := constants + len(graph.constants)) + len(graph.inputs)
        return items[:constants], items[constants:inputs], items[inputs:states], items[states:]

    def step_rows(self, published: Sequence[Tensor]) -> list[Tensor]:
        """Each GEMM's matrix without its spare rows. The first may be shifted: see `Program::entering`."""
        layout = self.layout
        shift = layout.batch if layout.reverse and layout.starts is None else 0
        return [matrix[first : first + layout.rows] for matrix, first in zip(published, (shift, 0), strict=False)]


class _TimeLoop(torch.autograd.Function):
    """Gives the blocks of y, and then those of the final states."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        cell, passes, rows, batch = call.cell, call.cell.passes, call.layout.rows, call.layout.batch
        weights, constants, inputs, initial = call.divide(tensors)
        new, width = functools.partial(empty, initial[0], cell.dtype), passes.y.width
        y = [new(rows, padded(width)) for _ in passes.y.values]
        saved = new(rows, passes.saved_columns) if call.grad_enabled and any(ctx.needs_input_grad) else None
        operands = [new(rows + batch, weight.shape[1]) for weight in weights]
        final = [state.new_empty(state.shape) for state in initial]
        call.run(False, weights, constants, inputs, initial, operands[::-1], [y[0], saved, *y[1:]], final, [])

        needed = [tensor if read else None for tensor, read in zip(inputs, passes.reads_input, strict=True)]
        ctx.save_for_backward(*weights, *constants, *needed, saved, *operands)
        ctx.call, ctx.states = call, [(state.dtype, *state.shape) for state in initial]
        ctx.set_materialize_grads(False)
        return *(block if width == padded(width) else block[:, :width].contiguous() for block in y), *final

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("a compiled Scan has no second derivative; call the cell in a loop of your own")
        refuse_tangents("Scan's backward pass", *gradients)
        call: _Call = ctx.call
        cell, passes, rows, batch = call.cell, call.cell.passes, call.layout.rows, call.layout.batch
        weights, constants, inputs, (saved, *operands) = call.divide(ctx.saved_tensors)
        wants_weights, wants_constants, wants_inputs, wants_states = call.divide(ctx.needs_input_grad[1:])
        outputs, operands = len(passes.y.values), call.step_rows(operands)
        dy = [_output_gradient(block, saved, passes.y.width) for block in gradients[:outputs]]
        published = [saved.new_empty(rows + batch, weight.shape[0]) for weight in weights]
        d_inputs = [
            saved.new_empty(rows, _columns(blocks)) if wanted and place == () else None
            for blocks, place, wanted in zip(cell.formulas.inputs, passes.input_gradients, wants_inputs, strict=True)
        ]
        d_states = [
            empty(saved, *form) if wanted else None for form, wanted in zip(ctx.states, wants_states, strict=True)
        ]
        d_constants = [
            constant.new_empty(constant.shape) if wanted and blocks.gradients else None
            for constant, blocks, wanted in zip(constants, cell.formulas.constants, wants_constants, strict=True)
        ]
        reads = [dy[0], saved, *(*operands, None, None)[:2], *dy[1:], *inputs]
        given = [weight.T for weight in weights], constants, reads, gradients[outputs:]
        call.run(True, *given, published[::-1], d_inputs, d_states, d_constants)

        d_results = call.step_rows(published)
        for index, place in enumerate(passes.input_gradients):
            if place and wants_inputs[index]:
                blocks = cell.formulas.inputs[index]
                d_inputs[index] = d_results[-1 - place[0]].narrow(1, place[1] * padded(blocks.width), _columns(blocks))
        d_weights: list[Tensor | None] = [None] * len(weights)
        for stage, weight in enumerate(weights):
            if wants_weights[stage]:
                d_weights[stage] = torch.empty_like(weight)
                gemm(d_results[stage].T, operands[stage], d_weights[stage], 1.0, 0.0, cell.tf32)
        return None, *d_weights, *d_constants, *d_inputs, *d_states


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, which is slow even where it does nothing."""
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def _over_steps(layout: Layout, value: Tensor) -> Tensor:
    """Each stream's row of `value`, at each of that stream's rows."""
    if layout.starts is None:
        return value.expand(layout.steps, *value.shape).flatten(0, 1)
    return value[layout.steps_and_streams(layout.starts)[1]]


def _columns(blocks: Blocks) -> int:
    return len(blocks.values) * padded(blocks.width)


def _split(matrix: Tensor, width: int) -> Sequence[Tensor]:
    return [matrix] if matrix.shape[1] == width else matrix.split(width, 1)


def _join(matrices: list[Tensor], dim: int = 1) -> Tensor:
    return matrices[0] if len(matrices) == 1 else torch.cat(matrices, dim)


def _output_gradient(dy: Tensor | None, saved: Tensor, width: int) -> Tensor:
    if dy is None:
        return saved.new_zeros(saved.shape[0], padded(width))
    return _aligned(dy if width == padded(width) else F.pad(dy, (0, padded(width) - width)))


def _aligned(matrix: Tensor) -> Tensor:
    """With contiguous rows that start on 16 bytes."""
    (down, across), step = matrix.stride(), 16 // matrix.itemsize
    suits = across == 1 and down > 0 and down % step == 0 and matrix.storage_offset() % step == 0
    return matrix if suits else matrix.clone(memory_format=torch.contiguous_format)
