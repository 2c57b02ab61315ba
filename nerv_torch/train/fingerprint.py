"""Knowing a run's data again by its content."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from typing import Any

import numpy as np

from ..data import MixedReader, Reader
from ..data.reader import Slots
from ..io.source import Array


class DigestReader(MixedReader):
    """`reader`, with a digest of all that is read from it: one for each slot, with its CMVN statistics."""

    def __init__(self, reader: Reader) -> None:
        super().__init__([reader])
        self._digests: dict[str, Any] | None = defaultdict(hashlib.sha1)
        self.latest = ""  # the key of the utterance asked for last

    def __getitem__(self, index: int) -> Slots:
        self.latest = self.keys[index]
        slots = super().__getitem__(index)
        for slot, values in slots.items():
            self._add(slot, values)
        return slots

    def cmvn(self, index: int, slot: str) -> Array:
        statistics = super().cmvn(index, slot)
        self._add(slot, statistics.astype(np.float32))  # a sum's last bits depend on the machine
        return statistics

    def finish(self) -> dict[str, str]:
        """The digests by slot. Later reads are not hashed."""
        digests, self._digests = self._digests or {}, None
        return {slot: digest.hexdigest() for slot, digest in digests.items()}

    def _add(self, slot: str, values: Array) -> None:
        if self._digests is not None:
            self._digests[slot].update(np.ascontiguousarray(values).data)


def differing(a: dict[str, str], b: dict[str, str]) -> set[str]:
    """The names of the digests that are not the same in both."""
    return {name for name in a | b if a.get(name) != b.get(name)}
