"""Layers that work on whole sequences. A chunk's edge ends a sequence, so train them on whole utterances."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor

from ..ops import bare
from ..ops.sequence import context_padding_grad, context_padding_rows, pool_code
from .context import Context
from .layer import Errors, Layer
from .weight import Slot


class _Ragged:
    """A time-major chunk as a ragged batch, found without waiting for the device.

    The streams follow one another. Each padding row is a sequence of its own, so nothing crosses to or from it. So that
    the shapes never change, there are as many sequences as rows, and those left over are empty.
    """

    def __init__(self, context: Context) -> None:
        self._shape = steps, streams = context.steps, context.batch_size
        rows = torch.arange(steps * streams + 1, device=context.device)
        starts = (rows[:-1] % steps == 0).view(streams, steps)
        if context.reset is not None:
            starts |= context.reset.t()
        if context.mask is not None:
            starts |= ~context.mask.view(steps, streams).t()
        self.offsets = torch.searchsorted(starts.flatten().cumsum(0), rows, right=True)

    def of(self, chunk: Tensor) -> Tensor:
        return chunk.unflatten(0, self._shape).transpose(0, 1).flatten(0, 1)

    def into(self, chunk: Tensor, ragged: Tensor) -> None:
        chunk.unflatten(0, self._shape).transpose(0, 1).copy_(ragged.unflatten(0, self._shape[::-1]))


class _SequenceLayer(Layer):
    """A subclass writes its two passes on ragged batches, as `_forward` and `_backward`."""

    whole_chunk = True
    look_ahead = math.inf

    def propagate(self, input: Sequence[Tensor], output: Sequence[Tensor]) -> None:
        self._ragged = ragged = _Ragged(self.context)
        y = output[0].new_empty(output[0].shape)
        self._forward(ragged.of(input[0]), ragged.offsets, y)
        ragged.into(output[0], y)

    def back_propagate(
        self, bp_err: Sequence[Tensor], next_bp_err: Errors, input: Sequence[Tensor], output: Sequence[Tensor]
    ) -> None:
        dx = input[0].new_empty(input[0].shape)
        self._backward(self._ragged.of(bp_err[0]), self._ragged.offsets, dx)
        if next_bp_err[0] is not None:
            self._ragged.into(next_bp_err[0], dx)

    def _forward(self, x: Tensor, offsets: Tensor, y: Tensor) -> None:
        raise NotImplementedError

    def _backward(self, err: Tensor, offsets: Tensor, dx: Tensor) -> None:
        raise NotImplementedError


class ContextProjectionLayer(_SequenceLayer):
    """Frames `t + start` to `t + start + length - 1` side by side.

    Those beyond the sequence are zeros or, with `trainable_padding`, rows of the slot `padding`.
    """

    def __init__(
        self,
        id: str,
        dim_in: int,
        start: int,
        length: int,
        *,
        trainable_padding: bool = False,
        params: Mapping[str, str] | None = None,
        frozen: bool | Sequence[str] | None = None,
    ) -> None:
        super().__init__(id, [dim_in], [dim_in * length], params=params, frozen=frozen)
        self.start, self.length, self.trainable_padding = start, length, trainable_padding

    def slots(self) -> dict[str, Slot]:
        rows = context_padding_rows(self.start, self.length) if self.trainable_padding else 0
        return {"padding": Slot(rows, self.dim_in[0], operand=True)} if rows else {}

    def _forward(self, x: Tensor, offsets: Tensor, y: Tensor) -> None:
        table = self.weights["padding"].operand if self.weights else None
        bare.context_project(x, offsets, self.start, self.length, table, y)

    def _backward(self, err: Tensor, offsets: Tensor, dx: Tensor) -> None:
        bare.context_project_grad(err, offsets, self.start, self.length, dx)
        if self.weights and not self.weights["padding"].frozen:
            self.weights["padding"].add_grad(context_padding_grad(err, offsets, self.start, self.length))


class SequencePoolLayer(_SequenceLayer):
    """Pools each sequence, and gives the result to every one of its frames."""

    def __init__(
        self, id: str, dim: int, mode: Literal["sum", "mean", "sqrt", "max", "first", "last"] = "mean"
    ) -> None:
        super().__init__(id, [dim], [dim])
        self.mode, self._code = mode, pool_code(mode)

    def _forward(self, x: Tensor, offsets: Tensor, y: Tensor) -> None:
        pooled = torch.empty_like(y)
        self._argmax = torch.empty_like(y, dtype=torch.int32) if self.mode == "max" else None
        bare.sequence_pool(x, offsets, self._code, pooled, self._argmax)
        bare.sequence_pool_grad(pooled, offsets, pool_code("sum"), None, y)

    def _backward(self, err: Tensor, offsets: Tensor, dx: Tensor) -> None:
        total = torch.empty_like(dx)
        bare.sequence_pool(err, offsets, pool_code("sum"), total, None)
        bare.sequence_pool_grad(total, offsets, self._code, self._argmax, dx)


class SequenceSoftmaxLayer(_SequenceLayer):
    """The softmax over the frames of each sequence, for each column."""

    def __init__(self, id: str, dim: int) -> None:
        super().__init__(id, [dim], [dim])

    def _forward(self, x: Tensor, offsets: Tensor, y: Tensor) -> None:
        bare.sequence_softmax(x, offsets, y)
        self._y = y

    def _backward(self, err: Tensor, offsets: Tensor, dx: Tensor) -> None:
        bare.sequence_softmax_grad(err, self._y, offsets, dx)
