"""What the trellis ops share: lengths from the host, reductions, and the rule for saving a backward pass."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .._library import kernel
from .._modes import is_ordinary

Lengths = Tensor | Sequence[int] | int

_upload = kernel("upload", "int[] values, Tensor(a!) out")


def on_host(name: str, lengths: Lengths, scores: Tensor) -> list[int] | None:
    """The lengths as a list, if reading them neither waits for a device nor fixes them in a trace."""
    if torch.compiler.is_compiling() or not is_ordinary((scores,)):
        return None
    if isinstance(lengths, Tensor):
        _check_integers(name, lengths)
        return lengths.flatten().tolist() if lengths.is_cpu and is_ordinary((lengths,)) else None
    values = list(lengths) if isinstance(lengths, Sequence) else None
    return values if values is not None and set(map(type, values)) <= {int} else None


def device_lengths(name: str, lengths: Lengths, scores: Tensor) -> Tensor:
    """The lengths as a vector on the device of `scores`. Nothing waits for that device."""
    if not isinstance(lengths, Tensor) or lengths.device != scores.device:
        if scores.is_cuda and (values := on_host(name, lengths, scores)) is not None:
            _upload(values, uploaded := scores.new_empty(len(values), dtype=torch.int64))
            return uploaded
        if not isinstance(lengths, Tensor):
            lengths = torch.tensor(lengths)
            lengths = lengths if lengths.numel() else lengths.long()
    _check_integers(name, lengths)
    lengths = moved(lengths, scores)
    return lengths if lengths.dim() == 1 else lengths.flatten()


def moved(tensor: Tensor, scores: Tensor) -> Tensor:
    """Labels or lengths as int32 or int64, on the device of `scores`. Floats are rounded to nearest."""
    if tensor.dtype not in (torch.int64, torch.int32):
        tensor = (tensor.round().nan_to_num(-1) if tensor.is_floating_point() else tensor).long()
    return tensor if tensor.device == scores.device else tensor.to(scores.device, non_blocking=not scores.is_cpu)


def _check_integers(name: str, lengths: Tensor) -> None:
    if lengths.is_floating_point() or lengths.dtype == torch.bool:
        raise RuntimeError(f"{name}: lengths must be integers, got {lengths.dtype}")


def check_reduction(name: str, reduction: str, choices: Sequence[str] = ("none", "mean", "sum")) -> None:
    if reduction not in choices:
        raise ValueError(f"{name}: reduction must be one of {', '.join(choices)}; got {reduction!r}")


def gradient_like(scores: Tensor) -> Tensor:
    """Laid out as `scores` if it can be, so that the gradient of a transposed batch needs no copy either."""
    return torch.empty_like(scores) if scores.stride(-1) == 1 else scores.new_empty(scores.shape)


def expects_backward(*tensors: Tensor | None) -> bool:
    """Whether a forward pass should save for a backward one. If this is wrong, as under vmap, that pass repeats it."""
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
