"""Writing ONNX nodes, and keeping time in a graph that may be given an utterance piece by piece.

Every value is `[batch, rows, width]`. A graph that streams counts the input rows that it has seen, and each value's
rows for this piece follow from that count. So all its state has fixed shapes, and starts as zeros.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from ...io.source import Array

OPSET = 18
FLOAT, DOUBLE, INT64 = TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.INT64
END = 2**62  # for a slice that runs to the end


class Clock(NamedTuple):
    """After `n` input rows, a value has `ceil((n - lag) / stride)` rows; in the end, `ceil((n + extra) / stride)`."""

    lag: int = 0
    stride: int = 1
    extra: int = 0


class Signal(NamedTuple):
    """A value in the graph. With no clock it has one row for the whole utterance."""

    name: str
    width: int
    clock: Clock | None = Clock()


class Builder:
    """`builder.Relu(x)` adds that node, and returns its output's name.

    An input is a name, a `Signal` or a constant. Whole numbers become int64, and others float32.
    """

    def __init__(self, streams: bool) -> None:
        self.streams = streams
        self.nodes: list[Any] = []
        self.initializers: list[Any] = []
        self.inputs: list[Any] = []
        self.state_inputs: list[Any] = []
        self.state_outputs: list[Any] = []
        self.scope = "input"  # new names start with it
        self.network_clock = Clock()  # of the layers' inputs
        self._names = 0
        self._spans: dict[Clock, tuple[str, str]] = {}

    def __getattr__(self, kind: str) -> Callable[..., Any]:
        if not kind[0].isupper():
            raise AttributeError(kind)
        return functools.partial(self._node, kind)

    def _node(self, kind: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        names = [self.new_name(kind) for _ in range(outputs)]
        self.nodes.append(helper.make_node(kind, list(map(self._name_of, inputs)), names, **attributes))
        return names[0] if outputs == 1 else names

    def new_name(self, kind: str) -> str:
        self._names += 1
        return f"{self.scope}/{kind}_{self._names}"

    def _name_of(self, value: Any) -> str:
        if isinstance(value, Signal | str):
            return value if isinstance(value, str) else value.name
        array = np.asarray(value)
        array = array.astype(np.int64 if array.dtype.kind in "iu" else np.float32)
        self.initializers.append(numpy_helper.from_array(array, self.new_name("constant")))
        return self.initializers[-1].name

    def input(self, name: str, kind: int, shape: Sequence[int | str]) -> str:
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def output(self, name: str, value: Any, kind: int, shape: Sequence[int | str]) -> Any:
        """Gives `value` that name, and returns its declaration."""
        self.nodes.append(helper.make_node("Identity", [self._name_of(value)], [name]))
        return helper.make_tensor_value_info(name, kind, shape)

    def start(self, first_input: str) -> None:
        """Begins the count of rows, which is the second dimension of this input."""
        self.batch = self.Shape(first_input, start=0, end=1)
        self._before, self._total = [0], self.Shape(first_input, start=1, end=2)
        if self.streams:
            self.more = self.Cast(self.input("more", INT64, [1]), to=TensorProto.BOOL)
            self.state_inputs.append(helper.make_tensor_value_info("position", INT64, [1]))
            self._before, self._total = "position", self.Add("position", self._total)  # type: ignore[assignment]
            self.state_outputs.append(self.output("next_position", self._total, INT64, [1]))

    def state(self, name: str, *shape: int) -> tuple[str, Callable[[Any], None]]:
        """What the last piece left, `[batch, *shape]`, and a function that takes what this one leaves."""
        if not self.streams:
            return self.ConstantOfShape(self.Concat(self.batch, shape, axis=0)), lambda value: None
        name = f"{self.scope}.{name}"
        if any(name == state.name for state in self.state_inputs):
            name += f".{len(self.state_inputs)}"
        self.state_inputs.append(helper.make_tensor_value_info(name, FLOAT, ["batch", *shape]))
        place = len(self.state_outputs)
        self.state_outputs.append(None)

        def keep(value: Any) -> None:
            self.state_outputs[place] = self.output(f"next_{name}", value, FLOAT, ["batch", *shape])

        return name, keep

    def span(self, clock: Clock) -> tuple[str, str]:
        """The first row that this piece gives a value of that clock, and the row after its last. Each is `[1]`."""

        def rows(frames: Any) -> str:
            return self.Div(self.Add(self.Max(frames, [0]), [clock.stride - 1]), [clock.stride])

        if clock not in self._spans:
            end = self.Add(self._total, [clock.extra])
            if self.streams:
                end = self.Where(self.more, self.Sub(self._total, [clock.lag]), end)
            self._spans[clock] = rows(self.Sub(self._before, [clock.lag])), rows(end)
        return self._spans[clock]

    def rows(self, clock: Clock) -> str:
        """The numbers of those rows, as a column."""
        begin, end = self.span(clock)
        return self.Unsqueeze(self.Range(self.Squeeze(begin), self.Squeeze(end), 1), [1])

    def window(
        self,
        x: Signal,
        offsets: Sequence[int],
        stride: int = 1,
        beyond: Literal["zeros", "edge"] | Array = "zeros",
        clock: Clock | None = None,
    ) -> Signal:
        """Row `t` has the rows `t * stride + offset` of `x` side by side.

        Args:
            beyond: what stands for rows outside the utterance: zeros, the nearest row, or a table of the rows before
                it and then those after it.
            clock: of the result, if it is to lag more than it must, or to have extra rows.
        """
        if x.clock is None:
            raise ValueError("it reads a window of frames, but its input has one row for each utterance")
        lag, step, extra = x.clock
        before, after = max(-min(offsets), 0), max(max(offsets), 0)
        clock = clock or Clock(lag + after * step, step * stride, extra)
        (begin, end), rows = self.span(x.clock), x.name
        if held := self.streams * (before - (lag - clock.lag) // step + (clock.extra > extra)):
            history, keep = self.state("past", held, x.width)
            rows, begin = self.Concat(history, x, axis=1), self.Sub(begin, [held])
            keep(self.Slice(rows, [-held], [END], [1]))
        wanted = self.Add(self.Mul(self.rows(clock), stride), list(offsets))
        if isinstance(beyond, str) and beyond == "edge":
            places = self.Sub(self.Min(self.Max(wanted, 0), self.Sub(end, 1)), begin)
        else:
            table = np.zeros((1, x.width)) if isinstance(beyond, str) else beyond
            early = self.Less(wanted, 0)
            entry = self.Min(self.Add(self.Where(early, wanted, self.Sub(wanted, end)), before), len(table) - 1)
            inside = self.Add(self.Sub(wanted, begin), len(table))
            places = self.Where(self.Or(early, self.GreaterOrEqual(wanted, end)), self.Max(entry, 0), inside)
            rows = self.Concat(self.Expand(table[None], self.Concat(self.batch, [1, 1], axis=0)), rows, axis=1)
        width = x.width * len(offsets)
        return Signal(self.Reshape(self.Gather(rows, places, axis=1), [0, 0, width]), width, clock)

    def repeat(self, x: Signal, clock: Clock) -> Signal:
        """An utterance's one row, for each row of that clock."""
        begin, end = self.span(clock)
        return Signal(self.Expand(x, self.Concat([1], self.Sub(end, begin), [1], axis=0)), x.width, clock)

    def join(self, signals: Sequence[Signal]) -> list[Signal]:
        """The same values, with the same rows in each piece: those that are ahead wait for the others."""
        clocks = [x.clock for x in signals if x.clock]
        if not clocks:
            return list(signals)
        clock = max(clocks)
        signals = [x if x.clock else self.repeat(x, clock) for x in signals]
        return [self.window(x, [0], clock=clock) if self.streams and x.clock != clock else x for x in signals]

    def recur(
        self, inputs: Sequence[Any], states: Sequence[str], run: Callable[..., Any]
    ) -> tuple[list[str], list[str]]:
        """Runs a recurrence that works time first, and that needs at least one step, which a piece may not have.

        `run(inputs, states)` returns its outputs and its last states. So does this, with the batch first.
        """
        steps = self.Shape(inputs[0], start=1, end=2)
        is_empty = self.Equal(steps, 0)
        pads = self.Concat([0, 0, 0], self.Cast(is_empty, to=INT64), [0, 0], axis=0)
        outputs, last = run([self.Pad(self.Transpose(x, perm=[1, 0, 2]), pads) for x in inputs], states)
        outputs = [self.Transpose(self.Slice(y, [0], steps, [0]), perm=[1, 0, 2]) for y in outputs]
        return outputs, [self.Where(is_empty, old, new) for old, new in zip(states, last, strict=True)]

    def scan(
        self, inputs: Sequence[str], states: Sequence[str], step: Callable[..., Any]
    ) -> tuple[list[str], list[str]]:
        """A `run` for `recur`, from a `step` of the same form that takes and gives one row, `[batch, width]`."""
        names = [self.new_name("step") for _ in (*states, *inputs)]
        outer, self.nodes = self.nodes, []
        outputs, last = step(names[len(states) :], names[: len(states)])
        results = [self.Identity(value) for value in (*last, *outputs)]
        takes, gives = (
            [helper.make_tensor_value_info(name, FLOAT, None) for name in side] for side in (names, results)
        )
        body, self.nodes = helper.make_graph(self.nodes, self.new_name("body"), takes, gives), outer
        found = self.Scan(*states, *inputs, outputs=len(results), body=body, num_scan_inputs=len(inputs))
        return found[len(states) :], found[: len(states)]
