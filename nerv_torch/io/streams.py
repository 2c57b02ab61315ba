"""Opening files, standard streams and pipes, for reading and for writing."""

from __future__ import annotations

import contextlib
import gzip
import io
import os
import secrets
import signal
import stat
import subprocess
import sys
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, cast

from .source import FormatError, Source

PathLike = str | os.PathLike[str]


class CommandError(OSError):
    """A pipe's command failed, or was not allowed to run."""


def resolve(path: PathLike, base: PathLike | None) -> str:
    """`path`, starting at `base` if it is relative."""
    return os.fspath(path) if base is None else os.path.join(base, path)


@contextlib.contextmanager
def _source(file: IO[bytes], name: str, size: int | None = None) -> Iterator[Source]:
    reader = cast(io.BufferedReader, file)
    if not reader.peek(2).startswith(b"\x1f\x8b"):
        yield Source(reader, name, size)
        return
    source = Source(io.BufferedReader(gzip.GzipFile(fileobj=reader, mode="rb")), name)
    try:
        yield source
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise source.error(f"the gzip data is cut short or corrupt ({error})") from None


@contextlib.contextmanager
def open_file(path: PathLike) -> Iterator[Source]:
    """Opens a plain or gzipped file. Its name is never taken for a command."""
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        with _source(file, os.fspath(path), status.st_size if stat.S_ISREG(status.st_mode) else None) as source:
            yield source


@contextlib.contextmanager
def _running(command: str, base: PathLike | None, reading: bool) -> Iterator[IO[bytes]]:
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
def open_input(name: str, base: PathLike | None = None, *, pipes: bool) -> Iterator[Source]:
    """Opens what Kaldi calls an rxfilename: a path, `-` or `command |`."""
    if is_command(name):
        if not pipes:
            raise CommandError(f"the command `{name}` was not run, because commands are not allowed here")
        with _running(name.rstrip()[:-1], base, reading=True) as pipe, _source(pipe, f"`{name}`") as source:
            yield source
    else:
        with _source(sys.stdin.buffer, "standard input") if name == "-" else open_file(resolve(name, base)) as source:
            yield source


def text_lines(source: Source) -> Iterator[tuple[int, str]]:
    """The number and the stripped text of each line that is not blank."""
    for number, line in enumerate(iter(source.line, b""), 1):
        try:
            text = line.decode("utf-8-sig").strip()
            if "\0" in text or "\r" in text:
                raise UnicodeError
        except UnicodeError:
            raise FormatError(f"{source.name}, line {number}: expected UTF-8 text with LF or CRLF line ends") from None
        if text:
            yield number, text


@contextlib.contextmanager
def create_file(path: PathLike) -> Iterator[IO[bytes]]:
    """Writes a file whole or not at all: what was there stays until the block ends well. `.gz` is compressed."""
    target = Path(os.path.realpath(path))
    if os.path.exists(path) and not target.is_file():  # a device or a named pipe
        with open(path, "wb") as file:
            yield file
        return
    draft = target.with_name(f".{target.name[:200]}.{secrets.token_hex(4)}")
    try:
        with open(draft, "xb") as file:
            if target.exists():
                draft.chmod(stat.S_IMODE(target.stat().st_mode))
            if os.fspath(path).endswith(".gz"):
                with gzip.GzipFile("", "wb", 6, file, mtime=0) as packed:
                    yield cast(IO[bytes], packed)
            else:
                yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        if error.filename == str(draft):
            error.filename = os.fspath(path)
        raise
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def open_output(name: str, *, pipes: bool = True) -> Iterator[IO[bytes]]:
    """Opens what Kaldi calls a wxfilename: a path, `-` or `| command`."""
    if name == "-":
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
    elif name.startswith("|"):
        if not pipes:
            raise CommandError(f"the command `{name}` was not run, because commands are not allowed here")
        with _running(name[1:], None, reading=False) as pipe:
            yield pipe
            pipe.flush()
    else:
        with create_file(name) as file:
            yield file


def write_file(path: PathLike, parts: Iterable[bytes]) -> None:
    with create_file(path) as file:
        file.writelines(parts)
