"""Decides for each call between the compiled loops and the stepped one, and remembers the traces."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._modes import check_one_device, is_ordinary
from .._torch_private import TorchDispatchMode
from ..recurrent_traced import cudnn_uses_tf32
from . import stepped
from .errors import Unsupported, outside_checkpoint
from .graph import StepGraph
from .layout import Layout
from .loop import CompiledCell, cast
from .observe import observe
from .snapshot import Snapshot

State = Tensor | Sequence[Tensor]

_REMEMBERED_TRACES = 256


class Call:
    """A cell with its static inputs, as a function of a step's input and a flat list of states."""

    def __init__(self, cell: Callable[..., Any], state: State | None, static: tuple[Any, ...]) -> None:
        self.cell, self.static, self.form = cell, static, type(state)
        self.states = () if state is None else _flattened(state)

    def __call__(self, x: Tensor, *states: Tensor) -> Sequence[Tensor]:
        new = self.cell(x, self.as_state(states) if states else None, *self.static)
        if not states:
            self.form = type(new)
        new_states = _flattened(new)
        if states and [state.shape for state in new_states] != [state.shape for state in states]:
            given, made = ([list(state.shape) for state in side] for side in (states, new_states))
            raise RuntimeError(f"Scan: the cell was given a state of shapes {given}, and returned one of {made}")
        return new_states

    def as_state(self, states: Sequence[Tensor]) -> Any:
        if issubclass(self.form, Tensor):
            return states[0]
        return self.form(*states) if hasattr(self.form, "_fields") else self.form(states)  # type: ignore[call-arg]


class Trace(NamedTuple):
    """The compiled cell and the dtypes of the states that it returns, or else why there is none."""

    cell: CompiledCell | None
    dtypes: Sequence[torch.dtype] = ()
    refusal: str = ""

    def run(
        self, x: Tensor, states: Sequence[Tensor], tensors: Sequence[Tensor], layout: Layout, path: str = "fastest"
    ) -> tuple[Tensor, list[Tensor]]:
        assert self.cell is not None
        y, final = self.cell(stepped.with_harmless_padding(x, layout), states, tensors, layout, path)
        return cast(y, self.dtypes[0]), list(map(cast, final, self.dtypes))


class _Compiled(Exception):
    """Leaves the stepped loop after its first step, once that has shown that the cell can be compiled."""


class Tracer:
    """For one cell. `last` is the trace of the last call, and `names` is for `Snapshot`."""

    def __init__(self) -> None:
        self.last: Trace | None = None
        self._traces: dict[Any, Trace] = {}
        self.names: set[str] = set()

    def run(self, call: Call, x: Tensor, layout: Layout, path: str = "fastest") -> tuple[Tensor, Sequence[Tensor]]:
        """y and the final states. x and y have the layout's rows."""
        if layout.rows == 0 and call.states:
            return call.states[0].new_empty(0, *call.states[0].shape[1:]), call.states
        snapshot = Snapshot(call.cell, call.static, self.names)
        tensors = x, *call.states, *snapshot.tensors
        if any(tensor.is_meta for tensor in tensors):  # Torch's GEMMs take the mix, and return unwritten memory.
            check_one_device("Scan", [tensor for tensor in tensors if tensor.dim()])
        if refusal := _refusal(call, x, tensors):
            self.last = Trace(None, refusal=refusal)
            return stepped.run(call, x, call.states, layout)

        device = x.device.type
        tf32 = x.is_cuda and cudnn_uses_tf32()
        modes = tf32, torch.is_grad_enabled(), torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        shapes = [(state.shape, state.dtype) for state in call.states]
        key = snapshot.key, x.shape[1:], x.dtype, x.device, *modes, *shapes
        if (trace := self._traces.get(key)) is None:
            try:
                return _run_stepped(functools.partial(self._step_and_trace, key, call, tf32), call, x, layout)
            except _Compiled as compiled:
                (trace,) = compiled.args
        if trace.cell and layout.reset is not None and not trace.cell.allows_reset:
            trace = Trace(None, refusal="after a reset, its first GEMM may multiply something other than zeros")
        self.last = trace
        if trace.cell is None:
            return _run_stepped(call, call, x, layout)
        return trace.run(x, call.states, snapshot.tensors, layout, path)

    def _step_and_trace(self, key: Any, call: Call, tf32: bool, x: Tensor, *states: Tensor) -> Sequence[Tensor]:
        take_snapshot = functools.partial(Snapshot, call.cell, call.static, self.names)
        new_states, refusal = observe(lambda: call(x, *states), [x, *states], take_snapshot)
        try:
            if refusal:
                raise Unsupported(refusal)
            snapshot = take_snapshot()
            graph = StepGraph(call, x, states, snapshot.tensors, snapshot.first_static)
            trace = Trace(CompiledCell(graph, snapshot.tensors, tf32), [state.dtype for state in new_states])
        except Unsupported as error:
            trace = Trace(None, refusal=str(error))
        self._traces = dict([*self._traces.items(), (key, trace)][-_REMEMBERED_TRACES:])
        if trace.cell:
            raise _Compiled(trace)
        self.last = trace
        return new_states


def _run_stepped(first: stepped.Step, call: Call, x: Tensor, layout: Layout) -> tuple[Tensor, Sequence[Tensor]]:
    """`first` takes the first step. Its result may be dropped, so a checkpoint never sees that step."""
    steps: Iterator[stepped.Step] = itertools.chain([outside_checkpoint()(first)], itertools.repeat(call))
    return stepped.run(lambda *inputs: next(steps)(*inputs), x, call.states, layout)


# Kept outside the modules, so that copying or saving one takes no trace along.
_tracers: weakref.WeakKeyDictionary[Any, Tracer] = weakref.WeakKeyDictionary()
owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""Every module that scans, by its `id`, which is all of it that Dynamo can pass to a function outside the graph."""


def tracer_of(owner: Any) -> Tracer:
    return _tracers.get(owner) or _tracers.setdefault(owner, Tracer())


def _refusal(call: Call, x: Tensor, tensors: Sequence[Tensor]) -> str | None:
    """A reason for the stepped loop that needs no trace. `tensors` are all of the call's, with x and the states."""
    if not call.states:
        return "it was given no initial state"
    if any(state.dim() != 2 or not state.is_floating_point() or state.numel() == 0 for state in call.states):
        return "a state is not a floating-point matrix [batch, width]"
    if not (x.is_cuda or x.is_cpu):
        return f"there are no kernels for {x.device.type}"
    if TorchDispatchMode is object:
        return "this release of torch has no dispatch modes to watch it with"
    if any(map(torch.nn.parameter.is_lazy, tensors)):
        return "its lazy modules were not yet initialized"
    if not is_ordinary(tensors):
        return "the call has a tensor subclass, or runs under torch.func, forward-mode AD or a tracer"
    return None


def _flattened(state: Any) -> tuple[Tensor, ...]:
    states = tuple(state) if isinstance(state, (tuple, list)) else (state,)
    if not states or not all(isinstance(tensor, Tensor) for tensor in states):
        kinds = ", ".join(type(item).__name__ for item in states)
        raise TypeError(f"Scan: a state must be a tensor or a flat tuple of tensors, got ({kinds})")
    return states
