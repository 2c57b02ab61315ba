"""Compiles CUDA sources with no GPU and no CUDA build of torch, and prints each kernel's registers and spills."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from .targets import CSRC, Target


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m nerv_torch.extension", description=__doc__)
    parser.add_argument("--compile-cuda", nargs="*", type=Path, metavar="FILE", required=True, help="default: all")
    parser.add_argument("--arch", nargs="+", type=int, default=[90], choices=[75, 80, 86, 89, 90, 100, 120])
    parser.add_argument("--quiet", action="store_true", help="leave the resource report out")
    options = parser.parse_args()

    command = ["nvcc", "-std=c++17", "-x", "cu", "-c", "-o", os.devnull, *Target("cuda", tuple(options.arch)).flags]
    command += [f"-I{CSRC}", "-isystem", str(Path(torch.__file__).parent / "include")]
    command += [] if options.quiet else ["-Xptxas=-v"]
    files = options.compile_cuda or sorted([*CSRC.glob("*/*.cpp"), *CSRC.glob("*/*.cu")])
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return max(pool.map(lambda file: abs(subprocess.run([*command, str(file)]).returncode), files))


if __name__ == "__main__":
    sys.exit(main())
