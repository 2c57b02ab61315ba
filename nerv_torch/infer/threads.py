"""Keeping inference right under threads and forks."""

from __future__ import annotations

import contextlib
import os
import threading
from typing import Any, ClassVar

import torch

_process = os.getpid()


def adapt_to_fork() -> None:
    """OpenMP's threads do not survive a fork, and the child's first parallel loop would wait for them for ever."""
    global _process
    if _process != os.getpid():
        _process = os.getpid()
        torch.set_num_threads(1)  # as a DataLoader's worker does


class Turns:
    """Lets one thread at a time use an object's networks, whose buffers serve every call.

    All objects on GPUs take turns together, since one thread's wait for the device breaks another's graph capture.
    """

    _gpu_locks: ClassVar[dict[int, Any]] = {}

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._locks = self._gpu_locks if device.type == "cuda" else {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Turns, (self._device,)

    def take(self) -> contextlib.AbstractContextManager[Any]:
        """A lock for each process: a fork may have copied the parent's while another thread held it."""
        adapt_to_fork()
        return self._locks.setdefault(os.getpid(), threading.RLock())
