"""Rows chosen by number. Indices may have any integer or floating dtype; floats are rounded to nearest."""

from __future__ import annotations

import torch
from torch import Tensor

from ._library import kernel
from ._modes import refuse_tangents
from ._op import Needs, Op, like, mark_written


def _one_hot_matrix(labels: Tensor, ncol: int, dtype: torch.dtype | None) -> Tensor:
    default = labels.dtype if labels.is_floating_point() else torch.get_default_dtype()
    return labels.new_empty(labels.numel(), ncol, dtype=dtype or default)


_fill_one_hot = kernel("decompress", "Tensor labels, Tensor? values, Tensor(a!) out")
_decompress = Op(
    "decompress",
    "Tensor labels, SymInt ncol, ScalarType? dtype=None",
    _one_hot_matrix,
    write=lambda labels, ncol, dtype, out: _fill_one_hot(labels, None, out),
    differentiable=False,
)
one_hot_rows = Op(
    "one_hot_rows",
    "Tensor values, Tensor labels, SymInt ncol",
    lambda values, labels, ncol: values.new_empty(labels.numel(), ncol),
    write=lambda values, labels, ncol, out: _fill_one_hot(labels, values, out),
)
"""Row `i` is zero but for `values[i]` in column `labels[i]`."""

_copy_rows = Op("copy_rows_by_idx", "Tensor x, Tensor idx", lambda x, idx: x.new_empty(idx.numel(), x.shape[1]))
_write_sums = kernel("sum_rows_by_idx", "Tensor x, Tensor idx, Tensor(a!) out")
_sum_rows = Op(
    "sum_rows_by_idx",
    "Tensor x, Tensor idx, SymInt nrow",
    lambda x, idx, nrow: x.new_empty(nrow, x.shape[1]),
    write=lambda x, idx, nrow, out: _write_sums(x, idx, out),
)
_update_select_rows = kernel("update_select_rows", "Tensor err, Tensor idx, float alpha, float beta, Tensor(a!) weight")

check_indices, check_lengths = (
    Op(name, "Tensor indices, SymInt count", lambda indices, count: like(indices), differentiable=False)
    for name in ("check_indices", "check_lengths")
)
"""A copy of an int64 vector, in which an index outside `[0, count)` is reported as a bad one and becomes -1."""


def decompress(labels: Tensor, ncol: int, *, dtype: torch.dtype | None = None, out: Tensor | None = None) -> Tensor:
    """The one-hot matrix `[R, ncol]` of class ids.

    Args:
        labels: `[R]`, from 0 to `ncol - 1`.
        dtype: the result's. By default it is that of floating labels, or else torch's default.
        out: receives the result, with no autograd.
    """
    if out is not None and out.shape[1:] != (ncol,):
        raise RuntimeError(f"decompress: out must have {ncol} columns, got {list(out.shape)}")
    return _decompress(labels, ncol, dtype, out=out)


def copy_rows_by_idx(x: Tensor, idx: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The matrix `[N, C]` whose row `i` is `x[idx[i]]`.

    Args:
        x: `[R, C]`.
        idx: `[N]`, from 0 to `R - 1`. A negative index is an error.
        out: receives the result, with no autograd.
    """
    return _copy_rows(x, idx, out=out)


def sum_rows_by_idx(x: Tensor, idx: Tensor, nrow: int, *, out: Tensor | None = None) -> Tensor:
    """The matrix `[nrow, C]` whose row `r` sums the rows `x[i]` with `idx[i] == r`: `copy_rows_by_idx`'s adjoint.

    Args:
        x: `[N, C]`.
        idx: `[N]`, from 0 to `nrow - 1`.
        out: receives the result, with no autograd.
    """
    if out is not None and out.shape[:1] != (nrow,):
        raise RuntimeError(f"sum_rows_by_idx: out must have {nrow} rows, got {list(out.shape)}")
    return _sum_rows(x, idx, nrow, out=out)


def update_select_rows(weight: Tensor, err: Tensor, idx: Tensor, alpha: float, beta: float) -> None:
    """For each listed `r`, sets `weight[r] = (1 - alpha beta) weight[r] + alpha (sum of the rows of err with idx r)`.

    Args:
        weight: `[R, C]`. Its other rows stay as they are.
        err, idx: `[N, C]`, and the row `[N]` of the weight that each belongs to.
    """
    refuse_tangents("update_select_rows", weight, err)
    mark_written("update_select_rows", weight)
    _update_select_rows(err, idx, alpha, beta, weight)


@one_hot_rows.gradient(lambda values, labels, ncol, out: (labels, values.shape))
def _(needs: Needs, err: Tensor, labels: Tensor, shape: torch.Size) -> tuple[Tensor]:
    return (err.gather(1, labels.reshape(-1, 1)).view(shape),)


@_copy_rows.gradient(lambda x, idx, out: (idx.detach(), x.shape[0]))
def _(needs: Needs, err: Tensor, idx: Tensor, nrow: int) -> tuple[Tensor]:
    return (_sum_rows(err, idx, nrow),)


@_sum_rows.gradient(lambda x, idx, nrow, out: (idx.detach(),))
def _(needs: Needs, err: Tensor, idx: Tensor) -> tuple[Tensor]:
    return (_copy_rows(err, idx),)
