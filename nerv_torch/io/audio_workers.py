"""Decoding many recordings in other processes, straight into shared memory.

Threads will not do: on utterances of a few seconds they stop at about 11,000 times real time however many there are,
since each file takes the GIL a dozen times, and they hold up the thread that trains. A worker is a new interpreter
that imports no torch, and ends when its connection does. It has a queue of jobs, so it never waits for our GIL.
"""

from __future__ import annotations

import contextlib
import os
import queue
import subprocess
import sys
import threading
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from multiprocessing import Pipe, reduction
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

from .audio import read_audio
from .source import Array, FormatError, reason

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


Wait = Callable[[], list[Decoded]]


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
    """A worker's whole life. A thread takes jobs as they come, so that neither side can block the other by sending."""
    connection, jobs = Connection(descriptor), queue.SimpleQueue[tuple[list[Request], int | None]]()

    def receive() -> None:
        try:
            while True:
                requests, has_file = connection.recv()
                jobs.put((requests, reduction.recv_handle(connection) if has_file else None))
        finally:
            os._exit(0)

    threading.Thread(target=receive, daemon=True).start()
    with contextlib.suppress(ConnectionError):
        while True:
            requests, file = jobs.get()
            connection.send(decode(requests, file))
            if file is not None:
                os.close(file)


class _Worker:
    """A process, and the jobs whose results have not been read yet. It does them in order."""

    def __init__(self) -> None:
        self.jobs: deque[tuple[Sequence[Request], Future[list[Decoded]]]] = deque()
        self._receiving = threading.Lock()
        self._connection, theirs = Pipe()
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

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        """An interrupt may leave half a message behind, after which the process is of no use."""
        try:
            yield
        except BaseException as error:
            self._stop(self.process, os.getpid())
            self._connection.close()
            if not isinstance(error, EOFError | OSError):
                raise
            names = ", ".join(str(request.arguments[0]) for request in self.jobs[0][0])
            raise OSError(
                f"a process that decodes audio has ended (status {self.process.returncode}), given {names}"
            ) from None

    def submit(self, requests: Sequence[Request], file: int | None) -> Wait:
        self.jobs.append((requests, result := Future[list[Decoded]]()))
        with self._talking():
            self._connection.send((requests, file is not None))
            if file is not None:
                reduction.send_handle(self._connection, file, self.process.pid)

        def wait() -> list[Decoded]:
            with self._receiving, self._talking():
                while not result.done():
                    self.jobs[0][1].set_result(self._connection.recv())
                    self.jobs.popleft()
            return result.result()

        return wait


_shared: weakref.WeakValueDictionary[int, AudioWorkers] = weakref.WeakValueDictionary()  # by process id


class AudioWorkers:
    """Processes that run `decode`. They start when they are needed, and end with this object."""

    def __init__(self) -> None:
        self._workers: list[_Worker] = []
        self._sending, self._turn = threading.Lock(), 0

    def __reduce__(self) -> tuple[Any, ...]:
        return AudioWorkers.shared, ()

    @staticmethod
    def shared() -> AudioWorkers:
        """The one object of this process, for as long as anything holds it."""
        return _shared.get(os.getpid()) or _shared.setdefault(os.getpid(), AudioWorkers())

    def submit(self, requests: Sequence[Request], file: int | None, workers: int) -> Wait:
        """Queues `decode` with the next of so many `workers`, and gives a function that waits for its result."""
        with self._sending:
            self._workers = [worker for worker in self._workers if worker.process.returncode is None]
            self._turn = (self._turn + 1) % workers
            if len(self._workers) < workers:
                self._turn = len(self._workers)
                self._workers.append(_Worker())
            return self._workers[self._turn].submit(requests, file)
