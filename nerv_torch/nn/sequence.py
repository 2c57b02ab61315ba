"""Modules over ragged batches.

Each takes `(x, offsets)`, or one jagged nested tensor `[B, *, D]`. The second form fits in a Sequential.
"""

import torch
from torch import Tensor

from .. import ops
from ..ops.sequence import pool_code


class _RaggedModule(torch.nn.Module):
    keeps_frames = True

    def forward(self, x: Tensor, offsets: Tensor | None = None) -> Tensor:
        if offsets is not None:
            return self._on_ragged(x, offsets)
        if not x.is_nested:
            raise ValueError(f"{self._get_name()} takes a jagged nested tensor, or a matrix and its offsets")
        x, offsets = ops.from_jagged(x)
        y = self._on_ragged(x, offsets)
        return ops.to_jagged(y, offsets) if self.keeps_frames else y

    def _on_ragged(self, x: Tensor, offsets: Tensor) -> Tensor:
        raise NotImplementedError


class ContextProjection(_RaggedModule):
    """Each frame with its neighbours: block `j` of frame `t` is frame `t + start + j`, for `j` below `length`.

    It takes `x [T, features]` with `offsets [B + 1]` and gives `[T, length * features]`, or the same as jagged tensors.

    Args:
        trainable_padding: frames beyond a sequence come from the parameter `padding`, which starts as zeros.
        device, dtype: that parameter's.
    """

    def __init__(
        self,
        features: int,
        start: int,
        length: int,
        trainable_padding: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.features, self.start, self.length = features, start, length
        table = torch.zeros(ops.context_padding_rows(start, length), features, device=device, dtype=dtype)
        self.padding = torch.nn.Parameter(table) if trainable_padding else None

    def _on_ragged(self, x: Tensor, offsets: Tensor) -> Tensor:
        return ops.context_project(x, offsets, self.start, self.length, self.padding)

    def extra_repr(self) -> str:
        return (
            f"{self.features}, start={self.start}, length={self.length}, trainable_padding={self.padding is not None}"
        )


class SequencePool(_RaggedModule):
    """One row for each sequence, as a plain matrix `[B, D]`, from `x [T, D]` with `offsets [B + 1]` or a jagged tensor.

    Args:
        mode: "sum", "mean", "sqrt" (the sum over the square root of the length), "max", "first" or "last".
    """

    keeps_frames = False

    def __init__(self, mode: str = "mean") -> None:
        super().__init__()
        pool_code(mode)
        self.mode = mode

    def _on_ragged(self, x: Tensor, offsets: Tensor) -> Tensor:
        return ops.sequence_pool(x, offsets, self.mode)

    def extra_repr(self) -> str:
        return repr(self.mode)


class SequenceSoftmax(_RaggedModule):
    """The softmax over each sequence's frames, for each column.

    It takes `x [T, D]` with `offsets [B + 1]`, or a jagged tensor `[B, *, D]`, and gives the same shape.
    """

    def _on_ragged(self, x: Tensor, offsets: Tensor) -> Tensor:
        return ops.sequence_softmax(x, offsets)
