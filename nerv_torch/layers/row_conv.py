"""Row convolution as a layer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..ops import bare
from .layer import Errors, Layer, Tensors
from .weight import Slot


class RowConvLayer(Layer):
    """`ops.row_conv` with the slot `filter`, `[length, dim]`. It looks `length - 1` frames ahead, and streams."""

    native = whole_chunk = finds_sequences = True

    def __init__(
        self,
        id: str,
        dim: int,
        length: int,
        *,
        params: Mapping[str, str] | None = None,
        frozen: bool | Sequence[str] | None = None,
    ) -> None:
        super().__init__(id, dim, dim, params=params, frozen=frozen)
        (self.length,) = self._widths(length)
        self.look_ahead = length - 1

    def slots(self) -> dict[str, Slot]:
        return {"filter": Slot(self.length, self.dim_in[0], spread=self.length**-0.5)}

    def propagate(self, input: Tensors, output: Tensors) -> None:
        axis = self.context.axis
        bare.row_conv(input[0], self.weights["filter"].trans, None, axis.begin, axis.end, False, output[0])

    def back_propagate(self, bp_err: Tensors, next_bp_err: Errors, input: Tensors, output: Tensors) -> None:
        weight, frames = self.weights["filter"], (None, self.context.axis.begin, self.context.axis.end)
        if next_bp_err[0] is not None:
            bare.row_conv(bp_err[0], weight.trans, *frames, True, next_bp_err[0])
        if not weight.frozen:
            grad = weight.trans.new_empty(weight.shape)
            bare.row_conv_weight_grad(bp_err[0], input[0], self.length, *frames, grad.view(1, -1))
            weight.add_grad(grad)
