"""How a wrapped torch module is called: its arguments, and a watch on the torch functions that it uses."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..nn import swap_recurrent

# The torch functions that read values on the host or copy from it, neither of which a CUDA graph can hold.
_WAITING = {
    *("item", "tolist", "cpu", "numpy", "equal", "allclose", "__bool__", "__int__", "__float__", "__index__"),
    *("nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount", "_pack_padded_sequence"),
    *("tensor", "new_tensor"),
}
_ATTENTION = nn.TransformerEncoderLayer, nn.TransformerEncoder, nn.MultiheadAttention
SEQUENCE_MODULES = nn.Conv1d, nn.RNNBase, *_ATTENTION
"""torch's modules that read sequences. `call` gives each the layout and the mask that it wants."""


def takes(module: Callable[..., Any], argument: str) -> bool:
    """Whether a module or function has an argument of that name."""
    try:
        return argument in inspect.signature(module.forward if isinstance(module, nn.Module) else module).parameters
    except ValueError:  # a built-in function
        return False


def window_of(module: Callable[..., Any]) -> tuple[int, int] | None:
    """How many frames before and after its own an output depends on, where that is known."""
    if type(module) is not nn.Conv1d:
        return None
    span = module.dilation[0] * (module.kernel_size[0] - 1)
    return span // 2, span - span // 2  # any other padding would change the length


class Caller(nn.Module):
    """Calls a module or function with its inputs, and with `lengths` or `mask` if it takes them.

    `mask` is bool [rows] for rows, or [N, T] for sequences, and False for padding.
    """

    def __init__(self, module: Callable[..., Any]) -> None:
        super().__init__()
        if isinstance(module, nn.Conv1d) and module.padding_mode != "zeros":
            raise ValueError(f"{module} would pad with the batch's padding; use padding_mode='zeros'")
        self.module = swap_recurrent(module) if isinstance(module, nn.RNNBase) else module  # ours takes lengths
        self._wants = [name for name in ("lengths", "mask") if takes(module, name)]

    def forward(self, inputs: Sequence[Tensor], mask: Tensor, lengths: Tensor | None) -> Any:
        module: Any = self.module
        if not isinstance(module, SEQUENCE_MODULES):
            given = {"lengths": lengths, "mask": mask}
            return module(*inputs, **{name: given[name] for name in self._wants})
        (x,) = inputs
        if isinstance(module, nn.Conv1d):
            return module(x.transpose(1, 2)).transpose(1, 2)
        batch_first = next(part.batch_first for part in module.modules() if hasattr(part, "batch_first"))
        x = x if batch_first else x.transpose(0, 1)
        if isinstance(module, nn.RNNBase):
            y = module(x, lengths=lengths)[0]
        elif isinstance(module, nn.MultiheadAttention):
            y = module(x, x, x, key_padding_mask=~mask, need_weights=False)[0]
        else:
            y = module(x, src_key_padding_mask=~mask)
        return y if batch_first else y.transpose(0, 1)


class Watch(TorchFunctionMode):
    """Keeps the padding out of batch norm's statistics, and notes in `waits` what would stall a GPU."""

    def __init__(self, mask: Tensor) -> None:
        super().__init__()
        self._mask = mask
        self.waits: str | None = None

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _WAITING or (name in ("__getitem__", "__setitem__") and _has_values(args[1])):
            self.waits = name
        if func is nn.functional.batch_norm and kwargs["training"]:
            return self._batch_norm(*args, **kwargs)
        return func(*args, **(kwargs or {}))

    def _batch_norm(
        self,
        x: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
    ) -> Tensor:
        """torch's, over the valid rows alone. Unlike Paddle's `ops.batch_norm`, its running variance is unbiased."""
        valid, others = self._valid(x), [0, *range(2, x.dim())]
        count = valid.sum() * (x[:, :1].numel() // valid.numel())
        values = x.to(torch.promote_types(x.dtype, torch.float32))
        mean = torch.where(valid, values, 0).sum(others, keepdim=True) / count.clamp(min=1)
        squares = torch.where(valid, values - mean, 0).square().sum(others, keepdim=True)
        for running, new in (running_mean, mean), (running_var, squares / (count - 1).clamp(min=1)):
            if running is not None:
                running.copy_(torch.where(count > 1, running.lerp(new.detach().flatten(), momentum), running))
        y = (values - mean) * (squares / count.clamp(min=1) + eps).rsqrt()
        y = y if weight is None else y * weight.view(mean.shape)
        return (y if bias is None else y + bias.view(mean.shape)).to(x.dtype)

    def _valid(self, x: Tensor) -> Tensor:
        """The mask, shaped to broadcast over `x [N, C, ...]`."""
        mask, ones = self._mask, [1] * (x.dim() - 1)
        if len(x) == mask.numel():
            return mask.reshape(-1, *ones)
        if mask.dim() == 2 and len(x) == len(mask):
            if x.dim() == 2:
                return mask[:, :1]
            if x.shape[2:].count(mask.shape[1]) == 1:
                return mask.view(len(x), 1, *(size if size == mask.shape[1] else 1 for size in x.shape[2:]))
        raise ValueError(f"batch norm got {list(x.shape)}, in which the padding of {list(mask.shape)} cannot be found")


def _has_values(index: Any) -> bool:
    """Whether an index holds a mask, which must be counted, or a list, which must be copied to the device."""
    parts = index if isinstance(index, tuple) else (index,)
    return any(isinstance(part, list) or (isinstance(part, Tensor) and part.dtype == torch.bool) for part in parts)
