"""Saying what a failed allocation was for."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator

import torch

_FAILURES = re.compile("can't allocate memory|out of memory|bad_alloc|STATUS_ALLOC_FAILED|size calculation overflowed")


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
