"""Shuffled frames, for networks without state."""

from __future__ import annotations

from collections.abc import Generator

import numpy as np

from ..io.source import Array
from .buffer import Buffer, Plan


class FrmBuffer(Buffer):
    """Yields `batch_size` frames at a time, each frame once an epoch; `lengths` masks the last, short batch.

    The shuffled utterances form one run of frames, which is cut into pools. A pool stays on the device unspliced,
    and one kernel gathers, splices and normalises each batch. The pool is cut again into one lane for each row of
    the batch, and each lane is shuffled. So a batch samples the whole pool evenly, and a rank's lanes are one
    stretch of utterances that no other rank reads.
    """

    def batches(self, epoch: int = 0) -> int:
        return -(-int(self._lengths[self._order(epoch)].sum()) // (self.batch_size * self.world_size))

    def _deal(self, valid: Array, epoch: int, pool: int) -> Array:
        """For each cell of `[batches, rows]`, which of this rank's frames it gets. Padding gets the first."""
        if not self.shuffle:
            return np.arange(valid.size).reshape(valid.shape) * valid
        bits = np.random.PCG64([self.seed, epoch, 1 + pool]).advance(self.rank * valid.size)
        keys = bits.random_raw(valid.T.shape)
        keys[~valid.T] = np.iinfo(np.uint64).max
        sizes = valid.sum(0)
        return (keys.argsort(axis=1).T + (sizes.cumsum() - sizes)) * valid

    def _plans(self, epoch: int, start: int) -> Generator[Plan, None, None]:
        order = self._order(epoch)
        edges = np.concatenate([[0], self._lengths[order].cumsum()])
        lanes, first_lane = self.batch_size * self.world_size, self.batch_size * self.rank
        depth = max(1, self.buffer_size // lanes)
        total = -(-int(edges[-1]) // lanes)
        for pool in range(start // depth, -(-total // depth) if start < total else 0):
            origin = pool * depth * lanes
            whole, extra = divmod(min(depth * lanes, int(edges[-1]) - origin), lanes)
            sizes = whole + (np.arange(first_lane, first_lane + self.batch_size) < extra)
            valid = np.arange(whole + (extra > 0))[:, None] < sizes
            low = origin + first_lane * whole + min(first_lane, extra) if sizes.any() else 0
            high = low + max(1, sizes.sum())
            first, last = np.searchsorted(edges, [low, high - 1], "right") - 1
            begins = edges[first : last + 1]
            starts, ends = np.maximum(low - begins, 0), np.minimum(edges[first + 1 : last + 2], high) - begins
            skipped = max(0, start - pool * depth)
            dealt, valid = self._deal(valid, epoch, pool)[skipped:], valid[skipped:]
            pieces = np.arange(len(begins)).repeat(ends - starts)[dealt]
            frames = dealt + (low - begins)[pieces]
            counts, fields = valid.sum(1).tolist(), {"lengths": valid.astype(np.int64)}
            yield Plan(order[first : last + 1], starts, ends, pieces, frames, frames, counts, fields)
