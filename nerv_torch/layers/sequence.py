"""Layers between frames and whole sequences. A chunk's edge ends a sequence, so train them on whole utterances."""

from __future__ import annotations

import math
from typing import Literal

import torch
from torch import Tensor

from ..ops import bare
from ..ops.sequence import pool_code
from .axis import Axis, Ragged
from .layer import Errors, Layer, Tensors

Mode = Literal["sum", "mean", "sqrt", "max", "first", "last"]
_POWERS = {"sum": 0.0, "mean": 1.0, "sqrt": 0.5}  # the modes that divide a sum by this power of the length


def _sequences_of(frames: Axis) -> tuple[Tensor, Tensor, Tensor]:
    return frames.number, frames.begin, frames.end


def _pool(ragged: Ragged, chunk: Tensor, mode: str) -> tuple[Tensor, Tensor | None]:
    """One row for each of the ragged sequences, and for "max" where each maximum was."""
    pooled = chunk.new_empty(ragged.count, chunk.shape[1])
    argmax = torch.empty_like(pooled, dtype=torch.int32) if mode == "max" else None
    bare.sequence_pool(ragged.of(chunk), ragged.offsets, pool_code(mode), pooled, argmax)
    return pooled, argmax


def _spread(ragged: Ragged, pooled: Tensor, mode: str, argmax: Tensor | None, chunk: Tensor) -> None:
    """The adjoint of `_pool`. For "sum", it gives each frame its sequence's row."""
    frames = chunk.new_empty(chunk.shape)
    bare.sequence_pool_grad(pooled, ragged.offsets, pool_code(mode), argmax, frames)
    ragged.into(chunk, frames)


class _SequenceLayer(Layer):
    whole_chunk = finds_sequences = True
    look_ahead = math.inf


class GlobalPoolLayer(_SequenceLayer):
    """Pools each sequence of `[rows, dim]` to one row, on the sequence axis. `mode` is as in `ops.sequence_pool`."""

    native = True

    def __init__(self, id: str, dim: int, mode: Mode = "mean") -> None:
        super().__init__(id, [dim], [dim])
        pool_code(mode)
        self.mode = mode

    def output_axis(self, axis: Axis) -> Axis:
        if axis.per_sequence:
            raise ValueError(f"{self} pools frames, but its input already has one row for each sequence")
        return axis.sequences()

    def propagate(self, input: Tensors, output: Tensors) -> None:
        if self.mode in _POWERS:
            bare.pool_frames(input[0], *_sequences_of(self.context.axis), _POWERS[self.mode], output[0])
            return
        sequences = self.context.axis.sequences()
        self._ragged = Ragged(self.context.axis, sequences.steps)
        pooled, self._argmax = _pool(self._ragged, input[0], self.mode)
        sequences.grid(output[0]).copy_(self._ragged.by_sequence(pooled))

    def back_propagate(self, bp_err: Tensors, next_bp_err: Errors, input: Tensors, output: Tensors) -> None:
        if next_bp_err[0] is not None and self.mode in _POWERS:
            bare.spread_over_frames(bp_err[0], *_sequences_of(self.context.axis), _POWERS[self.mode], next_bp_err[0])
        elif next_bp_err[0] is not None:
            err = bp_err[0].new_zeros(self._ragged.count, self.dim_in[0])
            self._ragged.by_sequence(err).copy_(self.context.axis.sequences().grid(bp_err[0]))
            _spread(self._ragged, err, self.mode, self._argmax, next_bp_err[0])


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
        bare.spread_over_frames(input[0], *_sequences_of(self.output_axis(self.context.axis)), 0.0, output[0])

    def back_propagate(self, bp_err: Tensors, next_bp_err: Errors, input: Tensors, output: Tensors) -> None:
        if next_bp_err[0] is not None:
            bare.pool_frames(bp_err[0], *_sequences_of(self.output_axis(self.context.axis)), 0.0, next_bp_err[0])


class SequencePoolLayer(_SequenceLayer):
    """Pools each sequence of `[rows, dim]`, and gives every frame the result. `mode` is as in `ops.sequence_pool`."""

    native = True

    def __init__(self, id: str, dim: int, mode: Mode = "mean") -> None:
        super().__init__(id, [dim], [dim])
        pool_code(mode)
        self.mode = mode

    def propagate(self, input: Tensors, output: Tensors) -> None:
        self._ragged = Ragged(self.context.axis, self.context.axis.steps)
        pooled, self._argmax = _pool(self._ragged, input[0], self.mode)
        _spread(self._ragged, pooled, "sum", None, output[0])

    def back_propagate(self, bp_err: Tensors, next_bp_err: Errors, input: Tensors, output: Tensors) -> None:
        if next_bp_err[0] is not None:
            _spread(self._ragged, _pool(self._ragged, bp_err[0], "sum")[0], self.mode, self._argmax, next_bp_err[0])


class SequenceSoftmaxLayer(_SequenceLayer):
    """The softmax over the frames of each sequence, for each column of `[rows, dim]`."""

    native = True

    def __init__(self, id: str, dim: int) -> None:
        super().__init__(id, [dim], [dim])

    def propagate(self, input: Tensors, output: Tensors) -> None:
        self._ragged = ragged = Ragged(self.context.axis, self.context.axis.steps)
        self._y = output[0].new_empty(output[0].shape)
        bare.sequence_softmax(ragged.of(input[0]), ragged.offsets, self._y)
        ragged.into(output[0], self._y)

    def back_propagate(self, bp_err: Tensors, next_bp_err: Errors, input: Tensors, output: Tensors) -> None:
        if next_bp_err[0] is not None:
            dx = torch.empty_like(self._y)
            bare.sequence_softmax_grad(self._ragged.of(bp_err[0]), self._y, self._ragged.offsets, dx)
            self._ragged.into(next_bp_err[0], dx)
