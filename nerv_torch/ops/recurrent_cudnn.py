"""Where cuDNN beats our recurrent kernels. The limits are fitted to drawn shapes on an H100, natively and emulated."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import extension
from .recurrent_traced import cudnn_uses_tf32


def is_faster(
    mode: str, x: Tensor, hidden: int, layers: int, steps: int, batch: int, training: bool, packed: bool, flat: bool
) -> bool:
    """Every eager call of a module on a GPU asks this, so it must be quick.

    `mode` is the module's, or "LSTMP". `x` is its input, or the data of a PackedSequence. `training` tells whether a
    backward pass may follow. `flat` tells whether the weights lie in one block, which cuDNN otherwise has to make.
    """
    gpu = extension.gpu(x.get_device())
    if not gpu.has_mma:
        return True
    if steps == 1 and batch <= 64 and hidden <= 2048 and not (packed or training):
        return False  # One launch does it all.
    autocast = torch.is_autocast_enabled("cuda")
    dtype = torch.float16 if autocast else x.dtype
    # cuDNN has a persistent kernel for small layers in strict float32, where ours go step by step.
    if dtype is torch.float32 and hidden <= (64 if training else 384) and not cudnn_uses_tf32():
        return True
    if dtype is torch.bfloat16:
        return False  # cuDNN's best kernels do not take it.
    is_rnn = mode.startswith("RNN")
    misaligned = hidden * dtype.itemsize % 16 != 0  # cuDNN's large GEMMs are then slow

    # In TF32 and float16, that kernel also wins inference with light layers, if there are several or the input is long.
    light = hidden <= (224 if is_rnn else 112) and batch * hidden <= 2**16 and (layers > 1 or steps > 48)
    if light and flat and not (training or packed or autocast or mode == "LSTMP"):
        return True

    # We gain at each step, and pay once for more launches, for padded copies of the weights and for a packed layout.
    if training:
        steps_to_repay = 4 if hidden > 2048 else 3 if packed and (is_rnn or hidden > 1536) else 0
    elif autocast:
        steps_to_repay = 0
    elif hidden >= 2048 and batch <= 64:
        steps_to_repay = 32
    elif packed:
        steps_to_repay = 6
    else:
        heavy_stack = layers > 1 and (hidden > 896 or batch * hidden > 2**16)
        steps_to_repay = 4 if hidden > 2304 or heavy_stack else 0
    if steps < steps_to_repay and flat and not (misaligned and hidden >= 1024 and batch > 768):
        return True
    if hidden >= 2048 and batch <= 2 and not gpu.has_wgmma:
        return True  # Reading the weights is all the work.

    # Large GEMMs are all the work, and cuDNN keeps their results in 16 bits where we keep float32.
    large = 2**21 if gpu.has_wgmma else 2**20 if training or hidden < 384 else 2**18
    is_large = batch * hidden >= large or (hidden >= 1536 and batch >= 256)
    return is_large and hidden > 128 and steps >= 4 and mode != "LSTMP" and not misaligned
