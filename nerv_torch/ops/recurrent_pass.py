"""One forward or backward pass of a recurrent layer over a whole sequence, with no autograd."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import extension
from ._library import kernel

# `weights` and `gradients` have a `Weights` for each direction. csrc/recurrent/arguments.h explains the rest.
_OPTIONS = "Tensor? lengths, Tensor? reset, Tensor? starts, int[] settings, float cell_clip"
_forward = kernel(
    "recurrent",
    f"Tensor x, Tensor?[] weights, Tensor? h0, Tensor? c0, {_OPTIONS}, "
    "Tensor(a!) y, Tensor(b!) h_n, Tensor(c!)? c_n, Tensor(d!)? saved, int run",
)
_backward = kernel(
    "recurrent_backward",
    f"Tensor x, Tensor?[] weights, {_OPTIONS}, Tensor saved, Tensor dy, Tensor? dh_n, Tensor? dc_n, "
    "Tensor(a!)? dx, Tensor(b!)?[] gradients, Tensor(c!)? dh0, Tensor(d!)? dc0, Tensor(e!)? scratch, "
    "bool at_peak, int[] batch_sizes, int run",
)

# Each in the order of its enum in csrc/recurrent. A cell has its gates, and whether it saves the planes that
# direction.h there calls `extra` and `middle`.
CELLS = {"rnn": (1, 0, 0), "lstm": (4, 1, 0), "lstmp": (4, 1, 1), "gru": (3, 1, 0), "gru_before": (3, 0, 1)}
ACTIVATIONS = ("sigmoid", "tanh", "relu", "identity")
PATHS = ("fastest", "stepped", "persistent16", "persistent32", "compact", "narrow", "streamed")
_KINDS, _SHAPES = list(CELLS), list(CELLS.values())
_UNIT_MULTIPLE = 32


class Settings(NamedTuple):
    """The choices of one call, as the kernels take them. `Cell.settings` makes them."""

    cell: int
    gate: int
    candidate: int
    cell_activation: int
    gate_keeps_state: int
    reverse: int
    tf32: int
    path: int


class Cell(NamedTuple):
    """Which equations a layer follows. A plain RNN uses the candidate's activation."""

    kind: str  # one of CELLS
    activations: Sequence[str] = ("sigmoid", "tanh", "tanh")  # of the gates, the candidate and the cell
    clip: float | None = None
    origin_mode: bool = False  # swaps a GRU's u and 1 - u
    path: str = "fastest"  # tests and benchmarks can name a time loop

    def settings(self, reverse: bool, tf32: int) -> list[int]:
        for name in self.activations:
            if name not in ACTIVATIONS:
                raise ValueError(f"{self.kind}: an activation must be one of {ACTIVATIONS}, got {name!r}")
        if self.clip is not None and not self.clip > 0:
            raise ValueError(f"{self.kind}: cell_clip must be positive or None, got {self.clip}")
        keeps = (self.kind == "gru") != self.origin_mode
        gate, candidate, cell = map(ACTIVATIONS.index, self.activations)
        kind, path = _KINDS.index(self.kind), PATHS.index(self.path)
        return list(Settings(kind, gate, candidate, cell, int(keeps), int(reverse), int(tf32), path))


class Weights(NamedTuple):
    """In torch's layout and gate order, with any strides. They may be float32 masters of a 16-bit pass."""

    w_ih: Tensor | None  # [gates * hidden, inputs]; None if x is already multiplied by it
    w_hh: Tensor  # [gates * hidden, outputs]
    w_proj: Tensor | None = None  # [outputs, hidden]
    b_ih: Tensor | None = None  # [gates * hidden]
    b_hh: Tensor | None = None
    peepholes: Tensor | None = None  # [3, hidden], for i, f and o


SLOTS = len(Weights._fields)


class Saved(NamedTuple):
    """What `backward` needs. None of it may change in between."""

    x: Tensor
    weights: Sequence[Any]
    lengths: Tensor | None
    reset: Tensor | None
    settings: Sequence[int]
    clip: float
    activations: Tensor
    starts: Tensor | None = None  # of a packed batch


class Gradients(NamedTuple):
    x: Any
    weights: Sequence[Any]
    h0: Any
    c0: Any


def has_cell(settings: Sequence[int]) -> bool:
    return _SHAPES[settings[0]][0] == 4


def has_bfloat16(x: Tensor) -> bool:
    """Whether the device of `x` can run a pass in bfloat16."""
    return not x.is_cuda or extension.gpu(x.get_device()).architecture >= 80


def batch_size(x: Tensor, lengths: Any, starts: Tensor | None) -> int:
    """The number of streams, in a padded or a packed batch."""
    return x.shape[1] if starts is None else lengths.shape[0]


def room_to_save(
    x: Tensor, w_hh: Tensor, settings: Sequence[int], dtype: torch.dtype, batch: int, directions: int, spare: bool
) -> Tensor:
    """For the activations that the backward pass needs. csrc/recurrent/direction.h divides it up.

    With `spare` the gates get one more step, which lets the backward pass put their gradients in their place.
    """
    (gates, extra, middle), (gate_rows, outputs) = _SHAPES[settings[0]], w_hh.shape
    rows, hidden = x.shape[0] * batch if x.dim() == 3 else x.shape[0], padded(gate_rows // gates)
    size = rows * (gates + extra) * hidden + (rows + batch) * (middle * hidden + padded(outputs))
    size += batch * gates * hidden if spare else 0
    return empty(x, torch.float32 if x.is_cpu and dtype.itemsize < 4 else dtype, directions * size)


def empty(beside: Tensor, dtype: torch.dtype, *shape: int) -> Tensor:
    """`new_empty`, which takes half as long again when it is given a dtype."""
    return beside.new_empty(*shape) if beside.dtype is dtype else beside.new_empty(*shape, dtype=dtype)


def padded(width: int) -> int:
    """The units that the time loops run for a layer of that width."""
    return (width + _UNIT_MULTIPLE - 1) // _UNIT_MULTIPLE * _UNIT_MULTIPLE


def forward(
    cell: Cell,
    x: Tensor,
    weights: Sequence[Any],
    h0: Tensor | None,
    c0: Tensor | None,
    lengths: Tensor | None,
    reset: Tensor | None,
    reverse: bool,
    tf32: bool,
    train: bool,
    out: tuple[Tensor, Tensor, Tensor | None],
) -> Saved | None:
    """Writes y, h_n and c_n into `out`, and with `train` returns what `backward` needs. The pass has x's dtype.

    The states in `out` may be h0 and c0 themselves, and may be float32. `weights` is a `Weights`, or two in a row for
    both directions. Then the second runs the other way, y has both side by side, and states are [2, batch, width].
    """
    settings, clip, directions = cell.settings(reverse, tf32), cell.clip or math.inf, len(weights) // SLOTS
    activations = room_to_save(x, weights[1], settings, x.dtype, x.size(1), directions, False) if train else None
    _forward(x, weights, h0, c0, lengths, reset, None, settings, clip, *out, activations, 0 if directions == 2 else -1)
    return None if activations is None else Saved(x, weights, lengths, reset, settings, clip, activations)


def backward(
    saved: Saved, dy: Tensor, dh_n: Tensor | None, dc_n: Tensor | None, wanted: Sequence[bool | Tensor]
) -> Gradients:
    """`wanted` has an entry for x, each weight, h0 and c0: False to skip it, True to make it, or a tensor to fill."""
    x, weights, lengths, reset, settings, clip, activations, starts = saved
    gradients = [
        want if isinstance(want, Tensor) else torch.empty_like(of) if want and of is not None else None
        for want, of in zip(wanted, (x, *weights), strict=False)
    ]
    both, (rows, outputs) = len(weights) > SLOTS, weights[1].shape
    streams = (2, batch_size(x, lengths, starts))[not both :]
    for want, width in zip(wanted[-2:], (outputs, rows // 4), strict=True):
        gradients.append(want if isinstance(want, Tensor) else dy.new_empty((*streams, width)) if want else None)
    dx, *d_weights, dh0, dc0 = gradients
    options = lengths, reset, starts, settings, clip
    written = dx, d_weights, dh0, dc0, None
    _backward(x, weights, *options, activations, dy, dh_n, dc_n, *written, False, (), 0 if both else -1)
    return Gradients(dx, d_weights, dh0, dc0)
