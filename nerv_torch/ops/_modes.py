"""Whether a call is ordinary eager use, in which a kernel may simply be given its tensors."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from ._torch_private import count_dispatch_modes, forward_ad, in_torch_func, is_jit_tracing

_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, type(None), bool, int, float, str, list, torch.dtype})


def in_forward_ad() -> bool:
    """Whether tensors may have tangents."""
    return forward_ad._current_level >= 0


def is_ordinary(args: Iterable[Any]) -> bool:
    """False under forward-mode AD, torch.func, a dispatch mode or jit.trace, and if `args` holds a tensor subclass."""
    if forward_ad._current_level >= 0 or in_torch_func() or count_dispatch_modes() or is_jit_tracing():
        return False
    for arg in args:  # noqa: SIM110, since a loop is quicker than `all` or a set's method
        if type(arg) not in _PLAIN_TYPES:
            return False
    return True


def has_dispatch_subclass(args: Iterable[Any]) -> bool:
    """Whether a tensor computes torch's ops in its own way, as a DTensor does. A tracer's fake tensors do not count."""
    if torch.compiler.is_compiling() or count_dispatch_modes():
        return False
    return any(
        isinstance(arg, Tensor) and type(arg).__torch_dispatch__ is not Tensor.__torch_dispatch__ for arg in args
    )


def has_tangent(args: Iterable[Any]) -> bool:
    """Whether one of `args` is a dual tensor."""
    return in_forward_ad() and any(isinstance(arg, Tensor) and unpack_dual(arg).tangent is not None for arg in args)


def refuse_tangents(name: str, *args: Any) -> None:
    """Raises for a dual tensor. A kernel would drop its tangent, which autograd then takes for zero."""
    if has_tangent(args):
        raise NotImplementedError(f"{name} has no forward-mode derivative; use backward(), or PyTorch's own ops")


def detached(name: str, tensor: Tensor) -> Tensor:
    """`tensor.detach()`, or an error where a transform would take the lost derivative for zero."""
    refuse_tangents(name, tensor)
    if in_torch_func():
        refuse_torch_func(name)
    return tensor.detach()


def refuse_torch_func(name: str, *args: Any) -> None:
    raise NotImplementedError(f"{name}: torch.func cannot follow a matrix method, or an op that writes into a tensor")


def check_one_device(name: str, args: Iterable[Any]) -> None:
    """For meta kernels, which get every call that has a meta tensor, and would leave a real result unwritten."""
    items = (item for arg in args for item in (arg if isinstance(arg, list) else [arg]))
    devices = {str(item.device) for item in items if isinstance(item, Tensor)}
    if len(devices) > 1:
        raise RuntimeError(f"{name}: expected one device, got tensors on {' and '.join(sorted(devices))}")
