"""NERV's chunk files: each chunk is its length, a Lua table that describes it, and matrices as text."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt

from . import lua
from .source import BLOCK_BYTES, MAX_WORD_BYTES, Array, Source, format_rows, show
from .streams import PathLike, create_file, open_file

MAX_TABLE_BYTES = 1 << 20
_HEADER_BYTES = 16


@dataclass(eq=False)
class Chunk:
    """One parameter. `metadata` holds the table's keys other than `id` and `type`, such as `info`."""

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


def _number_blocks(source: Source, left: int) -> Iterator[Array]:
    """The numbers in the next `left` bytes. A carriage return was added later, so it does not count."""
    tail = b""
    while left:
        block = source.read(min(left, BLOCK_BYTES)).replace(b"\r", b"")
        left -= len(block)
        block = tail + block
        cut = max(block.rfind(b" "), block.rfind(b"\n"), block.rfind(b"\t")) + 1 if left else len(block)
        tail = block[cut:]
        if len(tail) > MAX_WORD_BYTES:
            raise source.error(f"expected numbers, not {show(tail)}")
        yield source.numbers(block[:cut])


def read_text_matrices(source: Source, size: int, dtype: npt.DTypeLike) -> list[Array]:
    """The matrices in the next `size` bytes, each `nrow ncol` and its values."""
    blocks = _number_blocks(source, size)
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
        if rows * max(columns, 1) > size or len(values := take(rows * columns, dtype)) < rows * columns:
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
        hint = "; an edit, even of white space, may have changed the last chunk's" if start else ""
        raise source.error(f"expected a NERV chunk's length, such as [0000000003676], not {show(header)}{hint}", start)
    left = int(header[1:-1]) - _HEADER_BYTES
    source.claim(left)
    start = source.offset
    line = source.line().replace(b"\r", b"")
    if len(line) > min(left, MAX_TABLE_BYTES):
        raise source.error(f"the table is longer than its chunk, or than the limit of {MAX_TABLE_BYTES} bytes", start)
    try:
        table = lua.loads(line)
    except ValueError as error:
        raise source.error(f"bad chunk table: {error}", start) from None
    if not (isinstance(table, dict) and isinstance(table.get("id"), str) and isinstance(table.get("type"), str)):
        raise source.error("a chunk's table needs the strings `id` and `type`", start)
    source.subject = f"chunk {table['id']!r}"
    return Chunk(table.pop("id"), table.pop("type"), read_text_matrices(source, left - len(line), dtype), table)


def read_nerv(path: PathLike, dtype: npt.DTypeLike = np.float32) -> dict[str, Chunk]:
    """The chunks of a file by id, in the file's order."""
    chunks: dict[str, Chunk] = {}
    with open_file(path) as source:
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
    """Writes the file whole or not at all, with the digits that read back to the same bits."""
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
        text = b"".join(iter(source.line, b"")).replace(b"\r", b"")
        matrices = read_text_matrices(Source.of(text, source.name), len(text), dtype)
        if len(matrices) != 1:
            raise source.error(f"expected one matrix, not {len(matrices)}")
        return matrices[0]
