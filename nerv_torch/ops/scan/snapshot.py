"""Everything in Python that a cell can read: its attributes, closures and globals, as far as its code names them.

A trace is valid as long as the snapshot stays the same. Tensors are compared by their shapes and types alone, because
the trace takes them as inputs.
"""

from __future__ import annotations

import builtins
import collections
import enum
import functools
import sys
import types
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

_VALUES = frozenset({type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device, torch.Size})
_CONTAINERS = (list, tuple, set, frozenset, collections.deque)
# Their functions keep no state, or keep it where observe.py looks.
_TRUSTED_PACKAGES = frozenset({"torch", "nerv_torch", "builtins", "math", "operator", "_operator", "functools"})
_TRUSTED_PACKAGES |= {"itertools", "collections", "typing", "abc", "einops"}
_IMPURE_BUILTINS = (print, open, input, exec, eval, globals, breakpoint)
_DYNAMIC_LOOKUPS = frozenset({"getattr", "setattr", "vars", "__dict__"})


class Snapshot:
    """Args:
        names: those that the cell's code uses. The search adds to the set, and is quickest when it is complete.

    Attributes:
        key: hashable, and equal for two snapshots if the cell must trace alike.
        tensors: those that were found, in an order that depends only on the key. Those from `first_static` on are
            static inputs.
        opaque: the name of something whose state cannot be seen, if the cell can reach one.
    """

    def __init__(self, cell: Any, static: tuple[Any, ...], names: set[str]) -> None:
        self._names, known = names, -1
        names.update(("forward", "__call__", "parametrizations"))
        while known < len(names):
            known = len(names)
            self._facts: list[Any] = []
            self._seen: dict[int, tuple[int, Any]] = {}  # the objects are kept, so that no id is used twice
            self.tensors: list[Tensor] = []
            self.opaque: str | None = None
            self._visit(cell, "the cell")
            self.first_static = len(self.tensors)
            self._visit(static, "a static input")
        self.key = tuple(self._facts)

    def _visit(self, item: Any, name: str) -> None:
        if type(item) in _VALUES:
            self._facts.append(item if type(item) is not float else item.hex())  # 1.0 is not 1, and NaN is itself
        elif id(item) in self._seen:
            self._facts.append(("again", self._seen[id(item)][0]))
        else:
            self._seen[id(item)] = len(self._seen), item
            self._visit_object(item, name)

    def _visit_object(self, item: Any, name: str) -> None:
        facts = self._facts
        if isinstance(item, Tensor):
            self.tensors.append(item)
            facts.append((type(item), item.shape, item.dtype, item.device, item.requires_grad))
        elif isinstance(item, torch.jit.ScriptModule):
            self.opaque = self.opaque or f"{name}, a TorchScript module"
        elif isinstance(item, torch.nn.Module):
            self._visit_module(item)
        elif isinstance(item, (dict, *_CONTAINERS)):
            facts.append((type(item), len(item)))
            for part in (*item, *item.values()) if isinstance(item, dict) else item:
                self._visit(part, name)
        elif isinstance(item, types.ModuleType):
            if not _is_trusted(item.__name__):
                self._visit_named(vars(item))
        elif _is_trusted_callable(item):
            facts.append(item)
        elif isinstance(item, types.FunctionType):
            self._visit_function(item)
        elif isinstance(item, (np.ndarray, np.generic)):
            facts.append((item.shape, item.dtype, item.tobytes()))
        elif isinstance(item, (enum.Enum, slice, np.ufunc)):
            facts.append(repr(item))
        elif (parts := _parts_of_wrapper(item)) is not None:
            for part in parts:
                self._visit(part, name)
        elif isinstance(item, type):
            for base in item.__mro__:
                if not _is_trusted(base.__module__):
                    self._visit_named(vars(base))
        elif hasattr(item, "__dict__") and not _is_in_standard_library(item) and not _is_compiled_function(item):
            self._visit(type(item), name)
            self._visit_named(vars(item))
        elif not _is_field(item):
            self.opaque = self.opaque or name

    def _visit_module(self, module: torch.nn.Module) -> None:
        # torch's own code is not searched for names, and may read any public attribute.
        attributes, by_torch = vars(module), _runs_torch_code(type(module))
        self._visit(type(module), "")
        self._visit_named(attributes, by_torch)
        for part in "_parameters", "_buffers", "_modules":
            self._visit_named(attributes[part], by_torch)
        for part in "_forward_pre_hooks", "_forward_hooks":
            self._visit(tuple(attributes[part].values()), "a hook")

    def _visit_function(self, function: types.FunctionType) -> None:
        names = _names_in(function.__code__)
        self._names.update(names)
        self._facts.append(function.__code__)
        self._visit((function.__defaults__, function.__kwdefaults__), function.__name__)
        for name, variable in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._visit(variable.cell_contents if variable != types.CellType() else None, name)
        for name in names:
            self._visit(function.__globals__.get(name, vars(builtins).get(name)), name)
        self._visit_named(vars(function))

    def _visit_named(self, attributes: Mapping[str, Any], every_public_one: bool = False) -> None:
        every_one = not _DYNAMIC_LOOKUPS.isdisjoint(self._names)
        for name, item in list(attributes.items()):
            if name in self._names or (every_public_one and name[0] != "_") or (every_one and name[:2] != "__"):
                self._facts.append(name)
                self._visit(item, name)


@functools.lru_cache(1024)
def _names_in(code: types.CodeType) -> tuple[str, ...]:
    inner = (
        name for constant in code.co_consts if isinstance(constant, types.CodeType) for name in _names_in(constant)
    )
    return (*code.co_names, *inner)


@functools.cache
def _is_trusted(module: str | None) -> bool:
    return (module or "builtins").partition(".")[0] in _TRUSTED_PACKAGES


def _runs_torch_code(kind: type) -> bool:
    """Whether a class of modules is, or is derived from, one of torch's other than `Module` itself."""
    return any(_is_trusted(base.__module__) for base in kind.__mro__ if base not in (torch.nn.Module, object))


def _is_trusted_callable(item: Any) -> bool:
    if not isinstance(item, (type, types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType)):
        return False
    owner = getattr(item, "__self__", None)  # a bound method of a C object, such as `random.random`, has its state
    unbound = owner is None or isinstance(owner, (types.ModuleType, type))
    return unbound and item not in _IMPURE_BUILTINS and _is_trusted(getattr(item, "__module__", None))


def _is_in_standard_library(item: Any) -> bool:
    package = type(item).__module__.partition(".")[0]
    return package in sys.stdlib_module_names and package not in ("types", "argparse", "typing")


def _is_compiled_function(item: Any) -> bool:
    """As Cython makes, which has attributes but hides its state."""
    return callable(item) and isinstance(type(item).__call__, types.WrapperDescriptorType)


def _is_field(item: Any) -> bool:
    """Whether it is the descriptor of a named tuple's field, whose value is found in the tuple."""
    return type(item).__name__ == "_tuplegetter"


def _parts_of_wrapper(item: Any) -> tuple[Any, ...] | None:
    match item:
        case types.MethodType():
            return item.__func__, item.__self__
        case staticmethod() | classmethod():
            return (item.__func__,)
        case property():
            return item.fget, item.fset
        case functools.partial():
            return item.func, item.args, item.keywords
    return None
