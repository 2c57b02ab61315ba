"""The recordings that a corpus's commands write, kept so that each command runs once."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ..io.audio import Command, audio_blocks, check_segment
from ..io.source import Array, FormatError
from ..io.streams import CommandError
from .spool import Spool

_SAMPLE = np.dtype(np.float32)


class PipedAudio:
    """Runs the commands now, `threads` at a time, and keeps their samples in temporary files."""

    def __init__(self, commands: Iterable[Command], sample_rate: int, threads: int) -> None:
        self._rate = sample_rate
        self._places: dict[Command, tuple[Spool, int, int]] = {}  # the first byte, and the number of samples
        self._failures: dict[Command, str] = {}
        waiting = list(dict.fromkeys(commands))
        with ThreadPoolExecutor(threads) as pool:
            try:
                list(pool.map(self._keep, [iter(waiting)] * min(threads, len(waiting))))
            finally:
                waiting.clear()  # after an interrupt, no further command starts

    def _keep(self, commands: Iterator[Command]) -> None:
        spool = Spool()
        for command in commands:
            try:
                offset, layout = spool.put(audio_blocks(command, self._rate))
                self._places[command] = spool, offset, sum(count for _, (count,) in layout)
            except (FormatError, CommandError) as error:
                self._failures[command] = str(error)

    def read(self, command: Command, start: float, end: float | None) -> Array:
        """As `read_audio`."""
        if command in self._failures:
            raise FormatError(self._failures[command])
        spool, offset, count = self._places[command]
        check_segment(command, start, end, count / self._rate)
        first, last = round(start * self._rate), count if end is None else min(round(end * self._rate), count)
        return spool.get((offset + first * _SAMPLE.itemsize, ((_SAMPLE, (last - first,)),)))[0]
