"""Opening files, standard streams and pipes, for reading and for writing."""

from __future__ import annotations

import contextlib
import gzip
import io
import os
import re
import signal
import stat
import subprocess
import sys
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import IO, Any, TypeVar, cast

from .atomic import write_atomically
from .signatures import explain
from .source import FormatError, Source

PathLike = str | os.PathLike[str]
T = TypeVar("T")

_OFFSET = re.compile(r"(.+):([0-9]{1,18})")
_DESCRIPTOR = re.compile(r"/dev/(stdout|stderr|fd/\d+)|/proc/\w+/fd/\d+")


class CommandError(OSError):
    """A pipe's command failed, or was not allowed to run."""


def resolve(path: PathLike, base: PathLike | None) -> str:
    """`path`, starting at `base` if it is relative."""
    return os.fspath(path) if base is None else os.path.join(base, path)


_written: ContextVar[dict[str, bool] | None] = ContextVar("written", default=None)


@contextlib.contextmanager
def protect_inputs() -> Iterator[None]:
    """Within it, a file cannot be both read and replaced, in either order. Only this thread's files count."""
    token = _written.set({})
    try:
        yield
    finally:
        _written.reset(token)


def claim(path: PathLike, writing: bool) -> None:
    """Tells `protect_inputs` of a file that is about to be opened."""
    written = _written.get()
    if written is not None and os.path.isfile(path) and written.setdefault(os.path.realpath(path), writing) != writing:
        raise ValueError(f"{path} is an input, and the output would replace it; choose another name")


class _Gunzip(io.RawIOBase):
    """The content of a gzip stream, whose faults become FormatErrors."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self._packed = gzip.GzipFile(fileobj=file, mode="rb")
        self._name = name

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        offset = self._packed.tell()
        try:
            return self._packed.readinto1(buffer)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise FormatError(f"{self._name}, byte {offset}: the gzip data is cut short or corrupt ({error})") from None


class _Reading:
    """A stream as a Source, gunzipped if need be. A FormatError in the block names a file of the wrong kind."""

    def __init__(self, file: IO[bytes], name: str, expected: str | None, size: int | None = None) -> None:
        reader = cast("io.BufferedReader", file)
        if reader.peek(3).startswith(b"\x1f\x8b\x08"):
            reader, size = io.BufferedReader(_Gunzip(file, name)), None
        self._source, self._expected = Source(reader, name, size), expected

    def __enter__(self) -> Source:
        return self._source

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, FormatError):
            raise explain(error, self._source, self._expected) from None


@contextlib.contextmanager
def open_file(path: PathLike, expected: str | None = None) -> Iterator[Source]:
    """Opens a plain or gzipped file. Its name is never taken for a command.

    If the block raises a FormatError, and the file is not of the format `expected`, the error says what it is.
    """
    claim(path, writing=False)
    with open(path, "rb", buffering=4096) as file:  # small, so that arrays bypass it
        status = os.fstat(file.fileno())
        size = status.st_size if stat.S_ISREG(status.st_mode) else None
        with _Reading(file, os.fspath(path), expected, size) as source:
            source.path = source.name
            yield source


class FilePool:
    """Keeps the latest files open, for reading at offsets in any order. Safe across threads, forks and pickling."""

    CAPACITY = 32

    def __init__(self) -> None:
        self._locks: dict[int, threading.Lock] = {}  # by process, since a fork may copy a lock that is held
        self._open: dict[tuple[int, str], tuple[Source, contextlib.ExitStack]] = {}
        weakref.finalize(self, self._close, self._open)

    def __reduce__(self) -> tuple[Any, ...]:
        return FilePool, ()

    @staticmethod
    def _close(files: dict[tuple[int, str], tuple[Source, contextlib.ExitStack]]) -> None:
        for _, stack in files.values():
            stack.close()

    def read(self, path: str, offset: int, parse: Callable[[Source], T]) -> T:
        key = os.getpid(), path
        with self._locks.setdefault(key[0], threading.Lock()):
            if (entry := self._open.pop(key, None)) is None:
                if len(self._open) >= self.CAPACITY:
                    self._open.pop(next(iter(self._open)))[1].close()
                stack = contextlib.ExitStack()
                entry = stack.enter_context(open_file(path)), stack
            self._open[key] = entry
            source = entry[0]
            source.subject = ""
            try:
                source.seek(offset)
                return parse(source)
            except FormatError as error:
                raise explain(error, source, None) from None


@contextlib.contextmanager
def running(command: str, base: PathLike | None, reading: bool) -> Iterator[IO[bytes]]:
    """A shell command's output or input. The failure of any stage of it is an error."""
    process = subprocess.Popen(
        ["bash", "-o", "pipefail", "-c", command],
        cwd=base,
        stdin=None if reading else subprocess.PIPE,
        stdout=subprocess.PIPE if reading else None,
    )
    pipe = cast(IO[bytes], process.stdout or process.stdin)

    def check() -> None:
        with contextlib.suppress(BrokenPipeError):
            pipe.close()
        # A closed pipe is how `head`, or a reader that has had enough, stops the stages before it.
        if (status := process.wait()) not in (0, -signal.SIGPIPE, 128 + signal.SIGPIPE):
            raise CommandError(f"the command `{command.strip()}` failed with status {status}")

    try:
        yield pipe
    except (FormatError, BrokenPipeError):
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(0.2)
            check()  # a failed command is the cause; the broken stream is only its symptom
        raise
    else:
        check()
    finally:
        with contextlib.suppress(BrokenPipeError):
            pipe.close()
        process.kill()
        process.wait()


def is_command(name: str) -> bool:
    return name.rstrip().endswith("|")


@contextlib.contextmanager
def open_input(
    name: str, base: PathLike | None = None, *, pipes: bool, expected: str | None = None
) -> Iterator[Source]:
    """Opens a Kaldi rxfilename: a path, `path:offset`, `-` or `command |`. `expected` is as in `open_file`."""
    if is_command(name):
        if not pipes:
            raise CommandError(f"the command `{name}` was not run, because commands are not allowed here")
        with running(name.rstrip()[:-1], base, reading=True) as pipe, _Reading(pipe, f"`{name}`", expected) as source:
            yield source
    elif name == "-":
        with _Reading(sys.stdin.buffer, "standard input", expected) as source:
            yield source
    elif (inside := _OFFSET.fullmatch(name)) and not os.path.exists(resolve(name, base)):
        with open_file(resolve(inside[1], base), expected) as source:
            source.seek(int(inside[2]))
            source.start = source.head()
            yield source
    else:
        with open_file(resolve(name, base), expected) as source:
            yield source


def line_error(source: Source, number: int, message: str) -> FormatError:
    return FormatError(f"{source.name}, line {number}: {message}")


def text_lines(source: Source, errors: str = "surrogateescape") -> Iterator[tuple[int, str]]:
    """The number and the stripped text of each line that is not blank.

    Kaldi's and HTK's names are bytes, so by default those that are not UTF-8 are kept, as in Python's file names.
    """
    for number, line in enumerate(iter(source.line, b""), 1):
        try:
            text = line.decode(errors=errors).removeprefix("\ufeff").strip()
        except UnicodeError:
            raise line_error(source, number, "expected UTF-8 text") from None
        if "\0" in text:
            raise line_error(source, number, "expected UTF-8 text, not a NUL byte")
        if text:
            yield number, text


def split_fields(line: str, maxsplit: int = -1) -> list[str]:
    """Splits at ASCII white space alone, as Kaldi and HTK do: a no-break space is part of a name."""
    if line.isascii():
        return line.split(None, maxsplit)
    fields = line.encode(errors="surrogateescape").split(None, maxsplit)
    return [field.decode(errors="surrogateescape") for field in fields]


@contextlib.contextmanager
def create_file(path: PathLike) -> Iterator[IO[bytes]]:
    """Writes a file whole or not at all: what was there stays until the block ends well. `.gz` is compressed."""
    claim(path, writing=True)
    if _DESCRIPTOR.fullmatch(os.fspath(path)) or (os.path.exists(path) and not os.path.isfile(path)):
        with open(path, "ab") as stream:  # a device, a named pipe, or a file that the shell has opened
            yield stream
        return
    with write_atomically(path) as file:
        if os.fspath(path).endswith(".gz"):
            with gzip.GzipFile("", "wb", 6, file, mtime=0) as packed:
                yield cast(IO[bytes], packed)
        else:
            yield file


@contextlib.contextmanager
def open_output(name: str) -> Iterator[IO[bytes]]:
    """Opens what Kaldi calls a wxfilename: a path, `-` or `| command`."""
    if name == "-":
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
    elif name.startswith("|"):
        with running(name[1:], None, reading=False) as pipe:
            yield pipe
            pipe.flush()
    else:
        with create_file(name) as file:
            yield file
