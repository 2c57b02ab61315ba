"""Kaldi's compressed matrices, decoded with Kaldi's own roundings."""

from __future__ import annotations

import struct

import numpy as np

from .source import Array, Source

_HEADER = struct.Struct("<ffii")  # least value, range, rows, columns
_CODES = {b"CM": np.dtype("u1"), b"CM2": np.dtype("<u2"), b"CM3": np.dtype("u1")}
TOKENS = frozenset(_CODES)

# In `CM` each column stores four percentiles, and a byte is a point on one of the three lines between them:
# codes 0 to 64, 65 to 192 and 193 to 255.
_LINES = np.array([65, 128, 63])
# Kaldi divides the last line's steps by 63 later, in double precision.
_STEPS = np.concatenate([np.arange(65) / 64, np.arange(1, 129) / 128, np.arange(1, 64)]).astype(np.float32)
_BLOCK_COLUMNS = 1024  # bounds the table, which takes 1 KB a column however few the rows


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


def read_compressed(source: Source, token: bytes, skip: bool = False) -> Array:
    least, span, rows, columns = _HEADER.unpack(source.read(_HEADER.size))
    code = _CODES[token]
    column_headers = 8 * columns if token == b"CM" else 0
    size = column_headers + rows * columns * code.itemsize if min(rows, columns) >= 0 else -1
    if skip:
        source.skip(size)
    if skip or not size:
        return np.empty((0, 0), np.float32)
    data = source.array(_CODES[b"CM"], size)
    with np.errstate(over="ignore", invalid="ignore"):
        if token != b"CM":
            values = data.view(code).reshape(rows, columns) * np.float32(span * (1 / np.iinfo(code).max))
            values += np.float32(least)
            return values
        step = np.float32(span) * np.float32(1 / 65535)
        percentiles = data[:column_headers].view("<u2").reshape(columns, 4) * step + np.float32(least)
        codes = data[column_headers:].reshape(columns, rows)
        if columns <= _BLOCK_COLUMNS:
            return _decode_columns(percentiles, codes)
        blocks = [slice(start, start + _BLOCK_COLUMNS) for start in range(0, columns, _BLOCK_COLUMNS)]
        return np.hstack([_decode_columns(percentiles[block], codes[block]) for block in blocks])
