"""Loads the compiled kernels: from the installed package, from the user's cache, or by building them now."""

from __future__ import annotations

import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

from .targets import Target, cpu_target, cuda_target, first_use_target

PREBUILT = Path(__file__).parent

_loading = threading.Lock()
libraries: dict[str, ctypes.CDLL] = {}
"""The libraries that are loaded, by device type."""


def cache_folder() -> Path:
    """Where the kernels that are built on first use are kept."""
    default = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "torch_extensions")
    return Path(os.environ.get("TORCH_EXTENSIONS_DIR", default), "nerv_torch").absolute()


def load(device_type: str) -> None:
    """Registers the kernels of `device_type`, "cpu" or "cuda". The first op that runs on a device calls this."""
    with _loading:
        if device_type not in libraries:
            needed = cuda_target() if device_type == "cuda" else cpu_target()
            library = ctypes.CDLL(str(find(needed) or _build_kernels(first_use_target(needed))))
            library.nerv_take_fault.restype = ctypes.c_char_p
            libraries[device_type] = library


def find(needed: Target) -> Path | None:
    """The library that `load` would take for `needed`, if it has been built."""
    # A cache may be shared by several machines. PTX that was built for an older one would hide this GPU's fast paths.
    return needed.find(PREBUILT) or first_use_target(needed).find(cache_folder(), through_ptx=False)


def _build_kernels(target: Target) -> Path:
    return build(target, target.name, f"the {target.kind} kernels", target.stage)


def build(target: Target, name: str, what: str, stage: Callable[[Path], list[Path]]) -> Path:
    """The library `name` in the cache, which is built unless it is there.

    `stage(folder)` puts the headers and sources into a folder, and lists the sources. `what` is for messages.
    The build has a lock that the operating system frees, and a fresh folder, so a killed one leaves no trap.
    """
    cache = cache_folder()
    library = cache / f"{name}.so"
    if library.exists():
        return library

    from filelock import FileLock
    from torch.utils import cpp_extension

    from . import toolchain

    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / f"{name}.lock"):
        if library.exists():
            return library
        for abandoned in cache.glob(f"{name}.build-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        with (
            tempfile.TemporaryDirectory(prefix=f"{name}.build-", dir=cache, ignore_cleanup_errors=True) as scratch,
            toolchain.activated(target.is_cuda, Path(scratch), target.architectures) as link_flags,
        ):
            print(f"nerv_torch: building {what}, once, in {cache}", file=sys.stderr, flush=True)
            sources = Path(scratch, "csrc")
            try:
                built = cpp_extension.load(
                    name,
                    [str(path) for path in stage(sources)],
                    extra_cflags=[] if target.is_cuda else target.flags,
                    extra_cuda_cflags=target.flags if target.is_cuda else [],
                    extra_ldflags=link_flags,
                    extra_include_paths=[str(sources)],
                    build_directory=scratch,
                    is_python_module=False,
                )
            except (RuntimeError, subprocess.CalledProcessError) as error:
                raise toolchain.BuildError(
                    f"{error}\n{what.capitalize()} did not build with the compiler {toolchain.host_compiler()}. "
                    "CXX chooses another, and MAX_JOBS=1 takes less memory."
                ) from error
            # The loader knows a file by its inode, so the caller gets this same library under its new name.
            return Path(str(built)).replace(library)
