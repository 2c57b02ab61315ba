"""The fields of a block of text, as arrays. A Python object for each would be too slow for millions of lines."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

import numpy as np

from .source import Array

_IS_SPACE = bytes(bytes([code]).isspace() for code in range(256))  # a table for `translate`
_FIRST_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)  # masks
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_PLAIN_WIDTH = 15  # the digits that a float64 holds exactly


class Fields(NamedTuple):
    """Runs of bytes in `block`, which ends in at least 16 spaces."""

    block: bytes
    starts: Array
    ends: Array

    @classmethod
    def split(cls, text: bytes) -> Fields:
        """At ASCII white space."""
        block = b" " + text + b" " * 16
        space = np.frombuffer(block.translate(_IS_SPACE), np.bool_)
        edges = np.flatnonzero(space[:-1] != space[1:]) + 1
        return cls(block, edges[::2], edges[1::2])

    @property
    def codes(self) -> Array:
        return np.frombuffer(self.block, np.uint8)

    def take(self, places: Array) -> Fields:
        return Fields(self.block, self.starts[places], self.ends[places])

    def as_bytes(self) -> list[bytes]:
        return [self.block[start:end] for start, end in zip(self.starts.tolist(), self.ends.tolist(), strict=True)]

    def numbers(self) -> Array:
        """As float64, with NaN at the first field that is no number."""
        codes, negative = self.codes, self.codes[self.starts] == ord("-")
        starts = self.starts + negative
        widths = self.ends - starts
        values, (digits, points, decimals) = np.zeros(len(starts)), np.zeros((3, len(starts)), np.int8)
        for column in range(min(widths.max(initial=0), _PLAIN_WIDTH)):
            code, inside = codes[column:][starts], widths > column
            digit = code - np.uint8(ord("0"))
            is_digit = (digit < 10) & inside
            values = np.where(is_digit, values * 10 + digit, values)
            digits += is_digit
            decimals += is_digit * points
            points += (code == ord(".")) & inside
        values /= np.where(negative, -1, 1) * (10.0 ** np.arange(128))[decimals]
        others = np.flatnonzero((digits + points != widths) | (digits == 0) | (points > 1))  # such as 1e-5 or -inf
        values[others] = np.nan
        with contextlib.suppress(ValueError):
            for place, field in zip(others, self.take(others).as_bytes(), strict=True):
                values[place] = float(field)
        return values

    def hashes(self) -> Array:
        """64 bits for each field. Those of a million different words all differ, but for one time in 30 million."""
        eights = np.ndarray(len(self.block) - 7, "<u8", self.block, strides=1)  # the 8 bytes from each place on
        starts, left = self.starts, self.ends - self.starts
        hashes, going_on = left.astype(np.uint64) * _MIXER, np.arange(len(starts))
        while len(going_on):
            mixed = (hashes[going_on] ^ eights[starts] & _FIRST_BYTES[np.minimum(left, 8)]) * _MIXER
            hashes[going_on] = (mixed ^ mixed >> np.uint64(32)) * _MIXER
            longer = np.flatnonzero(left > 8)
            going_on, starts, left = going_on[longer], starts[longer] + 8, left[longer] - 8
        return hashes


class HashIndex:
    """Finds the places of many values of `Fields.hashes` in a list of them at once."""

    def __init__(self, hashes: Array) -> None:
        bits = (2 * len(hashes) + 1).bit_length()
        self._shift, self._places = np.uint64(64 - bits), np.append(np.argsort(hashes), -1).astype(np.int32)
        self._sorted = np.append(hashes[self._places[:-1]], ~np.uint64(0))
        self._buckets = np.searchsorted(self._sorted, np.arange(1 << bits, dtype=np.uint64) << self._shift)

    def find(self, hashes: Array) -> Array:
        """-1 for one that is not listed."""
        at = self._buckets[(hashes >> self._shift).view(np.int64)]
        behind = np.flatnonzero(self._sorted[at] < hashes)
        while len(behind):
            at[behind] += 1
            behind = behind[self._sorted[at[behind]] < hashes[behind]]
        return self._places[np.where(self._sorted[at] == hashes, at, -1)]
