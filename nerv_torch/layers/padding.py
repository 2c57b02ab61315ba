"""The engine's memory layout: matrices are views into zero-padded storage.

Row strides are whole cache lines, so every kernel can use 16-byte accesses. cuBLAS also wants sizes that are multiples
of 8 before it takes its fast kernels, so GEMMs run on the widened views, where the zeros add nothing.
"""

from __future__ import annotations

import torch
from torch import Tensor

ROW_BYTES = 128
TILE = 8


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def padded_shape(rows: int, columns: int, dtype: torch.dtype) -> tuple[int, int]:
    return _round_up(rows, TILE), _round_up(columns, ROW_BYTES // dtype.itemsize)


def padded_zeros(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros(padded_shape(rows, columns, dtype), dtype=dtype, device=device)[:rows, :columns]


def widened(matrix: Tensor, *, rows_too: bool = False) -> Tensor:
    """A view of padded storage with the zeros that bring its width, and perhaps its height, to a whole tile."""
    rows, columns = matrix.shape
    return matrix.as_strided((_round_up(rows, TILE) if rows_too else rows, _round_up(columns, TILE)), matrix.stride())
