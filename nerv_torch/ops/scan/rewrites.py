"""Plain formulas for the torch functions whose ops differ between devices, or hide a GEMM or a per-unit parameter."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

aten = torch.ops.aten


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


def _einsum(equation: Any, *operands: Any) -> Tensor:
    """A product of rows with a weight as one GEMM. A weight for each of a few heads becomes a block-diagonal one."""
    match = re.fullmatch(r"([a-z]+),([a-z]+)->([a-z]+)", str(equation).replace(" ", ""))
    if match and len(operands) == 2:
        *terms, result = match.groups()
        sides = sorted(zip(terms, operands, strict=True), key=lambda side: result[0] not in side[0])
        (of_rows, rows), (of_weight, weight) = sides
        heads = {index: size for index, size in zip(of_rows[1:], rows.shape[1:], strict=True) if index in result}
        has_rows, summed = of_rows[0] == result[0] and result[0] not in of_weight, set(of_rows) - set(result)
        if has_rows and summed and summed <= set(of_weight) and math.prod(heads.values()) <= 16:
            factors = ",".join([of_weight, *(index + index.upper() for index in heads)])
            columns = "".join(index.upper() if index in heads else index for index in result[1:])
            identities = (torch.eye(size, dtype=weight.dtype, device=weight.device) for size in heads.values())
            dense = torch.einsum(f"{factors}->{of_rows[1:]}{columns}", weight, *identities)
            product = rows.flatten(1) @ dense.reshape(rows[0].numel(), -1)
            return product.view(len(rows), *dense.shape[rows.dim() - 1 :])
    return torch.einsum(equation, *operands)


_FORMULAS: dict[Any, Callable[..., Any]] = {
    torch.lstm_cell: _lstm_cell,
    torch.gru_cell: _gru_cell,
    torch.rms_norm: _rms_norm,
    F.rms_norm: _rms_norm,
    F.batch_norm: _batch_norm,
    torch.einsum: _einsum,
}


class PlainFormulas(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _FORMULAS.get(func, func)(*args, **(kwargs or {}))


def _addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    product = a @ b if alpha == 1 else a @ b * alpha
    return product.add(bias, alpha=beta) if beta else product


def _new_full(like: Tensor, size: Sequence[int], value: Any, *, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    return torch.full(size, value, dtype=dtype or like.dtype, device=device or like.device)


def _nan_to_num(x: Tensor, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Tensor:
    """The formulas are made in float64, whose largest number would be the default."""
    largest = torch.finfo(x.dtype).max if x.is_floating_point() else 0
    x = x.masked_fill(x == math.inf, largest if posinf is None else posinf)
    return x.masked_fill(x == -math.inf, -largest if neginf is None else neginf).masked_fill(x != x, nan or 0)


def _layer_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Any:
    if weight is None and bias is None:
        return NotImplemented
    y, *statistics = torch.native_layer_norm(x, shape, None, None, eps)
    return _scaled(y, weight, bias).to(y.dtype), *statistics


# These leave `mm` as the one kind of GEMM, every per-unit parameter as the operand of an elementwise op, and no op that
# takes a tensor only for its type.
DECOMPOSITIONS: dict[Any, Any] = {
    aten.addmm.default: _addmm,
    aten.native_layer_norm.default: _layer_norm,
    aten.nan_to_num.default: _nan_to_num,
    aten.copy.default: lambda old, new, *_: new.to(old.device, old.dtype).expand(old.shape),
    aten.new_full.default: _new_full,
    aten.new_ones.default: lambda like, size, **options: _new_full(like, size, 1, **options),
    aten.new_zeros.default: lambda like, size, **options: _new_full(like, size, 0, **options),
    aten.new_empty.default: lambda like, size, **options: _new_full(like, size, 0, **options),
}
