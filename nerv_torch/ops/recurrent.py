"""Differentiable LSTM, GRU and RNN layers over whole sequences.

x is [steps, batch, inputs] and a state is [batch, width]. Weights have torch's layout and gate order; with `w_ih=None`,
x is the input GEMM's result already. All three functions take:

    lengths    [batch]: each stream's valid steps. Later outputs are zero, and the final state is the last valid one.
    reset      bool [steps, batch]: True at the first frame of a new sequence.
    offsets    [batch + 1]: x and y are then ragged, with one row a frame. `max_length`, any bound on the longest
               sequence, saves the wait for the device.
    reverse    runs from each stream's last valid step to its first.
    precision  "tf32" or "fp32", for float32 on a GPU. None follows torch's own recurrent modules.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import recurrent_folded, recurrent_stack, recurrent_traced, recurrent_unrolled
from ._modes import is_ordinary
from ._torch_private import any_requires_grad
from .recurrent_packing import run_ragged
from .recurrent_pass import SLOTS, Cell, Weights
from .recurrent_stack import Layout, Plan, RecurrentStack
from .recurrent_traced import AS_CUDNN, cudnn_uses_tf32


def lstm(
    x: Tensor,
    w_ih: Tensor | None,
    w_hh: Tensor,
    bias: Tensor | None = None,
    h0: Tensor | None = None,
    c0: Tensor | None = None,
    *,
    b_hh: Tensor | None = None,
    peepholes: Tensor | None = None,
    w_proj: Tensor | None = None,
    cell_clip: float | None = None,
    activations: Sequence[str] = ("sigmoid", "tanh", "tanh"),
    **options: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """One LSTM layer of H cells, in one direction. Its output is P wide: H, unless there is a projection.

    Args:
        x: `[T, B, I]`. With `w_ih=None` it is `[T, B, 4 H]`, already multiplied by the input weights.
        w_ih, w_hh: `[4 H, I]` and `[4 H, P]`, with the gates in the order i, f, g, o.
        bias, b_hh: `[4 H]` or None. They add up.
        h0, c0: the first state, `[B, P]` and `[B, H]`. None is zeros.
        peepholes: `[3, H]`, the cell's weights in the input, forget and output gates.
        w_proj: `[P, H]`, the projection.
        cell_clip: clamps the cell to `[-cell_clip, cell_clip]` at every step.
        activations: of the gates, the candidate and the cell. Each is "sigmoid", "tanh", "relu" or "identity".
        options: `lengths`, `reset`, `offsets`, `max_length`, `reverse` and `precision`; see this module's docstring.

    Returns:
        The outputs `[T, B, P]`, and the last state: `[B, P]` and `[B, H]`.
    """
    cell = Cell("lstm" if w_proj is None else "lstmp", tuple(activations), cell_clip)
    return _run(cell, x, Weights(w_ih, w_hh, w_proj, bias, b_hh, peepholes), h0, c0, **options)


def gru(
    x: Tensor,
    w_ih: Tensor | None,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
    h0: Tensor | None = None,
    *,
    reset_after: bool = True,
    origin_mode: bool = False,
    activations: Sequence[str] = ("sigmoid", "tanh"),
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """One GRU layer of H units, in one direction. Returns the outputs `[T, B, H]` and the last state `[B, H]`.

    Args:
        x: `[T, B, I]`. With `w_ih=None` it is `[T, B, 3 H]`, already multiplied by the input weights.
        w_ih, w_hh: `[3 H, I]` and `[3 H, H]`, for the reset gate, the update gate and the candidate, in that order.
        b_ih, b_hh: `[3 H]` or None.
        h0: the first state `[B, H]`. None is zeros.
        reset_after: False gives the GRU of NERV and Paddle, whose reset gate acts before the recurrent GEMM.
        origin_mode: swaps the update gate u and 1 - u.
        activations: of the gates and the candidate.
        options: as in `lstm`.
    """
    cell = Cell("gru" if reset_after else "gru_before", (*activations, "identity"), None, origin_mode)
    return _run(cell, x, Weights(w_ih, w_hh, None, b_ih, b_hh), h0, None, **options)[:2]


def rnn(
    x: Tensor,
    w_ih: Tensor | None,
    w_hh: Tensor,
    bias: Tensor | None = None,
    h0: Tensor | None = None,
    *,
    b_hh: Tensor | None = None,
    activation: str = "tanh",
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """One plain recurrent layer of H units. Returns the outputs `[T, B, H]` and the last state `[B, H]`.

    Args:
        x: `[T, B, I]`. With `w_ih=None` it is `[T, B, H]`, already multiplied by the input weights.
        w_ih, w_hh: `[H, I]` and `[H, H]`.
        bias, b_hh: `[H]` or None. They add up.
        h0: the first state `[B, H]`. None is zeros.
        activation: "sigmoid", "tanh", "relu" or "identity".
        options: as in `lstm`.
    """
    cell = Cell("rnn", ("identity", activation, "identity"))
    return _run(cell, x, Weights(w_ih, w_hh, None, bias, b_hh), h0, None, **options)[:2]


def _run(
    cell: Cell,
    x: Tensor,
    weights: Weights,
    h0: Tensor | None,
    c0: Tensor | None,
    lengths: Tensor | None = None,
    reset: Tensor | None = None,
    reverse: bool = False,
    precision: str | None = None,
    path: str = "fastest",
    offsets: Tensor | None = None,
    max_length: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    cell = cell._replace(path=path)

    def run(x: Tensor, states: Sequence[Any], lengths: Tensor | None, starts: Tensor | None) -> tuple[Tensor, Any]:
        y, *final = run_layers(cell, x, weights, states[0], states[1], (lengths, reset, starts), (reverse,), precision)
        return y, final

    if offsets is not None and (lengths is not None or reset is not None):
        raise ValueError(f"{cell.kind}: a ragged batch takes neither lengths nor reset")
    states = h0, c0
    y, (h_n, c_n) = (
        run(x, states, lengths, None) if offsets is None else run_ragged(run, x, offsets, states, max_length)
    )
    return y, h_n, c_n


def run_layers(
    cell: Cell,
    x: Tensor,
    weights: Sequence[Any],
    h0: Tensor | None,
    c0: Tensor | None,
    layout: Layout,
    reversals: tuple[bool, ...],
    precision: str | None = None,
    dropout: float = 0.0,
    stacked: bool = False,
    batch_sizes: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """y, h_n and c_n of layers that each run once for every entry of `reversals`, with a `Weights` for each run.

    `weights` is their concatenation. If `stacked`, states are [runs, batch, width]; otherwise there is one run.
    `batch_sizes` are those of the PackedSequence that `layout` describes, if there is one.
    """
    if precision not in ("tf32", "fp32", None):
        raise ValueError(f"{cell.kind}: precision must be 'tf32', 'fp32' or None, got {precision!r}")
    dtype, on_gpu, tensors, (lengths, reset, starts) = x.dtype, x.is_cuda, (x, h0, c0, *weights), layout
    traced = torch.compiler.is_compiling() or not is_ordinary(tensors + layout)
    device = "cuda" if on_gpu else "cpu"
    if torch.is_autocast_enabled(device) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)  # The kernels cast their operands as they read them.
    else:
        _check_dtypes(cell, dtype, (*weights, h0, c0))
    if lengths is not None:
        lengths = lengths.long() if lengths.dtype == torch.int32 else lengths.contiguous()
    if reset is not None:
        reset = reset.contiguous()
    layout = lengths, reset, starts

    training = not traced and torch.is_grad_enabled() and any_requires_grad(*tensors)
    foldable = cell.kind == "lstmp" and stacked and not (traced or training) and h0 is None
    if foldable and recurrent_folded.pays(x, weights, layout, dtype):
        plain = cell._replace(kind="lstm")
        run = functools.partial(run_layers, plain, h0=None, c0=None, layout=layout, reversals=reversals, stacked=True)
        return recurrent_folded.forward(run, x, weights, len(reversals), dtype, dropout)

    tf32 = 0
    if on_gpu and dtype == torch.float32:
        tf32 = precision == "tf32" if precision else AS_CUDNN if traced else cudnn_uses_tf32()
    if cell.clip is not None:  # a remembered plan's key is hashed, which an array cannot be
        cell = cell._replace(clip=float(cell.clip))
    plan = (_plan if traced else _remembered_plan)(cell, reversals, tf32, dtype, dropout, stacked)
    if traced and recurrent_unrolled.is_needed(*tensors):
        return recurrent_unrolled.forward(plan, x, h0, c0, layout, weights)
    if traced:
        return recurrent_traced.forward(plan, x, h0, c0, layout, weights)
    if training:
        if batch_sizes is not None and cell.kind in ("lstm", "lstmp") and on_gpu:
            plan = plan._replace(batch_sizes=batch_sizes.tolist())
        return RecurrentStack.apply(plan, x, h0, c0, *layout, *weights)
    return recurrent_stack.forward(plan, x, h0, c0, layout, weights, math.inf)[:3]


def _plan(cell: Cell, reversals: Sequence[bool], tf32: int, dtype: torch.dtype, dropout: float, stacked: bool) -> Plan:
    return Plan([cell.settings(reverse, tf32) for reverse in reversals], cell.clip or math.inf, dtype, dropout, stacked)


_remembered_plan = functools.lru_cache(_plan)


def _check_dtypes(cell: Cell, dtype: torch.dtype, weights_and_states: Sequence[Tensor | None]) -> None:
    for tensor in weights_and_states:
        if tensor is not None and tensor.dtype is not dtype and (tensor.dtype != torch.float32 or dtype.itemsize > 4):
            at = [other is tensor for other in weights_and_states].index(True)
            name = (*Weights._fields * (len(weights_and_states) // SLOTS), "h0", "c0")[at]
            raise RuntimeError(f"{cell.kind}: the dtype of {name} is {tensor.dtype}, but that of x is {dtype}")
