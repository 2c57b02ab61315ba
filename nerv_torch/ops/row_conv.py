"""Row convolution, the look-ahead layer of Deep Speech 2."""

from __future__ import annotations

from torch import Tensor

from ._library import kernel
from ._op import Needs, Op, like, sum_dtype

_FRAMES = "Tensor? offsets, Tensor? begin, Tensor? end"
_write = kernel("row_conv", f"Tensor x, Tensor weight, {_FRAMES}, bool adjoint, Tensor(a!) out")
_write_grad = kernel("row_conv_weight_grad", f"Tensor err, Tensor x, int length, {_FRAMES}, Tensor(a!) out")

_conv = Op(
    "row_conv",
    "Tensor x, Tensor weight, Tensor offsets, bool adjoint=False",
    like,
    write=lambda x, weight, offsets, adjoint, out: _write(
        x, weight.to(sum_dtype(x)), offsets, None, None, adjoint, out
    ),
)
_weight_grad = Op(
    "row_conv_weight_grad",
    "Tensor err, Tensor x, Tensor offsets, SymInt length",
    lambda err, x, offsets, length: x.new_empty(length, x.shape[1], dtype=sum_dtype(x)),
    write=lambda err, x, offsets, length, out: _write_grad(err, x, length, offsets, None, None, out.view(1, -1)),
)


def row_conv(x: Tensor, weight: Tensor, offsets: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`y[t] = sum_j weight[j] * x[t + j]` as `[T, D]`, with zeros after the end of each sequence.

    Args:
        x: the frames `[T, D]` of a ragged batch.
        weight: `[K, D]`, for a frame and the `K - 1` after it.
        offsets: int64 `[B + 1]`, rising from 0 to T.
        out: receives the result, with no autograd.
    """
    return _conv(x, weight, offsets, False, out=out)


@_conv.gradient(lambda x, weight, offsets, adjoint, out: (x, weight, offsets, adjoint))
def _(
    needs: Needs, err: Tensor, x: Tensor, weight: Tensor, offsets: Tensor, adjoint: bool
) -> tuple[Tensor | None, ...]:
    earlier, later = (x, err) if adjoint else (err, x)
    by_weight = _weight_grad(earlier, later, offsets, weight.shape[0]) if needs[1] else None
    return _conv(err, weight, offsets, not adjoint) if needs[0] else None, by_weight


@_weight_grad.gradient(lambda err, x, offsets, length, out: (err, x, offsets))
def _(needs: Needs, weight: Tensor, err: Tensor, x: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    return _conv(x, weight, offsets, False), _conv(err, weight, offsets, True)
