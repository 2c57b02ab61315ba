"""Paddle's sparse matrix: some rows of a matrix that is otherwise zero."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .index import check_indices, sum_rows_by_idx, update_select_rows


class SelectedRows(NamedTuple):
    """A matrix `[height, D]` that is zero but for some rows: row `rows[i]` is `values[i]`. A repeated row means a sum.

    Attributes:
        rows: `[N]`, from 0 to `height - 1`.
        values: `[N, D]`.
    """

    rows: Tensor
    values: Tensor
    height: int

    def merge(self) -> SelectedRows:
        """The same matrix with distinct, ascending rows. It waits for the device to learn how many there are."""
        rows, places = torch.unique(check_indices(self.rows, self.height), return_inverse=True)
        return SelectedRows(rows, sum_rows_by_idx(self.values, places, rows.shape[0]), self.height)

    def to_dense(self) -> Tensor:
        """The whole matrix `[height, D]`."""
        return sum_rows_by_idx(self.values, self.rows, self.height)

    def add(self, other: SelectedRows) -> SelectedRows:
        """The sum, as the rows of one followed by those of the other."""
        self._check_shape((other.height, *other.values.shape[1:]))
        return SelectedRows(torch.cat([self.rows, other.rows]), torch.cat([self.values, other.values]), self.height)

    def add_dense(self, dense: Tensor) -> Tensor:
        """The sum with a dense matrix, as a new one."""
        self._check_shape(dense.shape)
        return dense + self.to_dense()

    def add_into(self, dense: Tensor, alpha: float = 1.0) -> Tensor:
        """Adds `alpha` times these rows to `dense` in place, touching no other row. It records no gradient."""
        self._check_shape(dense.shape)
        if self.values.requires_grad and torch.is_grad_enabled():
            raise RuntimeError("SelectedRows: add_into records no gradient, but the values require grad; use add_dense")
        update_select_rows(dense, self.values, self.rows, alpha, 0.0)
        return dense

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        own = (self.height, *self.values.shape[1:])
        if shape != own:
            raise RuntimeError(f"SelectedRows: cannot add the shapes {list(own)} and {list(shape)}")
