"""Shares a cell's formulas out to the stages of both passes, and writes those as C++ (csrc/recurrent/stage.h).

The source is made only of the templates in this file and in formulas.py, and of integers. Numbers such as an epsilon
or a width are arguments of the kernels, so they need no new build.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ..recurrent_pass import padded
from .errors import Unsupported
from .formulas import PRIMITIVES, Blocks, Formula, Formulas

_LIMITS = {"accumulators": 8, "reads": 16, "writes": 16, "states": 12, "sums": 32, "constants": 32, "numbers": 16}
_LIMITS |= {"sums over units": 32, "sums over units at once": 16}
_LITERALS = {0.0: "F(0)", 1.0: "F(1)", -1.0: "F(-1)", 2.0: "F(2)", 0.5: "F(0.5)", math.inf: "F(INFINITY)"}
_UNBOUNDED = ("exp", "expm1", "pow", "div", "sinh", "cosh")  # not saved, because they can overflow fp16

Plane = tuple[int, int]
"""Which of a pass's matrices, and the first column."""

# The matrices that a forward pass writes, after which come the blocks of y that follow the first.
Y, SAVED = 0, 1
# The matrices that a backward pass reads, after which come those blocks of dy, and then the inputs.
DY, HISTORY, MIDDLE = 0, 2, 3


@dataclass
class Stage:
    width: int
    accumulators: int
    published: list[str] = field(default_factory=list)
    reads: list[Plane] = field(default_factory=list)
    writes: list[tuple[Plane, str]] = field(default_factory=list)
    names: dict[Formula, str] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)
    updates: list[str] = field(default_factory=list)  # of states and sums, which follow all other lines
    rounds: list[list[Formula]] = field(default_factory=list)
    depths: dict[Formula, int] = field(default_factory=dict)  # how many rounds of sums a value waits for
    own_sums: int = 0


class Pass:
    """The stages of one pass. `bound` has, for each stage, the C++ of the leaves that exist only there."""

    def __init__(self, stages: Sequence[Stage], state_widths: Sequence[int], numbers: list[float]) -> None:
        self.stages, self._state_widths, self._numbers = stages, state_widths, numbers
        self.state_count, self.sum_count = len(state_widths), 0
        self.bound: list[dict[Formula, str]] = [{} for _ in stages]
        self.planes: dict[Formula, Plane] = {}
        self._needs = functools.cache(self._find_needs)

    def stage_for(self, width: int, value: Formula | None) -> int:
        """The first stage of that width that can compute `value`, or for None the last."""
        fitting = [s for s, stage in enumerate(self.stages) if stage.width == width]
        return fitting[-1] if value is None or 1 in self._needs(value) else fitting[0]

    def name(self, value: Formula, s: int) -> str:
        """A C++ expression for `value` in stage `s`, whose lines then compute it."""
        stage = self.stages[s]
        if value not in stage.names:
            expression = self._expression(value, s)
            stage.names[value] = name = f"v{len(stage.names)}"
            stage.lines.append(f"const F {name} = {expression};")
        return stage.names[value]

    def read(self, plane: Plane, s: int) -> str:
        self.stages[s].reads.append(plane)
        return f"u.in[{len(self.stages[s].reads) - 1}]"

    def when_live(self, value: Formula, s: int) -> str:
        return f"u.when_live({self.name(value, s)})"

    def write(self, value: Formula, width: int, plane: Plane) -> None:
        s = self.stage_for(width, value)
        self.stages[s].writes.append((plane, self.when_live(value, s)))

    def add_up(self, value: Formula, width: int) -> None:
        s = self.stage_for(width, value)
        self.stages[s].updates.append(f"u.sum[{self.sum_count}] += {self.when_live(value, s)};")
        self.stages[s].own_sums |= 1 << self.sum_count
        self.sum_count += 1

    def wiring(self) -> list[int]:
        """For csrc/recurrent/generated.cpp: the number of stages, and each one's width, reads and writes."""
        numbers = [len(self.stages)]
        for stage in self.stages:
            planes = [*stage.reads, *(plane for plane, _ in stage.writes)]
            numbers += [stage.width, *(number for plane in planes for number in plane)]
        return numbers

    def source(self, name: str, constants: int, traits: Sequence[str]) -> str:
        """`traits` has the flags of each stage that are true."""
        structs = [self._struct(f"{name}{s}", s, constants, traits[s]) for s in range(len(self.stages))]
        return "".join(structs) + f"using {name} = Stages<{', '.join(f'{name}{s}' for s in range(len(structs)))}>;\n"

    def _find_needs(self, value: Formula) -> frozenset[int]:
        """The stages whose leaves a value is made from."""
        if value in self.planes:
            return frozenset()
        own = {s for s, leaves in enumerate(self.bound) if value in leaves}
        return frozenset(own.union(*map(self._needs, value.operands)))

    def _expression(self, value: Formula, s: int) -> str:
        stage, first = self.stages[s], self.stages[0]
        stage.depths[value] = 0
        if value in self.planes:
            return self.read(self.planes[value], s)
        if value in self.bound[s]:
            return self.bound[s][value]
        if s == 1 and self._needs(value) == {0} and (value in first.names or value in self.bound[0]):
            spare = f"u.state[{self.state_count}]"  # hands the value over to the second stage
            self.state_count += 1
            first.updates.append(f"{spare} = {self.name(value, 0)};")
            return spare
        if value.op == "number":
            return _LITERALS.get(value.args[0]) or f"options.number[{_place_in(self._numbers, value.args[0])}]"
        if value.op in ("state", "constant"):
            return f"u.{'state' if value.op == 'state' else 'fixed.row'}[{value.args[0]}]"
        operands = [self.name(operand, s) for operand in value.operands]
        stage.depths[value] = depth = max(stage.depths[operand] for operand in value.operands)
        if value.op != "total":
            return PRIMITIVES[value.op].format(*operands)
        stage.rounds += [[]] * (depth == len(stage.rounds))
        stage.depths[value] += 1
        place = f"{depth} * kTerms + {_place_in(stage.rounds[depth], value)}"
        stage.lines.append(f"u.term[{place}] = u.when_live({operands[0]});")
        return f"u.total[{place}]"

    def _struct(self, name: str, s: int, constants: int, flags: str) -> str:
        stage = self.stages[s]
        outputs = [*stage.published, *(expression for _, expression in stage.writes)]
        rounds, terms = len(stage.rounds), max(map(len, stage.rounds), default=0)
        counts = stage.accumulators, len(stage.reads), len(outputs), self.state_count, self.sum_count, constants
        for (what, limit), count in zip(
            _LIMITS.items(), (*counts, len(self._numbers), rounds * terms, terms), strict=True
        ):
            if count > limit:
                raise Unsupported(
                    f"a stage of {stage.width} units needs {count} {what}, and the loops have room for {limit}"
                )
        own_states = sum(1 << k for k, width in enumerate(self._state_widths) if self.stage_for(width, None) == s)
        body = [f"u.term[{k}] = 0;" for k in range(rounds * terms)] + stage.lines + stage.updates
        body += [f"u.out[{k}] = {expression};" for k, expression in enumerate(outputs)]
        sizes = stage.accumulators, len(stage.reads), len(outputs), len(stage.published), self.sum_count
        return "\n".join(
            [
                f"struct {name} : Stage<{', '.join(map(str, sizes))}> {{",
                f"  static constexpr int kStates = {self.state_count}, kConstants = {constants};",
                f"  static constexpr int kRounds = {rounds}, kTerms = {terms};",
                f"  static constexpr uint32_t kOwnStates = {own_states:#b}, kOwnSums = {stage.own_sums:#b};",
                *(f"  static constexpr bool {flag} = true;" for flag in flags.split()),
                "",
                "  template <class O, class F>",
                "  static NERV_HD void run(const O& options, Unit<F>& u) {",
                *(f"    {line}" for line in body),
                "  }",
                "};\n\n",
            ]
        )


class Passes:
    """Both passes of a cell.

    Attributes:
        numbers: what the kernels' `options.number` must hold.
        forward, backward: each pass's wiring. After the stages come each constant's number of blocks, the states that
            the first GEMM multiplies and, in the backward pass, where the constants' gradients are.
        saved_columns: of the matrix that the forward pass fills for the backward one.
        input_gradients: for each input, None if it has none. Or else the stage and the first block if a backward stage
            publishes it anyway, and () if the pass writes it into a matrix of its own.
        reads_input: for each input, whether the backward pass does.
    """

    def __init__(self, cell: Formulas) -> None:
        self._cell = cell
        self.numbers: list[float] = []
        self.y = cell.new_states[0]
        self._state_widths = [width for _, width in _each_block(cell.states)]
        self._stage_widths = [stage[0].width for stage in cell.accumulators] or [self.y.width]
        self._input_planes = {
            value: (index, block * padded(blocks.width))
            for index, blocks in enumerate(cell.inputs)
            for block, value in enumerate(blocks.values)
        }
        forward = self._forward()
        backward, sums = self._backward(forward)
        self.stages = forward.stages
        shared = [*(len(blocks.values) for blocks in cell.constants), len(cell.operand_states), *cell.operand_states]
        self.forward, self.backward = forward.wiring() + shared, backward.wiring() + shared + sums

        constants, gates = len(_each_block(cell.constants)), len(backward.stages[-1].published)
        emits = ["", "kEmits"][-len(forward.stages) :]
        wide = gates > 2 and backward.stages[0].accumulators == 1
        receives = ["kReceives" + " kWide" * wide + " kOddK" * (wide and gates % 2), ""]
        self._structs = forward.source("Forward", constants, emits) + backward.source("Backward", constants, receives)

    def source(self, element: str, on_tensor_cores: bool) -> str:
        """The whole file for the compiler. `element` is a C++ type."""
        export = f"NERV_CELL({element}, {str(on_tensor_cores).lower()}, Forward, Backward)"
        parts = ['#include "recurrent/generated.h"', "namespace nerv::recurrent {", self._structs, export, "}\n"]
        return "\n\n".join(parts)

    def _forward(self) -> Pass:
        cell = self._cell
        counts = [len(_each_block(stage)) for stage in cell.accumulators] or [0]
        own = Pass(list(map(Stage, self._stage_widths, counts)), self._state_widths, self.numbers)
        own.planes = self._input_planes
        for bound, stage in zip(own.bound, cell.accumulators, strict=False):
            bound |= {value: f"u.accumulator[{g}]" for g, (value, _) in enumerate(_each_block(stage))}
        own.stages[0].published = [own.when_live(value, 0) for value, _ in _each_block(cell.middle)]
        for k, (value, width) in enumerate(_each_block(cell.new_states)):
            s = own.stage_for(width, None)
            own.stages[s].updates.append(f"u.advance(u.state[{k}], {own.name(value, s)});")
        own.stages[-1].published += [f"u.state[{k}]" for k in cell.operand_states]
        for block, value in enumerate(self.y.values):
            own.write(value, self.y.width, (SAVED + block if block else Y, 0))
        return own

    def _backward(self, forward: Pass) -> tuple[Pass, list[int]]:
        """Also has `forward` save what it needs. The list has the first sum and the count for each constant."""
        cell, outputs = self._cell, len(self.y.values)
        counts = [len(cell.operand_states), len(_each_block(cell.middle))][: len(forward.stages)]
        own = Pass(list(map(Stage, self._stage_widths[::-1], counts)), self._state_widths, self.numbers)
        for k, (value, width) in enumerate(_each_gradient(cell.new_states, cell.zero)):
            s = own.stage_for(width, cell.zero)
            if k in cell.operand_states:
                own.stages[s].lines.append(f"u.state[{k}] += u.accumulator[{cell.operand_states.index(k)}];")
            from_above = f" + {own.read((MIDDLE + k if k else DY, 0), s)}" if k < outputs else ""
            own.bound[s][value] = f"u.take(u.state[{k}]){from_above}"
        own.bound[-1] |= {
            value: f"u.accumulator[{g}]" for g, (value, _) in enumerate(_each_gradient(cell.middle, cell.zero))
        }

        published = [[value for value, _ in _each_gradient(stage, cell.zero)] for stage in cell.accumulators[::-1]]
        sources = [
            *(blocks for stage in cell.accumulators for blocks in stage),
            *cell.states,
            *cell.inputs,
            *cell.constants,
        ]
        self._save(_each_gradient(sources, cell.zero), forward, own)
        for s, bound in enumerate(own.bound):  # `take` clears a state, so it must run whether or not its value is used
            for value in bound:
                own.name(value, s)
        for s, values in enumerate(published):
            own.stages[s].published = [own.when_live(value, s) for value in values]
        for k, (value, width) in enumerate(_each_gradient(cell.states, cell.zero)):
            if value is not cell.zero:
                s = own.stage_for(width, value)
                own.stages[s].updates.append(f"u.state[{k}] += {own.when_live(value, s)};")

        self.input_gradients: list[tuple[int, ...] | None] = []
        for index, blocks in enumerate(cell.inputs):
            place = blocks.gradients and _find_run(blocks.gradients, published)
            self.input_gradients.append(place)  # type: ignore[arg-type]
            for block, value in enumerate(blocks.gradients or () if place == () else ()):
                own.write(value, blocks.width, (index, block * padded(blocks.width)))
        firsts: dict[tuple[Formula, ...], int] = {}
        for blocks in cell.constants:
            if (gradients := tuple(blocks.gradients or ())) not in firsts:
                firsts[gradients] = own.sum_count
                for value in gradients:
                    own.add_up(value, blocks.width)
        matrices = {matrix for stage in own.stages for matrix, _ in stage.reads}
        self.reads_input = [MIDDLE + outputs + index in matrices for index in range(len(cell.inputs))]
        return own, [n for each in cell.constants for n in (firsts[tuple(each.gradients or ())], len(each.values))]

    def _save(self, gradients: Sequence[tuple[Formula, int]], forward: Pass, backward: Pass) -> None:
        """Chooses the forward values that the backward pass reads. It computes the others again from those."""
        cell, first_input = self._cell, MIDDLE + len(self.y.values)
        states = _each_block(cell.states)
        kept = {value: (first_input + index, column) for value, (index, column) in self._input_planes.items()}
        kept |= {states[k][0]: (HISTORY, j * padded(states[k][1])) for j, k in enumerate(cell.operand_states)}
        kept |= {value: (MIDDLE, j * padded(width)) for j, (value, width) in enumerate(_each_block(cell.middle))}
        computed = {value for stage in forward.stages for value in stage.names}
        self.saved_columns = 0
        for width in dict.fromkeys(self._stage_widths):
            for value in _cheapest_cut([value for value, of in gradients if of == width], kept, computed):
                if value not in kept:
                    forward.write(value, width, (SAVED, self.saved_columns))
                backward.planes[value] = kept.get(value, (SAVED, self.saved_columns))
                self.saved_columns += padded(width) * (value not in kept)


def _cheapest_cut(gradients: Iterable[Formula], kept: dict[Formula, Plane], computed: set[Formula]) -> list[Formula]:
    """The forward values from which `gradients` follow with the least memory traffic, and then the least arithmetic."""
    import networkx  # It takes a while to import.

    flow = networkx.DiGraph()
    flow.add_nodes_from(("forward", "backward"))

    @functools.cache
    def is_forward(value: Formula) -> bool:
        """Adds the value to the network, as an edge whose capacity is the cost of passing it on."""
        sides = list(map(is_forward, value.operands))
        if value.op.startswith("d_") or not all(sides):
            flow.add_edges_from(
                ((term, "out"), "backward") for term, side in zip(value.operands, sides, strict=True) if side
            )
            return False
        can_save = value in computed and value.op not in _UNBOUNDED
        flow.add_edge((value, "in"), (value, "out"), capacity=1 if value in kept else 2 if can_save else 1000)
        flow.add_edges_from(((term, "out"), (value, "in")) for term in value.operands)
        if value.op in ("state", "input", "accumulator0", "accumulator1") or (
            value.op == "total" and value in computed
        ):
            flow.add_edge("forward", (value, "in"))
        return True

    flow.add_edges_from([((value, "out"), "backward") for value in gradients if is_forward(value)])
    _, (before, after) = networkx.minimum_cut(flow, "forward", "backward")  # the one nearest to "backward"
    cut = [node[0] for node in before if node[1] == "in" and (node[0], "out") in after]
    return sorted(cut, key=lambda value: value.index)


def _each_block(tensors: Iterable[Blocks]) -> list[tuple[Formula, int]]:
    return [(value, blocks.width) for blocks in tensors for value in blocks.values]


def _each_gradient(tensors: Iterable[Blocks], zero: Formula) -> list[tuple[Formula, int]]:
    return [(value, blocks.width) for blocks in tensors for value in blocks.gradients or [zero] * len(blocks.values)]


def _find_run(run: list[Formula], lists: Sequence[list[Formula]]) -> tuple[int, ...]:
    """Which list has `run` in it, and from where. Empty if none."""
    places = ((s, first) for s, values in enumerate(lists) for first in range(len(values)))
    return next(((s, first) for s, first in places if lists[s][first : first + len(run)] == run), ())


def _place_in(items: list, item: object) -> int:
    items += [item] * (item not in items)
    return items.index(item)
