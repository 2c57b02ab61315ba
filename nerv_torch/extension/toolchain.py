"""Finds the compilers, and points torch.utils.cpp_extension at them. setup.py uses it too."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from unittest import mock

import torch

# The first CUDA release that compiles for each architecture that CUDA 12.0 lacks.
_FIRST_RELEASE = {88: "13.0", 100: "12.8", 101: "12.8", 103: "12.9", 110: "13.0", 120: "12.8", 121: "12.9"}


class BuildError(RuntimeError):
    """The kernels could not be built."""


class NoCompiler(BuildError):
    """The machine lacks the C++ compiler, or nvcc."""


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


def known_architectures(home: Path) -> set[int]:
    """Those that the CUDA toolkit in `home` compiles for: 86 stands for sm_86."""
    listed = subprocess.run([home / "bin/nvcc", "--list-gpu-code"], capture_output=True, text=True).stdout
    return set(map(int, re.findall(r"sm_(\d+)", listed)))


def require_architectures(home: Path, architectures: Iterable[int]) -> None:
    """Names the toolkit, and the release that is needed, if it is too old for one of `architectures`."""
    for number in sorted(set(architectures) - known_architectures(home)):
        release = f"CUDA {_FIRST_RELEASE[number]} or later" if number in _FIRST_RELEASE else "a later release"
        raise BuildError(
            f"The CUDA toolkit in {home} cannot compile for sm_{number}, which needs {release}. Set CUDA_HOME to such "
            'a toolkit, or TORCH_CUDA_ARCH_LIST="9.0+PTX" to have the driver compile for this GPU.'
        )


def require_compilers(cuda: bool) -> Path | None:
    """Raises `NoCompiler` if the C++ compiler is missing or, for `cuda`, nvcc. Returns the CUDA toolkit's folder."""
    if host_compiler() is None:
        raise NoCompiler(
            "nerv_torch needs a C++ compiler to build its kernels, and found none. Install one "
            "(Debian, Ubuntu: apt install g++; Fedora: dnf install gcc-c++; macOS: xcode-select --install) or set CXX."
        )
    if not cuda:
        return None
    if (home := cuda_home()) is None:
        raise NoCompiler(
            f"nerv_torch has no CUDA build, and found no nvcc for torch's CUDA {torch.version.cuda} to make one. "
            'Install nerv_torch with its cuda extra (pip install ".[cuda]") or set CUDA_HOME to a matching toolkit.'
        )
    return home


@contextlib.contextmanager
def activated(cuda: bool, scratch: Path, architectures: Iterable[int] = ()) -> Iterator[list[str]]:
    """Sets torch's builder up for one library, of the given GPU `architectures`, and yields its link flags."""
    import ninja
    from torch.utils import cpp_extension

    home = require_compilers(cuda)
    with contextlib.ExitStack() as stack:
        # A virtual environment that was not activated leaves its ninja off the PATH.
        stack.enter_context(mock.patch.dict(os.environ, PATH=os.pathsep.join([*os.get_exec_path(), ninja.BIN_DIR])))
        if home is None:
            yield []
            return
        require_architectures(home, architectures)
        stack.enter_context(mock.patch.object(cpp_extension, "CUDA_HOME", str(home)))
        # NVIDIA's wheels ship only the versioned name of the runtime, which -lcudart does not find.
        for runtime in sorted(home.glob("lib*/libcudart.so.*"))[:1]:
            (scratch / "libcudart.so").unlink(missing_ok=True)
            (scratch / "libcudart.so").symlink_to(runtime)
        yield [f"-L{scratch}", "-ldl"]
