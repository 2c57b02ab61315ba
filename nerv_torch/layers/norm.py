"""Layer normalisation."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch import Tensor

from ..ops import bare
from .layer import Errors, Layer
from .params import BiasParam
from .weight import Slot


class LayerNormLayer(Layer):
    """`(x - mean) / sqrt(variance + epsilon) * scale + bp` over each row, in one pass, as `torch.nn.LayerNorm`."""

    native = True
    fusion = "halves"

    def __init__(
        self,
        id: str,
        dim: int,
        *,
        epsilon: float = 1e-5,
        params: Mapping[str, str] | None = None,
        frozen: bool | Sequence[str] | None = None,
    ) -> None:
        super().__init__(id, [dim], [dim], params=params, frozen=frozen)
        if not epsilon > 0:
            raise ValueError(f"{self}: epsilon must be positive, not {epsilon}")
        self.epsilon = epsilon

    def slots(self) -> dict[str, Slot]:
        return {"scale": Slot(1, self.dim_in[0], BiasParam, fill=1.0), "bp": Slot(1, self.dim_in[0], BiasParam)}

    def propagate(self, input: Sequence[Tensor], output: Sequence[Tensor]) -> None:
        scale, bias = self.weights["scale"].trans, self.weights["bp"].trans
        bare.layer_norm(input[0], scale, bias, self.epsilon, output[0], self._statistics())

    def back_propagate(
        self, bp_err: Sequence[Tensor], next_bp_err: Errors, input: Sequence[Tensor], output: Sequence[Tensor]
    ) -> None:
        self.pass_error(bp_err[0], next_bp_err, input)
        self.add_gradients(bp_err[0], input)

    def pass_error(self, err: Tensor, next_bp_err: Errors, input: Sequence[Tensor]) -> None:
        """The half of the backward pass that earlier layers wait for."""
        if next_bp_err[0] is not None:
            bare.layer_norm_grad(err, input[0], self.weights["scale"].trans, self._statistics(), next_bp_err[0])

    def add_gradients(self, err: Tensor, input: Sequence[Tensor]) -> None:
        """The other half."""
        weights = self.weights["scale"], self.weights["bp"]
        grads = [weight.trans.new_empty(weight.shape) if weight.frozen else weight.blank_grad() for weight in weights]
        bare.layer_norm_parameter_grads(err, input[0], self._statistics(), *grads)
        for weight, grad in zip(weights, grads, strict=True):
            if not weight.frozen:
                weight.add_grad(grad)

    def _statistics(self) -> Tensor:
        return self.scratch("statistics", 2, self.context.master_dtype)
