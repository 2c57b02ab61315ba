"""Paddle's scores of rows: cosine similarity, and cross-entropy on probabilities."""

from __future__ import annotations

import torch
from torch import Tensor

from ._library import kernel
from ._op import Needs, Op, like


def _per_row(x: Tensor, *columns: int) -> Tensor:
    return x.new_empty((x.shape[0], *columns), dtype=torch.promote_types(x.dtype, torch.float32))


def _one_dtype(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Only autocast, which mixes dtypes, ever needs a conversion."""
    if x.dtype == y.dtype or not y.is_floating_point() or not torch.is_autocast_enabled(x.device.type):
        return x, y
    dtype = torch.promote_types(x.dtype, y.dtype)
    return x.to(dtype), y.to(dtype)


def _gradients(err: Tensor, x: Tensor, y: Tensor, saved: Tensor, by_x: bool, by_y: bool) -> tuple[Tensor, Tensor]:
    return like(x) if by_x else x.new_empty(0), like(y) if by_y else y.new_empty(0)


def _write_gradients(
    err: Tensor, x: Tensor, y: Tensor, saved: Tensor, by_x: bool, by_y: bool, dx: Tensor, dy: Tensor
) -> None:
    _write_cosine_grad(err, x, y, saved, dx if by_x else None, dy if by_y else None)


_SAVED = "Tensor err, Tensor x, Tensor y, Tensor saved"
_write_cosine_grad = kernel("cos_sim_grad", f"{_SAVED}, Tensor(a!)? dx, Tensor(b!)? dy")
_cosine = Op(
    "cos_sim", "Tensor x, Tensor y", lambda x, y: (x.new_empty(x.shape[0]), _per_row(x, 3)), outputs=("out", "saved")
)
_cosine_grad = Op(
    "cos_sim_grad", f"{_SAVED}, bool by_x, bool by_y", _gradients, outputs=("dx", "dy"), write=_write_gradients
)
_loss = Op("cross_entropy", "Tensor p, Tensor labels", lambda p, labels: _per_row(p))
_loss_grad = Op("cross_entropy_grad", "Tensor err, Tensor p, Tensor labels", lambda err, p, labels: like(p))


def cos_sim(x: Tensor, y: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The cosine `[R]` between each row of `x` and that of `y`. A row of zeros gives 0.

    Args:
        x: `[R, C]`.
        y: `[R, C]`, or `[1, C]` to compare every row with one.
        out: receives the result, with no autograd.
    """
    return _cosine(*_one_dtype(x, y), out=None if out is None else (out, _per_row(x, 3)))[0]


def cross_entropy(p: Tensor, labels: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Each row's `-sum(y * log(p))`, as `[R]` in float32, or in float64 for float64. For logits, use `softmax_ce`.

    Args:
        p: probabilities `[R, C]`.
        labels: class ids `[R]`, or `y` itself: floats `[R, C]`.
        out: receives the result, with no autograd.
    """
    if labels.shape == p.shape:
        p, labels = _one_dtype(p, labels)
    return _loss(p, labels, out=out)


@_cosine.gradient(lambda x, y, out, saved: (x, y, saved))
def _(needs: Needs, err: Tensor, x: Tensor, y: Tensor, saved: Tensor) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        raise RuntimeError("cos_sim has no double backward; for higher derivatives, use PyTorch's own ops")
    dx, dy = _cosine_grad(err, x, y, saved, needs[0], needs[1])
    return dx if needs[0] else None, dy if needs[1] else None


@_loss.gradient(lambda p, labels, loss: (p, labels))
def _(needs: Needs, err: Tensor, p: Tensor, labels: Tensor) -> tuple[Tensor | None, ...]:
    soft = needs[1] and labels.shape == p.shape
    return _loss_grad(err, p, labels) if needs[0] else None, -err[:, None] * p.to(err.dtype).log() if soft else None
