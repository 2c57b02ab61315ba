"""Random access to what can be read only once."""

from __future__ import annotations

import os
import tempfile
import weakref
from collections.abc import Iterable
from multiprocessing import context, reduction
from typing import Any

import numpy as np

from ..io.source import Array

Ticket = tuple[int, tuple[tuple[np.dtype[Any], tuple[int, ...]], ...]]  # an offset; each array's type and shape


class Spool:
    """Arrays in a nameless temporary file, so that a pipe is shuffled without being held in memory."""

    def __init__(self, shared: Any = None) -> None:
        """`shared` is the file descriptor that a parent process has passed on."""
        self._file = tempfile.TemporaryFile() if shared is None else open(shared.detach(), "rb")  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def __reduce__(self) -> tuple[Any, ...]:
        """A process that is being spawned, such as a DataLoader worker, shares the file. Other pickles copy it."""
        if context.get_spawning_popen() is not None:
            return Spool, (reduction.DupFd(self._file.fileno()),)
        size = os.fstat(self._file.fileno()).st_size
        return Spool, (), self.get((0, ((np.dtype(np.uint8), (size,)),)))

    def __setstate__(self, content: list[Array]) -> None:
        self.put(content)

    def put(self, arrays: Iterable[Array]) -> Ticket:
        offset, layout = self._file.tell(), []
        try:
            for values in arrays:
                self._file.write(values.tobytes())
                layout.append((values.dtype, values.shape))
            self._file.flush()
        except OSError as error:
            if error.errno is None:  # from the command that gives the arrays
                raise
            reason = f"{error.strerror} while keeping a stream in a temporary file; TMPDIR chooses its folder"
            raise OSError(error.errno, reason, tempfile.gettempdir()) from None
        return offset, tuple(layout)

    def get(self, ticket: Ticket) -> list[Array]:
        offset, layout = ticket
        arrays = [np.empty(shape, dtype) for dtype, shape in layout]
        for values in arrays:
            left = values.reshape(-1).view(np.uint8)
            while len(left):  # one call reads at most 2 GB
                count = os.preadv(self._file.fileno(), [left.data], offset)
                left, offset = left[count:], offset + count
        return arrays
