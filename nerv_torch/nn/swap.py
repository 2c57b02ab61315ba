"""Swaps the recurrent modules of an existing model between torch's classes and ours."""

import warnings
from typing import Literal, TypeVar

import torch
from torch.nn.utils import parametrize

from ._dynamo import allow_tracing
from .recurrent import GRU, LSTM, RNN, RecurrentBase

Model = TypeVar("Model", bound=torch.nn.Module)

_TO_OURS: dict[type, type] = {torch.nn.LSTM: LSTM, torch.nn.GRU: GRU, torch.nn.RNN: RNN}
_TARGETS = {"nerv": _TO_OURS, "torch": {ours: theirs for theirs, ours in _TO_OURS.items()}}


def swap_recurrent(model: Model, to: Literal["nerv", "torch"] = "nerv") -> Model:
    """Turns every LSTM, GRU and RNN in `model`, or `model` itself, into ours, or with `to="torch"` back into torch's.

    Only each module's class changes. It stays the same object, with the same Parameters, hooks, parametrizations and
    mode, so an optimiser made earlier goes on training it. Returns `model`.

    A subclass of these modules is left as it is, with a warning. A module with an option that torch lacks, such as
    peepholes, cannot go back: that is a ValueError, and nothing is changed.
    """
    if to not in _TARGETS:
        raise ValueError(f"swap_recurrent: to must be 'nerv' or 'torch', got {to!r}")
    swaps = []
    for name, module in model.named_modules():
        recurrent = isinstance(module, torch.nn.LSTM | torch.nn.GRU | torch.nn.RNN)
        if not recurrent or isinstance(module, RecurrentBase) == (to == "nerv"):
            continue
        kind = parametrize.type_before_parametrizations(module)
        label = f"{name or 'the model'} ({kind.__name__})"
        if kind not in _TARGETS[to]:
            warnings.warn(f"swap_recurrent: {label} is a subclass and was left alone; change its base", stacklevel=2)
        elif isinstance(module, RecurrentBase) and module.extras():
            raise ValueError(f"swap_recurrent: {label} uses {module.extras()}, which torch's module does not have")
        else:
            swaps.append((module, _TARGETS[to][kind]))
    allow_tracing(RecurrentBase)
    for module, target in swaps:
        if parametrize.is_parametrized(module):  # Its class is a private subclass that holds the computed weights.
            target = type(type(module).__name__, (target,), dict(vars(type(module))))
        module.__class__ = target
        module._init_flat_weights()  # cuDNN wants them in one buffer again.
    return model
