"""Differentiable LSTM, GRU and RNN layers over whole sequences.

x is [steps, batch, inputs] and a state is [batch, width]. Weights have torch's layout and gate order; with `w_ih=None`,
x is the input product already. All three functions take:

    lengths    [batch]: each stream's valid steps. Later outputs are zero, and the final state is the last valid one.
    reset      bool [steps, batch]: True at the first frame of a new sequence.
    offsets    [batch + 1]: x and y are then ragged, with one row a frame. `max_length`, any bound on the longest
               sequence, saves the wait for the device.
    reverse    runs from each stream's last valid step to its first.
    precision  "tf32" or "fp32", for float32 on a GPU. None follows torch.backends.cudnn.rnn.fp32_precision.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import recurrent_pass
from ._library import bare, library
from .ragged import sequence_pad, sequence_unpad
from .recurrent_pass import OPTIONS, WEIGHTS, Cell, Saved, Settings, Weights

_PRECISIONS = {"fp32": 0, "tf32": 1, None: 2}  # the last is looked up at each call, in a compiled graph too
_TF32 = Settings._fields.index("tf32")
_NO_SECOND_ORDER = (
    "nerv_torch's recurrent layers have no double backward. For second derivatives, call "
    "nerv_torch.nn.swap_recurrent(model, to='torch') and run under torch.backends.cudnn.flags(enabled=False)."
)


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
    """Returns y, h_n and c_n. `b_hh` is added to `bias`. `activations` are for the gates, candidate and cell."""
    cell = Cell("lstm" if w_proj is None else "lstmp", activations, cell_clip)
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
    """Returns y and h_n. `reset_after=False` is NERV's and Paddle's GRU; `origin_mode` swaps u and 1 - u."""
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
    """Returns y and h_n. `b_hh` is added to `bias`."""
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
    if offsets is not None:
        if lengths is not None or reset is not None:
            raise ValueError(f"{cell.kind}: a ragged batch takes neither lengths nor reset")
        padded = sequence_pad(x, offsets, max_length)
        y, h_n, c_n = _run(cell, padded, weights, h0, c0, offsets.diff(), None, reverse, precision, path)
        return sequence_unpad(y, offsets, x.size(0)), h_n, c_n
    if precision not in _PRECISIONS:
        raise ValueError(f"{cell.kind}: precision must be 'tf32', 'fp32' or None, got {precision!r}")
    dtype, device = x.dtype, "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(device) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)  # The kernels cast their operands as they read them.
    else:
        master = torch.promote_types(dtype, torch.float32)
        for name, tensor in zip((*Weights._fields, "h0", "c0"), (*weights, h0, c0), strict=True):
            if tensor is not None and tensor.dtype != dtype and tensor.dtype != master:
                raise RuntimeError(f"{cell.kind}: the dtype of {name} is {tensor.dtype}, but that of x is {dtype}")
    if lengths is not None:
        lengths = lengths.long() if lengths.dtype == torch.int32 else lengths.contiguous()
    if reset is not None:
        reset = reset.contiguous()

    tensors = (x, *weights, h0, c0)
    train = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
    tf32 = _PRECISIONS[precision] if dtype == torch.float32 and x.is_cuda else 0
    settings = (cell if path == cell.path else cell._replace(path=path)).settings(reverse, tf32)
    # All three do the same work. Eager calls skip the dispatcher's Python autograd wrapper, which is slow.
    call = torch.ops.nerv.recurrent if torch.compiler.is_compiling() else _Recurrent.apply if train else _forward
    return call(*tensors, lengths, reset, settings, cell.clip or math.inf, dtype, train)[:3]


def _resolved(settings: Sequence[int]) -> Sequence[int]:
    if settings[_TF32] != _PRECISIONS[None]:
        return settings
    tf32 = torch.backends.cudnn.rnn.fp32_precision == "tf32"  # type: ignore[attr-defined]
    return [*settings[:_TF32], int(tf32), *settings[_TF32 + 1 :]]


def _forward(x: Tensor, w_ih: Tensor | None, w_hh: Tensor, *rest: Any) -> tuple[Any, ...]:
    *inputs, settings, clip, dtype, train = rest
    outputs = recurrent_pass.allocate(x, w_hh, settings, dtype, train)
    bare.recurrent(x, w_ih, w_hh, *inputs, _resolved(settings), clip, *outputs)
    return outputs


def _forward_op(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(0) if output is None else output for output in _forward(x, *rest))


def _backward(x: Tensor, *rest: Any) -> Sequence[Tensor | None]:
    *weights, lengths, reset, settings, clip, activations, dy, dh_n, dc_n, wanted = rest
    saved = Saved(x, Weights(*weights), lengths, reset, _resolved(settings), clip, activations)
    return recurrent_pass.backward(saved, dy, dh_n, dc_n, wanted)


def _backward_op(*arguments: Any) -> list[Tensor]:
    return [gradient for gradient in _backward(*arguments) if gradient is not None]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    *tensors, _h0, _c0, lengths, reset, ctx.settings, ctx.clip, ctx.dtype, ctx.train = inputs
    ctx.save_for_backward(*tensors, lengths, reset, output[3])
    ctx.mark_non_differentiable(output[3])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dy: Any, dh_n: Any, dc_n: Any, _: Any, traceable: bool = True) -> tuple[Any, ...]:
    if torch.is_grad_enabled():
        raise RuntimeError(_NO_SECOND_ORDER)
    if not ctx.train:
        raise RuntimeError("this recurrent layer was exported for inference: export it with gradients on to train it")
    x, w_ih, w_hh, *others, activations = ctx.saved_tensors
    if dy is None:
        dy = x.new_zeros((), dtype=ctx.dtype).expand(x.size(0), x.size(1), w_hh.size(1))
    dc_n = dc_n if recurrent_pass.has_cell(ctx.settings) else None
    wanted = ctx.needs_input_grad[:9]
    arguments = (x, w_ih, w_hh, *others, ctx.settings, ctx.clip, activations, dy, dh_n, dc_n, wanted)
    if not traceable:
        return *_backward(*arguments), *[None] * 6
    made = iter(torch.ops.nerv.recurrent_backward(*arguments))
    return *[next(made) if want else None for want in wanted], *[None] * 6


class _Recurrent(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Any, ...]:
        outputs = _forward(*inputs)
        _keep(ctx, inputs, outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *errors: Any) -> tuple[Any, ...]:
        dy, dh_n, dc_n, _ = errors
        return _differentiate(ctx, dy, dh_n, dc_n, _, traceable=False)


def _define(schema: str, run: Any) -> None:
    name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    library.impl(name, run, "CompositeExplicitAutograd")
    library.impl(name, run, "Meta")


_define(
    f"recurrent(Tensor x, {WEIGHTS}, Tensor? h0, Tensor? c0, {OPTIONS}, ScalarType dtype, bool train)"
    " -> (Tensor y, Tensor h_n, Tensor c_n, Tensor saved)",
    _forward_op,
)
_define(
    f"recurrent_backward(Tensor x, {WEIGHTS}, {OPTIONS}, Tensor saved, Tensor dy, Tensor? dh_n, Tensor? dc_n,"
    " bool[] wanted) -> Tensor[]",
    _backward_op,
)
torch.library.register_autograd("nerv::recurrent", _differentiate, setup_context=_keep, lib=library)
