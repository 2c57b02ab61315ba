"""One forward or backward pass of a recurrent layer over a whole sequence, with no autograd."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._library import kernel

WEIGHTS = "Tensor? w_ih, Tensor w_hh, Tensor? w_proj, Tensor? b_ih, Tensor? b_hh, Tensor? peepholes"
OPTIONS = "Tensor? lengths, Tensor? reset, int[] settings, float cell_clip"

_forward = kernel(
    "recurrent",
    f"Tensor x, {WEIGHTS}, Tensor? h0, Tensor? c0, {OPTIONS}, "
    "Tensor(a!) y, Tensor(b!) h_n, Tensor(c!)? c_n, Tensor(d!)? saved, int run=-1",
)
_backward = kernel(
    "recurrent_backward",
    f"Tensor x, {WEIGHTS}, {OPTIONS}, Tensor saved, Tensor dy, Tensor? dh_n, Tensor? dc_n, "
    "Tensor(a!)? dx, Tensor(b!)? dw_ih, Tensor(c!)? dw_hh, Tensor(d!)? dw_proj, Tensor(e!)? db_ih, Tensor(f!)? db_hh, "
    "Tensor(g!)? dpeepholes, Tensor(h!)? dh0, Tensor(i!)? dc0, int run=-1",
)

# Each in the order of its enum in csrc/recurrent. A cell has its gates, and that many more planes to save.
CELLS = {"rnn": (1, 0), "lstm": (4, 1), "lstmp": (4, 2), "gru": (3, 1), "gru_before": (3, 1)}
ACTIVATIONS = ("sigmoid", "tanh", "relu", "identity")
PATHS = ("fastest", "stepped", "persistent16", "persistent32")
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

    w_ih: Tensor | None  # [gates * hidden, inputs]; None if x is that product already
    w_hh: Tensor  # [gates * hidden, outputs]
    w_proj: Tensor | None = None  # [outputs, hidden]
    b_ih: Tensor | None = None  # [gates * hidden]
    b_hh: Tensor | None = None
    peepholes: Tensor | None = None  # [3, hidden], for i, f and o


class Saved(NamedTuple):
    """What `backward` needs. None of it may change in between."""

    x: Tensor
    weights: Weights
    lengths: Tensor | None
    reset: Tensor | None
    settings: Sequence[int]
    clip: float
    activations: Tensor


class Gradients(NamedTuple):
    x: Any
    w_ih: Any
    w_hh: Any
    w_proj: Any
    b_ih: Any
    b_hh: Any
    peepholes: Any
    h0: Any
    c0: Any


def has_cell(settings: Sequence[int]) -> bool:
    return _SHAPES[settings[0]][0] == 4


@functools.cache
def architecture(gpu: int) -> int:
    """The compute capability of the GPU with this index, such as 75 for a T4."""
    major, minor = torch.cuda.get_device_capability(gpu)
    return 10 * major + minor


def has_bfloat16(x: Tensor) -> bool:
    """Whether the device of `x` can run a pass in bfloat16."""
    return not x.is_cuda or architecture(x.get_device()) >= 80


def room_to_save(x: Tensor, w_hh: Tensor, settings: Sequence[int], dtype: torch.dtype) -> Tensor:
    """csrc/recurrent/layer.h divides it up."""
    (steps, batch, _), (rows, outputs), (gates, extras) = x.shape, w_hh.shape, _SHAPES[settings[0]]
    size = steps * (gates + extras) * _padded(rows // gates) + (steps + 1) * _padded(outputs)
    return empty(x, torch.float32 if x.is_cpu and dtype.itemsize < 4 else dtype, batch * size)


def empty(beside: Tensor, dtype: torch.dtype, *shape: int) -> Tensor:
    """`new_empty`, which takes half as long again when it is given a dtype."""
    return beside.new_empty(*shape) if beside.dtype is dtype else beside.new_empty(*shape, dtype=dtype)


def _padded(width: int) -> int:
    return (width + _UNIT_MULTIPLE - 1) // _UNIT_MULTIPLE * _UNIT_MULTIPLE


def forward(
    cell: Cell,
    x: Tensor,
    weights: Weights,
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

    The states in `out` may be h0 and c0 themselves, and may be float32.
    """
    settings, clip = cell.settings(reverse, tf32), cell.clip or math.inf
    activations = room_to_save(x, weights.w_hh, settings, x.dtype) if train else None
    _forward(x, *weights, h0, c0, lengths, reset, settings, clip, *out, activations)
    return None if activations is None else Saved(x, weights, lengths, reset, settings, clip, activations)


def backward(
    saved: Saved, dy: Tensor, dh_n: Tensor | None, dc_n: Tensor | None, wanted: Sequence[bool | Tensor]
) -> Gradients:
    """`wanted` has an entry for each field of the result: False to skip it, True to make it, or a tensor to fill."""
    x, weights, lengths, reset, settings, clip, activations = saved
    gradients = [
        want if isinstance(want, Tensor) else torch.empty_like(of) if want and of is not None else None
        for want, of in zip(wanted, (x, *weights), strict=False)
    ]
    rows, outputs = weights.w_hh.shape
    for want, width in zip(wanted[-2:], (outputs, rows // 4), strict=True):
        gradients.append(want if isinstance(want, Tensor) else dy.new_empty((x.size(1), width)) if want else None)
    _backward(x, *weights, lengths, reset, settings, clip, activations, dy, dh_n, dc_n, *gradients)
    return Gradients(*gradients)
