"""A scan inside `torch.compile`, where it is one call that Dynamo leaves to the autograd tracer.

Dynamo has only fake tensors, so the cell is traced and built on zeros while Dynamo waits. A cell that does not fit is
unrolled into the graph, as the user's own loop would be.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.overrides import TorchFunctionMode

from . import stepped
from .layout import Layout
from .snapshot import Snapshot
from .tracer import Call, Trace, owners, tracer_of

Form = tuple[tuple[int, ...], torch.dtype, bool]  # a tensor's shape, dtype and requires_grad

_traces: list[tuple[Trace, list[int]]] = []  # each with the places of its tensors among `_tensors_of` the call


def run(owner: Any, call: Call, x: Tensor, layout: Layout) -> tuple[Tensor, Sequence[Tensor]]:
    """As `Tracer.run`. `owner` is the module that holds the cell."""
    number = None
    if call.states and all(isinstance(item, Tensor) for item in call.static):
        frame = x[: layout.batch]
        forms = tuple(_form(tensor) for tensor in (frame, *call.states, *call.static))
        number = _trace_ahead(id(owner), forms, len(call.states), call.form, x.device, layout.reset is not None)
    if number is None:
        return stepped.run(call, x, call.states, layout)
    with _GuardNumbers():  # The result is unused, but Dynamo now guards on every Python value that the cell reads.
        call(frame, *call.states)
    y, *final = _run_compiled(number, tuple(layout), x, call.states, _tensors_of(call))
    return y, final


class _GuardNumbers(TorchFunctionMode):
    """Once a number has changed, Dynamo makes it an input of the graph, and no longer compiles again for it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for value in (*args, *(kwargs or {}).values()):
            if isinstance(value, (int, float)):
                guard_scalar(value)
        return func(*args, **(kwargs or {}))


def _form(tensor: Tensor) -> Form:
    return tuple(int(guard_scalar(size)) for size in tensor.shape), tensor.dtype, tensor.requires_grad


def _tensors_of(call: Call) -> list[Tensor]:
    own = [*call.cell.parameters(), *call.cell.buffers()] if isinstance(call.cell, torch.nn.Module) else []
    return [*own, *call.static]


@torch.compiler.assume_constant_result
def _trace_ahead(
    owner_id: int, forms: Sequence[Form], states: int, form: type, device: torch.device, resets: bool
) -> int | None:
    """The place of the compiled cell in `_traces`, if there is one and Dynamo can find all its tensors."""
    x, *rest = (torch.zeros(shape, dtype=dtype, device=device, requires_grad=grad) for shape, dtype, grad in forms)
    owner = owners[owner_id]
    call = Call(owner.cell, rest[:states], tuple(rest[states:]))
    call.form, tracer = form, tracer_of(owner)
    tracer.run(call, x, Layout(1, len(x), len(x), False))
    trace, places = tracer.last, {id(tensor): place for place, tensor in enumerate(_tensors_of(call))}
    if trace is None or trace.cell is None or (resets and not trace.cell.allows_reset):
        return None
    tensors = Snapshot(call.cell, call.static, tracer.names).tensors
    if any(id(tensors[index]) not in places for index in trace.cell.graph.tensors.values()):
        refusal = "under torch.compile, it uses a tensor that is no parameter, buffer or static"
        tracer.last = Trace(None, refusal=refusal)
        return None
    _traces.append((trace, [places.get(id(tensor), 0) for tensor in tensors]))
    return len(_traces) - 1


@torch.compiler.allow_in_graph
def _run_compiled(
    number: int, layout: tuple[Any, ...], x: Tensor, states: Sequence[Tensor], tensors: Sequence[Tensor]
) -> list[Tensor]:
    trace, places = _traces[number]
    y, final = trace.run(x, states, [tensors[place] for place in places], Layout(*layout))
    return [y, *final]
