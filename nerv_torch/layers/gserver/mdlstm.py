"""The multi-dimensional LSTM of Graves, Fernandez and Schmidhuber (2007), a diagonal of its grid at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import pad


class MDLSTM(nn.Module):
    """A sequence's frames are the cells of an N-dimensional grid, in row-major order.

    A frame holds its cell's inputs to the candidate, the input gate, N forget gates and the output gate, each of H
    units, so an affine layer comes first. The output is H wide.

    Args:
        shape: the sizes of the grid's axes after the first, whose size follows from the sequence's length.
        directions: for each of the N axes, True to run forward along it. All are by default.
    """

    def __init__(self, widths: Sequence[int], *, shape: list[int], directions: list[bool] | None = None) -> None:
        super().__init__()
        rank = 1 + len(shape)
        directions = [True] * rank if directions is None else directions
        units, rest = divmod(widths[0], 3 + rank)
        if rest or len(directions) != rank or min(shape, default=1) < 1:
            raise ValueError(
                f"a grid of {rank} axes needs positive sizes, {rank} directions and a width that is a multiple of "
                f"{3 + rank}, not {shape}, {directions} and {widths[0]}"
            )
        self._shape, self._flipped = shape, [axis for axis, forward in enumerate(directions, 1) if not forward]
        self.weight = nn.Parameter(torch.empty(units, widths[0]).uniform_(-(units**-0.5), units**-0.5))
        self.bias = nn.Parameter(torch.zeros(widths[0]))
        self.peepholes = nn.Parameter(torch.zeros(2 + rank, units))  # of the input, forget and output gates

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        """`[sequences, frames, H]` from `[sequences, frames, (3 + N) H]`, whose `mask` is False for padding."""
        frames, shape = x.shape[1], self._shape
        cells = pad(torch.cat([x + self.bias, mask[..., None]], 2), (0, 0, 0, -frames % math.prod(shape)))
        grid = cells.unflatten(1, (-1, *shape)).flip(self._flipped)
        for axis in range(2, grid.dim() - 1):
            grid = _skewed(grid, axis)

        # Index `d` of the first axis is now the diagonal whose coordinates add up to `d`.
        h = c = x.new_zeros(len(x), *shape, len(self.weight))
        outputs = []
        for diagonal in grid.unbind(1):
            hs, cs = _predecessors(h), _predecessors(c)
            gates = (diagonal[..., :-1] + hs.sum(-2) @ self.weight).unflatten(-1, (-1, len(self.weight)))
            candidate, keep, forget, show = gates.split([1, 1, cs.shape[-2], 1], -2)
            keep = (keep + self.peepholes[0] * cs.sum(-2, keepdim=True)).sigmoid()
            kept = ((forget + self.peepholes[1:-1] * cs).sigmoid() * cs).sum(-2)
            c = ((keep * candidate.tanh())[..., 0, :] + kept) * diagonal[..., -1:]
            h = (show[..., 0, :] + self.peepholes[-1] * c).sigmoid() * c.tanh()
            outputs.append(h)

        grid = torch.stack(outputs, 1)
        for axis in range(2, grid.dim() - 1):
            grid = _unskewed(grid, axis)
        return grid.flip(self._flipped).flatten(1, -2)[:, :frames]


def _predecessors(diagonal: Tensor) -> Tensor:
    """`[sequences, *shape, N, H]`: what the last diagonal holds one cell back along each axis, or zeros at an edge."""
    shifted = [pad(diagonal, (0, 0) * (diagonal.dim() - 1 - axis) + (1, -1)) for axis in range(1, diagonal.dim() - 1)]
    return torch.stack([diagonal, *shifted], -2)


def _skewed(grid: Tensor, axis: int) -> Tensor:
    """Moves the cells at index `j` of `axis` by `j` along axis 1, by reading padded lines at a shorter pitch."""
    lines = grid.movedim((axis, 1), (-2, -1))
    count, length = lines.shape[-2:]
    flat = pad(lines, (0, count)).flatten(-2)[..., : count * (length + count - 1)]
    return flat.unflatten(-1, (count, -1)).movedim((-2, -1), (axis, 1))


def _unskewed(grid: Tensor, axis: int) -> Tensor:
    lines = grid.movedim((axis, 1), (-2, -1))
    count, length = lines.shape[-2:]
    back = pad(lines.flatten(-2), (0, count)).unflatten(-1, (count, -1))
    return back[..., : length - count + 1].movedim((-2, -1), (axis, 1))
