"""Watches a cell's real first step for anything that a trace would freeze or lose.

The step's result is used if the cell then runs step by step, so its side effects happen exactly once for each step.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._torch_private import TorchDispatchMode, is_torch_compiled
from .snapshot import Snapshot

_READS_VALUES = frozenset({"tolist", "numpy", "__array__", "__repr__", "__format__", "data_ptr", "__dlpack__"})
_COPIES_VALUES = frozenset({"tensor", "as_tensor", "asarray", "new_tensor"})  # which read the tensors in a list
_CHANGES_AUTOGRAD = frozenset({"register_hook", "retain_grad", "requires_grad_", "detach_", "backward", "grad"})
_DIFFERS_IN_A_TRACE = frozenset({"requires_grad", "grad_fn", "is_leaf"})  # and between the first step and the rest


class _Calls(TorchFunctionMode):
    def __init__(self, found: list[str]) -> None:
        super().__init__()
        self._found, self.detached = found, list[Tensor]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__set__":
            self._found.append(f"it sets a tensor's `{func.__self__.__name__}`")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        if name in _DIFFERS_IN_A_TRACE:
            self._found.append(f"it reads a tensor's `{name}`")
        if name in _READS_VALUES or (
            name in _COPIES_VALUES and tensors_among([a for a in args if not torch.is_tensor(a)])
        ):
            self._found.append(f"it reads a tensor's values in Python, with {name}")
        if name in _CHANGES_AUTOGRAD:
            self._found.append(f"it calls {name}")
        if name == "batch_norm" and kwargs.get("training", len(args) > 5 and args[5]):
            self._found.append("batch_norm takes its statistics from each step's batch")
        if name in ("detach", "data"):
            self.detached += args
        return func(*args, **kwargs)


class _Ops(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # `torch.cond` compiles its branches.

    def __init__(self, found: list[str]) -> None:
        super().__init__()
        self._found, self._grad_enabled, self.written = found, torch.is_grad_enabled(), list[Any]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not hasattr(func, "_schema"):
            self._found.append(f"it has the control flow operator {func}")
            return func(*args, **(kwargs or {}))
        if torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags:
            self._found.append(f"its Python or its shapes depend on a tensor's values, through {func}")
        if torch.Tag.nondeterministic_seeded in func.tags:
            self._found.append(f"it draws random numbers at each step, with {func}")
        if self._grad_enabled and not torch.is_grad_enabled():  # The reverse is autocast's, for a cast that it caches.
            self._found.append(f"it runs {func} under no_grad or in an autograd.Function")
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | (kwargs or {})
        self.written += [given.get(argument.name) for argument in func._schema.arguments if argument.is_write]
        return func(*args, **(kwargs or {}))


def observe(
    step: Callable[[], Any], inputs: Sequence[Tensor], take_snapshot: Callable[[], Snapshot]
) -> tuple[Any, str | None]:
    """The result of `step()`, and why it cannot be traced, if it cannot. `inputs` are the tensors that it passes on."""
    before, found = take_snapshot(), list[str]()
    if any(map(is_torch_compiled, before.objects())):  # Watching it would make Dynamo give it up for good.
        return step(), "it calls a function that torch.compile has wrapped"
    calls, ops = _Calls(found), _Ops(found)
    with calls, ops:
        result = step()
    after = take_snapshot()
    if before.opaque:
        found.append(f"it can reach `{before.opaque}`, whose state or effects a trace cannot follow")
    if "is_grad_enabled" in before.names:
        found.append("it calls is_grad_enabled, which is false in a trace")
    if before.key != after.key or any(a is not b for a, b in zip(before.tensors, after.tensors, strict=True)):
        found.append("it changes an attribute, a variable or a container outside itself")
    if _storages(ops.written) & _storages([inputs, before.tensors]):
        found.append("it writes into its input, its state, a parameter or a buffer")
    if _storages(ops.written) & _storages(calls.detached):
        found.append("it writes into a tensor through `data` or `detach`, which hides the change from autograd")
    return result, found[0] if found else None


def tensors_among(item: Any) -> list[Tensor]:
    """The tensors among an op's arguments or results, at any depth of lists and tuples."""
    if isinstance(item, (list, tuple)):
        return [tensor for part in item for tensor in tensors_among(part)]
    return [item] if isinstance(item, Tensor) else []


def _storages(items: Sequence[Any]) -> set[torch.UntypedStorage]:
    return {tensor.untyped_storage() for tensor in tensors_among(items) if tensor.layout == torch.strided}
