"""Sparse soft labels."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from .source import Array


@dataclass(frozen=True, eq=False)
class Posterior:
    """Kaldi's posterior: frame `t` has the classes `ids[offsets[t]:offsets[t + 1]]`, with those `weights`.

    Iterating gives each frame's `(class, weight)` pairs.

    Attributes:
        offsets: int64 `[frames + 1]`.
        ids, weights: int32 and float32, `[pairs]`.
    """

    offsets: Array
    ids: Array
    weights: Array

    @classmethod
    def from_counts(cls, counts: Sequence[int] | Array, ids: Array, weights: Array) -> Posterior:
        """From the number of pairs in each frame, `counts [frames]`, and all their `ids` and `weights` in order."""
        offsets = np.zeros(len(counts) + 1, np.int64)
        offsets[1:] = np.cumsum(counts)
        return cls(offsets, ids.astype(np.int32), weights.astype(np.float32))

    @classmethod
    def from_frames(cls, frames: Iterable[Sequence[tuple[int, float]]]) -> Posterior:
        """From `frames`, which has a list of (class, weight) pairs for each frame."""
        frames = list(frames)
        pairs = np.array([pair for frame in frames for pair in frame], np.float64).reshape(-1, 2)
        return cls.from_counts([len(frame) for frame in frames], pairs[:, 0], pairs[:, 1])

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, frames: slice) -> Posterior:
        start, stop, step = frames.indices(len(self))
        if step != 1:
            raise ValueError("a posterior gives only runs of frames")
        offsets = self.offsets[start : max(start, stop) + 1]
        pairs = slice(offsets[0], offsets[-1])
        return Posterior(offsets - offsets[0], self.ids[pairs], self.weights[pairs])

    def __iter__(self) -> Iterator[list[tuple[int, float]]]:
        pairs = list(zip(self.ids.tolist(), self.weights.tolist(), strict=True))
        return (pairs[start:end] for start, end in zip(self.offsets[:-1], self.offsets[1:], strict=True))

    @property
    def is_alignment(self) -> bool:
        """Whether every frame is one class with weight 1, so that `ids` says it all."""
        return bool((np.diff(self.offsets) == 1).all() and (self.weights == 1).all())

    def padded(self, width: int) -> tuple[Array, Array]:
        """The ids and the weights as `frames x width` matrices, filled up with -1 and with 0."""
        counts = np.diff(self.offsets)
        if counts.max(initial=0) > width:
            raise ValueError(f"frame {counts.argmax()} has {counts.max()} ids, and there is room for {width}")
        if self.ids.min(initial=0) < 0:
            raise ValueError(f"the id {self.ids.min()} is negative")
        used = np.arange(width) < counts[:, None]
        ids, weights = np.full(used.shape, -1, np.int32), np.zeros(used.shape, np.float32)
        ids[used], weights[used] = self.ids, self.weights
        return ids, weights

    def dense(self, classes: int) -> Array:
        """A `frames x classes` matrix. The weights of a repeated class add up."""
        if (outside := self.ids[(self.ids < 0) | (self.ids >= classes)]).size:
            raise ValueError(f"label {outside[0]} is outside 0 to {classes - 1}")
        matrix = np.zeros((len(self), classes), np.float32)
        np.add.at(matrix, (np.arange(len(self)).repeat(np.diff(self.offsets)), self.ids), self.weights)
        return matrix
