"""GEMMs at a stated precision."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ._library import kernel

gemm = kernel("gemm", "Tensor a, Tensor b, Tensor(a!) out, float alpha, float beta, bool tf32")

# For a short batch on Hopper: act(x @ weight + bias), and err @ weight.T taken back through the act that gave y.
kernel("affine_act", "Tensor x, Tensor weight, Tensor? bias, int act, Tensor(a!) out, bool tf32")
kernel("affine_act_grad", "Tensor err, Tensor weight, Tensor? y, int act, Tensor(a!) out, bool tf32")


def matmul(a: Tensor, b: Tensor, tf32: bool) -> Tensor:
    """The differentiable `a @ b` of two matrices. In float32 it follows `tf32`, and not torch's global flag."""
    return _Matmul.apply(a, b, tf32) if a.dtype == torch.float32 else a @ b


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, tf32: bool) -> Tensor:
        ctx.save_for_backward(a, b)
        ctx.tf32, out = tf32, a.new_empty(a.shape[0], b.shape[1])
        gemm(a, b, out, 1.0, 0.0, tf32)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (a, b), tf32, (wants_a, wants_b, _) = ctx.saved_tensors, ctx.tf32, ctx.needs_input_grad
        d_b = None
        if wants_b:  # in the layout of b, which is often a transposed weight
            d_b = matmul(a.T, grad, tf32) if b.is_contiguous() else matmul(grad.T, a, tf32).T
        return matmul(grad, b.T, tf32) if wants_a else None, d_b, None
