"""Reductions along the rows or down the columns of a matrix."""

from __future__ import annotations

import torch
from torch import Tensor

from ._library import kernel
from ._op import Needs, Op, beside
from .index import one_hot_rows


def _column(x: Tensor, *_: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], 1)


def _row(x: Tensor, *_: Tensor) -> Tensor:
    return x.new_empty(1, x.shape[1])


def _counts(a: Tensor, b: Tensor) -> Tensor:
    dtype = torch.promote_types(a.dtype, torch.float32) if a.is_floating_point() else torch.int64
    return a.new_empty(1, a.shape[1], dtype=dtype)


def _maxima(x: Tensor) -> tuple[Tensor, Tensor]:
    return _column(x), x.new_empty(x.shape[0], 1, dtype=torch.int64)


_rowsum = Op("rowsum", "Tensor x", _column)
_colsum = Op("colsum", "Tensor x", _row)
_rowdot = Op("rowdot", "Tensor a, Tensor b", _column)
_coldot = Op("coldot", "Tensor a, Tensor b", _row)
_rowmax = Op("rowmax", "Tensor x", _column)
_rowmax_idx = Op("rowmax_idx", "Tensor x", _maxima, outputs=("values", "positions"))
_colsame = Op("colsame", "Tensor a, Tensor b", _counts, differentiable=False)
kernel("tally", "Tensor loss, Tensor? argmax, Tensor? labels, Tensor? mask, Tensor(a!) totals, Tensor(b!) step_loss")


def rowsum(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The sum of each row of `x [R, C]`, as `[R, 1]`. A given `out` receives it, with no autograd."""
    return _rowsum(x, out=out)


def colsum(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The sum of each column of `x [R, C]`, as `[1, C]`. A given `out` receives it, with no autograd."""
    return _colsum(x, out=out)


def rowdot(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`rowsum(a * b)` of matrices `[R, C]`, in one pass, as `[R, 1]`. A given `out` receives it, with no autograd."""
    return _rowdot(beside(b, a), beside(a, b), out=out)


def coldot(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`colsum(a * b)` of matrices `[R, C]`, in one pass, as `[1, C]`. A given `out` receives it, with no autograd."""
    return _coldot(beside(b, a), beside(a, b), out=out)


def rowmax(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The maximum of each row, as `[R, 1]`.

    Args:
        x: `[R, C]`. The gradient goes to a row's first maximum.
        out: receives the result, with no autograd.
    """
    if out is None and x.requires_grad:
        return _rowmax_idx(x)[0]  # keeps the positions for the backward pass, in place of x
    return _rowmax(x, out=out)


def rowmax_idx(x: Tensor, *, out: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
    """The maximum of each row and the first column that holds it (int64), both `[R, 1]`.

    Args:
        x: `[R, C]`. NaN is the largest value.
        out: receives the two results, with no autograd.
    """
    return _rowmax_idx(x, out=out)


def colsame(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
    """For each column, the number of rows in which `a` equals `b`, as `[1, C]` in a dtype of 32 bits or more.

    Args:
        a, b: `[R, C]`.
        out: receives the result.
    """
    return _colsame(a, b, out=out)


def _sum_backward(needs: Needs, err: Tensor, shape: torch.Size) -> tuple[Tensor]:
    return (err.expand(shape),)


def _dot_backward(needs: Needs, err: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor | None, ...]:
    return err * b if needs[0] else None, err * a if needs[1] else None


_rowsum.gradient(lambda x, out: (x.shape,))(_sum_backward)
_colsum.gradient(lambda x, out: (x.shape,))(_sum_backward)
_rowdot.gradient(lambda a, b, out: (a, b))(_dot_backward)
_coldot.gradient(lambda a, b, out: (a, b))(_dot_backward)


@_rowmax.gradient(lambda x, out: (x,))
def _(needs: Needs, err: Tensor, x: Tensor) -> tuple[Tensor]:
    return (one_hot_rows(err, _rowmax_idx(x.detach())[1], x.shape[1]),)


@_rowmax_idx.gradient(lambda x, values, positions: (positions, x.shape[1]))
def _(needs: Needs, err: Tensor, positions: Tensor, ncol: int) -> tuple[Tensor]:
    return (one_hot_rows(err, positions, ncol),)
