"""Layers that give each sequence another length. A chunk's edge ends a sequence, so train them on whole utterances."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from .axis import Axis, TokenAxis
from .layer import Errors, Layer, Tensors, as_ids


class RegroupedAxis(Axis):
    """The root's sequences at new lengths. Those may depend on the data, so its layer fills it in the forward pass."""

    parent: Axis

    def __init__(self, root: Axis, name: str, steps: int) -> None:
        super().__init__(max(steps, root.max_sequences), root.streams, root.device, root.max_sequences)
        self.parent, self._name = root, name

    @property
    def name(self) -> str:
        return self._name

    def fill(self, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Takes a length for each row of the sequence axis. Returns each row's sequence, as such a row, and step."""
        lengths = self.sequences().grid(lengths)
        ends = lengths.cumsum(0)
        times = self.times.t().expand(self.streams, -1).contiguous()
        number = torch.searchsorted(ends.t().contiguous(), times, right=True).t().clamp(max=len(ends) - 1)
        steps = self.times - (ends - lengths).gather(0, number)
        self.mark(ends[-1], steps == 0, None)
        for axis in self.family():
            axis.prepare()
            if axis is self and self.tracked:  # an empty sequence has no step here, and still counts
                self.number.copy_(number)
        return (number * self.streams + self.stream_numbers).flatten(), steps.flatten()


def _spans(axis: Axis) -> tuple[Tensor, Tensor]:
    """`Axis.spans`, on any kind of axis."""
    return (axis.stream_numbers, axis.lengths) if isinstance(axis, TokenAxis) else axis.spans()


def _room(axis: Axis) -> int:
    """The most steps that the sequences of one of the root's streams can have."""
    return axis.rows // axis.root.streams


class _RegroupLayer(Layer):
    """Each piece of `_piece` values of the output is a piece of an input that no other is, or else zeros."""

    whole_chunk = finds_sequences = native = True
    look_ahead = math.inf
    _piece: int

    def _derived(self, name: str, steps: int, key: Hashable, *axes: Axis) -> Axis:
        """One axis for all the layers that give the same `key`, so that their outputs can be joined."""
        root = axes[0].root
        root.sequences()
        for axis in axes:
            axis.track()
        if key not in root.filled_by_layers:
            root.filled_by_layers[key] = RegroupedAxis(root, name, steps)
        return root.filled_by_layers[key]

    def _sources(self, input: Tensors, axes: Sequence[Axis], out: RegroupedAxis) -> Tensor:
        """Fills `out`, and gives the `[rows, pieces]` numbers of the pieces to copy, among all the inputs', or -1."""
        raise NotImplementedError

    def propagate(self, input: Tensors, output: Tensors) -> None:
        if not (axes := self.context.input_axes):
            raise RuntimeError(f"{self} runs only in a Network")
        out = self.output_axis(*axes)
        assert isinstance(out, RegroupedAxis)
        sources = self._sources(input, axes, out)
        self._index = torch.where(out.mask[:, None], sources + 1, 0).flatten()
        pieces = [x.reshape(-1, self._piece) for x in input if x.is_floating_point()]
        output[0].copy_(torch.cat([pieces[0].new_zeros(1, self._piece), *pieces])[self._index].view(output[0].shape))

    def back_propagate(self, bp_err: Tensors, next_bp_err: Errors, input: Tensors, output: Tensors) -> None:
        counts = [1, *(x.numel() // self._piece for x in input if x.is_floating_point())]
        grads = bp_err[0].new_zeros(sum(counts), self._piece)
        grads.index_copy_(0, self._index, bp_err[0].reshape(-1, self._piece))
        for dx, grad in zip(next_bp_err, grads.split(counts)[1:], strict=False):
            if dx is not None:
                dx.copy_(grad.view(dx.shape))


class SeqConcatLayer(_RegroupLayer):
    """Each sequence of the first input, followed in time by that of the second.

    Both have width `dim`, and they may be on any two axes.
    """

    own_axis_ports = (2,)

    def __init__(self, id: str, dim: int) -> None:
        super().__init__(id, [dim, dim], dim)
        self._piece = dim

    def output_axis(self, axis: Axis, second: Axis | None = None) -> Axis:
        second = second or axis
        return self._derived(f"{axis.name} + {second.name}", _room(axis) + _room(second), (axis, second), axis, second)

    def _sources(self, input: Tensors, axes: Sequence[Axis], out: RegroupedAxis) -> Tensor:
        (starts, lengths), (later_starts, later_lengths) = map(_spans, axes)
        sequence, step = out.fill(lengths + later_lengths)
        later_step = step - lengths[sequence]
        later = axes[0].rows + later_starts[sequence] + later_step * axes[1].streams
        return torch.where(later_step < 0, starts[sequence] + step * axes[0].streams, later)[:, None]


class SubSeqLayer(_RegroupLayer):
    """`size` frames of each sequence of `[rows, dim]`, from `offset` on, or as many as it has there.

    The second and third inputs are the offset and the size: one integer for each sequence.
    """

    id_ports = own_axis_ports = (2, 3)

    def __init__(self, id: str, dim: int) -> None:
        super().__init__(id, [dim, 1, 1], dim)
        self._piece = dim

    def output_axis(self, axis: Axis, *cuts: Axis) -> Axis:
        if not all(cut.per_sequence for cut in cuts):
            raise ValueError(f'{self} takes one offset and one size for each sequence; declare their axes "sequence"')
        return self._derived(f"{axis.name} cut by {self.id}", _room(axis), (axis, self.id), axis)

    def _sources(self, input: Tensors, axes: Sequence[Axis], out: RegroupedAxis) -> Tensor:
        starts, lengths = _spans(axes[0])
        offsets = as_ids(input[1]).clamp(min=0).minimum(lengths)
        sequence, step = out.fill(as_ids(input[2]).clamp(min=0).minimum(lengths - offsets))
        return (starts[sequence] + (offsets[sequence] + step) * axes[0].streams)[:, None]


class SeqReshapeLayer(_RegroupLayer):
    """Each sequence's frames of width `dim_in`, read in order as frames of width `dim_out`. Zeros fill up the last."""

    def __init__(self, id: str, dim_in: int, dim_out: int) -> None:
        super().__init__(id, [dim_in], [dim_out])
        self._piece = math.gcd(dim_in, dim_out)
        self._ratio = dim_in // self._piece, dim_out // self._piece

    def output_axis(self, axis: Axis) -> Axis:
        old, new = self._ratio
        steps = (_room(axis) * old + axis.root.max_sequences * (new - 1)) // new
        return self._derived(f"{axis.name} * {old}/{new}", steps, (axis, self._ratio), axis)

    def _sources(self, input: Tensors, axes: Sequence[Axis], out: RegroupedAxis) -> Tensor:
        (starts, lengths), (old, new) = _spans(axes[0]), self._ratio
        sequence, step = out.fill((lengths * old + new - 1) // new)
        piece = step[:, None] * new + torch.arange(new, device=out.device)
        rows = starts[sequence, None] + piece // old * axes[0].streams
        return torch.where(piece // old < lengths[sequence, None], rows * old + piece % old, -1)
