"""A table of vectors, looked up by id."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch import Tensor

from ..ops import bare
from .elementwise import DropoutLayer, folded_mask
from .layer import Dims, Errors, Tensors, as_ids
from .params import LinearTransParam
from .row_sparse import RowSparseLayer
from .weight import Slot


class EmbeddingLayer(RowSparseLayer):
    """Row `id` of a `vocab_size x dim_out` table, whose new values are uniform within `spread`. `dim_in` is 1.

    NERV's rule touches only the rows used. They take the step `lrate / batch_size` and the decay, with no momentum.
    """

    native = True
    fusion = "embedding"
    id_ports = (1,)

    def __init__(
        self,
        id: str,
        dim_in: Dims,
        dim_out: Dims,
        *,
        vocab_size: int,
        spread: float = 0.1,
        params: Mapping[str, str] | None = None,
        frozen: bool | Sequence[str] | None = None,
    ) -> None:
        super().__init__(id, dim_in, dim_out, params=params, frozen=frozen)
        self._expect_ports(1, 1)
        if self.dim_in != [1]:
            raise ValueError(f"{self} takes one id a row, so dim_in is 1, not {dim_in}")
        (self.vocab_size,) = self._widths(vocab_size)
        self.spread = spread

    def slots(self) -> dict[str, Slot]:
        return {"ltp": Slot(self.vocab_size, self.dim_out[0], LinearTransParam, self.spread, sparse=True)}

    def classes(self) -> dict[int, int]:
        return {1: self.vocab_size}

    def propagate(self, input: Tensors, output: Tensors) -> None:
        self.forward(input[0], output[0])

    def forward(self, ids: Tensor, y: Tensor, dropout: DropoutLayer | None = None) -> None:
        """`y = dropout(table[ids])`, with zeros in the padding, whatever its ids."""
        bare.look_up_rows(self.weights["ltp"].trans, as_ids(ids), self.context.mask, *folded_mask(dropout), y)

    def terms(self, bp_err: Tensors, input: Tensors) -> tuple[Tensor | None, Tensor]:
        return None, bp_err[0]

    def pass_gradient(self, bp_err: Tensors, next_bp_err: Errors, input: Tensors) -> None:
        """Ids have none."""
