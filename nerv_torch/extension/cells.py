"""Builds and loads the kernels of a generated cell, each as a small library of its own."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import shutil
from pathlib import Path

import torch

from .gpu import gpu
from .loader import build, load
from .sources import CSRC
from .targets import Target, cpu_target, cuda_target, visible_architectures


def load_cell(source: str, device: torch.device, element_bytes: int) -> int:
    """Loads, or builds, a cell's generated `source` for `device` and for values of `element_bytes` bytes.

    Returns the number by which the op `generated_pass` finds it, which depends only on the source and the kernels.
    """
    return _load(source, _gpu_target(device) if device.type == "cuda" else cpu_target(), element_bytes)


def _gpu_target(device: torch.device) -> Target:
    """The recurrent library plans the launches, so a cell must have its instructions, whatever the card has."""
    facts, architecture = gpu(device), visible_architectures()[device.index]
    instructions = None if facts.has_wgmma else 90 if facts.has_clusters else 80 if facts.has_mma else 75
    return Target(cuda_target().kind, (architecture,), emulated=instructions)


@functools.cache
def _load(source: str, target: Target, element_bytes: int) -> int:
    digest = hashlib.sha256((target.name("recurrent") + source).encode()).hexdigest()[:15]

    def stage(folder: Path) -> list[Path]:
        shutil.copytree(CSRC, folder)
        path = folder / ("cell.cu" if target.is_cuda else "cell.cpp")
        path.write_text(source)
        return [path]

    recurrent = load("cuda" if target.is_cuda else "cpu", "recurrent")
    path = build(target, f"cell_{target.kind}_{digest}", "a cell's kernels", stage)
    kernels = ctypes.CDLL(str(path)).nerv_cell_kernels
    kernels.restype, number = ctypes.c_void_p, int(digest, 16)
    recurrent.nerv_add_cell(ctypes.c_int64(number), ctypes.c_void_p(kernels()), element_bytes)
    return number
