"""Layers whose rows are images or volumes, flattened from `[channels, height, width]` or with a depth as well."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from ..ops import aten, bare
from ..ops.image import Ints, positions, window
from .layer import Errors, Layer, Tensors
from .params import BiasParam, LinearTransParam
from .weight import Slot, glorot


def _fitted(label: str, dim: int, shape: Sequence[int]) -> list[int]:
    """`shape`, with any one -1 replaced so that it holds `dim` values."""
    known = -math.prod(shape)
    full = [dim // known if size == -1 and known > 0 else size for size in shape]
    if min(full, default=0) < 1 or math.prod(full) != dim:
        raise ValueError(f"{label}: the shape {list(shape)} does not hold {dim} values")
    return full


class _WindowLayer(Layer):
    """Slides a window over each row's image. `shape_out` is the next layer's `shape`."""

    def __init__(
        self, id: str, dim_in: int, shape: Sequence[int], channels: int | None, *settings: Ints, **options: Any
    ) -> None:
        label = f"{type(self).__name__} {id!r}"
        if len(shape) not in (3, 4):
            raise ValueError(f"{label}: shape must be [channels, height, width] or have a depth too, not {list(shape)}")
        self.shape = _fitted(label, dim_in, shape)
        self.kernel, self.stride, self.padding, self.dilation = full = window(label, len(shape) - 1, *settings)
        self.shape_out = [self.shape[0] if channels is None else channels, *positions(self.shape[1:], *full)]
        if 0 in self.shape_out[1:]:
            raise ValueError(f"{label}: the kernel {self.kernel} does not fit the shape {self.shape}")
        super().__init__(id, [dim_in], [math.prod(self.shape_out)], **options)


class ConvLayer(_WindowLayer):
    """A 2-D or 3-D convolution of the image that each row of `[rows, dim_in]` holds, flattened.

    Column `o` of `ltp` is output channel `o`'s filter. The attribute `shape_out` is the next layer's `shape`.

    Args:
        shape: the input's `[channels, height, width]` or `[channels, depth, height, width]`.
        channels: how many the output has.
        kernel, stride, padding, dilation, groups: as in `torch.nn.Conv2d`.
    """

    native = True

    def __init__(
        self,
        id: str,
        dim_in: int,
        shape: Sequence[int],
        channels: int,
        kernel: Ints,
        *,
        stride: Ints = 1,
        padding: Ints = 0,
        dilation: Ints = 1,
        groups: int = 1,
        params: Mapping[str, str] | None = None,
        frozen: bool | Sequence[str] | None = None,
    ) -> None:
        super().__init__(id, dim_in, shape, channels, kernel, stride, padding, dilation, params=params, frozen=frozen)
        if groups < 1 or self.shape[0] % groups or channels % groups:
            raise ValueError(f"{self}: groups {groups} must divide both {self.shape[0]} and {channels} channels")
        self.groups = groups

    def slots(self) -> dict[str, Slot]:
        taps, channels = math.prod(self.kernel), self.shape_out[0]
        rows = self.shape[0] // self.groups * taps
        spread = glorot(rows, channels // self.groups * taps)
        return {"ltp": Slot(rows, channels, LinearTransParam, spread, operand=True), "bp": Slot(1, channels, BiasParam)}

    def propagate(self, input: Tensors, output: Tensors) -> None:
        y = self._convolve(self._padded(input[0]))
        bias = self.weights["bp"].trans.unsqueeze(2)
        torch.add(y.flatten(2), bias, out=output[0].unflatten(1, (self.shape_out[0], -1)))

    def back_propagate(self, bp_err: Tensors, next_bp_err: Errors, input: Tensors, output: Tensors) -> None:
        err, weight, bias = bp_err[0].unflatten(1, self.shape_out), self.weights["ltp"], self.weights["bp"]
        x = self._padded(input[0])
        if next_bp_err[0] is not None:
            spans = zip(x.shape[2:], self.kernel, self.stride, self.dilation, strict=True)
            unread = [(size - dilation * (taps - 1) - 1) % stride for size, taps, stride, dilation in spans]
            dx = self._convolve(err, unread)
            next_bp_err[0].unflatten(1, self.shape).copy_(self._pad(dx, [-pad for pad in self.padding]))
        if not weight.frozen:
            self._add_filter_gradient(x, err)
        if not bias.frozen:
            bias.add_grad(err.flatten(2).sum((0, 2), dtype=bias.trans.dtype))

    def _padded(self, x: Tensor) -> Tensor:
        return self._pad(x.unflatten(1, self.shape), self.padding)

    @staticmethod
    def _pad(x: Tensor, padding: Sequence[int]) -> Tensor:
        """`padding` holds the pads before each axis, then those after. Negative ones cut."""
        rank = x.dim() - 2
        sides = [padding[side * rank + axis] for axis in reversed(range(rank)) for side in (0, 1)]
        return torch.nn.functional.pad(x, sides) if any(sides) else x

    def _convolve(self, x: Tensor, unread: Sequence[int] | None = None) -> Tensor:
        """The convolution or, given how many last pixels of each axis it leaves `unread`, its transpose.

        This is the one form of torch's that takes TF32 and determinism as arguments, and not from global flags.
        """
        filters = self.weights["ltp"].operand.t().contiguous().unflatten(1, (-1, *self.kernel))
        none = [0] * len(self.kernel)
        shape = self.stride, none, self.dilation, unread is not None, unread or none, self.groups
        flags = {"benchmark": False, "deterministic": True, "cudnn_enabled": torch.backends.cudnn.enabled}
        return torch.ops.aten._convolution(x.contiguous(), filters, None, *shape, **flags, allow_tf32=self.context.tf32)

    def _add_filter_gradient(self, x: Tensor, err: Tensor) -> None:
        """One GEMM for each group, of every window with its gradient."""
        weight, rank = self.weights["ltp"], len(self.kernel)
        for axis, (taps, stride, dilation) in enumerate(zip(self.kernel, self.stride, self.dilation, strict=True), 2):
            x = x.unfold(axis, dilation * (taps - 1) + 1, stride)[..., ::dilation]
        windows = x.movedim(1, rank + 1).reshape(-1, self.groups, weight.shape[0])
        errors = err.movedim(1, -1).reshape(len(windows), self.groups, -1)
        grad = weight.blank_grad()
        for group, part in enumerate(grad.chunk(self.groups, 1)):
            bare.gemm(windows[:, group].t(), errors[:, group], part, 1.0, 0.0, self.context.tf32)
        weight.add_grad(grad)


class PoolLayer(_WindowLayer):
    """Pools windows of the image that each row of `[rows, dim_in]` holds. `shape` is as in `ConvLayer`.

    `mode` is "max", or "avg" for the mean with the padding left out. `kernel`, `stride` and `padding` are as in
    `torch.nn.MaxPool2d`.
    """

    native = True

    def __init__(
        self,
        id: str,
        dim_in: int,
        shape: Sequence[int],
        kernel: Ints,
        *,
        mode: Literal["max", "avg"] = "max",
        stride: Ints | None = None,
        padding: Ints = 0,
    ) -> None:
        super().__init__(id, dim_in, shape, None, kernel, kernel if stride is None else stride, padding, 1)
        if mode not in ("max", "avg"):
            raise ValueError(f"{self}: mode must be 'max' or 'avg', not {mode!r}")
        self.mode, self._window = mode, aten.pooling_window(repr(self), len(self.kernel), kernel, stride, padding)

    def propagate(self, input: Tensors, output: Tensors) -> None:
        x = input[0].unflatten(1, self.shape)
        if self.mode == "max":
            y, index = aten.max_pool_with_index(x, *self._window)
            self._index().copy_(index)
        else:
            y = aten.avg_pool(x, *self._window)
        output[0].unflatten(1, self.shape_out).copy_(y)

    def back_propagate(self, bp_err: Tensors, next_bp_err: Errors, input: Tensors, output: Tensors) -> None:
        if next_bp_err[0] is None:
            return
        err, x, rank = bp_err[0].unflatten(1, self.shape_out), input[0].unflatten(1, self.shape), len(self.kernel)
        if self.mode == "max":
            backward = getattr(torch.ops.aten, f"max_pool{rank}d_with_indices_backward")
            dx = backward(err, x, *self._window, self.dilation, False, self._index().contiguous())
        else:
            backward, dtype = getattr(torch.ops.aten, f"avg_pool{rank}d_backward"), self.context.master_dtype
            dx = backward(err.to(dtype), x.to(dtype), *self._window, False, False, None)
        next_bp_err[0].unflatten(1, self.shape).copy_(dx)

    def _index(self) -> Tensor:
        return self.scratch("index", self.dim_out[0], torch.int64).unflatten(1, self.shape_out)


class _ChannelLayer(Layer):
    """Treats all the pixels of a channel alike. With no `channels`, each column is one."""

    def __init__(self, id: str, dim_in: int, dim_out: int, channels: int | None, **options: Any) -> None:
        super().__init__(id, [dim_in], [dim_out], **options)
        self.channels, self._pixels = _fitted(repr(self), dim_in, [dim_in if channels is None else channels, -1])

    def _maps(self, matrix: Tensor) -> Tensor:
        return matrix.unflatten(1, (matrix.shape[1] // self._pixels, self._pixels))


class MaxoutLayer(_ChannelLayer):
    """The maximum of each `groups` adjacent channels, from `[rows, dim_in]` to `[rows, dim_in / groups]`.

    A row holds `channels` feature maps, one after another. By default each column is a channel.
    """

    native = True

    def __init__(self, id: str, dim_in: int, groups: int, *, channels: int | None = None) -> None:
        if groups < 1 or (channels or dim_in) % groups:
            raise ValueError(f"MaxoutLayer {id!r}: groups {groups} does not divide {channels or dim_in} channels")
        super().__init__(id, dim_in, dim_in // groups, channels)
        self.groups = groups

    def propagate(self, input: Tensors, output: Tensors) -> None:
        bare.maxout(self._maps(input[0]), self.groups, self._maps(output[0]))

    def back_propagate(self, bp_err: Tensors, next_bp_err: Errors, input: Tensors, output: Tensors) -> None:
        if next_bp_err[0] is not None:
            bare.maxout_grad(self._maps(bp_err[0]), self._maps(input[0]), self.groups, self._maps(next_bp_err[0]))


class CrossMapNormLayer(_ChannelLayer):
    """Local response normalisation of `[rows, dim]`: `x (1 + alpha sum x^2)^-beta`, summed over `size` channels.

    A row holds `channels` feature maps, one after another. By default each column is a channel.
    """

    native = True

    def __init__(
        self, id: str, dim: int, *, channels: int | None = None, size: int = 5, alpha: float = 1e-4, beta: float = 0.75
    ) -> None:
        super().__init__(id, dim, dim, channels)
        if size < 1 or alpha < 0:
            raise ValueError(f"{self}: size must be positive and alpha not negative, not {size} and {alpha}")
        self._settings = size, alpha, beta

    def propagate(self, input: Tensors, output: Tensors) -> None:
        bare.cross_map_norm(self._maps(input[0]), *self._settings, self._maps(output[0]))

    def back_propagate(self, bp_err: Tensors, next_bp_err: Errors, input: Tensors, output: Tensors) -> None:
        if next_bp_err[0] is not None:
            err, x, dx = map(self._maps, (bp_err[0], input[0], next_bp_err[0]))
            bare.cross_map_norm_grad(err, x, *self._settings, dx)


class BatchNormLayer(_ChannelLayer):
    """Batch normalisation of `[rows, dim]`, over the valid rows of the chunk.

    In evaluation it uses the running statistics, which are the parameters `mean` and `variance`.

    Args:
        channels: how many feature maps a row holds, one after another. By default each column is a channel.
        momentum: the share of the running statistics that each step keeps.
        epsilon: added to the variance.
    """

    native = True
    whole_chunk = True

    def __init__(
        self,
        id: str,
        dim: int,
        *,
        channels: int | None = None,
        momentum: float = 0.9,
        epsilon: float = 1e-5,
        params: Mapping[str, str] | None = None,
        frozen: bool | Sequence[str] | None = None,
    ) -> None:
        super().__init__(id, dim, dim, channels, params=params, frozen=frozen)
        if not (0 <= momentum <= 1 and epsilon > 0):
            raise ValueError(f"{self}: momentum must be from 0 to 1 and epsilon positive, not {momentum}, {epsilon}")
        self.momentum, self.epsilon = momentum, epsilon

    def slots(self) -> dict[str, Slot]:
        return {
            "scale": Slot(1, self.channels, BiasParam, fill=1.0),
            "bp": Slot(1, self.channels, BiasParam),
            "mean": Slot(1, self.channels, statistic=True),
            "variance": Slot(1, self.channels, fill=1.0, statistic=True),
        }

    def propagate(self, input: Tensors, output: Tensors) -> None:
        scale, bias, mean, variance = (weight.trans[0] for weight in self.weights.values())
        batch = aten.MaskedBatch(self._maps(input[0]), self.context.mask)
        training = self.context.training and self.frozen is not True
        moved = torch.stack([mean, variance])
        normal, factor = batch.normalized(moved[0], moved[1], training, self.momentum, self.epsilon)
        if training:  # a batch that is not finite must not spoil the running statistics
            finite = moved.isfinite().all()
            for kept, new in zip((mean, variance), moved, strict=True):
                torch.where(finite, new, kept, out=kept)
        torch.addcmul(bias.unsqueeze(1), normal, scale.unsqueeze(1), out=self._maps(output[0]))
        self._saved = batch, normal, factor * scale.unsqueeze(1), training

    def back_propagate(self, bp_err: Tensors, next_bp_err: Errors, input: Tensors, output: Tensors) -> None:
        batch, normal, factor, training = self._saved
        err = batch.take(bp_err[0])
        by_bias, by_scale = err.sum((0, 2)), (err * normal).sum((0, 2))
        for slot, grad in (("bp", by_bias), ("scale", by_scale)):
            if not self.weights[slot].frozen:
                self.weights[slot].add_grad(grad)
        if next_bp_err[0] is not None:
            if training:
                err -= torch.addcmul(by_bias.unsqueeze(1), normal, by_scale.unsqueeze(1)) / batch.count
            self._maps(next_bp_err[0]).copy_(batch.shaped(err * factor))
