"""Decides when torch's own `forward` runs in place of ours. It can only for a call with none of our extra options."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops import recurrent_cudnn, recurrent_unrolled
from ..ops._modes import is_ordinary
from ..ops._torch_private import any_requires_grad, cudnn_enabled, is_jit_tracing
from ..ops.recurrent_pass import has_bfloat16

_is_compiling = torch.compiler.is_compiling


def is_exporting_without_kernels() -> bool:
    """Whether the call is being recorded for a runtime that has only torch's ops: by jit.trace, or for ONNX."""
    if _is_compiling():
        return torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export()
    return is_jit_tracing()


def torch_is_better(module: Any, x: Tensor, states: Sequence[Tensor], batch_sizes: Tensor | None) -> bool:
    """`x` is the module's input or, with `batch_sizes`, the data of a PackedSequence."""
    on_gpu = x.is_cuda
    if not (on_gpu or x.is_cpu or x.is_meta) or x.dtype.is_complex:
        return True
    if _is_compiling():
        return is_exporting_without_kernels()
    if not is_ordinary(tensors := (x, *states, *module._parameters.values())):
        # Tracers and dispatch modes such as FlopCounterMode know torch's ops and not ours. The unrolled layers also
        # consist of those, and serve where cuDNN has no rule, as under torch.func. But they need padded input.
        return batch_sizes is not None or not recurrent_unrolled.is_needed(*tensors)
    return on_gpu and _cudnn_wins(module, x, states, batch_sizes)


def _cudnn_wins(module: Any, x: Tensor, states: Sequence[Tensor], batch_sizes: Tensor | None) -> bool:
    if packed := batch_sizes is not None:
        sizes = batch_sizes.tolist()  # quicker than indexing the tensor
        steps, batch = len(sizes), sizes[0]
    elif len(shape := x.shape) == 3:
        steps, batch = (shape[1], shape[0]) if module.batch_first else (shape[0], shape[1])
    else:
        steps, batch = shape[:1].numel(), 1
    training = torch.is_grad_enabled() and (module.training or any_requires_grad(x, *states, *module.parameters()))
    mode = "LSTMP" if module.proj_size else module.mode
    w_hh = module._parameters.get("weight_hh_l0")
    flat = w_hh is not None and w_hh.storage_offset() > 0  # In one block, it comes after weight_ih_l0.
    if not recurrent_cudnn.is_faster(
        mode, x, module.hidden_size, module.num_layers, steps, batch, training, packed, flat
    ):
        return False
    if torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda") == torch.bfloat16:
        return False  # Torch would compute in float16.
    if x.dtype == torch.bfloat16 and not has_bfloat16(x):
        return False  # Ours names the cause.
    # cuDNN has no backward pass in eval mode, and refuses an empty input.
    return cudnn_enabled() and (module.training or not training) and x.numel() > 0
