"""Where cuDNN beats our recurrent kernels. The limits were measured on an H200, natively and emulating an RTX 3090."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import extension
from .recurrent_traced import cudnn_uses_tf32


def is_faster(mode: str, x: Tensor, hidden: int, steps: int, batch: int, training: bool, packed: bool) -> bool:
    """Every eager call of a module on a GPU asks this, so it must be quick.

    `mode` is the module's, or "LSTMP". `x` is its input, or the data of a PackedSequence. `training` tells whether a
    backward pass may follow.
    """
    gpu = extension.gpu(x.get_device())
    if not gpu.has_mma:
        return True
    if steps == 1 and batch <= 64 and not packed:
        return False
    autocast = torch.is_autocast_enabled("cuda")
    dtype = torch.float16 if autocast else x.dtype
    # cuDNN has a persistent kernel for small layers in strict float32, where ours go step by step.
    if dtype is torch.float32 and hidden <= (64 if training else 384) and not cudnn_uses_tf32():
        return True
    # In inference that kernel takes up to 128 units in one launch for a layer, whatever their alignment. Ours has four.
    short = steps <= (100 if hidden < 96 else 24) and batch <= 64 and 48 <= hidden <= 128 and mode in ("LSTM", "GRU")
    if short and dtype in (torch.float16, torch.float32) and not (training or autocast or packed):
        return True
    one_packed_step = packed and steps == 1 and not training
    if dtype is torch.bfloat16 or (hidden * dtype.itemsize % 16 and not one_packed_step):
        return False  # cuDNN's best kernels take neither.

    # Large GEMMs are all the work, and cuDNN keeps their results in 16 bits where we keep float32.
    large = batch * hidden >= (2**21 if gpu.has_wgmma else 2**20) or (hidden >= 2048 and batch >= 256)
    if dtype is torch.float16 and not (training or gpu.has_wgmma):
        large = batch * hidden >= (2**18 if hidden >= 2048 else 2**19)
    if large and hidden > 128 and steps >= 4 and mode != "LSTMP":
        return True
    if training or autocast:
        return False
    # Launches are all the work, and cuDNN has fewer for each layer.
    if steps <= (12 if mode.startswith("RNN") else 4 if packed else 1):
        return True
    # Its persistent kernel also wins on the very smallest layers.
    return hidden <= 64 and batch <= 8 and not packed
