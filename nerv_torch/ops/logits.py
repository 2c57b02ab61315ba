"""The softmax of each row, and cross-entropy from logits."""

from __future__ import annotations

import torch
from torch import Tensor

from ._library import kernel
from ._op import Needs, Op, beside, like


def _losses(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.new_empty(logits.shape[0], dtype=torch.float64 if logits.dtype == torch.float64 else torch.float32)


def _scores(logits: Tensor, labels: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    return _losses(logits, labels), logits.new_empty(logits.shape[0], dtype=torch.int64), like(logits)


_write_softmax = kernel("softmax", "Tensor x, Tensor(a!) out, Tensor(b!)? argmax=None")
_softmax = Op("softmax", "Tensor x", like, write=_write_softmax)
_softmax_grad = Op("softmax_grad", "Tensor err, Tensor y", like)
_loss = Op("softmax_ce", "Tensor logits, Tensor labels", _losses)
_loss_grad = Op("softmax_ce_grad", "Tensor err, Tensor logits, Tensor labels", lambda err, logits, labels: like(logits))
_loss_with_grad = Op(
    "softmax_ce_with_grad",
    "Tensor logits, Tensor labels, Tensor? mask=None",
    _scores,
    outputs=("loss", "argmax", "grad"),
    write=kernel(
        "softmax_ce_with_grad",
        "Tensor logits, Tensor labels, Tensor? mask, Tensor(a!) loss, Tensor(b!) argmax, Tensor(c!)? grad",
    ),
    differentiable=False,
)


def softmax(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The softmax of each row, as `[R, C]`.

    Args:
        x: logits `[R, C]`.
        out: receives the result, with no autograd. It may be `x`.
    """
    return _softmax(x, out=out)


def softmax_ce(logits: Tensor, labels: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Each row's `-sum(y * log softmax(logits))`, as `[R]` in float32, or in float64 for float64 logits.

    Args:
        logits: `[R, C]`.
        labels: class ids `[R]`, or `y` itself: floats `[R, C]`.
        out: receives the result, with no autograd.
    """
    return _loss(logits, beside(logits, labels), out=out)


def softmax_ce_with_grad(
    logits: Tensor, labels: Tensor, mask: Tensor | None = None, *, out: tuple[Tensor, Tensor, Tensor] | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The losses of `softmax_ce(logits, labels)` and their gradient, in one pass and with no autograd.

    Args:
        mask: bool `[R]`. A row for which it is False gives zeros, whatever it holds.
        out: receives the three results. The gradient may overwrite `logits`.

    Returns:
        The losses `[R]`, each row's argmax `[R]`, and the gradient `[R, C]` of the summed loss.
    """
    return _loss_with_grad(logits, beside(logits, labels), mask, out=out)


@_softmax.gradient(lambda x, y: (y,))
def _(needs: Needs, err: Tensor, y: Tensor) -> tuple[Tensor]:
    return (_softmax_grad(err, y),)


@_softmax_grad.gradient(lambda err, y, out: (err, y))
def _(needs: Needs, seed: Tensor, err: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    mean_err, mean_seed = (err * y).sum(1, keepdim=True), (seed * y).sum(1, keepdim=True)
    return _softmax_grad(seed, y), seed * (err - mean_err) - err * mean_seed


@_loss.gradient(lambda logits, labels, loss: (logits, labels))
def _(needs: Needs, err: Tensor, logits: Tensor, labels: Tensor) -> tuple[Tensor | None, ...]:
    soft = needs[1] and labels.shape == logits.shape
    return _loss_grad(err, logits, labels) if needs[0] else None, -err[:, None] * logits.log_softmax(
        1
    ) if soft else None
