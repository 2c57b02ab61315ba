"""Matrix products at a stated precision."""

from __future__ import annotations

from ._library import kernel

gemm = kernel("gemm", "Tensor a, Tensor b, Tensor(a!) out, float alpha, float beta, bool tf32")
