"""NERV's chunk files: each chunk is its length, a Lua table that describes it, and matrices as text."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt

from . import lua
from .source import BLOCK_BYTES, MAX_OBJECT_BYTES, MAX_WORD_BYTES, Array, FormatError, Source, format_rows, show
from .streams import PathLike, create_file, open_file

MAX_TABLE_BYTES = 1 << 20
_HEADER_BYTES = 16


@dataclass(eq=False)
class Chunk:
    """One entry of a NERV file, usually a parameter.

    Attributes:
        id, type: its name, and its NERV class, such as "nerv.BiasParam".
        matrices: its data, each `[rows, columns]`.
        metadata: the other keys of its Lua table, such as `info`.
    """

    id: str
    type: str
    matrices: list[Array]
    metadata: dict[Any, Any] = field(default_factory=dict)

    @property
    def matrix(self) -> Array:
        """The chunk's only matrix."""
        if len(self.matrices) != 1:
            raise ValueError(f"chunk {self.id!r} holds {len(self.matrices)} matrices, not one")
        return self.matrices[0]


class _Body:
    """The numbers up to the next chunk or the end of the file, in blocks, and the bytes that they took."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.size = 0  # without carriage returns, which were added later
        self.printed = 0  # without any white space
        self.ends_line = True

    def __iter__(self) -> Iterator[Array]:
        tail = b""
        while block := self._source.until(b"[", BLOCK_BYTES):
            if b"\r" in block:
                self.size -= block.count(b"\r")
            self.size += len(block)
            self.printed += int(np.count_nonzero(np.frombuffer(block, np.uint8) > ord(" ")))
            block = tail + block
            cut = max(map(block.rfind, b" \n\t\r")) + 1
            tail, self.ends_line = block[cut:], block.endswith(b"\n")
            if len(tail) > MAX_WORD_BYTES:
                raise self._source.error(f"expected numbers, not {show(tail)}")
            yield self._source.numbers(block[:cut])
        yield self._source.numbers(tail)

    def original_sizes(self, matrices: list[Array]) -> tuple[int, ...]:
        """The sizes that it may have had before an editor changed its white space."""
        tight = self.printed + sum(2 + matrix.size for matrix in matrices)  # one separator after each number
        rows = sum(len(matrix) for matrix in matrices)  # NERV ends each with a space as well
        return self.size + (not self.ends_line), self.size, tight, tight + rows


def _read_matrices(source: Source, body: _Body, dtype: npt.DTypeLike) -> list[Array]:
    """Each is `nrow ncol` and its values."""
    blocks = iter(body)
    ahead = np.empty(0)

    def take(count: int, dtype: npt.DTypeLike) -> Array:
        nonlocal ahead
        parts = []
        while True:
            with np.errstate(over="ignore", invalid="ignore"):
                parts.append(ahead[:count].astype(dtype))
            ahead, count = ahead[count:], count - len(parts[-1])
            if not count or (block := next(blocks, None)) is None:
                return np.concatenate(parts)
            ahead = block

    matrices = []
    while len(shape := take(2, np.float64)):
        if len(shape) < 2 or not all(0 <= n < 2**31 and n == int(n) for n in shape):
            raise source.error(f"expected a matrix's rows and columns, not {shape.tolist()}")
        rows, columns = map(int, shape)
        if rows * columns > MAX_OBJECT_BYTES or len(values := take(rows * columns, dtype)) < rows * columns:
            raise source.error(f"a {rows} x {columns} matrix has too few values")
        matrices.append(values.reshape(rows, columns))
    return matrices


def format_text_matrix(matrix: npt.ArrayLike) -> bytes:
    """`nrow ncol` and the values. A vector becomes one row."""
    values = np.atleast_2d(matrix)
    if values.ndim != 2 or values.dtype.kind not in "fiub":
        raise ValueError(f"a matrix needs two dimensions of real numbers, not {values.dtype} {values.shape}")
    return b"%d %d\n" % values.shape + format_rows(values)


def _read_chunk(source: Source, dtype: npt.DTypeLike) -> Chunk:
    start, source.subject = source.offset, ""
    header = source.read(_HEADER_BYTES - 1)
    if not re.fullmatch(rb"\[\d{13}\]", header) or source.line().strip():
        raise source.error(f"expected a NERV chunk's length, such as [0000000003676], not {show(header)}", start)
    stated = int(header[1:-1]) - _HEADER_BYTES
    if stated > MAX_OBJECT_BYTES:
        raise source.error(f"a chunk is over the limit of {MAX_OBJECT_BYTES} bytes; the file is cut short or corrupt")
    source.skip_space()
    start = source.offset
    line = source.line().replace(b"\r", b"")
    if len(line) > MAX_TABLE_BYTES:
        raise source.error(f"the table is over the limit of {MAX_TABLE_BYTES} bytes", start)
    try:
        table = lua.loads(line)
    except ValueError as error:
        raise source.error(f"bad chunk table: {error}", start) from None
    if not (isinstance(table, dict) and isinstance(table.get("id"), str) and isinstance(table.get("type"), str)):
        raise source.error("a chunk's table needs the strings `id` and `type`", start)
    source.subject = f"chunk {table['id']!r}"
    body = _Body(source)
    wrong = f"the chunk does not have its stated {stated + _HEADER_BYTES} bytes; the file is cut short or was edited"
    try:
        matrices = _read_matrices(source, body, dtype)
    except FormatError:
        if not source.peek() and len(line) + body.size < stated:
            raise source.error(wrong) from None
        raise
    # The length is not needed to find the next chunk, but only it shows a cut inside a number or between matrices.
    tables = len(line), len(line.rstrip()) + 1
    if not any(stated - size in tables for size in body.original_sizes(matrices)):
        raise source.error(wrong)
    return Chunk(table.pop("id"), table.pop("type"), matrices, table)


def read_nerv(path: PathLike, dtype: npt.DTypeLike = np.float32) -> dict[str, Chunk]:
    """The chunks of the NERV file at `path`, by id and in the file's order, with their matrices in `dtype`."""
    chunks: dict[str, Chunk] = {}
    with open_file(path, "nerv") as source:
        if not source.peek():
            raise source.error("the file is empty")
        source.skip_mark()
        while source.skip_space():
            start = source.offset
            chunk = _read_chunk(source, dtype)
            if chunks.setdefault(chunk.id, chunk) is not chunk:
                raise source.error("an earlier chunk has the same id", start)
    return chunks


def write_nerv(path: PathLike, chunks: Iterable[Chunk]) -> None:
    """Writes `chunks` to `path`, whole or not at all, with the digits that read back to the same bits."""
    seen = set()
    with create_file(path) as file:
        for chunk in chunks:
            if chunk.id in seen:
                raise ValueError(f"{path}: two chunks have the id {chunk.id!r}")
            seen.add(chunk.id)
            table = lua.dumps({**chunk.metadata, "id": chunk.id, "type": chunk.type})
            parts = [table.encode() + b"\n", *map(format_text_matrix, chunk.matrices)]
            file.writelines([b"[%013d]\n" % (_HEADER_BYTES + sum(map(len, parts))), *parts])
        if not seen:
            file.write(b"\n")  # a file of no bytes is taken for a failed copy


def read_text_matrix(path: PathLike, dtype: npt.DTypeLike = np.float32) -> Array:
    """A file that holds one matrix in the chunks' text form, as a NERV matrix's `save` writes it."""
    with open_file(path) as source:
        source.skip_mark()
        matrices = _read_matrices(source, _Body(source), dtype)
        if source.peek():
            raise source.error("expected numbers, not `[`")
        if len(matrices) != 1:
            raise source.error(f"expected one matrix, not {len(matrices)}")
        return matrices[0]
