"""Where an affine layer's own kernels beat cuBLAS with a second pass after it. The limits were measured on an H200."""

from __future__ import annotations

import math

from torch import Tensor

from .. import extension
from .context import Context

TILE = 128

MOST_GEMM_TILES = {"bf16": 132, "tf32": 264, "fp32": 32, "fp64": 0}
"""The most tiles of a result that our GEMM takes.

Larger ones fill the GPU without a split, and cuBLAS overlaps their tiles.
"""

MOST_UPDATE_ROWS = {"bf16": (2048, 2048), "tf32": (512, 2048), "fp32": (256, 1024), "fp64": (2048, 2048)}
"""The most rows that the one-pass update takes, for a weight of under 64 tiles, and for a larger one.

With more rows the gradient is bound by arithmetic.
"""

MOST_GROUPED_TILES = {"bf16": 32, "tf32": 32, "fp32": 0, "fp64": 0}
"""The most tiles of a weight whose gradient joins a grouped GEMM. A larger one fills the GPU alone."""


def fuses_gemm(context: Context, weight: Tensor, out: Tensor, *, plain: bool) -> bool:
    """Whether `affine_act`, or its gradient, should make `out`. A `plain` GEMM has no bias or activation."""
    if context.precision == "bf16" and plain and max(_tiles(weight), _tiles(out)) > 4:
        return False  # only a tiny one gains, by starting while the kernel before it runs
    if context.precision == "fp32" and (len(out) < 48 or _tiles(weight) > 256):
        return False  # it computes 64 rows at least, and its multiply-adds alone are no faster than cuBLAS's
    on_hopper = out.is_cuda and extension.gpu(out.device).has_wgmma
    return on_hopper and context.padded and _tiles(out) <= MOST_GEMM_TILES[context.precision]


def fuses_update(context: Context, weight: Tensor, rows: int) -> bool:
    """Whether `affine_update` should take that many rows."""
    return rows <= MOST_UPDATE_ROWS[context.precision][_tiles(weight) >= 64]


def groups_gradient(context: Context, weight: Tensor) -> bool:
    """Whether the weight's gradient should wait for the grouped GEMM at the end of the backward pass."""
    has_kernel = weight.is_cuda and extension.gpu(weight.device).has_mma
    return has_kernel and _tiles(weight) <= MOST_GROUPED_TILES[context.precision]


def has_update_kernel(context: Context, out: Tensor) -> bool:
    """Whether `affine_update` is one kernel of ours, and calls no cuBLAS, for the layer that makes `out`."""
    if not out.is_cuda or context.precision == "fp64" or out.shape[1] < 4:
        return False
    gpu = extension.gpu(out.device)
    return gpu.has_wgmma if context.precision == "fp32" else gpu.has_mma


def updates_last(context: Context, out: Tensor) -> bool:
    """Whether the update of the layer that makes `out` should wait for the end of the backward pass.

    A large float32 GEMM keeps every SM busy, so an update beside it only spoils its waves. Updates that
    run together fill each other's.
    """
    return context.precision == "fp32" and _tiles(out) > MOST_GEMM_TILES["fp32"]


def _tiles(matrix: Tensor) -> int:
    return math.prod(math.ceil(size / TILE) for size in matrix.shape)
