"""What a GPU can do, as the CUDA library sees it. The table behind it is csrc/arch/traits.h."""

from __future__ import annotations

import ctypes
import functools
from dataclasses import dataclass, fields

import torch

from .loader import load
from .targets import OLDEST_ARCHITECTURE, visible_architectures


@dataclass(frozen=True, slots=True)
class Gpu:
    """What the kernels may use on one card.

    The `has_` flags are those of the code that runs on the card. Under NERV_TORCH_EMULATE, all are the emulated card's,
    but no limit is above the real card's.

    Attributes:
        architecture: 86 for sm_86.
        has_mma: tensor cores for bf16 and tf32.
        has_clusters: thread block clusters and programmatic dependent launch.
        has_wgmma: Hopper's warpgroup instructions.
        sm_count, shared_bytes_per_block: the number of SMs, and the most shared memory that a block may have.
    """

    architecture: int
    has_mma: bool
    has_clusters: bool
    has_wgmma: bool
    sm_count: int
    shared_bytes_per_block: int


def gpu(device: torch.device | str | int | None = None) -> Gpu:
    """The facts of a CUDA `device`, by default the current one. The first call loads, or builds, the CUDA core.

    A GPU that the library cannot run on is a RuntimeError.
    """
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if device.type != "cuda":
            raise ValueError(f"gpu: expected a CUDA device, got {device}")
        device = device.index
    return _inspect(torch.cuda.current_device() if device is None else device)


@functools.cache
def _inspect(index: int) -> Gpu:
    with torch.cuda.device(index):
        if (architecture := visible_architectures()[index]) < OLDEST_ARCHITECTURE:
            raise RuntimeError(f"GPU {index} is sm_{architecture}; nerv_torch needs sm_{OLDEST_ARCHITECTURE} or later")
        describe = load("cuda").nerv_describe_gpu
        describe.restype = ctypes.c_char_p
        facts = (ctypes.c_int * len(fields(Gpu)))()
        if message := describe(facts):
            raise RuntimeError(message.decode())
    architecture, has_mma, has_clusters, has_wgmma, sm_count, shared_bytes = facts
    return Gpu(architecture, bool(has_mma), bool(has_clusters), bool(has_wgmma), sm_count, shared_bytes)
