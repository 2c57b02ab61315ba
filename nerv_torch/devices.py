"""Choosing a device, and saying what a failed allocation was for."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterator

import torch

_FAILURES = re.compile("can't allocate memory|out of memory|bad_alloc|STATUS_ALLOC_FAILED|size calculation overflowed")


def pick_device(name: str | torch.device = "auto") -> torch.device:
    """`auto` is a GPU if there is one. Under torchrun, `cuda` is the GPU of the process's local rank."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, colon, index = str(name).partition(":")
    if kind not in ("cpu", "cuda") or (colon and not index.isdecimal()):
        raise ValueError(f"device: expected auto, cpu, cuda or cuda:N, not {name!r}")
    if kind == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count()
    if int(index or 0) >= count:
        raise ValueError(f"device: there is no {name}; torch {torch.__version__} sees {count} GPU(s)")
    if not index and "LOCAL_RANK" in os.environ:
        return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % count)
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def is_out_of_memory(error: BaseException) -> bool:
    """On either device. Only torch's GPU allocator has a class for it: its other sources raise a RuntimeError."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and bool(_FAILURES.search(str(error)))
    )


@contextlib.contextmanager
def memory_note(note: Callable[[], str]) -> Iterator[None]:
    """Adds `note()` to an error of running out of memory inside the block, unless that has a note already."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error) and not getattr(error, "__notes__", None):
            error.add_note(note())
        raise
