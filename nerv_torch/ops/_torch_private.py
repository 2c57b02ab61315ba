"""The private names of torch that the ops and modules use, each with what serves if a release drops it.

A substitute is slower, or gives up the feature that its comment names. None stops the import or an eager call.
"""

from __future__ import annotations

import contextlib
import functools
import pkgutil
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor


def find(name: str, substitute: Any = None) -> Any:
    """The object called "module:attribute", or `substitute` if this torch has none."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return substitute


def wrap(name: str, wrapper: Callable[..., Any]) -> None:
    """Replaces the function called "module:attribute", if this torch has it, by `wrapper(original, *arguments)`."""
    if (original := find(name)) is None:
        return
    module, _, path = name.partition(":")
    owner, _, attribute = path.rpartition(".")

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(find(f"{module}:{owner}"), attribute, wrapped)


def _any_requires_grad(*args: Any) -> bool:
    return any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)


def _fp32_precision(backend: str, op: str) -> str:
    settings: Any = torch.backends.cudnn
    return (settings.rnn if op == "rnn" else torch.backends.cuda.matmul).fp32_precision


# These have public equivalents, which take up to ten times as long.
any_requires_grad = find("torch._C:_any_requires_grad", _any_requires_grad)
bump_versions = find("torch._C:_increment_version", torch.autograd.graph.increment_version)
cudnn_enabled = find("torch._C:_get_cudnn_enabled", lambda: torch.backends.cudnn.enabled)
fp32_precision = find("torch._C:_get_fp32_precision_getter", _fp32_precision)
is_jit_tracing = find("torch._C:_is_tracing", torch.jit.is_tracing)

# Its `_current_level` is negative outside forward-mode AD. Without that, every call looks for tangents.
forward_ad: Any = torch.autograd.forward_ad
if find("torch.autograd.forward_ad:_current_level") is None:
    forward_ad = SimpleNamespace(_current_level=0)

# Without these, torch.func and batched gradients are errors.
in_torch_func = find("torch._C:_are_functorch_transforms_active", lambda: False)
is_batched_gradient = find("torch._C._functorch:is_legacy_batchedtensor", lambda tensor: False)

# Without these, a dispatch mode or a tracer sees the kernels that write into tensors, and not the functional ops.
count_dispatch_modes = find("torch._C:_len_torch_dispatch_stack", lambda: 0)
below_autograd = find("torch._C:_AutoDispatchBelowAutograd")

# Without this, torch.export cannot bound a size that depends on the data.
assume = find("torch:_check", lambda condition: None)

# Without this, a stack's activations are freed after its backward pass, and not layer by layer.
free_saved_tensors = find("torch._C:_FunctionBase.maybe_clear_saved_tensors", lambda ctx: None)

# Without this, a recurrent backward pass never overwrites its activations, and takes up to half as much memory again.
retains_graph = find("torch._C._autograd:_get_current_graph_task_keep_graph", lambda: True)

# Without this, TorchScript may get the weights that a recurrent module had under `functional_call`.
update_flat_weights = find("torch.nn:RNNBase._update_flat_weights", lambda module: None)

# Without these, `nn.Scan` runs every cell step by step.
TorchDispatchMode = find("torch.utils._python_dispatch:TorchDispatchMode", object)
decompositions = functools.partial(find, "torch._decomp:decomposition_table", {})

# Without these, `nn.Scan` misses a hook for all modules that is registered after its first call.
global_module_hooks = [
    find(f"torch.nn.modules.module:_global_{kind}_hooks", {})
    for kind in ("forward_pre", "forward", "backward_pre", "backward")
]

# Without this, the first call of an `nn.Scan` fails inside `checkpoint(use_reentrant=False)`.
saved_tensors_hooks = find("torch._C._autograd:_top_saved_tensors_default_hooks", lambda ignore_is_tracing: None)


def is_torch_compiled(item: Any) -> bool:
    """Whether it is a function that `torch.compile` has made. Without the attribute, none is."""
    return isinstance(item, FunctionType) and hasattr(item, "_torchdynamo_orig_callable")


# nn/_patches.py looks these up when the first recurrent module is made. Without the first two, torch.compile runs such
# a module outside its graph. Without the third, torch.jit.script refuses it, and without the fourth prepare_fx does.
DYNAMO_WRAP_MODULE = "torch._dynamo.variables.builder:VariableBuilder.wrap_module"
DYNAMO_CONFIG = "torch._dynamo:config"
CREATE_SCRIPT_MODULE = "torch.jit._recursive:create_script_module"
PREPARE_FX = "torch.ao.quantization.quantize_fx:_prepare_fx"


def eager(kernel: Callable[..., None]) -> Callable[..., None]:
    """A kernel without its Python wrapper, which is a tenth of a small call. Dynamo cannot trace the result."""
    return getattr(kernel, "_op", kernel)


def register_for_key(library: torch.library.Library, op: Any, kernel: Callable[..., None], key: str) -> None:
    """Makes `kernel` take every call of `op` that has this private dispatch key, if this torch knows the key."""
    with contextlib.suppress(RuntimeError):
        library.impl(op, kernel, key)
