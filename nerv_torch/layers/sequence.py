"""Layers between frames and whole sequences. A chunk's edge ends a sequence, so train them on whole utterances."""

from __future__ import annotations

import math
from typing import Any, Literal

import torch
from torch import Tensor

from ..ops import bare
from ..ops.sequence import pool_code
from .activation import activation_code
from .axis import Axis
from .elementwise import DropoutLayer, folded_mask
from .layer import Errors, Layer, Tensors

Mode = Literal["sum", "mean", "sqrt", "max", "first", "last"]


def _pooling(frames: Axis, mode: Mode, dropout: DropoutLayer | None = None, argmax: Tensor | None = None) -> list[Any]:
    """The arguments that `pool_frames` and `spread_over_frames` share."""
    return [frames.number, frames.begin, frames.end, pool_code(mode), *folded_mask(dropout), argmax]


class _Ragged:
    """The rows of a tracked axis as a ragged batch, for the sequence ops. It is found with no wait for the device.

    The streams follow one another. Each has as many sequences as steps, of which those left over are empty, and then
    one more that holds its padding.
    """

    def __init__(self, axis: Axis) -> None:
        self._axis, self._count = axis, axis.streams * (axis.steps + 1)
        number = torch.where(axis.grid(axis.mask), axis.number.clamp(max=axis.steps - 1), axis.steps)
        owners = torch.add(number, axis.stream_numbers, alpha=axis.steps + 1).t().flatten()
        self.offsets = torch.searchsorted(owners.contiguous(), torch.arange(self._count + 1, device=axis.device))

    def of(self, chunk: Tensor) -> Tensor:
        """Time-major rows in the ragged order."""
        return self._axis.grid(chunk).transpose(0, 1).flatten(0, 1)

    def into(self, chunk: Tensor, ragged: Tensor) -> None:
        """Undoes `of`."""
        self._axis.grid(chunk).transpose(0, 1).copy_(ragged.unflatten(0, (self._axis.streams, self._axis.steps)))

    def pool(self, chunk: Tensor, mode: str) -> tuple[Tensor, Tensor | None]:
        """One row for each sequence, and for "max" where each maximum was."""
        pooled = chunk.new_empty(self._count, chunk.shape[1])
        argmax = torch.empty_like(pooled, dtype=torch.int32) if mode == "max" else None
        bare.sequence_pool(self.of(chunk), self.offsets, pool_code(mode), pooled, argmax)
        return pooled, argmax

    def spread(self, pooled: Tensor, mode: str, argmax: Tensor | None, chunk: Tensor) -> None:
        """The adjoint of `pool`. For "sum", it gives each frame its sequence's row."""
        frames = chunk.new_empty(chunk.shape)
        bare.sequence_pool_grad(pooled, self.offsets, pool_code(mode), argmax, frames)
        self.into(chunk, frames)


class _SequenceLayer(Layer):
    whole_chunk = finds_sequences = True
    look_ahead = math.inf


class GlobalPoolLayer(_SequenceLayer):
    """Pools each sequence of `[rows, dim]` to one row, on the sequence axis. `mode` is as in `ops.sequence_pool`."""

    native = True
    fusion = "pool"
    passes_through = ("sigmoid", "tanh", "relu")  # the activations before it whose gradient it can apply

    def __init__(self, id: str, dim: int, mode: Mode = "mean") -> None:
        super().__init__(id, [dim], [dim])
        pool_code(mode)
        self.mode = mode

    def output_axis(self, axis: Axis) -> Axis:
        if axis.per_sequence:
            raise ValueError(f"{self} pools frames, but its input already has one row for each sequence")
        return axis.sequences()

    def propagate(self, input: Tensors, output: Tensors) -> None:
        self.forward(input[0], output[0])

    def back_propagate(self, bp_err: Tensors, next_bp_err: Errors, input: Tensors, output: Tensors) -> None:
        if next_bp_err[0] is not None:
            self.backward(bp_err[0], input[0], next_bp_err[0])

    # The parts, which a plan calls with the layers that it has folded in

    def forward(self, x: Tensor, y: Tensor, dropout: DropoutLayer | None = None) -> None:
        """Pools `x` into `y`, and applies the mask of a `dropout` layer."""
        self._argmax = y.new_empty(y.shape, dtype=torch.int32) if self.mode == "max" else None
        bare.pool_frames(x, *_pooling(self.context.axis, self.mode, dropout, self._argmax), y)

    def backward(
        self, grad: Tensor, x: Tensor, x_grad: Tensor, dropout: DropoutLayer | None = None, through: str = "linear"
    ) -> None:
        """Takes `grad` back to `x_grad`, through `dropout`, and `through` the activation that gave `x`."""
        pooling = _pooling(self.context.axis, self.mode, dropout, self._argmax)
        bare.spread_over_frames(grad, *pooling, x, activation_code(through), x_grad)


class RepeatLayer(Layer):
    """Gives each sequence's row of width `dim` to every one of its frames, on the input's time axis.

    A network adds one by itself wherever a layer joins a sequence's value with frames.
    """

    native = whole_chunk = True

    def __init__(self, id: str, dim: int) -> None:
        super().__init__(id, [dim], [dim])

    def output_axis(self, axis: Axis) -> Axis:
        if not axis.per_sequence:
            raise ValueError(f"{self} takes one row for each sequence, but its input is on the axis {axis.name}")
        return axis.root

    def propagate(self, input: Tensors, output: Tensors) -> None:
        bare.spread_over_frames(input[0], *_pooling(self.output_axis(self.context.axis), "sum"), None, 0, output[0])

    def back_propagate(self, bp_err: Tensors, next_bp_err: Errors, input: Tensors, output: Tensors) -> None:
        if next_bp_err[0] is not None:
            bare.pool_frames(bp_err[0], *_pooling(self.output_axis(self.context.axis), "sum"), next_bp_err[0])


class SequencePoolLayer(_SequenceLayer):
    """Pools each sequence of `[rows, dim]`, and gives every frame the result. `mode` is as in `ops.sequence_pool`."""

    native = True

    def __init__(self, id: str, dim: int, mode: Mode = "mean") -> None:
        super().__init__(id, [dim], [dim])
        pool_code(mode)
        self.mode = mode

    def propagate(self, input: Tensors, output: Tensors) -> None:
        self._ragged = _Ragged(self.context.axis)
        pooled, self._argmax = self._ragged.pool(input[0], self.mode)
        self._ragged.spread(pooled, "sum", None, output[0])

    def back_propagate(self, bp_err: Tensors, next_bp_err: Errors, input: Tensors, output: Tensors) -> None:
        if next_bp_err[0] is not None:
            self._ragged.spread(self._ragged.pool(bp_err[0], "sum")[0], self.mode, self._argmax, next_bp_err[0])


class SequenceSoftmaxLayer(_SequenceLayer):
    """The softmax over the frames of each sequence, for each column of `[rows, dim]`."""

    native = True

    def __init__(self, id: str, dim: int) -> None:
        super().__init__(id, [dim], [dim])

    def propagate(self, input: Tensors, output: Tensors) -> None:
        self._ragged = ragged = _Ragged(self.context.axis)
        self._y = output[0].new_empty(output[0].shape)
        bare.sequence_softmax(ragged.of(input[0]), ragged.offsets, self._y)
        ragged.into(output[0], self._y)

    def back_propagate(self, bp_err: Tensors, next_bp_err: Errors, input: Tensors, output: Tensors) -> None:
        if next_bp_err[0] is not None:
            dx = torch.empty_like(self._y)
            bare.sequence_softmax_grad(self._ragged.of(bp_err[0]), self._y, self._ragged.offsets, dx)
            self._ragged.into(next_bp_err[0], dx)
