"""Formulas on rows that are images, flattened from `shape = [channels, height, width]`. One size may be -1."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...ops.image import im2col

Pair = int | list[int]


def _image(x: Tensor, shape: Sequence[int]) -> Tensor:
    if len(shape) != 3:
        raise ValueError(f"shape must be [channels, height, width], not {list(shape)}")
    return x.unflatten(1, shape)


def blocks(x: Tensor, *, shape: list[int], kernel: Pair, stride: Pair = 1, padding: Pair = 0) -> Tensor:
    """Every window side by side. As in Paddle, a last one that hangs over the edge is filled with zeros."""
    image = _image(x, shape)
    sizes, steps, pads = ([each] * 2 if isinstance(each, int) else each for each in (kernel, stride, padding))
    axes = zip(image.shape[2:], sizes, steps, pads, strict=True)
    after = [pad + (size - 2 * pad - length) % step for length, size, step, pad in axes]
    return im2col(image, sizes, stride=steps, padding=[*pads, *after], layout="ocf").flatten(1)


def bilinear_interp(x: Tensor, *, shape: list[int], size: tuple[int, int]) -> Tensor:
    """Resizes to `size = [height, width]`, with the corner pixels aligned."""
    image = _image(x, shape)
    for new in size:  # as two GEMMs, since the backward pass of torch's own does not repeat to the bit
        old = torch.arange(image.shape[2], dtype=x.dtype, device=x.device)
        places = torch.linspace(0, len(old) - 1, new, dtype=x.dtype, device=x.device)
        image = image.mT @ (1 - (old[:, None] - places).abs()).clamp(min=0)
    return image.flatten(1)


def spp(x: Tensor, *, shape: list[int], pyramid_height: int, mode: Literal["max", "avg"] = "max") -> Tensor:
    """Spatial pyramid pooling to 1 x 1, 2 x 2, 4 x 4 and so on. A bin that lies outside the image gives 0."""
    image, levels = _image(x, shape), []
    if mode not in ("max", "avg"):
        raise ValueError(f"the mode must be 'max' or 'avg', not {mode!r}")
    if not 1 <= pyramid_height <= (most := int(max(image.shape[2:])).bit_length()):
        raise ValueError(f"pyramid_height must be from 1 to {most} for the shape {shape}, not {pyramid_height}")

    def binned(pixels: Tensor, bins: int, fill: float) -> Tensor:
        spare = [-size % bins for size in pixels.shape[:1:-1]]
        padded = functional.pad(pixels, [side for pad in spare for side in ((pad + 1) // 2, pad // 2)], value=fill)
        return padded.unflatten(3, (bins, -1)).unflatten(2, (bins, -1)).transpose(3, 4).flatten(4)

    for bins in (2**level for level in range(pyramid_height)):
        counts = binned(torch.ones_like(image[:1, :1]), bins, 0).sum(4)
        if mode == "max":
            levels.append(torch.where(counts > 0, binned(image, bins, -torch.inf).max(4).values, 0).flatten(1))
        else:
            levels.append((binned(image, bins, 0).sum(4) / counts.clamp(min=1)).flatten(1))
    return torch.cat(levels, 1)


def conv_operator(
    x: Tensor, filters: Tensor, *, shape: list[int], kernel: Pair, stride: Pair = 1, padding: Pair = 0
) -> Tensor:
    """Convolves each row's image with that row's own `filters`, flattened from `[outputs, channels, *kernel]`."""
    windows = im2col(_image(x, shape), kernel, stride=stride, padding=padding, layout="ocf")
    return (filters.unflatten(1, (-1, windows.shape[2])) @ windows.mT).flatten(1)


class ConvTrans(nn.Module):
    """torch's transposed convolution, of an image or of a volume `[channels, depth, height, width]`."""

    def __init__(
        self,
        widths: Sequence[int],
        *,
        shape: list[int],
        channels: int,
        kernel: Pair,
        stride: Pair = 1,
        padding: Pair = 0,
        groups: int = 1,
    ) -> None:
        super().__init__()
        kind: Any = nn.ConvTranspose3d if len(shape) == 4 else nn.ConvTranspose2d
        self._shape, self.conv = shape, kind(shape[0], channels, kernel, stride, padding, groups=groups)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(x.unflatten(1, self._shape) if len(self._shape) == 4 else _image(x, self._shape)).flatten(1)
