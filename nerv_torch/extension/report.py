"""The state of the build and the devices, in words."""

from __future__ import annotations

import torch

from .gpu import gpu
from .loader import choose, find
from .sources import CORE, library_names
from .targets import Target, cpu_target, cuda_target, emulated_card


def describe() -> dict[str, str]:
    """The lines of `nerv-torch info`. Builds nothing."""
    from . import toolchain

    facts = {
        "torch": torch.__version__,
        "C++ compiler": toolchain.host_compiler() or "none found",
        "CPU kernels": _state(cpu_target()),
    }
    if card := emulated_card():
        facts["emulating"] = f"{card}: that card's code paths and limits, which do not give its speed"
    if not torch.cuda.is_available():
        return facts | {"CUDA kernels": "no GPU is visible" if torch.version.cuda else "this torch has no CUDA"}
    facts["CUDA toolkit"] = str(toolchain.cuda_home() or "none found")
    try:
        facts["CUDA kernels"], built = _state(cuda_target()), bool(find(choose(cuda_target()), CORE))
    except ValueError as error:
        facts["CUDA kernels"], built = str(error), False
    for index in range(torch.cuda.device_count()):
        facts[f"GPU {index}"] = describe_gpu(index) if built else torch.cuda.get_device_name(index)
    return facts


def describe_gpu(index: int) -> str:
    """The name and the facts of GPU `index`, or why it cannot be used. Loads, or builds, the CUDA core."""
    name = torch.cuda.get_device_name(index)
    try:
        facts = gpu(index)
    except RuntimeError as error:
        return f"{name}: {error}"
    features = {"mma.sync": facts.has_mma, "clusters": facts.has_clusters, "wgmma": facts.has_wgmma}
    parts = [f"{'emulating ' if emulated_card() else ''}sm_{facts.architecture}", f"{facts.sm_count} SMs"]
    parts.append(f"{facts.shared_bytes_per_block >> 10} KB of shared memory a block")
    return f"{name}: " + ", ".join([*parts, *(feature for feature, present in features.items() if present)])


def _state(needed: Target) -> str:
    target = choose(needed)
    paths = {library: find(target, library) for library in library_names()}
    places: dict[str, list[str]] = {}
    for library, path in paths.items():
        places.setdefault(f"built in {path.parent}" if path else "not built yet", []).append(library)
    return "; ".join([f"for {target}", *(f"{place}: {', '.join(names)}" for place, names in places.items())])
