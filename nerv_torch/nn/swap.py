"""Swaps the recurrent modules of an existing model between torch's classes and ours."""

import functools
import inspect
import warnings
from typing import Any, Literal, TypeVar

import torch
from torch.nn.utils import parametrize

from . import _patches
from ._classes import change_class, torch_class
from .recurrent import GRU, LSTM, RNN, RecurrentBase

Model = TypeVar("Model", bound=torch.nn.Module)

_OURS: dict[type, type] = {torch.nn.LSTM: LSTM, torch.nn.GRU: GRU, torch.nn.RNN: RNN}
_SAFE_TO_OVERRIDE = {"forward", "reset_parameters", "flatten_parameters", "extra_repr"}


def swap_recurrent(model: Model, to: Literal["nerv", "torch"] = "nerv") -> Model:
    """Turns every LSTM, GRU and RNN in `model`, or `model` itself, into ours, or with `to="torch"` back into torch's.

    Only each module's class changes. It stays the same object, with the same Parameters, hooks, parametrizations and
    mode, so an optimiser made earlier goes on training it. Returns `model`.

    A subclass is swapped too if its `forward` wraps `super().forward`. One that reaches into torch's implementation is
    left as it is, with a warning. So is a model with none of these modules. A module with an option that torch lacks,
    such as peepholes, cannot go back: that is a ValueError, and nothing is changed.
    """
    if to not in ("nerv", "torch"):
        raise ValueError(f"swap_recurrent: to must be 'nerv' or 'torch', got {to!r}")
    found: list[tuple[str, Any]] = [
        (name, module) for name, module in model.named_modules() if isinstance(module, tuple(_OURS))
    ]
    if not found:
        warnings.warn(
            f"swap_recurrent: found no LSTM, GRU or RNN in {type(model).__name__}, so nothing was swapped. "
            "Cells such as LSTMCell, and scripted or quantized modules, cannot be.",
            stacklevel=2,
        )
    swaps = []
    for name, module in found:
        if isinstance(module, RecurrentBase) == (to == "nerv"):
            continue
        kind = parametrize.type_before_parametrizations(module)
        label = f"{name or 'the model'} ({kind.__name__})"
        if isinstance(module, RecurrentBase):
            if module.extras():
                raise ValueError(f"swap_recurrent: {label} uses {module.extras()}, which torch's module does not have")
            target, obstacle = torch_class(module), "it is a subclass of ours"
        else:
            obstacle = _obstacle(module, kind)
            target = None if obstacle else _our_class(kind)
        if target is None:
            warnings.warn(f"swap_recurrent: {label} was left alone: {obstacle}", stacklevel=2)
        else:
            swaps.append((module, target))
    _patches.install(RecurrentBase)
    for module, target in swaps:
        change_class(module, target)
    return model


def _torch_base(kind: type) -> type:
    return next(base for base in _OURS if issubclass(kind, base))


def _members(kind: type, below: type) -> list[tuple[str, Any]]:
    """What `kind` and its bases define, leaving out `below` and its bases."""
    return [member for cls in kind.__mro__ if cls not in below.__mro__ for member in vars(cls).items()]


def _obstacle(module: torch.nn.Module, kind: type) -> str:
    """Why this module of torch's might compute something else with our `forward` under it, or ""."""
    base = _torch_base(kind)
    for name, member in _members(kind, base):
        if not name.startswith("__") and name in {*vars(base), *vars(torch.nn.RNNBase)} - _SAFE_TO_OVERRIDE:
            return f"it overrides {name}"
        used = getattr(getattr(inspect.unwrap(member), "__code__", None), "co_names", ())
        if "_flat_weights" in used:
            return f"its {name} uses _flat_weights"
        if name == "forward" and "super" not in used:
            return "its forward does not call super().forward"
    for name, _ in _members(_OURS[base], base):
        if not name.startswith("__") and not hasattr(base, name) and hasattr(module, name):
            return f"it has an attribute {name}, as our module does"
    return ""


@functools.cache
def _our_class(kind: type) -> type:
    """For a subclass, one in which `super()` finds our module before torch's."""
    if kind in _OURS:
        return _OURS[kind]

    def reduce(module: Any, protocol: int) -> tuple[Any, ...]:
        return _new_module, (kind,), module.__getstate__()  # Pickle cannot find this class by its name.

    members = {"_torch_class": kind, "__module__": kind.__module__, "__reduce_ex__": reduce}
    return type(kind.__name__, (kind, _OURS[_torch_base(kind)]), members)


def _new_module(kind: type) -> Any:
    """Pickles name this function."""
    return RecurrentBase.__new__(_our_class(kind))
