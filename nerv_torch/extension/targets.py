"""What can be built: the sources and flags of each library, for both the first-use and the ahead-of-time build.

Every `csrc/*/*.cpp` file serves both devices and is compiled into each library; `*.cu` files are for CUDA alone.
This module imports nothing from the package, so that setup.py can load it by itself.
"""

from __future__ import annotations

import functools
import hashlib
import os
import platform
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import torch

CSRC = Path(__file__).resolve().parents[1] / "csrc"

_STABLE_ABI = ["-O3", "-DTORCH_TARGET_VERSION=0x020b000000000000"]
# Hidden symbols keep the two libraries' same-named inline functions apart.
_HOST = ["-g0", "-fvisibility=hidden", "-fopenmp-simd", "-fno-math-errno", "-fno-trapping-math"]
_DEVICE = ["-DUSE_CUDA", "--expt-relaxed-constexpr", "--extended-lambda", "-Xcompiler=-fvisibility=hidden"]
_AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mbmi2"]
_INSTRUCTION_SETS = {
    "portable": [],
    "avx2": _AVX2,
    "avx512": [*_AVX2, "-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw", "-mprefer-vector-width=512"],
}
# Or else g++ turns a loop that copies an AVX2 register into two half moves, and the next whole load stalls on them.
_WHOLE_COPIES = "-fno-tree-loop-distribute-patterns"
DEFAULT_ARCHITECTURES = (75, 80, 90)


def _compiler_takes(flag: str) -> bool:
    command = [*os.environ.get("CXX", "c++").split(), flag, "-E", "-x", "c++", os.devnull]
    return subprocess.run(command, capture_output=True).returncode == 0


@dataclass(frozen=True)
class Target:
    """One shared library: a CPU instruction set, or a CUDA major version with its GPU architectures."""

    kind: str
    architectures: tuple[int, ...] = ()

    @property
    def is_cuda(self) -> bool:
        return self.kind.startswith("cuda")

    @property
    def flags(self) -> list[str]:
        if not self.is_cuda:
            tuning = [_WHOLE_COPIES] if self.kind == "avx2" and _compiler_takes(_WHOLE_COPIES) else []
            return _STABLE_ABI + _HOST + _INSTRUCTION_SETS[self.kind] + tuning
        # Hopper's warpgroup instructions exist only in its "a" variant.
        codes = [f"{number}a" if number == 90 else str(number) for number in self.architectures]
        return _STABLE_ABI + _DEVICE + [f"-gencode=arch=compute_{code},code=sm_{code}" for code in codes]

    @functools.cached_property
    def _digest(self) -> str:
        digest = hashlib.sha256(repr((_STABLE_ABI, _HOST, _DEVICE, _INSTRUCTION_SETS, _WHOLE_COPIES)).encode())
        for path in sorted(CSRC.glob("*/*")):
            digest.update(path.name.encode() + path.read_bytes())
        return digest.hexdigest()[:16]

    @property
    def name(self) -> str:
        return "_".join(["nerv", self.kind, *(f"sm{number}" for number in self.architectures), self._digest])

    def find(self, folder: Path) -> Path | None:
        """A library in `folder` that was built from today's sources and serves this target."""
        for path in sorted(folder.glob(f"nerv_{self.kind}_*{self._digest}.so")):
            built = {int(number) for number in re.findall(r"_sm(\d+)", path.name)}
            # A GPU runs the code of an earlier one of its own generation.
            if all(built.intersection(range(needed // 10 * 10, needed + 1)) for needed in self.architectures):
                return path
        return None

    def stage(self, folder: Path) -> list[Path]:
        """Copies the sources into `folder`, and lists those to build.

        A suffix selects the compiler. torch names an object after its source's stem alone, so that gets the family too.
        """
        shutil.copytree(CSRC, folder, dirs_exist_ok=True)
        suffix = ".cu" if self.is_cuda else ".cpp"
        sources = sorted(path for path in folder.glob("*/*") if path.suffix in (".cpp", suffix))
        return [path.replace(path.with_name(f"{path.parent.name}_{path.stem}{suffix}")) for path in sources]


def cpu_target() -> Target:
    """The widest instruction set that torch uses on this processor."""
    capability = torch.backends.cpu.get_cpu_capability().lower()
    return Target(capability if capability in _INSTRUCTION_SETS else "portable")


def all_cpu_targets() -> list[Target]:
    return [Target(kind) for kind in (_INSTRUCTION_SETS if platform.machine() == "x86_64" else ["portable"])]


def cuda_target(ahead_of_time: bool = False) -> Target:
    """The CUDA library for the visible GPUs. A build ahead of time takes TORCH_CUDA_ARCH_LIST first."""
    listed = re.findall(r"(\d+)\.(\d)", os.environ.get("TORCH_CUDA_ARCH_LIST", "")) if ahead_of_time else []
    capabilities = listed or map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    architectures = sorted({10 * int(major) + int(minor) for major, minor in capabilities})
    return Target(f"cuda{(torch.version.cuda or '').split('.')[0]}", tuple(architectures) or DEFAULT_ARCHITECTURES)
