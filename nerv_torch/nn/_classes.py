"""Changes the class of a recurrent module in place, and copies one."""

import copy
from typing import Any

import torch
from torch.nn.utils import parametrize


def torch_class(module: torch.nn.Module) -> type | None:
    """The class that one of our modules has before a swap. None for a user's subclass of ours."""
    return vars(parametrize.type_before_parametrizations(module)).get("_torch_class")


def change_class(module: torch.nn.Module, kind: type) -> None:
    if parametrize.is_parametrized(module):  # Its class is a subclass of its own that holds the computed weights.
        kind = type(type(module).__name__, (kind,), {**vars(type(module)), "__deepcopy__": deepcopy})
    module.__class__ = kind


def deepcopy(module: Any, memo: dict[int, Any]) -> Any:
    """`__deepcopy__`. Torch caches computed weights, such as weight_norm's, and cannot copy them with their graph."""
    state = dict(vars(module)) if parametrize.is_parametrized(module) else module.__getstate__()
    for weight in vars(module).get("_flat_weights", ()):
        if weight is not None and not weight.is_leaf:
            memo[id(weight)] = weight.detach().clone()
    kind: Any = type(module)
    replica = memo[id(module)] = kind.__new__(kind)
    replica.__setstate__(copy.deepcopy(state, memo))
    return replica
