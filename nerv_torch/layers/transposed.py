"""An affine layer whose weight is stored transposed, so that it can be tied to another layer's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..ops import bare
from .layer import Errors, Layer, Tensors
from .params import BiasParam, LinearTransParam
from .weight import Slot, glorot


class TransposedAffineLayer(Layer):
    """`x @ ltp.T + bp`, from `[rows, dim_in]` to `[rows, dim_out]`. Without `bias` there is no `bp`.

    `ltp` is `[dim_out, dim_in]`, so it can be an embedding's table, or an encoder's weight.
    """

    native = True

    def __init__(
        self,
        id: str,
        dim_in: int,
        dim_out: int,
        *,
        bias: bool = True,
        params: Mapping[str, str] | None = None,
        frozen: bool | Sequence[str] | None = None,
    ) -> None:
        super().__init__(id, [dim_in], [dim_out], params=params, frozen=frozen)
        self.biased = bias

    def slots(self) -> dict[str, Slot]:
        (dim_in,), (dim_out,) = self.dim_in, self.dim_out
        weight = Slot(dim_out, dim_in, LinearTransParam, glorot(dim_in, dim_out), operand=True)
        return {"ltp": weight} | ({"bp": Slot(1, dim_out, BiasParam)} if self.biased else {})

    def propagate(self, input: Tensors, output: Tensors) -> None:
        self.context.multiply(input[0], self.weights["ltp"].operand, output[0], transposed=True)
        if self.biased:
            bare.add_row(output[0], self.weights["bp"].trans, 1.0, output[0])

    def back_propagate(self, bp_err: Tensors, next_bp_err: Errors, input: Tensors, output: Tensors) -> None:
        if next_bp_err[0] is not None:
            self.context.multiply(bp_err[0], self.weights["ltp"].operand, next_bp_err[0])
        self.weights["ltp"].add_product(bp_err[0], input[0])
        if self.biased:
            self.weights["bp"].add_colsum(bp_err[0])
