"""Loads the compiled kernels: from the installed package, from the user's cache, or by building them now."""

from __future__ import annotations

import ctypes
import functools
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from . import sources
from .sources import CORE
from .targets import Target, cpu_target, cuda_target, first_use_target

PREBUILT = Path(__file__).parent

_loading = threading.Lock()
_targets: dict[str, Target] = {}
cores: dict[str, ctypes.CDLL] = {}
"""The core libraries that are loaded, by device type."""


def cache_folder() -> Path:
    """Where the kernels that are built on first use are kept."""
    default = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "torch_extensions")
    return Path(os.environ.get("TORCH_EXTENSIONS_DIR", default), "nerv_torch").absolute()


def load(device_type: str, library: str = CORE) -> ctypes.CDLL:
    """Registers the kernels of `library` for `device_type`, "cpu" or "cuda", and returns its handle.

    The library is built if it has to be. The first of its ops to run on a device calls this.
    """
    with _loading:
        if device_type not in cores:
            target = _targets[device_type] = choose(cuda_target() if device_type == "cuda" else cpu_target())
            core = open_library(target, CORE)
            core.nerv_take_fault.restype = ctypes.c_char_p
            cores[device_type] = core
        return open_library(_targets[device_type], library)


def choose(needed: Target) -> Target:
    """The target of all the libraries that serve `needed`. They plan their launches by what the core's code can do."""
    if installed := needed.find(PREBUILT):
        return installed
    # A cache may be shared by several machines. PTX that was built for an older one would hide this GPU's fast paths.
    fresh = first_use_target(needed)
    return fresh.find(cache_folder(), through_ptx=False) or fresh


def find(target: Target, library: str) -> Path | None:
    """The library's file, if it has been built."""
    name = f"{target.name(library)}.so"
    return next(filter(Path.exists, [PREBUILT / name, cache_folder() / name]), None)


@functools.cache
def open_library(target: Target, library: str) -> ctypes.CDLL:
    """Loads the core and then `library`, and builds whichever is missing."""
    core = [] if library == CORE else [open_library(target, CORE)._name]
    stage = functools.partial(sources.stage, library, target.is_cuda)
    path = find(target, library) or build(
        target, target.name(library), f"the {library} kernels", stage, core, is_core=library == CORE
    )
    return ctypes.CDLL(str(path))


def build(
    target: Target,
    name: str,
    what: str,
    stage: Callable[[Path], list[Path]],
    linked: Sequence[str] = (),
    is_core: bool = False,
) -> Path:
    """The library `name` in the cache, which is built unless it is there.

    `stage(folder)` puts the headers and sources into a folder, and lists the sources. `what` is for messages, and
    `linked` has the paths of libraries that it calls.
    The build has a lock that the operating system frees, and a fresh folder, so a killed one leaves no trap.
    """
    cache = cache_folder()
    library = cache / f"{name}.so"
    if library.exists():
        return library

    from filelock import FileLock
    from torch.utils import cpp_extension

    from . import toolchain

    toolchain.require_compilers(target.is_cuda)  # first, because a machine without them may have no writable cache
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / f"{name}.lock"):
        if library.exists():
            return library
        for abandoned in cache.glob(f"{name}.build-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        with (
            tempfile.TemporaryDirectory(prefix=f"{name}.build-", dir=cache, ignore_cleanup_errors=True) as scratch,
            toolchain.activated(target.is_cuda, Path(scratch), target.architectures) as toolkit_flags,
        ):
            print(f"nerv_torch: building {what} for {target}, once, in {cache}", file=sys.stderr, flush=True)
            staged, flags = Path(scratch, "csrc"), target.flags(is_core)
            link_flags = [*target.link_flags(is_core), *linked, *toolkit_flags]
            try:
                built = cpp_extension.load(
                    name,
                    [str(path) for path in stage(staged)],
                    extra_cflags=[] if target.is_cuda else flags,
                    extra_cuda_cflags=flags if target.is_cuda else [],
                    extra_ldflags=list(map(shlex.quote, link_flags)),
                    extra_include_paths=[str(staged)],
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
