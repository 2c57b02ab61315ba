"""Loads the compiled kernels: from the installed package, from the user's cache, or by building them now."""

from __future__ import annotations

import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import torch

from .targets import Target, cpu_target, cuda_target

PREBUILT = Path(__file__).parent

_loading = threading.Lock()
libraries: dict[str, ctypes.CDLL] = {}
"""The libraries that are loaded, by device type."""


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "torch_extensions")
    return Path(os.environ.get("TORCH_EXTENSIONS_DIR", default), "nerv_torch").absolute()


def load(device_type: str) -> None:
    """Registers the kernels of "cpu" or "cuda". The first op that runs on a device calls this."""
    with _loading:
        if device_type not in libraries:
            target = cuda_target() if device_type == "cuda" else cpu_target()
            library = ctypes.CDLL(str(_find(target) or _build(target)))
            library.nerv_take_fault.restype = ctypes.c_char_p
            libraries[device_type] = library


def describe() -> dict[str, str]:
    """The state of the build, as `nerv-torch info` prints it. Builds nothing."""
    from . import toolchain

    def state(target: Target) -> str:
        return str(_find(target) or f"{target.name} is not built yet; its first use builds it")

    facts = {
        "torch": torch.__version__,
        "C++ compiler": toolchain.host_compiler() or "none found",
        "CPU kernels": state(cpu_target()),
    }
    if not torch.cuda.is_available():
        return facts | {"CUDA kernels": "no GPU is visible" if torch.version.cuda else "this torch has no CUDA"}
    facts |= {"CUDA toolkit": str(toolchain.cuda_home() or "none found"), "CUDA kernels": state(cuda_target())}
    return facts | {f"GPU {index}": torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())}


def _find(target: Target) -> Path | None:
    return target.find(PREBUILT) or target.find(cache_folder())


def _build(target: Target) -> Path:
    """Builds under a lock that the operating system frees, in a fresh folder, so a killed build leaves no trap."""
    from filelock import FileLock
    from torch.utils import cpp_extension

    from . import toolchain

    cache, name = cache_folder(), target.name
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / f"{name}.lock"):
        if built_meanwhile := _find(target):
            return built_meanwhile
        for abandoned in cache.glob(f"{name}.build-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        with (
            tempfile.TemporaryDirectory(prefix=f"{name}.build-", dir=cache, ignore_cleanup_errors=True) as scratch,
            toolchain.activated(target.is_cuda, Path(scratch)) as link_flags,
        ):
            print(f"nerv_torch: building the {target.kind} kernels, once, in {cache}", file=sys.stderr, flush=True)
            sources = Path(scratch, "csrc")
            try:
                built = cpp_extension.load(
                    f"nerv_{target.kind}",
                    [str(path) for path in target.stage(sources)],
                    extra_cflags=[] if target.is_cuda else target.flags,
                    extra_cuda_cflags=target.flags if target.is_cuda else [],
                    extra_ldflags=link_flags,
                    extra_include_paths=[str(sources)],
                    build_directory=scratch,
                    is_python_module=False,
                )
            except (RuntimeError, subprocess.CalledProcessError) as error:
                raise toolchain.BuildError(
                    f"{error}\nThe {target.kind} kernels did not build with the compiler {toolchain.host_compiler()}. "
                    "CXX chooses another, and MAX_JOBS=1 takes less memory."
                ) from error
            # The loader knows a file by its inode, so the caller gets this same library under its new name.
            return Path(str(built)).replace(cache / f"{name}.so")
