"""Moving pools of arrays to the device while the steps run.

A background thread makes the next pool and copies it into pinned memory. That thread never calls CUDA, not even to
allocate or to query an event, since any such call could invalidate a graph that the main thread is capturing. The
main thread makes those calls between steps, once for each pool.
"""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Generator, Hashable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch

from ..io.source import Array

Key = TypeVar("Key", bound=Hashable)
Note = TypeVar("Note")

_ALIGNMENT = 256


def ahead_of(items: Iterator[Note], count: int) -> Iterator[Note]:
    """The items, each once `count` later ones have been made. Making one may start its work in the background."""
    made = deque(itertools.islice(items, count))
    for item in items:
        made.append(item)
        yield made.popleft()
    yield from made


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """One for each device, because torch caches freed memory by stream."""
    return torch.cuda.Stream(device)


def _offsets(arrays: Mapping[Key, Array]) -> list[int]:
    return [0, *itertools.accumulate(-(-values.nbytes // _ALIGNMENT) * _ALIGNMENT for values in arrays.values())]


class _Staging:
    """Pinned memory that holds one pool, so that the pool is one transfer."""

    def __init__(self) -> None:
        self._pinned = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._bytes = self._pinned.numpy()
        self._filled = False

    def fill(self, arrays: Mapping[Key, Array]) -> None:
        """Copies the arrays in, if they fit. Makes no CUDA call."""
        offsets = _offsets(arrays)
        self._filled = offsets[-1] <= len(self._bytes)
        for offset, values in zip(offsets, arrays.values() if self._filled else (), strict=False):
            self._bytes[offset : offset + values.nbytes].view(values.dtype).reshape(values.shape)[...] = values

    def upload(self, arrays: Mapping[Key, Array], device: torch.device) -> dict[Key, torch.Tensor]:
        """Starts the transfer beside the queued steps, and makes later work on the current stream wait for it."""
        offsets = _offsets(arrays)
        if not self._filled:
            self._pinned = torch.empty(offsets[-1] * 9 // 8, dtype=torch.uint8, device="cpu", pin_memory=True)
            self._bytes = self._pinned.numpy()
            self.fill(arrays)
        steps, copies = torch.cuda.current_stream(device), _copy_stream(device)
        with torch.cuda.stream(copies):
            data = self._pinned[: offsets[-1]].to(device, non_blocking=True)
        steps.wait_stream(copies)
        data.record_stream(steps)
        return {
            key: data[offset : offset + values.nbytes].view(getattr(torch, values.dtype.name)).view(values.shape)
            for offset, (key, values) in zip(offsets, arrays.items(), strict=False)
        }


def feed(
    pools: Iterator[tuple[Note, Mapping[Key, Array]]], device: torch.device
) -> Generator[tuple[Note, dict[Key, torch.Tensor]], None, None]:
    """Yields each pool's arrays as tensors on the device, with its note. `pools` runs one ahead, in a thread."""
    cuda = device.type == "cuda"
    stagings = itertools.cycle([_Staging(), _Staging()])
    begun: torch.cuda.Event | None = None  # on the GPU: the last pool has arrived, and the steps before it are done

    def prepare(staging: _Staging) -> tuple[Note, Mapping[Key, Array], _Staging] | None:
        if (pool := next(pools, None)) is None:
            return None
        if cuda:
            staging.fill(pool[1])
        return *pool, staging

    with ThreadPoolExecutor(1, "nerv-torch-reader") as worker:
        ahead = worker.submit(prepare, next(stagings))
        while (ready := ahead.result()) is not None:
            note, arrays, staging = ready
            if cuda:
                tensors = staging.upload(arrays, device)
                # This frees the other staging area, and keeps the host from queueing pools without bound.
                if begun is not None:
                    begun.synchronize()
                begun = torch.cuda.Event(blocking=True)
                begun.record(torch.cuda.current_stream(device))
            else:
                tensors = {key: torch.from_numpy(np.ascontiguousarray(v)).to(device) for key, v in arrays.items()}
            del ready, arrays
            ahead = worker.submit(prepare, next(stagings))
            yield note, tensors
