"""The `nerv` operator library, and the declaration of its compiled kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from .. import extension
from ._modes import check_one_device, refuse_torch_func
from ._torch_private import register_for_key

library = torch.library.Library("nerv", "DEF")

bare = SimpleNamespace()
"""Every kernel by name. These write into given tensors, and know nothing of autograd or version counters."""


def kernel(name: str, arguments: str) -> Callable[..., None]:
    """Declares `torch.ops.nerv.<name>_out`, which `NERV_OP(<name>)` implements in csrc."""
    library.define(f"{name}_out({arguments}) -> ()", tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(torch.ops.nerv, f"{name}_out").default

    def load_then_run(*args: Any) -> None:
        # Serves any backend that has no kernel of its own, so it runs only until the kernel's library is loaded.
        items = (item for arg in args for item in (arg if isinstance(arg, list) else [arg]))
        tensors = [item for item in items if isinstance(item, torch.Tensor)]
        for tensor in tensors:
            if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
                raise NotImplementedError(f"{name}: no kernel for sparse, quantized, nested or oneDNN tensors")
        devices = {tensor.device.type for tensor in tensors}
        device = "cuda" if "cuda" in devices else "cpu"
        if devices <= {"cpu", "cuda"}:
            extension.load(device, extension.library_with(name))
            if op.has_kernel_for_dispatch_key(getattr(torch.DispatchKey, device.upper())):
                return op(*args)
        raise NotImplementedError(f"{name}: no kernel for tensors on {' and '.join(sorted(devices))}")

    def run_on_copies(*args: Any) -> None:
        # Torch materializes lazily negated and zero tensors for a kernel, but not those in a list of optional ones.
        def copy(arg: Any) -> Any:
            return list(map(copy, arg)) if isinstance(arg, list) else arg.clone() if torch.is_tensor(arg) else arg

        op(*[arg if "!" in declared else copy(arg) for arg, declared in zip(args, arguments.split(","), strict=True)])

    if "Tensor?[]" in arguments:
        for key in ("Negative", "ZeroTensor"):
            register_for_key(library, op, run_on_copies, key)
    library.impl(op, load_then_run, "CompositeExplicitAutograd")
    library.impl(op, lambda *args: check_one_device(name, args), "Meta")
    register_for_key(library, op, functools.partial(refuse_torch_func, name), "FuncTorchDynamicLayerFrontMode")
    library.impl(op, torch.library.fallthrough_kernel, "Autograd")
    setattr(bare, name, op)
    return op


def raise_faults() -> None:
    """Raises the error of a bad label, index or offset that a GPU kernel has met. Waits for nothing otherwise."""
    cuda = extension.cores.get("cuda")
    if cuda is not None and (message := cuda.nerv_take_fault()):
        raise RuntimeError(message.decode())
