"""The compiled kernels: building and loading them, and what they can do on each GPU."""

from .cells import load_cell
from .gpu import Gpu, gpu
from .loader import cache_folder, cores, load
from .report import describe, describe_gpu
from .sources import library_with
from .targets import emulated_card
from .toolchain import NoCompiler

__all__ = [
    "Gpu",
    "NoCompiler",
    "cache_folder",
    "cores",
    "describe",
    "describe_gpu",
    "emulated_card",
    "gpu",
    "library_with",
    "load",
    "load_cell",
]
