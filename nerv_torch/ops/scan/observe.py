"""Watches a cell's real first step for anything that a trace would freeze or lose.

The step's result is used if the cell then runs step by step, so its side effects happen exactly once for each step.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._torch_private import TorchDispatchMode, version_of
from .snapshot import Snapshot

_READS_VALUES = frozenset({"tolist", "numpy", "__array__", "__repr__", "__format__", "data_ptr", "__dlpack__"})
_CHANGES_AUTOGRAD = frozenset({"register_hook", "retain_grad", "requires_grad_", "backward", "grad"})


class _Calls(TorchFunctionMode):
    def __init__(self, found: list[str]) -> None:
        super().__init__()
        self._found = found

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _READS_VALUES:
            self._found.append(f"it reads a tensor's values in Python, with {name}")
        if name in _CHANGES_AUTOGRAD:
            self._found.append(f"it calls {name}")
        if name == "batch_norm" and kwargs.get("training", len(args) > 5 and args[5]):
            self._found.append("batch_norm takes its statistics from each step's batch")
        return func(*args, **kwargs)


class _Ops(TorchDispatchMode):
    def __init__(self, found: list[str]) -> None:
        super().__init__()
        self._found, self._grad_enabled = found, torch.is_grad_enabled()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags:
            self._found.append(f"its Python or its shapes depend on a tensor's values, through {func}")
        if torch.Tag.nondeterministic_seeded in func.tags:
            self._found.append(f"it draws random numbers at each step, with {func}")
        if torch.is_grad_enabled() != self._grad_enabled:
            self._found.append(f"it runs {func} under no_grad or in an autograd.Function")
        return func(*args, **(kwargs or {}))


def observe(
    step: Callable[[], Any], inputs: Sequence[Tensor], take_snapshot: Callable[[], Snapshot]
) -> tuple[Any, str | None]:
    """The result of `step()`, and why it cannot be traced, if it cannot. `inputs` are the tensors that it passes on."""
    before, found = take_snapshot(), list[str]()
    tensors = [*inputs, *before.tensors]
    versions = list(map(version_of, tensors))
    with _Calls(found), _Ops(found):
        result = step()
    after = take_snapshot()
    if before.opaque:
        found.append(f"it can reach `{before.opaque}`, whose state or effects a trace cannot follow")
    if before.key != after.key or any(a is not b for a, b in zip(before.tensors, after.tensors, strict=True)):
        found.append("it changes an attribute, a variable or a container outside itself")
    if versions != list(map(version_of, tensors)):
        found.append("it writes into its input, its state, a parameter or a buffer")
    return result, found[0] if found else None
