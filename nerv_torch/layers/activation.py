"""Activation functions as layers."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from ..ops import bare
from ..ops.activation import ACTIVATIONS, activation_code
from .layer import Errors, Layer

_UNBOUNDED = {"exponential", "reciprocal", "sqrt", "log", "square"}  # these, or their gradients, can overflow


class ActivationLayer(Layer):
    """Any function from the table of activations, by name."""

    in_place = True

    def __init__(self, id: str, dim: int, activation: str) -> None:
        super().__init__(id, [dim], [dim])
        self.activation = activation
        self._code = activation_code(activation)
        self.keeps_finite = activation not in _UNBOUNDED
        self.needs_input = ACTIVATIONS[activation].needs_input  # for its gradient, which otherwise reads the output

    def propagate(self, input: Sequence[Tensor], output: Sequence[Tensor]) -> None:
        bare.bias_act(input[0], None, self._code, output[0])

    def back_propagate(
        self, bp_err: Sequence[Tensor], next_bp_err: Errors, input: Sequence[Tensor], output: Sequence[Tensor]
    ) -> None:
        if next_bp_err[0] is not None:
            bare.act_grad(bp_err[0], input[0] if self.needs_input else output[0], self._code, next_bp_err[0])


class SigmoidLayer(ActivationLayer):
    def __init__(self, id: str, dim: int) -> None:
        super().__init__(id, dim, "sigmoid")


class TanhLayer(ActivationLayer):
    def __init__(self, id: str, dim: int) -> None:
        super().__init__(id, dim, "tanh")


class ReluLayer(ActivationLayer):
    def __init__(self, id: str, dim: int) -> None:
        super().__init__(id, dim, "relu")


class SoftmaxLayer(Layer):
    """The softmax of each row."""

    def __init__(self, id: str, dim: int) -> None:
        super().__init__(id, [dim], [dim])

    def propagate(self, input: Sequence[Tensor], output: Sequence[Tensor]) -> None:
        bare.softmax(input[0], output[0], None)

    def back_propagate(
        self, bp_err: Sequence[Tensor], next_bp_err: Errors, input: Sequence[Tensor], output: Sequence[Tensor]
    ) -> None:
        if next_bp_err[0] is not None:
            bare.softmax_grad(bp_err[0], output[0], next_bp_err[0])
