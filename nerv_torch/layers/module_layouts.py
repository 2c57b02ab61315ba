"""The two ways in which a wrapped torch module sees a chunk.

`give` and `give_gradient` make its tensors from the network's rows, and `take` writes one of its tensors back.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .axis import Axis


class Rows:
    """The rows as they are. Padding gets a copy of a valid row, so the module meets no value that it cannot take."""

    lengths = None

    def __init__(self, mask: Tensor) -> None:
        self.mask, self._stand_in = mask, mask.view(torch.uint8).argmax(0, keepdim=True)

    def give(self, x: Tensor) -> Tensor:
        return torch.where(self.mask[:, None], x, x.index_select(0, self._stand_in))

    def give_gradient(self, err: Tensor) -> Tensor:
        return torch.where(self.mask[:, None], err, 0)

    def take(self, values: Tensor, out: Tensor) -> None:
        out.copy_(values)


class Sequences:
    """The sequences apart, as `[N, T, D]` with zeros after each. Unused places get a copy of the longest.

    `N` runs over the rows of the sequence axis, which is what a `pooled` module returns. If `give` gets `past` steps of
    history before the chunk's, a sequence that goes on from the last chunk starts with those that are its own.
    """

    def __init__(self, axis: Axis, pooled: bool, past: int = 0) -> None:
        capacity, streams = axis.sequences().steps, axis.streams
        self._pooled, self._past_rows = pooled, past * streams
        times, begin = torch.arange(past + axis.steps, device=axis.device), axis.begin.clamp(min=-past)
        first_rows, lengths = axis.spans()
        if past:
            first_rows += self._past_rows
            first_rows[:streams] += begin[0] * streams
            lengths[:streams] -= begin[0]

        self.mask = times < lengths[:, None]
        shown = torch.where(lengths > 0, torch.arange(len(lengths), device=axis.device), lengths.argmax())
        self.lengths = lengths[shown].clamp(min=1)
        self._shown = times < self.lengths[:, None]
        self._rows = (first_rows[shown, None] + times * streams).clamp(max=self._past_rows + axis.rows - 1)
        owners = axis.number.clamp(max=capacity - 1) * streams + axis.stream_numbers
        self._places = (owners * len(times) + axis.times - begin).flatten()

    def give(self, x: Tensor) -> Tensor:
        return torch.where(self._shown[..., None], x[self._rows], 0)

    def give_gradient(self, err: Tensor) -> Tensor:
        if self._pooled:
            return torch.where(self.mask[:, :1], err, 0)
        if self._past_rows:
            err = torch.nn.functional.pad(err, (0, 0, self._past_rows, 0))
        return torch.where(self.mask[..., None], err[self._rows], 0)

    def take(self, values: Tensor, out: Tensor) -> None:
        out.copy_(values if values.dim() == 2 else values.flatten(0, 1)[self._places])
