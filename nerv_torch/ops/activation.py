"""The table of elementwise activations, and bias plus activation in one pass."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ._op import Needs, Op, beside, like
from .reduce import colsum


class Activation(NamedTuple):
    code: int
    needs_input: bool
    """Whether its gradient is computed from the input. The others take the output, so they can run in place."""


# In the order of csrc/common/activation.h.
_NAMES = "linear sigmoid tanh relu stanh brelu softrelu softsign abs square exponential reciprocal sqrt log"
ACTIVATIONS = {name: Activation(code, name in {"abs", "square", "log"}) for code, name in enumerate(_NAMES.split())}
_BY_CODE = list(ACTIVATIONS.values())

_bias_act = Op("bias_act", "Tensor x, Tensor? bias, int act", like)
_act_grad = Op("act_grad", "Tensor err, Tensor y, int act", like)


def activation_code(name: str) -> int:
    """The number by which the kernels know an activation."""
    if name not in ACTIVATIONS:
        raise ValueError(f"there is no activation {name!r}; choose from {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name].code


def bias_act(x: Tensor, bias: Tensor | None, activation: str, *, out: Tensor | None = None) -> Tensor:
    """`activation(x + bias)` as `[R, C]`, in one pass.

    Args:
        x: `[R, C]`.
        bias: `[C]`, or None.
        activation: a name in `ACTIVATIONS`.
        out: receives the result, with no autograd. It may be `x`.
    """
    return _bias_act(x, None if bias is None else beside(x, bias), activation_code(activation), out=out)


def act_grad(err: Tensor, y: Tensor, activation: str, *, out: Tensor | None = None) -> Tensor:
    """The gradient `[R, C]` of an activation's input.

    Args:
        err: `[R, C]`, the gradient of its output.
        y: `[R, C]`, its output or, for "abs", "square" and "log", its input.
        activation: a name in `ACTIVATIONS`.
        out: receives the result, with no autograd. It may be `err`.
    """
    return _act_grad(err, y, activation_code(activation), out=out)


def _keep(x: Tensor, bias: Tensor | None, act: int, y: Tensor) -> tuple[object, ...]:
    shape = None if bias is None else bias.shape
    return (x, bias, act, shape) if _BY_CODE[act].needs_input else (y, None, act, shape)


@_bias_act.gradient(_keep)
def _(
    needs: Needs, err: Tensor, y: Tensor, bias: Tensor | None, act: int, shape: torch.Size
) -> tuple[Tensor | None, ...]:
    grad = _act_grad(err, y if bias is None else _bias_act(y, bias, activation_code("linear")), act)
    return grad, colsum(grad).view(shape) if needs[1] else None
