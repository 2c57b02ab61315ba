"""Everything in Python that a cell can read: its attributes, closures and globals, as far as its code names them.

A trace is valid as long as the snapshot stays the same. Tensors are compared by their shapes and types alone, because
the trace takes them as inputs.
"""

from __future__ import annotations

import builtins
import collections
import dis
import enum
import functools
import sys
import types
from collections.abc import Container, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._torch_private import global_module_hooks

_VALUES = frozenset({type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device, torch.Size})
_LAZY = (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer)  # which have no shape yet
_CONTAINERS = (list, tuple, set, frozenset, collections.deque)
# Their functions keep no state, or keep it where observe.py looks.
_TRUSTED_PACKAGES = frozenset({"torch", "nerv_torch", "builtins", "math", "operator", "_operator", "functools"})
_TRUSTED_PACKAGES |= {"itertools", "collections", "typing", "abc", "einops"}
_IMPURE_BUILTINS = (print, open, input, exec, eval, globals, breakpoint)
# Code that has one of these names can read attributes that it does not name.
_DYNAMIC_LOOKUPS = frozenset({"getattr", "hasattr", "setattr", "attrgetter", "vars", "__dict__", "asdict", "astuple"})
_DYNAMIC_LOOKUPS |= {"children", "named_children", "modules", "named_modules", "get_submodule"}
# Methods that Python calls without the cell's code naming them.
_OPERATORS = {"__call__", "__getattr__", "__getattribute__", "__getitem__", "__iter__", "__len__", "__contains__"}
_OPERATORS |= {"__bool__", "__float__", "__index__", "__enter__", "__exit__", "__get__"}
_OPERATORS |= {f"__{side}{op}__" for side in ("", "r") for op in ("add", "sub", "mul", "truediv", "matmul")}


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
        self._cell, self.names, known = cell, names, -1
        names.add("parametrizations")
        while known < len(names):
            known = len(names)
            self._facts: list[Any] = []
            self._seen: dict[int, tuple[int, Any]] = {}  # the objects are kept, so that no id is used twice
            self.tensors: list[Tensor] = []
            self.opaque: str | None = None
            self._visit(cell, "the cell")
            self._visit([hook for hooks in global_module_hooks for hook in hooks.values()], "a global hook")
            self.first_static = len(self.tensors)
            self._visit(static, "a static input")
        self.key = tuple(self._facts)

    def objects(self) -> list[Any]:
        """All that were found, except numbers, strings and the like."""
        return [item for _, item in self._seen.values()]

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
            kind = type(item)
            facts.append((kind, kind in _LAZY or item.shape, item.dtype, item.device, item.requires_grad))
        elif isinstance(item, torch.jit.ScriptModule):
            self.opaque = self.opaque or f"{name}, a TorchScript module"
        elif isinstance(item, torch.nn.Module):
            self._visit_module(item)
        elif isinstance(item, (dict, *_CONTAINERS)):
            facts.append((type(item), len(item)))
            for part in (*item, *item.values()) if isinstance(item, dict) else item:
                self._visit(part, name)
            if not _is_trusted(type(item).__module__):
                self._visit_instance(item)
        elif isinstance(item, types.ModuleType):
            if not _is_trusted(item.__name__):
                self._visit_named(vars(item))
        elif _is_trusted_callable(item) or isinstance(item, torch.jit.ScriptFunction):
            facts.append(item)
        elif isinstance(item, types.FunctionType):
            self._visit_function(item)
        elif isinstance(item, (np.ndarray, np.generic)):
            facts.append((item.shape, item.dtype, np.asarray(item).tobytes()))
        elif isinstance(item, (enum.Enum, slice, np.ufunc)):
            facts.append(repr(item))
        elif (parts := _parts_of_wrapper(item)) is not None:
            for part in parts:
                self._visit(part, name)
        elif isinstance(item, type):
            for base in item.__mro__:
                if not _is_trusted(base.__module__):
                    self._visit_named(vars(base), _OPERATORS)
        elif _shows_its_state(item):
            self._visit_instance(item)
        elif not _is_descriptor(item):
            self.opaque = self.opaque or name

    def _visit_instance(self, item: Any) -> None:
        self._visit(type(item), "")
        slots = (name for base in type(item).__mro__ for name in vars(base).get("__slots__", ()))
        self._visit_named({name: getattr(item, name, None) for name in slots} | getattr(item, "__dict__", {}))

    def _visit_module(self, module: torch.nn.Module) -> None:
        attributes, by_torch = vars(module), _runs_torch_code(type(module))
        self._visit(type(module), "")
        if not self._scans_own_method(module):
            self._visit(attributes.get("forward", type(module).forward), "forward")
        # torch's own code is not searched for names, and may read any public attribute, tensor or child.
        self._visit_named(attributes, {name for name in attributes if name[0] != "_"} if by_torch else ())
        for part in "_parameters", "_buffers", "_modules":
            if members := attributes[part]:
                self._visit_named(members, members if by_torch else ())
        for part in "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks":
            if attributes[part]:
                self._visit((part, *attributes[part].values()), "a hook")

    def _scans_own_method(self, module: torch.nn.Module) -> bool:
        """As in `self.scan = Scan(self.step)`. Its `forward` then calls the scan, and is no part of the cell."""
        is_owner = module is getattr(self._cell, "__self__", None)
        return is_owner and any(vars(child).get("cell") is self._cell for child in module.modules())

    def _visit_function(self, function: types.FunctionType) -> None:
        self.names.update(_names_in(function.__code__, "any"))
        self._facts.append(function.__code__)
        self._visit((function.__defaults__, function.__kwdefaults__), function.__name__)
        for name, variable in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._visit(variable.cell_contents if variable != types.CellType() else None, name)
        for name in _names_in(function.__code__, "global"):
            self._visit(function.__globals__.get(name, vars(builtins).get(name)), name)
        for name in _names_in(function.__code__, "import"):
            if not _is_trusted(name):
                self.opaque = self.opaque or f"import {name}"
        self._visit_named(vars(function))

    def _visit_named(self, attributes: Mapping[str, Any], also: Container[str] = ()) -> None:
        every_one = not _DYNAMIC_LOOKUPS.isdisjoint(self.names)
        for name, item in list(attributes.items()):
            if name in self.names or name in also or (every_one and name[:2] != "__"):
                self._facts.append(name)
                self._visit(item, name)


@functools.lru_cache(4096)
def _names_in(code: types.CodeType, kind: str) -> tuple[str, ...]:
    """Those that it or an inner function uses. `kind` is "any", "global" or "import"."""
    opcodes = {"any": ("",), "global": ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL"), "import": ("IMPORT_NAME",)}[kind]
    own = (op.argval for op in dis.get_instructions(code) if op.opcode in dis.hasname and op.opname.startswith(opcodes))
    inner = (name for part in code.co_consts if isinstance(part, types.CodeType) for name in _names_in(part, kind))
    return tuple(dict.fromkeys((*own, *inner)))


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


def _shows_its_state(item: Any) -> bool:
    """Not if it is of the standard library, such as a logger, or a function that Cython has compiled."""
    package = type(item).__module__.partition(".")[0]
    if package in sys.stdlib_module_names and package not in ("types", "argparse", "typing"):
        return False
    is_compiled = callable(item) and isinstance(type(item).__call__, types.WrapperDescriptorType)
    return not is_compiled and (hasattr(item, "__dict__") or hasattr(type(item), "__slots__"))


def _is_descriptor(item: Any) -> bool:
    """Whether it is the descriptor of a slot, of a named tuple's field or of a C type's operator. None has a state."""
    return type(item).__name__ in ("member_descriptor", "_tuplegetter", "wrapper_descriptor")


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
