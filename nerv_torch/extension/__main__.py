"""Builds every library now, or compiles CUDA sources with no CUDA build of torch. Neither needs a GPU."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from .loader import choose, open_library
from .sources import CSRC, library_names
from .targets import Target, cpu_target, cuda_target, listed_target
from .toolchain import BuildError


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m nerv_torch.extension", description=__doc__)
    job = parser.add_mutually_exclusive_group(required=True)
    job.add_argument("--build", nargs="*", choices=["cpu", "cuda"], help="default: the devices of this machine")
    job.add_argument(
        "--compile-cuda", nargs="*", type=Path, metavar="FILE", help="print each kernel's registers; default: all files"
    )
    parser.add_argument("--arch", nargs="+", type=int, default=[90], choices=[75, 80, 86, 89, 90, 100, 120])
    parser.add_argument("--quiet", action="store_true", help="leave the resource report out")
    options = parser.parse_args()
    if options.build is None:
        return _compile_cuda(options)
    try:
        for device_type in options.build or ["cpu", *["cuda"] * torch.cuda.is_available()]:
            _build(device_type)
    except (BuildError, ValueError) as error:
        sys.exit(str(error))
    return 0


def _build(device_type: str) -> None:
    if device_type == "cpu":
        needed = cpu_target()
    elif torch.cuda.is_available():
        needed = cuda_target()
    elif torch.version.cuda and (listed := listed_target()):
        needed = listed
    else:
        raise BuildError("With no GPU, building for CUDA needs a CUDA build of torch, and TORCH_CUDA_ARCH_LIST.")
    target = choose(needed)
    for library in library_names():
        open_library(target, library)


def _compile_cuda(options: argparse.Namespace) -> int:
    flags = Target("cuda", tuple(options.arch)).flags()
    command = ["nvcc", "-std=c++17", "-x", "cu", "-c", "-o", os.devnull, *flags]
    command += [f"-I{CSRC}", "-isystem", str(Path(torch.__file__).parent / "include")]
    command += [] if options.quiet else ["-Xptxas=-v"]
    files = options.compile_cuda or sorted([*CSRC.glob("*/*.cpp"), *CSRC.glob("*/*.cu")])
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return max(pool.map(lambda file: abs(subprocess.run([*command, str(file)]).returncode), files))


if __name__ == "__main__":
    sys.exit(main())
