"""A time shift: a copy that stops at the edges of sequences, and remembers the end of the last chunk."""

from __future__ import annotations

import torch
from torch import Tensor

from ..layers import Axis
from ..layers.context import Run


class Shift:
    """Step `t` of the target is step `t - shift` of the source, where both are valid steps of one sequence.

    Sequences are numbered by counting resets, so the one that continues from the last chunk is number 0.
    """

    def __init__(self, run: Run, axis: Axis, shift: int, source: Tensor, target: Tensor) -> None:
        self._run, self._axis, self._shift = run, axis, shift
        self._shape = steps, streams = axis.steps, axis.streams
        self._source, self._target = source.unflatten(0, self._shape), target.unflatten(0, self._shape)
        self._zero = source.new_zeros(())
        past = max(shift, 0)
        self.history = source.new_zeros(past, streams, source.shape[1])
        self._past = torch.arange(past, device=source.device)[:, None]
        self._sequence = self._past.new_zeros(past + steps, streams)  # of the history's steps, then the chunk's
        self._linked = torch.zeros(steps, streams, 1, dtype=torch.bool, device=source.device)

    def link(self) -> None:
        """Finds which steps of this mini-batch's target have a source."""
        axis, steps, linked = self._axis, self._shape[0], self._linked[..., 0]
        valid, past = axis.grid(axis.mask), len(self.history)
        sequence = torch.cumsum(axis.reset, 0, out=self._sequence[past:])
        if past:
            torch.logical_and(self._sequence[:steps] == sequence, valid, out=linked)
        elif (ahead := -self._shift) < steps:
            torch.logical_and(sequence[ahead:] == sequence[:-ahead], valid[ahead:], out=linked[:-ahead])

    def forward(self) -> None:
        start, stop = self._span()
        if start < (end := min(stop, self._shift)):
            torch.where(self._linked[start:end], self.history[start:end], self._zero, out=self._target[start:end])
        if pair := self._inside():
            there, here = pair
            torch.where(self._linked[here], self._source[there], self._zero, out=self._target[here])

    def unread(self, source_grad: Tensor) -> Tensor:
        """The steps that `backward` never writes, since no step of this chunk's target reads them."""
        steps = source_grad.unflatten(0, self._shape)
        return steps[-self._shift :] if self._shift > 0 else steps[: -self._shift]

    def backward(self, grad: Tensor, source_grad: Tensor) -> None:
        if pair := self._inside():
            there, here = pair
            grad, source_grad = grad.unflatten(0, self._shape), source_grad.unflatten(0, self._shape)
            torch.where(self._linked[here], grad[here], self._zero, out=source_grad[there])

    def carry(self) -> None:
        """Keeps each stream's last valid steps, as far as they belong to its last sequence."""
        index = self._past + self._axis.ends
        sequence = self._sequence.gather(0, index)
        steps = torch.cat([self.history, self._source]).gather(0, index[..., None].expand_as(self.history))
        torch.where((sequence == sequence[-1])[..., None], steps, self._zero, out=self.history)

    def _span(self) -> tuple[int, int]:
        t = self._run.t
        return (0, self._shape[0]) if t is None else (t, t + 1)

    def _inside(self) -> tuple[slice, slice] | None:
        """The source's and the target's steps for the part of the current span whose source is in this chunk."""
        start, stop = self._span()
        start, stop = max(start, self._shift), min(stop, self._shape[0] + self._shift)
        return (slice(start - self._shift, stop - self._shift), slice(start, stop)) if start < stop else None
