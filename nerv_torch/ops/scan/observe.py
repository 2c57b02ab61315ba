"""Watches a cell's real first step for anything that a trace would freeze or lose.

The step's result is used if the cell then runs step by step, so its side effects happen exactly once for each step.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._torch_private import TorchDispatchMode
from .snapshot import Snapshot

_READS_VALUES = frozenset({"tolist", "numpy", "__array__", "__repr__", "__format__", "data_ptr", "__dlpack__"})
_COPIES_VALUES = frozenset({"tensor", "as_tensor", "asarray", "new_tensor"})  # which read the tensors in a list
_CHANGES_AUTOGRAD = frozenset({"register_hook", "retain_grad", "requires_grad_", "backward", "grad"})
_DIFFERS_IN_A_TRACE = frozenset({"requires_grad", "grad_fn", "is_leaf"})  # and between the first step and the rest


class _Calls(TorchFunctionMode):
    def __init__(self, found: list[str]) -> None:
        super().__init__()
        self._found = found

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        attribute = getattr(func.__self__, "__name__", "") if name in ("__get__", "__set__") else ""
        if name == "__set__" or attribute in _DIFFERS_IN_A_TRACE:
            self._found.append(f"it {'sets' if name == '__set__' else 'reads'} a tensor's `{attribute}`")
        if name in _READS_VALUES or (name in _COPIES_VALUES and any(map(_is_list_of_tensors, args))):
            self._found.append(f"it reads a tensor's values in Python, with {name}")
        if name in _CHANGES_AUTOGRAD:
            self._found.append(f"it calls {name}")
        if name == "batch_norm" and kwargs.get("training", len(args) > 5 and args[5]):
            self._found.append("batch_norm takes its statistics from each step's batch")
        return func(*args, **kwargs)


def _is_list_of_tensors(item: Any) -> bool:
    return isinstance(item, (list, tuple)) and any(torch.is_tensor(part) or _is_list_of_tensors(part) for part in item)


class _Ops(TorchDispatchMode):
    def __init__(self, found: list[str], outside: Sequence[Tensor]) -> None:
        super().__init__()
        self._found, self._grad_enabled = found, torch.is_grad_enabled()
        self._storages, self.writes_outside = _storages_of(outside), False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags:
            self._found.append(f"its Python or its shapes depend on a tensor's values, through {func}")
        if torch.Tag.nondeterministic_seeded in func.tags:
            self._found.append(f"it draws random numbers at each step, with {func}")
        if torch.is_grad_enabled() != self._grad_enabled:
            self._found.append(f"it runs {func} under no_grad or in an autograd.Function")
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | (kwargs or {})
        written = [given.get(argument.name) for argument in func._schema.arguments if argument.is_write]
        if not self._storages.isdisjoint(_storages_of(written)):
            self.writes_outside = True
        return func(*args, **(kwargs or {}))


def _storages_of(items: Sequence[Any]) -> set[torch.UntypedStorage]:
    """A tensor's version would not show a write through its `data`, or one in inference mode."""
    tensors = (part for item in items for part in (item if isinstance(item, (list, tuple)) else [item]))
    return {
        tensor.untyped_storage() for tensor in tensors if torch.is_tensor(tensor) and tensor.layout == torch.strided
    }


def observe(
    step: Callable[[], Any], inputs: Sequence[Tensor], take_snapshot: Callable[[], Snapshot]
) -> tuple[Any, str | None]:
    """The result of `step()`, and why it cannot be traced, if it cannot. `inputs` are the tensors that it passes on."""
    before, found = take_snapshot(), list[str]()
    ops = _Ops(found, [*inputs, *before.tensors])
    with ops, _Calls(found):
        result = step()
    after = take_snapshot()
    if before.opaque:
        found.append(f"it can reach `{before.opaque}`, whose state or effects a trace cannot follow")
    if before.key != after.key or any(a is not b for a, b in zip(before.tensors, after.tensors, strict=True)):
        found.append("it changes an attribute, a variable or a container outside itself")
    if ops.writes_outside:
        found.append("it writes into its input, its state, a parameter or a buffer")
    return result, found[0] if found else None
