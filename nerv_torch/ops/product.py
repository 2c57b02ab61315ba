"""GEMMs at a stated precision."""

from __future__ import annotations

from ._library import kernel

gemm = kernel("gemm", "Tensor a, Tensor b, Tensor(a!) out, float alpha, float beta, bool tf32")

# For a short batch on Hopper: act(x @ weight + bias), and err @ weight.T taken back through the act that gave y.
kernel("affine_act", "Tensor x, Tensor weight, Tensor? bias, int act, Tensor(a!) out, bool tf32")
kernel("affine_act_grad", "Tensor err, Tensor weight, Tensor? y, int act, Tensor(a!) out, bool tf32")
