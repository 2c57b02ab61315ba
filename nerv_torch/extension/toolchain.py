"""Finds the compilers, and points torch.utils.cpp_extension at them. Like targets.py, it stands alone."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch


class BuildError(RuntimeError):
    """The kernels could not be built."""


def host_compiler() -> str | None:
    return shutil.which(os.environ.get("CXX", "c++").split()[0])


def cuda_home() -> Path | None:
    """A CUDA toolkit of torch's own major version: the user's choice, the system's, or the `cuda` extra's."""
    wanted = (torch.version.cuda or "").split(".")[0]
    on_path = shutil.which("nvcc")
    homes = [os.environ.get("CUDA_HOME"), on_path and Path(on_path).resolve().parents[1], "/usr/local/cuda"]
    homes += [Path(entry, "nvidia", f"cu{wanted}") for entry in sys.path]
    for home in map(Path, filter(None, homes)):
        if (home / "bin/nvcc").is_file() and (home / "include/cuda_runtime.h").is_file():
            banner = subprocess.run([home / "bin/nvcc", "--version"], capture_output=True, text=True).stdout
            if re.search(f"release {wanted}", banner):
                return home
    return None


@contextlib.contextmanager
def activated(cuda: bool, scratch: Path) -> Iterator[list[str]]:
    """Sets torch's builder up for one library, and yields that library's link flags."""
    import ninja
    from torch.utils import cpp_extension

    if host_compiler() is None:
        raise BuildError(
            "nerv_torch needs a C++ compiler to build its kernels, and found none. Install one "
            "(Debian, Ubuntu: apt install g++; Fedora: dnf install gcc-c++; macOS: xcode-select --install) or set CXX."
        )
    with contextlib.ExitStack() as stack:
        # A virtual environment that was not activated leaves its ninja off the PATH.
        stack.enter_context(mock.patch.dict(os.environ, PATH=os.pathsep.join([*os.get_exec_path(), ninja.BIN_DIR])))
        if not cuda:
            yield []
            return
        home = cuda_home()
        if home is None:
            raise BuildError(
                f"nerv_torch has no CUDA build, and found no nvcc for torch's CUDA {torch.version.cuda} to make one. "
                'Install nerv_torch with its cuda extra (pip install ".[cuda]") or set CUDA_HOME to a matching toolkit.'
            )
        stack.enter_context(mock.patch.object(cpp_extension, "CUDA_HOME", str(home)))
        # NVIDIA's wheels ship only the versioned name of the runtime, which -lcudart does not find.
        for runtime in sorted(home.glob("lib*/libcudart.so.*"))[:1]:
            (scratch / "libcudart.so").unlink(missing_ok=True)
            (scratch / "libcudart.so").symlink_to(runtime)
        yield [f"-L{scratch}", "-ldl"]
