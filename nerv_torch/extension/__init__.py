"""The compiled kernels: building and loading them, and what they can do on each GPU."""

from .cells import load_cell
from .gpu import Gpu, gpu
from .loader import cache_folder, libraries, load
from .report import describe, describe_gpu
from .targets import emulated_card
from .toolchain import NoCompiler

__all__ = [
    "Gpu",
    "NoCompiler",
    "cache_folder",
    "describe",
    "describe_gpu",
    "emulated_card",
    "gpu",
    "libraries",
    "load",
    "load_cell",
]
