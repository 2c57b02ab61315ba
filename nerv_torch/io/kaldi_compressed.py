"""Kaldi's compressed matrices, decoded with Kaldi's own roundings."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from .source import Array, Source

_HEADER = struct.Struct("<ffii")  # least value, range, rows, columns
_CODES: dict[
    bytes, tuple[np.dtype[Any], float]
] = {  # the type of a code, and the part of the range that one step of it (in `CM`, of a percentile) spans
    b"CM": (np.dtype("u1"), 1 / 65535),
    b"CM2": (np.dtype("<u2"), 1 / 65535),
    b"CM3": (np.dtype("u1"), 1 / 255),
}
_LARGEST = 1e36  # decoding cannot overflow below this
TOKENS = frozenset(_CODES)

# In `CM` each column stores four percentiles, and a byte is a point on one of the three lines between them:
# codes 0 to 64, 65 to 192 and 193 to 255.
_LINES = np.array([65, 128, 63])
# Kaldi divides the last line's steps by 63 later, in double precision.
_STEPS = np.concatenate([np.arange(65) / 64, np.arange(1, 129) / 128, np.arange(1, 64)]).astype(np.float32)
_BLOCK_COLUMNS = 1024  # bounds the table, which takes 1 KB a column however few the rows
_SEEK_ROWS = 1 << 15  # seeking past this many unwanted rows of each column is faster than reading them


def _decode_columns(percentiles: Array, codes: Array) -> Array:
    """Decodes each column's 256 codes once, so that the matrix is one gather."""
    table = (percentiles[:, 1:] - percentiles[:, :3]).repeat(_LINES, axis=1)
    table *= _STEPS
    last = table[:, 193:] * np.float64(1 / 63) + percentiles[:, 2:3]
    table += percentiles[:, :3].repeat(_LINES, axis=1)
    table[:, 193:] = last
    index = codes.T.astype(np.intp, order="C")
    index += np.arange(0, table.size, 256)
    return table.take(index, mode="wrap")


def read_compressed(source: Source, token: bytes, wanted: slice) -> Array:
    """The `wanted` rows of the matrix after `token`."""
    start = source.offset
    least, span, rows, columns = _HEADER.unpack(source.read(_HEADER.size))
    if not (rows or columns):
        if source.peek() == b"\0":  # Kaldi writes the header of an empty matrix with one more field
            source.read(4)
        return np.empty((0, 0), np.float32)
    if rows <= 0 or columns <= 0:
        raise source.error("the sizes are corrupt", start)
    if not abs(least) + abs(span) < _LARGEST:
        raise source.error(f"the values start at {least} and span {span}; the matrix is corrupt", start)
    code, step = _CODES[token]
    if token != b"CM":
        values = source.array_rows(code, (rows, columns), wanted).astype(np.float32)
        values *= span * step
        values += least
        return values
    if not range(rows)[wanted]:
        source.skip((8 + rows) * columns)
        return np.empty((0, columns), np.float32)
    percentiles = source.array(np.dtype("<u2"), columns, 4) * (np.float32(span) * np.float32(step)) + np.float32(least)
    if rows - len(range(rows)[wanted]) > _SEEK_ROWS:  # a segment of a long recording
        codes = np.stack([source.array_rows(code, (rows,), wanted) for _ in range(columns)])
    else:
        codes = source.array(code, columns, rows)[:, wanted]
    if columns <= _BLOCK_COLUMNS:
        return _decode_columns(percentiles, codes)
    blocks = [slice(start, start + _BLOCK_COLUMNS) for start in range(0, columns, _BLOCK_COLUMNS)]
    return np.hstack([_decode_columns(percentiles[block], codes[block]) for block in blocks])
