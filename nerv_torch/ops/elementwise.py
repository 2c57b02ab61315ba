"""Elementwise ops on a matrix, alone or with a vector. A vector may be shaped `[n]`, `[1, n]` or `[n, 1]`."""

from __future__ import annotations

import torch
from torch import Tensor

from ._op import Needs, Op, beside, like
from .reduce import coldot, colsum, rowdot

_add = Op("add", "Tensor a, Tensor b, float alpha=1.0, float beta=1.0", like)
_mul_elem = Op("mul_elem", "Tensor a, Tensor b", like)
_add_row = Op("add_row", "Tensor x, Tensor row, float beta=1.0", like)
_scale_by_row = Op("scale_rows_by_row", "Tensor x, Tensor row", like)
_scale_by_col = Op("scale_rows_by_col", "Tensor x, Tensor col", like)
_log_elem = Op("log_elem", "Tensor x", like)
_thres_mask = Op("thres_mask", "Tensor x, float threshold, float low, float high", like, differentiable=False)
_mask_rows = Op("mask_rows", "Tensor x, Tensor mask, float value=0.0", like)
_dropout = Op("dropout", "Tensor x, float rate, Tensor state, int salt=0", like)


def add(a: Tensor, b: Tensor, alpha: float = 1.0, beta: float = 1.0, *, out: Tensor | None = None) -> Tensor:
    """`alpha a + beta b` as `[R, C]`. A term whose factor is 0 is not read.

    Args:
        a, b: `[R, C]`.
        out: receives the result, with no autograd. It may be `a` or `b`.
    """
    return _add(beside(b, a), beside(a, b), alpha, beta, out=out)


def mul_elem(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`a * b` as `[R, C]`, element by element.

    Args:
        a, b: `[R, C]`.
        out: receives the result, with no autograd. It may be `a` or `b`.
    """
    return _mul_elem(beside(b, a), beside(a, b), out=out)


def add_row(x: Tensor, row: Tensor, beta: float = 1.0, *, out: Tensor | None = None) -> Tensor:
    """`x[i][j] + beta row[j]`, as `[R, C]`.

    Args:
        x, row: `[R, C]` and `[C]`.
        out: receives the result, with no autograd. It may be `x`.
    """
    return _add_row(x, beside(x, row), beta, out=out)


def scale_rows_by_row(x: Tensor, row: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`x[i][j] * row[j]`, as `[R, C]`.

    Args:
        x, row: `[R, C]` and `[C]`.
        out: receives the result, with no autograd. It may be `x`.
    """
    return _scale_by_row(x, beside(x, row), out=out)


def scale_rows_by_col(x: Tensor, col: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`x[i][j] * col[i]`, as `[R, C]`.

    Args:
        x, col: `[R, C]` and `[R]`.
        out: receives the result, with no autograd. It may be `x`.
    """
    return _scale_by_col(x, beside(x, col), out=out)


def log_elem(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The logarithm of each element, as `[R, C]`.

    Args:
        x: `[R, C]`. A value below the smallest normal float32 counts as that number.
        out: receives the result, with no autograd. It may be `x`.
    """
    return _log_elem(x, out=out)


def thres_mask(x: Tensor, threshold: float, low: float, high: float, *, out: Tensor | None = None) -> Tensor:
    """`low` where `x < threshold`, and `high` elsewhere, as `[R, C]`. It has no gradient.

    Args:
        x: `[R, C]`.
        out: receives the result. It may be `x`.
    """
    return _thres_mask(x, threshold, low, high, out=out)


def mask_rows(x: Tensor, mask: Tensor, value: float = 0.0, *, out: Tensor | None = None) -> Tensor:
    """`x [R, C]`, with `value` throughout some rows, whatever they hold.

    Args:
        mask: bool `[R]`, False for those rows.
        out: receives the result, with no autograd. It may be `x`.
    """
    return _mask_rows(x, mask, value, out=out)


def dropout(x: Tensor, rate: float, state: Tensor, salt: int = 0, *, out: Tensor | None = None) -> Tensor:
    """`x [R, C]` with random elements set to zero, and the rest divided by `1 - rate`.

    Args:
        rate: the chance that an element is dropped.
        state: int64 `(seed, step)` on the device of `x`. The mask depends only on it and the salt, so advance the step
            for a new one.
        salt: tells apart the calls that share a state.
        out: receives the result, with no autograd. It may be `x`.
    """
    return _dropout(x, rate, state, salt, out=out)


@_add.gradient(lambda a, b, alpha, beta, out: (alpha, beta))
def _(needs: Needs, err: Tensor, alpha: float, beta: float) -> tuple[Tensor | None, ...]:
    return err * alpha if needs[0] else None, err * beta if needs[1] else None


@_mul_elem.gradient(lambda a, b, out: (a, b))
def _(needs: Needs, err: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor | None, ...]:
    return _mul_elem(err, b) if needs[0] else None, _mul_elem(err, a) if needs[1] else None


@_add_row.gradient(lambda x, row, beta, out: (row.shape, beta))
def _(needs: Needs, err: Tensor, shape: torch.Size, beta: float) -> tuple[Tensor | None, ...]:
    return err, colsum(err).view(shape) * beta if needs[1] else None


@_scale_by_row.gradient(lambda x, row, out: (x if row.requires_grad else None, row))
def _(needs: Needs, err: Tensor, x: Tensor, row: Tensor) -> tuple[Tensor | None, ...]:
    return _scale_by_row(err, row) if needs[0] else None, coldot(x, err).view(row.shape) if needs[1] else None


@_scale_by_col.gradient(lambda x, col, out: (x if col.requires_grad else None, col))
def _(needs: Needs, err: Tensor, x: Tensor, col: Tensor) -> tuple[Tensor | None, ...]:
    return _scale_by_col(err, col) if needs[0] else None, rowdot(x, err).view(col.shape) if needs[1] else None


@_log_elem.gradient(lambda x, out: (x,))
def _(needs: Needs, err: Tensor, x: Tensor) -> tuple[Tensor]:
    floored = (x < torch.finfo(torch.float32).tiny) | (x <= 0)  # the floor is 0 in float16
    return (err / x.masked_fill(floored, torch.inf),)


@_mask_rows.gradient(lambda x, mask, value, out: (mask,))
def _(needs: Needs, err: Tensor, mask: Tensor) -> tuple[Tensor]:
    return (_mask_rows(err, mask, 0.0),)


# The state is copied, because the caller may advance it before the backward pass.
@_dropout.gradient(lambda x, rate, state, salt, out: (rate, state.clone(), salt))
def _(needs: Needs, err: Tensor, rate: float, state: Tensor, salt: int) -> tuple[Tensor]:
    return (_dropout(err, rate, state, salt),)
