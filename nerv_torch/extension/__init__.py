"""The compiled kernels: building and loading them, and what they can do on each GPU."""

from .gpu import Gpu, gpu
from .loader import cache_folder, libraries, load
from .report import describe, describe_gpu
from .targets import emulated_card

__all__ = ["Gpu", "cache_folder", "describe", "describe_gpu", "emulated_card", "gpu", "libraries", "load"]
