"""A table of vectors, looked up by id."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..ops import bare
from .layer import Dims, Errors, Layer, Tensors, as_ids
from .params import LinearTransParam
from .weight import Slot


class EmbeddingLayer(Layer):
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
        bare.copy_rows_by_idx(self.weights["ltp"].trans, as_ids(input[0]), output[0])

    def back_propagate(self, bp_err: Tensors, next_bp_err: Errors, input: Tensors, output: Tensors) -> None:
        self.weights["ltp"].add_rows(as_ids(input[0]), bp_err[0], self.context.mask)
