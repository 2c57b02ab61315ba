"""Which files of csrc make up each shared library. Like targets.py, it needs nothing outside this folder.

Each folder of csrc is a library, unless `_GROUPS` says otherwise. A library may call into the core, and into no other.
A `*.cpp` file serves both devices and is compiled for each; `*.cu` files are for CUDA alone.
"""

from __future__ import annotations

import hashlib
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

CSRC = Path(__file__).resolve().parents[1] / "csrc"

CORE = "core"
# A file goes to the first group that names it or its folder. What is used together is built together, so that one
# build keeps the cores busy in place of many small ones.
_GROUPS = {
    # The state that a process must have once, such as the fault record, and the code that several libraries call.
    CORE: "arch common loops gemm/gemm.cpp index/check_indices.cpp",
    "network": "axis elementwise frame gemm index norm optim reduce softmax update sequence/row_conv.cpp",
    "audio": "decode features",
}


def library_names() -> list[str]:
    """Every library, the core first."""
    return [CORE, *sorted({_library_of(path) for path in _compiled(CSRC.glob("*/*"), cuda=True)} - {CORE})]


def library_with(kernel: str) -> str:
    """The library whose sources have `NERV_OP(kernel)`, by its name. For an unknown `kernel`, the core."""
    files = _compiled(CSRC.glob("*/*"), cuda=True)
    return next((_library_of(path) for path in files if f"NERV_OP({kernel})".encode() in path.read_bytes()), CORE)


def sources(library: str, cuda: bool) -> list[Path]:
    """The files to compile. Those that include the most code come first, so that no slow one is left to run alone."""
    return sorted(_compiled(_files(library), cuda), key=lambda path: -sum(map(len, _with_includes([path]).values())))


def digest(library: str) -> bytes:
    """A hash of the library's own files, and of every header that they include."""
    texts = sorted(_with_includes(_files(library)).items())
    return hashlib.sha256(b"".join(path.name.encode() + text for path, text in texts)).digest()


def stage(library: str, cuda: bool, folder: Path) -> list[Path]:
    """Copies csrc to `folder`, and lists the library's sources there.

    A suffix selects the compiler. torch names an object after its source's stem alone, so that gets its folder's too.
    """
    shutil.copytree(CSRC, folder)
    copies = [folder / path.relative_to(CSRC) for path in sources(library, cuda)]
    suffix = ".cu" if cuda else ".cpp"
    return [path.replace(path.with_name(f"{path.parent.name}_{path.stem}{suffix}")) for path in copies]


def _library_of(path: Path) -> str:
    names = {path.parent.name, f"{path.parent.name}/{path.name}"}
    return next((group for group, members in _GROUPS.items() if names & set(members.split())), path.parent.name)


def _files(library: str) -> list[Path]:
    return [path for path in sorted(CSRC.glob("*/*")) if _library_of(path) == library]


def _compiled(files: Iterable[Path], cuda: bool) -> list[Path]:
    return [path for path in files if path.suffix == ".cpp" or (cuda and path.suffix == ".cu")]


def _with_includes(files: list[Path]) -> dict[Path, bytes]:
    """The contents of `files` and of all that they include from csrc, which is named as "folder/file"."""
    texts, unread = {}, list(files)
    while unread:
        if (path := unread.pop()) not in texts:
            texts[path] = path.read_bytes()
            unread += [CSRC / name.decode() for name in re.findall(rb'(?m)^#include "(.+?)"', texts[path])]
    return texts
