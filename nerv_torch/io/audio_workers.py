"""Decoding many recordings in other processes, straight into shared memory.

Threads will not do: on utterances of a few seconds they stop at about 11,000 times real time however many there are,
since each file takes the GIL a dozen times, and they hold up the thread that trains. A worker is a new interpreter
that imports no torch, and ends when its connection does.
"""

from __future__ import annotations

import os
import queue
import subprocess
import sys
import weakref
import zlib
from collections.abc import Callable, Sequence
from multiprocessing import Pipe, reduction
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

from .audio import read_audio
from .source import Array, FormatError

# Its stand-in for the top package keeps that package's `__init__`, which imports torch, from running.
_PROGRAM = """
import sys
package, folder, connection, *sys.path[:] = sys.argv[1:]
sys.modules[package] = type(sys)(package)
sys.modules[package].__path__ = [folder]
__import__(f"{package}.io.audio_workers", fromlist=["serve"]).serve(int(connection))
"""


class Request(NamedTuple):
    """Samples go to `offset` in a file of float32, and zeros fill the rest of their `room`."""

    arguments: tuple[Any, ...]  # for the function that reads them
    offset: int = 0
    room: int = 0


class Decoded(NamedTuple):
    samples: int
    checksum: int = 0
    error: str | None = None


def reason(error: Exception) -> str:
    """The message of an error from reading audio, with no error number."""
    return f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)


def decode(requests: Sequence[Request], file: int | None, read: Callable[..., Array] = read_audio) -> list[Decoded]:
    """Writes each recording into the descriptor `file`, if it fits its room. With no file, finds its checksum."""
    results = []
    for arguments, offset, room in requests:
        try:
            samples = np.ascontiguousarray(read(*arguments), np.float32)
        except (FormatError, OSError) as error:
            results.append(Decoded(0, 0, reason(error)))
            continue
        if file is not None and len(samples) <= room:
            size = samples.itemsize
            written = os.pwritev(file, [samples.data, bytes((room - len(samples)) * size)], offset * size)
            if written != room * size:
                raise OSError(f"only {written} of {room * size} bytes of audio could be written to shared memory")
        results.append(Decoded(len(samples), zlib.crc32(samples.data) if file is None else 0))
    return results


def serve(descriptor: int) -> None:
    """A worker's whole life."""
    connection = Connection(descriptor)
    try:
        while True:
            requests, has_file = connection.recv()
            file = reduction.recv_handle(connection) if has_file else None
            connection.send(decode(requests, file))
            if file is not None:
                os.close(file)
    except (EOFError, ConnectionError):
        return


class _Worker:
    def __init__(self) -> None:
        self.connection, theirs = Pipe()
        package, folder = __name__.partition(".")[0], os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, package, folder, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"},
                pass_fds=[theirs.fileno()],
                process_group=0,  # an interrupt is for the parent to handle
            )
        weakref.finalize(self, self._stop, self.process, os.getpid())

    @staticmethod
    def _stop(process: subprocess.Popen[bytes], owner: int) -> None:
        if os.getpid() == owner:  # and not a fork of it
            process.kill()
            process.wait()


_shared: weakref.WeakValueDictionary[int, AudioWorkers] = weakref.WeakValueDictionary()  # by process id


class AudioWorkers:
    """Processes that run `decode`: one for each thread that has called at the same time. They end with this object."""

    def __init__(self) -> None:
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()

    def __reduce__(self) -> tuple[Any, ...]:
        return AudioWorkers.shared, ()

    @classmethod
    def shared(cls) -> AudioWorkers:
        """The one object of this process, for as long as anything holds it."""
        return _shared.setdefault(os.getpid(), cls())

    def decode(self, requests: Sequence[Request], file: int | None) -> list[Decoded]:
        """As the function, with `read_audio`."""
        try:
            worker = self._idle.get_nowait()
        except queue.Empty:
            worker = _Worker()
        try:
            worker.connection.send((requests, file is not None))
            if file is not None:
                reduction.send_handle(worker.connection, file, worker.process.pid)
            results: list[Decoded] = worker.connection.recv()
        except (EOFError, ConnectionError):
            names = ", ".join(str(request.arguments[0]) for request in requests)
            raise OSError(
                f"a process that decodes audio ended with status {worker.process.wait()}, given {names}"
            ) from None
        self._idle.put(worker)
        return results
