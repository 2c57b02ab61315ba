"""What a library can be built for: its flags and its name, for both the first-use and the ahead-of-time build.

This module imports nothing from outside its folder but torch, so that setup.py can load it without the package.
"""

from __future__ import annotations

import hashlib
import os
import platform
import re
import subprocess
import sys
from collections.abc import Container, Iterable
from dataclasses import dataclass
from pathlib import Path

import torch

from . import sources
from .sources import CORE

_STABLE_ABI = ["-O3", "-DTORCH_TARGET_VERSION=0x020b000000000000"]
_HOST = ["-g0", "-fopenmp-simd", "-fno-math-errno", "-fno-trapping-math"]
_DEVICE = ["-DUSE_CUDA", "--expt-relaxed-constexpr", "--extended-lambda"]
# The core exports its functions to the other libraries. Those hide theirs, as the CPU's and CUDA's have the same names.
_EXPORTED = ["-fvisibility-inlines-hidden", "-fno-semantic-interposition"]
_HIDDEN = ["-fvisibility=hidden"]
_AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mbmi2"]
_INSTRUCTION_SETS = {
    "portable": [],
    "avx2": _AVX2,
    "avx512": [*_AVX2, "-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw", "-mprefer-vector-width=512"],
}
# Or else g++ turns a loop that copies an AVX2 register into two half moves, and the next whole load stalls on them.
_WHOLE_COPIES = "-fno-tree-loop-distribute-patterns"

# Architectures are numbered as nvcc does: 86 is sm_86, of compute capability 8.6.
OLDEST_ARCHITECTURE = 75
WHEEL_ARCHITECTURES = (75, 80, 86, 90, 100, 120)
# Plain compute_90 has Blackwell's instructions as far as we use them, so it is the PTX for GPUs that are yet to come.
WHEEL_PTX = (90,)
# For each value of NERV_TORCH_EMULATE, the compute_XX that has that card's instructions.
EMULATED_INSTRUCTIONS = {"sm_75": 75, "sm_80": 80, "sm_86": 86, "sm_89": 86, "sm_100": 90, "sm_120": 90}


def _compiler_takes(flag: str) -> bool:
    command = [*os.environ.get("CXX", "c++").split(), flag, "-E", "-x", "c++", os.devnull]
    return subprocess.run(command, capture_output=True).returncode == 0


@dataclass(frozen=True)
class Target:
    """What libraries are built for: a CPU instruction set, or a CUDA major version with its GPU architectures."""

    kind: str
    architectures: tuple[int, ...] = ()  # those that get machine code
    ptx: tuple[int, ...] = ()  # those that get PTX, which the driver compiles for that GPU or any later one
    emulated: int | None = None  # the compute_XX that all machine code is made from, if not each architecture's own

    @property
    def is_cuda(self) -> bool:
        return self.kind.startswith("cuda")

    def flags(self, is_core: bool = False) -> list[str]:
        """The flags for the C++ compiler, or for nvcc."""
        visibility = _EXPORTED if is_core else _HIDDEN
        if not self.is_cuda:
            tuning = [_WHOLE_COPIES] if self.kind == "avx2" and _compiler_takes(_WHOLE_COPIES) else []
            return _STABLE_ABI + _HOST + visibility + _INSTRUCTION_SETS[self.kind] + tuning
        # Hopper's warpgroup instructions exist only in its "a" variant, whose code runs on no later GPU.
        codes = [f"{number}a" if number == 90 and not self.emulated else number for number in self.architectures]
        machine_code = [f"-gencode=arch=compute_{self.emulated or code},code=sm_{code}" for code in codes]
        ptx = [f"-gencode=arch=compute_{number},code=compute_{number}" for number in self.ptx]
        return _STABLE_ABI + _DEVICE + [f"-Xcompiler={flag}" for flag in visibility] + machine_code + ptx

    def link_flags(self, is_core: bool = False) -> list[str]:
        """An undefined symbol fails the link. The others find the loaded core by its soname, wherever its file is."""
        soname = [f"-Wl,-soname,nerv_{self.kind}_core.so"] if is_core else []
        return ["-Wl,-z,defs", *soname] if sys.platform == "linux" else []

    def name(self, library: str) -> str:
        """Such as nerv_cuda13_sm90_recurrent_<digest of the sources and flags>."""
        parts = [f"emulate{self.emulated}"] if self.emulated else []
        parts += [*(f"sm{number}" for number in self.architectures), *(f"ptx{number}" for number in self.ptx)]
        return "_".join(["nerv", self.kind, *parts, library, _digest(library)])

    def __str__(self) -> str:
        gpus = " and ".join(f"sm_{number}" for number in self.architectures)
        return (
            f"{gpus}, with compute_{self.emulated}'s instructions"
            if self.emulated
            else gpus or f"the CPU ({self.kind})"
        )

    def runs_on(self, architecture: int, through_ptx: bool = True) -> bool:
        """A GPU runs the machine code of an earlier one of its own generation, and the PTX of any earlier one."""
        if any(architecture // 10 * 10 <= number <= architecture for number in self.architectures):
            return True
        return through_ptx and any(number <= architecture for number in self.ptx)

    def find(self, folder: Path, through_ptx: bool = True) -> Target | None:
        """The narrowest target that runs wherever this one does, and has a core of today's sources in `folder`."""
        names = (path.name for path in folder.glob(f"nerv_{self.kind}_*{CORE}_{_digest(CORE)}.so"))
        for name in sorted(names, key=lambda name: (len(name), name)):
            machine_code, ptx, emulated = (
                tuple(map(int, re.findall(rf"_{tag}(\d+)(?=_)", name))) for tag in ("sm", "ptx", "emulate")
            )
            built = Target(self.kind, machine_code, ptx, *emulated)
            runs = all(built.runs_on(number, through_ptx) for number in self.architectures)
            if runs and built.emulated == self.emulated and set(self.ptx) <= set(ptx):
                return built
        return None


def _digest(library: str) -> str:
    flags = _STABLE_ABI, _HOST, _DEVICE, _EXPORTED, _HIDDEN, _INSTRUCTION_SETS, _WHOLE_COPIES
    return hashlib.sha256(repr(flags).encode() + sources.digest(library)).hexdigest()[:16]


def cpu_target() -> Target:
    """The widest instruction set that torch uses on this processor."""
    capability = torch.backends.cpu.get_cpu_capability().lower()
    return Target(capability if capability in _INSTRUCTION_SETS else "portable")


def all_cpu_targets() -> list[Target]:
    return [Target(kind) for kind in (_INSTRUCTION_SETS if platform.machine() == "x86_64" else ["portable"])]


def visible_architectures() -> list[int]:
    """That of each visible GPU, by its index."""
    capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    return [10 * major + minor for major, minor in capabilities]


def emulated_card() -> str | None:
    """The value of NERV_TORCH_EMULATE, such as "sm_86", if it is set."""
    card = os.environ.get("NERV_TORCH_EMULATE")
    if card and card not in EMULATED_INSTRUCTIONS:
        raise ValueError(f"NERV_TORCH_EMULATE must be one of {', '.join(EMULATED_INSTRUCTIONS)}, got {card!r}")
    return card or None


def native_target() -> Target:
    """Machine code for the visible GPUs. Those that are too old are left out, so that they do not block the others."""
    visible = visible_architectures()
    supported = _supported(visible)
    if not supported:
        found = ", ".join(f"sm_{number}" for number in visible) or "none"
        raise ValueError(f"nerv_torch needs a GPU of sm_{OLDEST_ARCHITECTURE} (Turing) or later, and found {found}")
    return Target(_cuda_kind(), supported)


def cuda_target() -> Target:
    """What the visible GPUs need: their own code, or that of the card which NERV_TORCH_EMULATE names."""
    native, card = native_target(), emulated_card()
    if card is None:
        return native
    instructions = EMULATED_INSTRUCTIONS[card]
    if native.architectures[0] < instructions:
        raise ValueError(
            f"NERV_TORCH_EMULATE={card} needs a GPU of sm_{instructions} or later, and one of "
            f"sm_{native.architectures[0]} is visible. CUDA_VISIBLE_DEVICES can hide it."
        )
    return Target(native.kind, native.architectures, emulated=instructions)


def listed_target() -> Target | None:
    """What TORCH_CUDA_ARCH_LIST asks for, if it is set. Architectures that are too old for us are left out."""
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST")
    if not listed:
        return None
    if listed == "native":
        return native_target()
    from torch.utils import cpp_extension

    try:
        flags = " ".join(cpp_extension._get_cuda_arch_flags())
    except ValueError as error:
        raise ValueError(f"TORCH_CUDA_ARCH_LIST={listed!r}: {error}") from None
    machine_code, ptx = (_supported(map(int, re.findall(rf"code={tag}_(\d+)", flags))) for tag in ("sm", "compute"))
    if not machine_code:
        raise ValueError(f"TORCH_CUDA_ARCH_LIST={listed!r} names no GPU of sm_{OLDEST_ARCHITECTURE} (Turing) or later")
    return Target(_cuda_kind(), machine_code, ptx)


def first_use_target(needed: Target) -> Target:
    """What to build where no library serves `needed`. As in torch, TORCH_CUDA_ARCH_LIST decides if it is set."""
    listed = listed_target() if needed.is_cuda and not needed.emulated else None
    if listed and not any(map(listed.runs_on, needed.architectures)):
        raise ValueError(
            f"TORCH_CUDA_ARCH_LIST={os.environ['TORCH_CUDA_ARCH_LIST']!r} does not serve this machine's "
            f"sm_{needed.architectures[0]}. Add that GPU to it, or unset it."
        )
    return listed or needed


def wheel_target(known_to_toolkit: Container[int]) -> Target:
    """The CUDA target of a build ahead of time."""
    known = tuple(number for number in WHEEL_ARCHITECTURES if number in known_to_toolkit)
    return listed_target() or Target(_cuda_kind(), known, WHEEL_PTX)


def _supported(architectures: Iterable[int]) -> tuple[int, ...]:
    return tuple(sorted({number for number in architectures if number >= OLDEST_ARCHITECTURE}))


def _cuda_kind() -> str:
    return f"cuda{(torch.version.cuda or '').split('.')[0]}"
