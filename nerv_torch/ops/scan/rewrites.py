"""Plain formulas for the torch functions whose ops differ between devices, or hide a GEMM or a per-unit parameter."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode


def _lstm_cell(
    x: Tensor, state: Sequence[Tensor], w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> Any:
    i, f, g, o = (F.linear(x, w_ih, b_ih) + F.linear(state[0], w_hh, b_hh)).chunk(4, 1)
    c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def _gru_cell(x: Tensor, h: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None) -> Tensor:
    (x_r, x_z, x_k), (h_r, h_z, h_k) = F.linear(x, w_ih, b_ih).chunk(3, 1), F.linear(h, w_hh, b_hh).chunk(3, 1)
    k = (x_k + (x_r + h_r).sigmoid() * h_k).tanh()
    return k + (x_z + h_z).sigmoid() * (h - k)


def _scaled(x: Tensor, weight: Tensor | None, bias: Tensor | None = None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _rms_norm(input: Tensor, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Tensor:
    wide = input.to(torch.promote_types(input.dtype, torch.float32))
    mean_square = (wide * wide).mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    normalized = wide * (mean_square + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt()
    return _scaled(normalized.to(input.dtype), weight)


def _batch_norm(
    input: Tensor, mean: Tensor, variance: Tensor, *, weight: Any, bias: Any, eps: float, **rest: Any
) -> Any:
    """In evaluation, since observe.py refuses it in training."""
    if input.dim() != 2:
        return F.batch_norm(input, mean, variance, weight, bias, eps=eps, **rest)
    scale = _scaled((variance + eps).rsqrt(), weight)
    return _scaled(input, scale.to(input.dtype), _scaled(-mean, scale, bias).to(input.dtype))


_FORMULAS: dict[Any, Callable[..., Any]] = {
    torch.lstm_cell: _lstm_cell,
    torch.gru_cell: _gru_cell,
    torch.rms_norm: _rms_norm,
    F.rms_norm: _rms_norm,
    F.batch_norm: _batch_norm,
}


class PlainFormulas(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _FORMULAS.get(func, func)(*args, **(kwargs or {}))


def _addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    return a @ b + bias if beta == alpha == 1 else NotImplemented


def _layer_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Any:
    if weight is None and bias is None:
        return NotImplemented
    y, *statistics = torch.native_layer_norm(x, shape, None, None, eps)
    return _scaled(y, weight, bias).to(y.dtype), *statistics


# These leave `mm` as the one kind of GEMM, and every per-unit parameter as the operand of an elementwise op.
DECOMPOSITIONS: dict[Any, Any] = {
    torch.ops.aten.addmm.default: _addmm,
    torch.ops.aten.native_layer_norm.default: _layer_norm,
}
