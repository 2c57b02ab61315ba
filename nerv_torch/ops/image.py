"""Our kernels for images `[N, C, H, W]` and volumes `[N, C, D, H, W]`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor

from ._library import kernel
from ._op import Needs, Op, like

Ints = int | Sequence[int]
Window = tuple[list[int], list[int], list[int], list[int]]  # kernel, stride, pads before and after, dilation


def per_axis(name: str, value: Ints, rank: int) -> list[int]:
    """One number for each of `rank` axes."""
    values = [value] * rank if isinstance(value, int) else list(value)
    if len(values) != rank:
        raise ValueError(f"{name} must be one number or {rank}, got {value}")
    return values


def window(name: str, rank: int, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints) -> Window:
    """The settings of a sliding window in full. For an image, four pads are (up, left, down, right)."""
    pads = [padding] * rank if isinstance(padding, int) else list(padding)
    pads = pads * 2 if len(pads) == rank else pads
    if len(pads) != 2 * rank or min(pads) < 0:
        raise ValueError(f"{name}: padding must be 1, {rank} or {2 * rank} numbers, none negative, got {padding}")
    sizes, strides = per_axis(f"{name}: kernel", kernel, rank), per_axis(f"{name}: stride", stride, rank)
    dilations = per_axis(f"{name}: dilation", dilation, rank)
    if min(*sizes, *strides, *dilations) < 1:
        raise ValueError(f"{name}: kernel {kernel}, stride {stride} and dilation {dilation} must be positive")
    return sizes, strides, pads, dilations


def positions(size: Sequence[int], *window: Sequence[int]) -> list[int]:
    """How many places a window takes along each axis: 0 where it does not fit."""
    kernel, stride, padding, dilation = window
    rank = len(kernel)
    return [
        max(0, (size[i] + padding[i] + padding[rank + i] - (kernel[i] - 1) * dilation[i] - 1) // stride[i] + 1)
        for i in range(rank)
    ]


def _by_rows(name: str, layout: str) -> bool:
    if layout not in ("cfo", "ocf"):
        raise ValueError(f"{name}: layout must be 'cfo' or 'ocf', got {layout!r}")
    return layout == "ocf"


def _columns(
    x: Tensor, kernel: list[int], stride: list[int], pads: list[int], dilation: list[int], ocf: bool
) -> Tensor:
    taps, places = x.shape[1] * math.prod(kernel), math.prod(positions(x.shape[2:], kernel, stride, pads, dilation))
    return x.new_empty((x.shape[0], places, taps) if ocf else (x.shape[0], taps, places))


def _image(x: Tensor, size: list[int], kernel: list[int], *settings: list[int] | bool) -> Tensor:
    return x.new_empty(x.shape[0], x.shape[2 if settings[-1] else 1] // math.prod(kernel), *size)


_WINDOW = "int[] kernel, int[] stride, int[] padding, int[] dilation, bool ocf"
_write_image = kernel("col2im", f"Tensor x, {_WINDOW}, Tensor(a!) out")
_im2col = Op("im2col", f"Tensor x, {_WINDOW}", _columns)
_vol2col = Op("vol2col", f"Tensor x, {_WINDOW}", _columns)
_to_image = Op(
    "col2im", f"Tensor x, SymInt[] size, {_WINDOW}", _image, write=lambda x, size, *rest: _write_image(x, *rest)
)
_maxout = Op(
    "maxout", "Tensor x, int groups", lambda x, groups: x.new_empty(x.shape[0], x.shape[1] // groups, *x.shape[2:])
)
_maxout_grad = Op("maxout_grad", "Tensor err, Tensor x, int groups", lambda err, x, groups: like(x))
_norm = Op("cross_map_norm", "Tensor x, int size, float alpha, float beta", like)
_norm_grad = Op("cross_map_norm_grad", "Tensor err, Tensor x, int size, float alpha, float beta", like)


def im2col(
    x: Tensor,
    kernel: Ints,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    layout: str = "cfo",
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Every window of a batch of images, unfolded. There are `Ho * Wo` windows of `kh * kw` pixels.

    Args:
        x: `[N, C, H, W]`.
        kernel, stride, dilation: one number, or one for each axis.
        padding: zeros around the image: one number, one for each axis, or (up, left, down, right).
        layout: "cfo" gives `[N, C*kh*kw, Ho*Wo]`, as torch's `unfold` does, and "ocf" `[N, Ho*Wo, C*kh*kw]`.
        out: receives the result, with no autograd.
    """
    return _im2col(x, *window("im2col", 2, kernel, stride, padding, dilation), _by_rows("im2col", layout), out=out)


def vol2col(
    x: Tensor,
    kernel: Ints,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    layout: str = "cfo",
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`im2col` for volumes `x [N, C, D, H, W]`, with the same `kernel`, `stride`, `dilation`, `layout` and `out`.

    Six numbers of `padding` are (front, up, left, back, down, right). The result is `[N, C*kd*kh*kw, Do*Ho*Wo]`, or
    for "ocf" `[N, Do*Ho*Wo, C*kd*kh*kw]`.
    """
    return _vol2col(x, *window("vol2col", 3, kernel, stride, padding, dilation), _by_rows("vol2col", layout), out=out)


def col2im(
    columns: Tensor,
    size: Sequence[int],
    kernel: Ints,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    layout: str = "cfo",
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Folds windows back into `[N, C, *size]`, adding where they overlap: the adjoint of `im2col` and `vol2col`.

    Args:
        columns: in the shape of that function's result.
        size: `(H, W)` or `(D, H, W)`.
        kernel, stride, padding, dilation, layout: that function's arguments.
        out: receives the result, with no autograd.
    """
    if isinstance(size, int):
        raise TypeError(f"col2im: size must be (H, W) or (D, H, W), got {size}")
    if out is not None and out.shape[2:] != tuple(size):
        raise RuntimeError(f"col2im: out must end with the size {list(size)}, got {list(out.shape)}")
    settings = window("col2im", len(size), kernel, stride, padding, dilation)
    return _to_image(columns, list(size), *settings, _by_rows("col2im", layout), out=out)


col2vol = col2im


def maxout(x: Tensor, groups: int, *, out: Tensor | None = None) -> Tensor:
    """The maximum over each run of `groups` adjacent channels, as `[N, C / groups, ...]`.

    Args:
        x: `[N, C, ...]`. The gradient goes to the first maximum.
        out: receives the result, with no autograd.
    """
    return _maxout(x, groups, out=out)


def cross_map_norm(x: Tensor, size: int, alpha: float, beta: float, *, out: Tensor | None = None) -> Tensor:
    """Local response normalisation: `x_c (1 + alpha sum x_j^2)^-beta`, in the shape of `x`.

    Args:
        x: `[N, C, ...]`.
        size: at most 200. The sum is over the channels `j` from `c - (size-1)//2` to `c + size//2`.
        alpha: unlike in torch's `local_response_norm`, it is not divided by `size`.
        out: receives the result, with no autograd.
    """
    return _norm(x, size, alpha, beta, out=out)


for _op in (_im2col, _vol2col):

    @_op.gradient(lambda x, *rest: (list(x.shape[2:]), *rest[:-1]))
    def _(needs: Needs, err: Tensor, *settings: object) -> tuple[Tensor]:
        return (_to_image(err, *settings),)


@_to_image.gradient(lambda x, size, *rest: rest[:-1])
def _(needs: Needs, err: Tensor, *settings: object) -> tuple[Tensor]:
    return ((_im2col if err.dim() == 4 else _vol2col)(err, *settings),)


@_maxout.gradient(lambda x, groups, out: (x, groups))
def _(needs: Needs, err: Tensor, x: Tensor, groups: int) -> tuple[Tensor]:
    return (_maxout_grad(err, x, groups),)


@_norm.gradient(lambda x, size, alpha, beta, out: (x, size, alpha, beta))
def _(needs: Needs, err: Tensor, x: Tensor, size: int, alpha: float, beta: float) -> tuple[Tensor]:
    return (_norm_grad(err, x, size, alpha, beta),)
