"""Paddle's operators that ATen already has good kernels for, with Paddle's conventions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ._op import Op, like
from .image import Ints, per_axis, window
from .index import check_indices

_check_taps = Op("check_taps", "Tensor taps, int count", like, differentiable=False)


def _rank(name: str, x: Tensor) -> int:
    if x.dim() not in (4, 5):
        raise RuntimeError(f"{name}: x must be [N, C, H, W] or [N, C, D, H, W], got {list(x.shape)}")
    return x.dim() - 2


def _of_rank(function: str, x: Tensor) -> Callable[..., Any]:
    return getattr(F, f"{function}{x.dim() - 2}d")


def pooling_window(name: str, rank: int, kernel: Ints, stride: Ints | None, padding: Ints) -> list[list[int]]:
    """The kernel, stride and padding of each axis."""
    pads = per_axis(f"{name}: padding", padding, rank)
    sizes, strides, *_ = window(name, rank, kernel, kernel if stride is None else stride, pads, 1)
    if any(2 * pad > size for pad, size in zip(pads, sizes, strict=True)):
        raise ValueError(f"{name}: padding {padding} must be at most half of the kernel {kernel}")
    return [sizes, strides, pads]


def _pooling(name: str, x: Tensor, kernel: Ints, stride: Ints | None, padding: Ints) -> list[list[int]]:
    return pooling_window(name, _rank(name, x), kernel, stride, padding)


def max_pool(x: Tensor, kernel: Ints, stride: Ints | None = None, padding: Ints = 0) -> Tensor:
    """The maximum of each window, as `[N, C, Ho, Wo]` or `[N, C, Do, Ho, Wo]`.

    Args:
        x: images `[N, C, H, W]` or volumes `[N, C, D, H, W]`.
        kernel, stride, padding: one number, or one for each axis. The stride defaults to the kernel. The padding is the
            same at both ends of an axis, and at most half of the kernel.
    """
    settings = _pooling("max_pool", x, kernel, stride, padding)
    return _of_rank("max_pool", x)(x, *settings)


def max_pool_with_index(
    x: Tensor, kernel: Ints, stride: Ints | None = None, padding: Ints = 0
) -> tuple[Tensor, Tensor]:
    """The result of `max_pool(x, kernel, stride, padding)`, and in the same shape each maximum's position.

    A position is int64, and counts through its own channel of `x` in row-major order.
    """
    settings = _pooling("max_pool_with_index", x, kernel, stride, padding)
    return _of_rank("max_pool", x)(x, *settings, return_indices=True)


def avg_pool(x: Tensor, kernel: Ints, stride: Ints | None = None, padding: Ints = 0) -> Tensor:
    """The mean of each window, with the padding left out of the count.

    `x`, `kernel`, `stride`, `padding` and the result's shape are as in `max_pool`.
    """
    sizes, strides, pads = _pooling("avg_pool", x, kernel, stride, padding)
    if x.dim() == 4:
        return F.avg_pool2d(x, sizes, strides, pads, False, False)
    wide = x.float() if x.is_cpu and x.dtype.itemsize == 2 else x  # ATen's CPU kernel has no 16-bit types.
    return F.avg_pool3d(wide, sizes, strides, pads, False, False).to(x.dtype)


def max_unpool(
    x: Tensor, index: Tensor, kernel: Ints, stride: Ints | None = None, padding: Ints = 0, size: Ints | None = None
) -> Tensor:
    """Zeros `[N, C, *size]`, with each value of `x` at the position that `max_pool_with_index` gave.

    Args:
        x, index: that function's two results.
        kernel, stride, padding: its arguments.
        size: that of the pooled input, and by default the smallest that gives the shape of `x`. If that puts an index
            outside its window, the input was larger, and it is an error.
    """
    settings = _pooling("max_unpool", x, kernel, stride, padding)
    if index.shape != x.shape:
        raise RuntimeError(f"max_unpool: index must have the shape {list(x.shape)}, got {list(index.shape)}")
    if size is None:
        size = [(n - 1) * step + taps - 2 * pad for n, taps, step, pad in zip(x.shape[2:], *settings, strict=True)]
        x = _unless_misplaced(x, index, size, *settings)
    size = per_axis("max_unpool: size", size, x.dim() - 2)
    index = check_indices(index.flatten(), math.prod(size)).view(x.shape)
    values = torch.where(index < 0, torch.nan, x)
    return _of_rank("max_unpool", x)(values, index.clamp(min=0), *settings, size)


def _unless_misplaced(x: Tensor, index: Tensor, size: list[int], *settings: list[int]) -> Tensor:
    """`x`, with a fault and NaN wherever an index into an image of that size lies outside its own window."""
    for axis, (taps, step, pad) in enumerate(zip(*settings, strict=True), 2):
        pixel = index // math.prod(size[axis - 1 :])
        windows = torch.arange(x.shape[axis], device=x.device).view(-1, *[1] * (x.dim() - 1 - axis))
        tap = (pixel if axis == 2 else pixel % size[axis - 2]) - windows * step + pad
        x = torch.where(_check_taps(tap.flatten(), taps).view(x.shape) < 0, torch.nan, x)
    return x


def pad_unevenly(x: Tensor, pads: list[int]) -> tuple[Tensor, list[int]]:
    """ATen pads both ends of an axis alike. Returns `x` with any other padding applied, and what is left for ATen."""
    before, after = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    if before == after:
        return x, before
    return F.pad(x, [pad for ends in zip(before[::-1], after[::-1], strict=True) for pad in ends]), [0] * len(before)


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """The convolution, as `[N, out channels, Ho, Wo]` or `[N, out channels, Do, Ho, Wo]`.

    Args:
        x: images `[N, C, H, W]` or volumes `[N, C, D, H, W]`.
        weight: `[out channels, C / groups, *kernel]`.
        bias: `[out channels]`, or None.
        stride, padding, dilation: as in `im2col`, so the two ends of an axis may have different padding.
        groups: the channels form this many groups, each with its own filters.
    """
    rank = _rank("conv", x)
    _, strides, pads, dilations = window("conv", rank, 1, stride, padding, dilation)
    x, pads = pad_unevenly(x, pads)
    return _of_rank("conv", x)(x, weight, bias, strides, pads, dilations, groups)


def batch_norm(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    training: bool = False,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    mask: Tensor | None = None,
) -> Tensor:
    """Normalises each channel by the running statistics, or in training by the batch's. The result is like `x`.

    Args:
        x: `[N, C, ...]`.
        mean, variance: `[C]`, the running statistics.
        scale, bias: `[C]` or None, applied after normalising.
        training: also sets `running = momentum * running + (1 - momentum) * batch`, with the biased variance.
        epsilon: is added to the variance.
        mask: bool `[N]`. A sample for which it is False adds nothing to the statistics or the gradients, whatever it
            holds, and comes out as zeros.
    """
    if x.dim() < 2 or mean.shape != x.shape[1:2] or variance.shape != mean.shape:
        raise RuntimeError(
            f"batch_norm: x {list(x.shape)} needs a mean and a variance for each channel, "
            f"got {list(mean.shape)} and {list(variance.shape)}"
        )
    count = x.shape[0] * math.prod(x.shape[2:])
    if mask is None and not training:
        return F.batch_norm(x, mean, variance, scale, bias, False, 0.0, epsilon)
    if mask is None and count > 1:
        new_mean, unbiased = torch.zeros_like(mean), torch.zeros_like(variance)
        y = F.batch_norm(x, new_mean, unbiased, scale, bias, True, 1.0, epsilon)
        mean.lerp_(new_mean, 1 - momentum)
        variance.lerp_(unbiased * ((count - 1) / count), 1 - momentum)
        return y
    batch = MaskedBatch(x, mask)
    y = batch.normalized(mean, variance, training, momentum, epsilon)[0]
    y = y if scale is None else y * scale.unsqueeze(1)
    return batch.shaped(y if bias is None else y + bias.unsqueeze(1))


class MaskedBatch:
    """A batch `[N, C, ...]` of which some samples count. It works on `[N, C, pixels]`, with no host sync."""

    def __init__(self, x: Tensor, mask: Tensor | None) -> None:
        if mask is not None and (mask.shape != x.shape[:1] or mask.dtype != torch.bool):
            raise RuntimeError(f"batch_norm: mask must be bool [{x.shape[0]}], got {mask.dtype} {list(mask.shape)}")
        self._x = x
        self._mask = (x.new_ones(x.shape[0], dtype=torch.bool) if mask is None else mask).view(-1, 1, 1)
        self._pixels = math.prod(x.shape[2:])
        self._any = self._mask.any()
        self.count = (self._mask.sum() * self._pixels).clamp(min=1)

    def take(self, values: Tensor) -> Tensor:
        """Values of the batch's size, in float32 or better and with zeros for the samples that do not count."""
        flat = values.reshape(*self._x.shape[:2], self._pixels)
        return torch.where(self._mask, flat, 0).to(torch.promote_types(values.dtype, torch.float32))

    def shaped(self, values: Tensor) -> Tensor:
        """Undoes `take`."""
        return torch.where(self._mask, values, 0).to(self._x.dtype).view(self._x.shape)

    def mean(self, taken: Tensor) -> Tensor:
        """`[C, 1]`."""
        return taken.sum((0, 2)).unsqueeze(1) / self.count

    def normalized(
        self, mean: Tensor, variance: Tensor, training: bool, momentum: float, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        """The normalised batch as `take` gives it, and its factors `[C, 1]`. Training moves `mean` and `variance`."""
        x = self.take(self._x)
        centre = self.mean(x) if training else mean.unsqueeze(1)
        x = self.take(x - centre)
        spread = self.mean(x.square()) if training else variance.unsqueeze(1)
        if training:
            step = self._any.to(mean.dtype) * (1 - momentum)
            mean.lerp_(centre.detach().squeeze(1).to(mean.dtype), step)
            variance.lerp_(spread.detach().squeeze(1).to(variance.dtype), step)
        factor = (spread + epsilon).rsqrt()
        return x * factor, factor


def batched_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    trans_a: bool = False,
    trans_b: bool = False,
) -> Tensor:
    """`alpha a[i] @ b[i] + beta c[i]` for each `i`, as a new tensor `[B, M, N]`.

    Args:
        a, b: `[B, M, K]` and `[B, K, N]`. With `trans_a` or `trans_b`, that one's matrices are given transposed.
        c: `[B, M, N]`, or None. A beta of 0 ignores it.
    """
    a, b = a.mT if trans_a else a, b.mT if trans_b else b
    if a.dim() != 3 or b.dim() != 3 or (a.shape[0], a.shape[2]) != b.shape[:2]:
        raise RuntimeError(f"batched_gemm: cannot multiply {list(a.shape)} by {list(b.shape)}")
    return torch.baddbmm(a.new_zeros(()) if c is None else c, a, b, beta=0 if c is None else beta, alpha=alpha)


def gemv(
    a: Tensor, x: Tensor, y: Tensor | None = None, alpha: float = 1.0, beta: float = 0.0, trans_a: bool = False
) -> Tensor:
    """`alpha a @ x + beta y`, as a new vector `[M]`.

    Args:
        a: `[M, K]`, or with `trans_a` its transpose.
        x: `[K]`.
        y: `[M]`, or None. A beta of 0 ignores it.
    """
    a = a.t() if trans_a else a
    if a.dim() != 2 or x.shape != a.shape[1:]:
        raise RuntimeError(f"gemv: cannot multiply {list(a.shape)} by {list(x.shape)}")
    return torch.addmv(a.new_zeros(()) if y is None else y, a, x, beta=0 if y is None else beta, alpha=alpha)
