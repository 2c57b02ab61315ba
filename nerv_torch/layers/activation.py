"""Activation functions as layers."""

from __future__ import annotations

import torch

from ..ops import bare
from ..ops.activation import ACTIVATIONS, activation_code
from .layer import Errors, Layer, Tensors

_UNBOUNDED = {"exponential", "reciprocal", "sqrt", "log", "square"}  # these, or their gradients, can overflow
_FROM_TORCH = ("gelu", "silu")


class ActivationLayer(Layer):
    """Applies `activation` to each element of `[rows, dim]`. It is a name in `ops.ACTIVATIONS`, "gelu" or "silu"."""

    native = True
    in_place = True
    fusion = "activation"

    def __init__(self, id: str, dim: int, activation: str) -> None:
        super().__init__(id, [dim], [dim])
        self.activation = activation
        self._code = None if activation in _FROM_TORCH else activation_code(activation)
        self.keeps_finite = activation not in _UNBOUNDED
        # For its gradient, which otherwise reads the output.
        self.needs_input = self._code is None or ACTIVATIONS[activation].needs_input

    def propagate(self, input: Tensors, output: Tensors) -> None:
        if self._code is None:
            getattr(torch.ops.aten, self.activation).out(input[0], out=output[0])
        else:
            bare.bias_act(input[0], None, self._code, output[0])

    def back_propagate(self, bp_err: Tensors, next_bp_err: Errors, input: Tensors, output: Tensors) -> None:
        if next_bp_err[0] is None:
            return
        if self._code is None:
            backward = getattr(torch.ops.aten, f"{self.activation}_backward").grad_input
            backward(bp_err[0], input[0], grad_input=next_bp_err[0])
        else:
            bare.act_grad(bp_err[0], input[0] if self.needs_input else output[0], self._code, next_bp_err[0])


class SigmoidLayer(ActivationLayer):
    """The sigmoid of each element of `[rows, dim]`."""

    def __init__(self, id: str, dim: int) -> None:
        super().__init__(id, dim, "sigmoid")


class TanhLayer(ActivationLayer):
    """The tanh of each element of `[rows, dim]`."""

    def __init__(self, id: str, dim: int) -> None:
        super().__init__(id, dim, "tanh")


class ReluLayer(ActivationLayer):
    """The ReLU of each element of `[rows, dim]`."""

    def __init__(self, id: str, dim: int) -> None:
        super().__init__(id, dim, "relu")


class GeluLayer(ActivationLayer):
    """The GELU of each element of `[rows, dim]`."""

    def __init__(self, id: str, dim: int) -> None:
        super().__init__(id, dim, "gelu")


class SiluLayer(ActivationLayer):
    """The SiLU, `x * sigmoid(x)`, of each element of `[rows, dim]`."""

    def __init__(self, id: str, dim: int) -> None:
        super().__init__(id, dim, "silu")


class SoftmaxLayer(Layer):
    """The softmax of each row of `[rows, dim]`."""

    native = True

    def __init__(self, id: str, dim: int) -> None:
        super().__init__(id, [dim], [dim])

    def propagate(self, input: Tensors, output: Tensors) -> None:
        bare.softmax(input[0], output[0], None)

    def back_propagate(self, bp_err: Tensors, next_bp_err: Errors, input: Tensors, output: Tensors) -> None:
        if next_bp_err[0] is not None:
            bare.softmax_grad(bp_err[0], output[0], next_bp_err[0])
