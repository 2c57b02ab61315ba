"""Ops on ragged batches.

A ragged batch is `x [T, D]` with int64 `offsets [B + 1]` on the same device, rising from 0 to T. Sequence `b` is rows
`offsets[b]` to `offsets[b + 1]`, and may be empty.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ._library import bare, kernel
from ._op import Needs, Op, like, sum_dtype

POOL_MODES = {name: code for code, name in enumerate(["sum", "mean", "sqrt", "max", "first", "last"])}


def _per_sequence(x: Tensor, offsets: Tensor, *_: object) -> Tensor:
    return x.new_empty(offsets.shape[0] - 1, x.shape[1])


def pool_code(mode: str) -> int:
    """The number by which the kernels know a pooling mode."""
    if mode not in POOL_MODES:
        raise ValueError(f"sequence_pool: there is no mode {mode!r}; choose from {', '.join(POOL_MODES)}")
    return POOL_MODES[mode]


_write_pool = kernel("sequence_pool", "Tensor x, Tensor offsets, int pooling, Tensor(a!) out, Tensor(b!)? argmax")
_write_spread = kernel("sequence_pool_grad", "Tensor err, Tensor offsets, int pooling, Tensor? argmax, Tensor(a!) out")
_pool = Op(
    "sequence_pool",
    "Tensor x, Tensor offsets, str mode",
    _per_sequence,
    write=lambda x, offsets, mode, out: _write_pool(x, offsets, pool_code(mode), out, None),
)
_max = Op(
    "sequence_max",
    "Tensor x, Tensor offsets",
    lambda x, offsets: (out := _per_sequence(x, offsets), torch.empty_like(out, dtype=torch.int32)),
    outputs=("out", "argmax"),
    write=kernel("sequence_max", "Tensor x, Tensor offsets, Tensor(a!) out, Tensor(b!)? argmax"),
)
_spread = Op(
    "sequence_pool_grad",
    "Tensor err, Tensor offsets, str mode, Tensor? argmax, SymInt rows",
    lambda err, offsets, mode, argmax, rows: err.new_empty(rows, err.shape[1]),
    write=lambda err, offsets, mode, argmax, rows, out: _write_spread(err, offsets, pool_code(mode), argmax, out),
)


def sequence_pool(x: Tensor, offsets: Tensor, mode: str, *, out: Tensor | None = None) -> Tensor:
    """One row for each sequence, as `[B, D]`. An empty sequence gives zeros.

    Args:
        x, offsets: a ragged batch, `[T, D]` and int64 `[B + 1]`.
        mode: "sum", "mean", "sqrt" (the sum over the square root of the length), "max", "first" or "last".
        out: receives the result, with no autograd.
    """
    if mode == "max" and out is None and x.requires_grad:
        return _max(x, offsets)[0]  # It keeps the positions for the backward pass, and not x.
    return _pool(x, offsets, mode, out=out)


def sequence_max(x: Tensor, offsets: Tensor, *, out: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
    """Each sequence's maxima `[B, D]`, and the int32 row `[B, D]` of `x` where each first occurs, or -1 if it is empty.

    Args:
        x, offsets: a ragged batch, `[T, D]` and int64 `[B + 1]`.
        out: receives the two results, with no autograd.
    """
    return _max(x, offsets, out=out)


@_pool.gradient(lambda x, offsets, mode, out: (x if mode == "max" else None, offsets, mode, x.shape[0]))
def _(needs: Needs, err: Tensor, x: Tensor | None, offsets: Tensor, mode: str, rows: int) -> tuple[Tensor]:
    return (_spread(err, offsets, mode, None if x is None else _max(x.detach(), offsets)[1], rows),)


@_max.gradient(lambda x, offsets, out, argmax: (offsets, argmax, x.shape[0]))
def _(needs: Needs, err: Tensor, offsets: Tensor, argmax: Tensor, rows: int) -> tuple[Tensor]:
    return (_spread(err, offsets, "max", argmax, rows),)


@_spread.gradient(lambda err, offsets, mode, argmax, rows, out: (offsets, mode, argmax))
def _(needs: Needs, err: Tensor, offsets: Tensor, mode: str, argmax: Tensor | None) -> tuple[Tensor]:
    if argmax is None:
        return (_pool(err, offsets, mode),)
    return (torch.nn.functional.pad(err, (0, 0, 1, 0)).gather(0, argmax.long() + 1),)


_softmax = Op("sequence_softmax", "Tensor x, Tensor offsets", like)
_softmax_grad = Op("sequence_softmax_grad", "Tensor err, Tensor y, Tensor offsets", like)


def sequence_softmax(x: Tensor, offsets: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The softmax over the frames of each sequence, for each column. The result is like `x`.

    Args:
        x, offsets: a ragged batch, `[T, D]` and int64 `[B + 1]`. `x` may also be `[T]`, one score a frame.
        out: receives the result, with no autograd.
    """
    if x.dim() == 1:
        return _softmax(x.unsqueeze(1), offsets, out=None if out is None else out.unsqueeze(-1)).squeeze(1)
    return _softmax(x, offsets, out=out)


@_softmax.gradient(lambda x, offsets, y: (y, offsets))
def _(needs: Needs, err: Tensor, y: Tensor, offsets: Tensor) -> tuple[Tensor]:
    return (_softmax_grad(err, y, offsets),)


def _write_dots(a: Tensor, b: Tensor, offsets: Tensor, out: Tensor) -> None:
    by_frame = out.new_empty(a.shape[0], 1)
    bare.rowdot(a, b, by_frame)
    _write_pool(by_frame, offsets, POOL_MODES["sum"], out, None)


_scale = Op("sequence_scale", "Tensor x, Tensor offsets, Tensor scale", like)
_dot = Op(
    "sequence_dot",
    "Tensor a, Tensor b, Tensor offsets",
    lambda a, b, offsets: a.new_empty(offsets.shape[0] - 1, 1, dtype=sum_dtype(a)),
    write=_write_dots,
)


def sequence_scale(x: Tensor, offsets: Tensor, scale: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Every frame of sequence `b` times `scale[b]`, as `[T, D]`.

    Args:
        x, offsets: a ragged batch, `[T, D]` and int64 `[B + 1]`.
        scale: `[B]`.
        out: receives the result, with no autograd.
    """
    return _scale(x, offsets, scale, out=out)


@_scale.gradient(lambda x, offsets, scale, out: (x if scale.requires_grad else None, offsets, scale))
def _(needs: Needs, err: Tensor, x: Tensor | None, offsets: Tensor, scale: Tensor) -> tuple[Tensor | None, ...]:
    by_scale = _dot(err, x, offsets).view(scale.shape) if needs[2] else None
    return _scale(err, offsets, scale) if needs[0] else None, None, by_scale


@_dot.gradient(lambda a, b, offsets, out: (a, b, offsets))
def _(needs: Needs, err: Tensor, a: Tensor, b: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    return _scale(b, offsets, err), _scale(a, offsets, err)


def context_padding_rows(start: int, length: int) -> int:
    """The rows of the padding table that `context_project` takes with this `start` and `length`."""
    return max(0, -start) + max(0, start + length - 1)


def _write_table_grad(err: Tensor, offsets: Tensor, start: int, length: int, out: Tensor) -> None:
    by_sequence = out.new_empty(offsets.shape[0] - 1, out.numel())
    _write_table_grads(err, offsets, start, length, by_sequence)
    bare.colsum(by_sequence, out.view(1, out.numel()))


_CONTEXT = "Tensor offsets, int start, int length"
_write_table_grads = kernel("context_padding_grads", f"Tensor err, {_CONTEXT}, Tensor(a!) out")
_project = Op(
    "context_project",
    f"Tensor x, {_CONTEXT}, Tensor? padding=None",
    lambda x, offsets, start, length, padding: x.new_empty(x.shape[0], length * x.shape[1]),
)
_project_grad = Op(
    "context_project_grad",
    f"Tensor err, {_CONTEXT}",
    lambda err, offsets, start, length: err.new_empty(err.shape[0], err.shape[1] // length),
)
context_padding_grad = Op(
    "context_padding_grad",
    f"Tensor err, {_CONTEXT}",
    lambda err, offsets, start, length: err.new_empty(
        context_padding_rows(start, length), err.shape[1] // length, dtype=sum_dtype(err)
    ),
    write=_write_table_grad,
)
"""The gradient of the padding table, in float32 or float64."""


def context_project(
    x: Tensor, offsets: Tensor, start: int, length: int, padding: Tensor | None = None, *, out: Tensor | None = None
) -> Tensor:
    """Each frame with its neighbours, as `[T, length * D]`: block `j` of frame `t` is frame `t + start + j`.

    Args:
        x, offsets: a ragged batch, `[T, D]` and int64 `[B + 1]`.
        padding: `[context_padding_rows(start, length), D]`, the frames that stand before a sequence, and then those
            after it. Without it they are zeros.
        out: receives the result, with no autograd.
    """
    if padding is not None and padding.dtype != x.dtype and torch.is_autocast_enabled(x.device.type):
        padding = padding.to(x.dtype)
    return _project(x, offsets, start, length, padding, out=out)


@_project.gradient(lambda x, offsets, start, length, padding, out: (offsets, start, length))
def _(needs: Needs, err: Tensor, *context: Tensor | int) -> tuple[Tensor | None, ...]:
    by_table = context_padding_grad(err, *context) if needs[4] else None
    return _project_grad(err, *context) if needs[0] else None, None, None, None, by_table


@_project_grad.gradient(lambda err, offsets, start, length, out: (offsets, start, length))
def _(needs: Needs, err: Tensor, *context: Tensor | int) -> tuple[Tensor]:
    return (_project(err, *context, None),)


@context_padding_grad.gradient(lambda err, offsets, start, length, out: (err.shape[0], offsets, start, length))
def _(needs: Needs, err: Tensor, rows: int, *context: Tensor | int) -> tuple[Tensor]:
    return (_project(err.new_zeros(()).expand(rows, err.shape[1]), *context, err),)
