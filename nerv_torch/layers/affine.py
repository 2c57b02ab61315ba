"""Layers that multiply their inputs by weights."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence

import torch
from torch import Tensor

from ..ops import bare
from ..optim.updaters import MomentumUpdater
from .activation import activation_code
from .affine_kernels import fuses_gemm, fuses_update, groups_gradient
from .layer import Dims, Errors, Layer, Tensors
from .params import BiasParam, LinearTransParam
from .weight import Slot, Weight, glorot


class AffineLayer(Layer):
    """A fully connected layer: `sum x_i @ W_i + b`, from inputs `[rows, dim_in[i]]` to `[rows, dim_out]`.

    The weights are `ltp` or, with several inputs, `ltp1`, `ltp2`..., and the bias is `bp`. `gain` scales the Glorot
    range of new weights; deep sigmoid stacks want 4.
    """

    native = True
    fusion = "affine"
    biased = True
    activation = "linear"
    diagonal: Sequence[int] = ()

    def __init__(
        self,
        id: str,
        dim_in: Dims,
        dim_out: Dims,
        *,
        gain: float = 1.0,
        params: Mapping[str, str] | None = None,
        frozen: bool | Sequence[str] | None = None,
    ) -> None:
        super().__init__(id, dim_in, dim_out, params=params, frozen=frozen)
        self._expect_ports(None, 1)
        self.gain = gain
        self._factor_slots = ["ltp"] if len(self.dim_in) == 1 else [f"ltp{i + 1}" for i in range(len(self.dim_in))]

    def slots(self) -> dict[str, Slot]:
        width, slots = self.dim_out[0], {}
        spread = self.gain * glorot(sum(self.dim_in), width)
        for port, (name, rows) in enumerate(zip(self._factor_slots, self.dim_in, strict=True), 1):
            dense = port not in self.diagonal
            slots[name] = Slot(rows if dense else 1, width, LinearTransParam, spread, operand=dense)
        return slots | ({"bp": Slot(1, width, BiasParam)} if self.biased else {})

    def propagate(self, input: Tensors, output: Tensors) -> None:
        self.forward(input, output[0], self.activation)

    def back_propagate(self, bp_err: Tensors, next_bp_err: Errors, input: Tensors, output: Tensors) -> None:
        delta = bp_err[0]
        if self.activation != "linear":
            delta = self.scratch("delta", self.dim_out[0])
            bare.act_grad(bp_err[0], output[0], activation_code(self.activation), delta)
        self.pass_gradient(delta, next_bp_err, input)
        self.add_gradients(delta, input)

    # The parts, which a plan calls with the activations that it has folded in. `delta` is the gradient before them.

    def forward(self, input: Tensors, y: Tensor, activation: str) -> None:
        """Writes `y = activation(sum input[i] @ W_i + b)`."""
        bias, code = self.weights["bp"].trans if self.biased else None, activation_code(activation)
        first, plain = self._factors[0].operand, bias is None and activation == "linear"
        if len(input) == 1 and not self.diagonal and fuses_gemm(self.context, first, y, plain=plain):
            bare.affine_act(input[0], first, bias, code, y, self.context.tf32)
            return
        for port, (x, weight) in enumerate(zip(input, self._factors, strict=True), 1):
            if port not in self.diagonal:
                self.context.multiply(x, weight.operand, y, add=port > 1)
            elif port > 1:
                y.addcmul_(x, weight.trans)
            else:
                torch.mul(x, weight.trans, out=y)
        if not plain:
            bare.bias_act(y, bias, code, y)

    def pass_gradient(
        self, delta: Tensor, next_bp_err: Errors, input: Tensors, through: Mapping[int, str] | None = None
    ) -> None:
        """Writes the gradients of `input` into `next_bp_err`, from `delta`, the gradient before the activation.

        `through` names, by port, the activation that produced an input. Its derivative is applied in the same GEMM.
        """
        for port, (dx, x, weight) in enumerate(zip(next_bp_err, input, self._factors, strict=True), 1):
            if dx is not None and port in self.diagonal:
                torch.mul(delta, weight.trans, out=dx)
            elif dx is not None:
                self._multiply_back(delta, weight.operand, x, (through or {}).get(port, "linear"), dx)

    def add_gradients(self, delta: Tensor, input: Tensors, skip: Container[Weight] = ()) -> None:
        """Adds `input[i].T @ delta` to the gradient of each weight that is not in `skip`."""
        for port, (x, weight) in enumerate(zip(input, self._factors, strict=True), 1):
            if port in self.diagonal:
                weight.add_colsum(x * delta)
            elif weight not in skip:
                weight.add_product(x, delta)
        if self.biased and self.weights["bp"] not in skip:
            self.weights["bp"].add_colsum(delta)

    def small_gradients(self, input: Tensors) -> dict[Weight, Tensor]:
        """The weights whose gradients are best computed together with other layers', each with its input."""
        return {
            weight: x
            for port, (x, weight) in enumerate(zip(input, self._factors, strict=True), 1)
            if port not in self.diagonal and groups_gradient(self.context, weight.trans)
        }

    def update_in_turn(self, delta: Tensor, input: Tensors, updater: MomentumUpdater) -> None:
        """Each matrix's gradient from `delta` and `input`, and then `updater`'s step, so that they share one buffer."""
        for port, (x, weight) in enumerate(zip(input, self._factors, strict=True), 1):
            if port in self.diagonal and not weight.frozen:
                weight.add_colsum(x * delta)
                updater.apply(weight)
            elif not weight.frozen:
                grad = weight.within(weight.trans.new_empty(weight.storage_shape))
                self.context.correlate(x, delta, grad, add=False)
                updater.apply_gradient(weight, grad)
                del grad

    def update_bias(self, delta: Tensor, updater: MomentumUpdater) -> None:
        """What `update_in_turn` leaves: has `updater` apply the column sums of `delta` to the bias."""
        if self.biased and not (bias := self.weights["bp"]).frozen:
            bias.add_colsum(delta)
            updater.apply(bias)

    def updates_in_one_pass(self, rows: int, updater: MomentumUpdater) -> bool:
        """Whether `update_in_one_pass` is the faster for that many `rows`, and is possible with `updater`.

        It needs dense, decaying weights and a bias, all with one learning rate.
        """
        return (
            not self.diagonal
            and all(fuses_update(self.context, weight.trans, rows) for weight in self._factors)
            and all(not weight.frozen and weight.decays == (slot != "bp") for slot, weight in self.weights.items())
            and len({id(updater.coefficients(weight)) for weight in self.weights.values()}) == 1
        )

    def update_in_one_pass(self, delta: Tensor, input: Tensors, updater: MomentumUpdater) -> None:
        """`updater`'s step in the epilogue of the GEMM `input[i].T @ delta`, so no gradient is written to memory."""
        bias = self.weights.get("bp")
        for x, weight in zip(input, self._factors, strict=True):
            biases = (bias.trans, bias.velocity) if bias else (None, None)
            state = (weight.trans, weight.velocity, weight.copy, *biases)
            bare.affine_update(x, delta, *state, updater.coefficients(weight), self.context.tf32, updater.guard)
            bias = None

    @property
    def _factors(self) -> list[Weight]:
        return [self.weights[name] for name in self._factor_slots]

    def _multiply_back(self, delta: Tensor, weight: Tensor, x: Tensor, activation: str, dx: Tensor) -> None:
        """The gradient of the input `x`, taken back through the `activation` that gave it."""
        context, code, linear = self.context, activation_code(activation), activation == "linear"
        if fuses_gemm(context, weight, dx, plain=linear):
            bare.affine_act_grad(delta, weight, None if linear else x, code, dx, context.tf32)
            return
        context.multiply(delta, weight, dx, transposed=True)
        if not linear:
            bare.act_grad(dx, x, code, dx)


class ProjectionLayer(AffineLayer):
    """An `AffineLayer` with no bias: `sum x_i @ W_i`, from inputs `[rows, dim_in[i]]` to `[rows, dim_out]`."""

    biased = False


class LSTMGateLayer(AffineLayer):
    """The sigmoid of an `AffineLayer`, from inputs `[rows, dim_in[i]]` to `[rows, dim_out]`.

    An input listed in `diagonal`, counted from 1, is multiplied elementwise by a row of weights, as a peephole is.
    """

    activation = "sigmoid"

    def __init__(
        self,
        id: str,
        dim_in: Dims,
        dim_out: Dims,
        *,
        diagonal: Sequence[int] = (),
        gain: float = 1.0,
        params: Mapping[str, str] | None = None,
        frozen: bool | Sequence[str] | None = None,
    ) -> None:
        super().__init__(id, dim_in, dim_out, gain=gain, params=params, frozen=frozen)
        self.diagonal = tuple(diagonal)
        for port in self.diagonal:
            if not 1 <= port <= len(self.dim_in) or self.dim_in[port - 1] != self.dim_out[0]:
                raise ValueError(f"{self}: diagonal input {port} must be one of {self.dim_in} as wide as the output")
