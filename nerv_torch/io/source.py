"""Bounded reading from a byte stream: no field of a file decides an allocation before its data has been seen."""

from __future__ import annotations

import io
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]

MAX_OBJECT_BYTES = 1 << 32
MAX_LINE_BYTES = 1 << 26
MAX_WORD_BYTES = 4096
BLOCK_BYTES = 1 << 20
ALL_ROWS, NO_ROWS = slice(None), slice(0)

_SPACE = re.compile(rb"\s*")
_WORD = re.compile(rb"\S*")
_SHORT_WORD = re.compile(rb"\s*+(\S{1,256}+)(?=\s)")
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


class FormatError(ValueError):
    """A file is cut short, corrupt or past a limit. The message names the file and the offset or line."""


class EntryError(FormatError):
    """One entry of a table is unusable, although its file is valid and the other entries can be read."""


def reason(error: BaseException) -> str:
    """An error's message. That of a file's error is its name and the cause, with no error number."""
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return str(error)


def show(data: bytes) -> str:
    """A short, printable form of some bytes, for a message."""
    return repr(data[:40])[1:] + ("..." if len(data) > 40 else "")


class Source:
    """A stream that knows its name, its offset and, for a plain file, its size."""

    def __init__(self, file: io.BufferedReader, name: str, size: int | None = None) -> None:
        self._file = file
        self.name = name
        self.size = size
        self.offset = 0
        self.subject = ""  # what is being read, such as a key; messages name it
        self.path: str | None = None  # of a file, unlike a pipe
        # The first bytes, which tell a file of the wrong kind. A reader clears them once the kind has proved right.
        self.start = file.peek(1).removeprefix(_BYTE_ORDER_MARK)

    def error(self, message: str, offset: int | None = None) -> FormatError:
        subject = f" ({self.subject})" if self.subject else ""
        return FormatError(f"{self.name}, byte {self.offset if offset is None else offset}{subject}: {message}")

    def peek(self) -> bytes:
        """The next byte, or nothing at the end."""
        return self._file.peek(1)[:1]

    def head(self) -> bytes:
        """Some of the next bytes, which stay unread."""
        return self._file.peek(1)

    def claim(self, count: int) -> None:
        """Refuses a size field that asks for more than the limit, or than the file has left."""
        if count < 0:
            raise self.error("a size is negative; the file is corrupt")
        if self.size is not None and count > self.size - self.offset:
            raise self._cut_short(count, self.size - self.offset)
        if count > MAX_OBJECT_BYTES:
            raise self.error(f"an object of {count} bytes is over the limit of {MAX_OBJECT_BYTES}")

    def read(self, count: int) -> bytes:
        """Exactly `count` bytes, for a header or a block; `array` reads what a size field asks for."""
        data = self._file.read(count)
        if len(data) < count:
            raise self._cut_short(count, len(data))
        self.offset += count
        return data

    def array(self, dtype: np.dtype[Any], *shape: int) -> Array:
        count = math.prod(shape) * dtype.itemsize if min(shape) >= 0 else -1
        self.claim(count)
        if self.size is None and count > BLOCK_BYTES:  # the claim cannot be checked: grow as the data arrives
            data = bytearray()
            while len(data) < count:
                data += self.read(min(count - len(data), BLOCK_BYTES))
            return np.frombuffer(data, dtype).reshape(shape)
        values = np.empty(shape, dtype)
        if count and (got := self._file.readinto(values)) < count:  # type: ignore[arg-type]
            raise self._cut_short(count, got)
        self.offset += count
        return values

    def array_rows(self, dtype: np.dtype[Any], shape: Sequence[int], rows: slice) -> Array:
        """`array(dtype, *shape)[rows]`, stepping over the other rows."""
        if rows is ALL_ROWS:
            return self.array(dtype, *shape)
        start, stop, _ = rows.indices(shape[0])
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        self.skip(start * row_bytes)
        values = self.array(dtype, stop - start, *shape[1:])
        self.skip((shape[0] - stop) * row_bytes)
        return values

    def seek(self, offset: int) -> None:
        if self.size is None:
            raise self.error("an offset needs a plain file, not a gzipped one or a pipe", offset)
        if offset > self.size:
            raise self.error(f"the file has only {self.size} bytes", offset)
        self._file.seek(offset)
        self.offset = offset

    def skip(self, count: int) -> None:
        if self.size is not None and 0 <= count <= self.size - self.offset:
            return self.seek(self.offset + count)
        self.claim(count)
        for left in range(count, 0, -BLOCK_BYTES):
            self.read(min(left, BLOCK_BYTES))

    def line(self) -> bytes:
        """The rest of the line with its end, or nothing at the end of the stream."""
        line = self._file.readline(MAX_LINE_BYTES + 1)
        if len(line) > MAX_LINE_BYTES:
            raise self.error(f"a line is over the limit of {MAX_LINE_BYTES} bytes")
        if b"\r" in line and b"\r" in line.rstrip() and b"\0" not in line:
            raise self.error("lines must end in LF or CRLF, not in CR alone")
        self.offset += len(line)
        return line

    def until(self, mark: bytes, count: int) -> bytes:
        """About `count` bytes, or fewer if the byte `mark`, which stays unread, or the end comes first."""
        if self.size is not None and mark not in self.head():  # one large read, and a step back
            data = self._file.read(count).partition(mark)[0]
            self.seek(self.offset + len(data))
            return data
        parts = []
        while count > 0 and (part := self._file.peek(1).partition(mark)[0]):
            parts.append(self.read(len(part)))
            count -= len(part)
        return b"".join(parts)

    def skip_mark(self) -> None:
        """Steps over the byte order mark that some editors put before text."""
        if self._file.peek(3).startswith(_BYTE_ORDER_MARK):
            self.read(3)

    def skip_space(self) -> bytes:
        """Steps over white space, and gives the byte after it."""
        while (ahead := self._file.peek(1))[:1].isspace():
            self.read(_run(_SPACE, ahead))
        return ahead[:1]

    def word(self) -> bytes:
        """Steps over white space, and reads up to the next. Gives nothing at the end of the stream."""
        if whole := _SHORT_WORD.match(self._file.peek(1)):  # nearly always
            self.read(whole.end())
            return whole[1]
        self.skip_space()
        word = b""
        while ahead := self._file.peek(1):
            count = _run(_WORD, ahead)
            word += self.read(count)
            if len(word) > MAX_WORD_BYTES:
                raise self.error(f"{show(word)} is over the limit of {MAX_WORD_BYTES} bytes", self.offset - len(word))
            if count < len(ahead):
                break
        return word

    def numbers(self, text: bytes, dtype: npt.DTypeLike = np.float64) -> Array:
        """The numbers in `text`, which has just been read."""
        if not text.strip():
            return np.empty(0, dtype)
        return self.rows([text.replace(b"\n", b" ").replace(b"\r", b" ")], dtype, self.offset - len(text))[0]

    def rows(self, lines: list[bytes], dtype: npt.DTypeLike, start: int) -> Array:
        """The matrix that has a row in each of `lines`, which were read from `start` on."""
        try:
            return np.loadtxt(lines, dtype, comments=None, ndmin=2)
        except (ValueError, OverflowError) as error:
            raise self.error(f"expected numbers: {str(error).partition(';')[0]}", start) from None

    def _cut_short(self, count: int, left: int) -> FormatError:
        return self.error(f"{count} bytes are needed but {left} are left; the file is cut short or corrupt")


def _run(pattern: re.Pattern[bytes], data: bytes) -> int:
    match = pattern.match(data)
    return match.end() if match else 0


def format_rows(matrix: Array, prefix: str = "", suffix: str = " \n") -> bytes:
    """A matrix as text, with the digits that read back to the same bits."""
    number = "%d" if matrix.dtype.kind in "iub" else "%.17g" if matrix.dtype.itemsize > 4 else "%.9g"
    row = prefix + " ".join([number] * matrix.shape[1]) + suffix
    step = max(1, (1 << 16) // max(1, matrix.shape[1]))
    blocks = (matrix[start : start + step] for start in range(0, len(matrix), step))
    return b"".join((row * len(block) % tuple(block.ravel().tolist())).encode() for block in blocks)
