"""The fixed buffers that a mini-batch is copied into, which is what lets one CUDA graph serve every batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..layers import Context
from ..layers.layer import as_tensor
from ..ops import bare


class Batch:
    """Owns the context's masks. Padding rows of the inputs become zeros here, so no layer sees what they held."""

    def __init__(self, context: Context, inputs: dict[str, Tensor]) -> None:
        self._context = context
        self._steps, self._streams = steps, streams = context.chunk_size, context.batch_size
        self._names, self._matrices = list(inputs), list(inputs.values())
        self.inputs = [self.shaped(m) if m.is_floating_point() else self.shaped(m)[..., 0] for m in self._matrices]

        self.mask = torch.ones(steps, streams, dtype=torch.bool, device=context.device)
        self._loss_mask, self._reset = self.mask.clone(), ~self.mask
        self._lengths = torch.full((streams,), steps, device=context.device)
        self._advance = self._lengths.clone()
        self._times = torch.arange(steps, device=context.device)[:, None]
        self._had_lengths = self._had_reset = self._had_mask = False
        context.chunk_mask, context.loss_mask = self.mask.view(-1), self._loss_mask.view(-1)
        context.chunk_lengths, context.chunk_reset = self._lengths, self._reset

    def shaped(self, matrix: Tensor) -> Tensor:
        """Rows as the caller sees them: [B, D], or [T, B, D] for a chunk of several steps."""
        return matrix if self._steps == 1 else matrix.unflatten(0, (self._steps, self._streams))

    def masked(self, matrix: Tensor) -> Tensor:
        """A copy for the caller, with zeros in the padding."""
        return self.shaped(torch.where(self.mask.view(-1, 1), matrix, 0))

    def load(self, inputs: Sequence[Any], lengths: Any, reset: Any, mask: Any, advance: Any = None) -> None:
        """Checks everything, then launches only what changes: nothing, for a full batch written in place."""
        if not isinstance(inputs, list | tuple) or len(inputs) != len(self.inputs):
            given = f"{len(inputs)} inputs" if isinstance(inputs, list | tuple) else f"a {type(inputs).__name__}"
            raise ValueError(f"the network takes a list of {', '.join(self._names)}, not {given}")
        sources = [self.fitted(x, own, name) for x, own, name in zip(inputs, self.inputs, self._names, strict=True)]
        lengths, advance = self._counts(lengths, "lengths"), self._counts(advance, "advance")
        reset, mask = self._flags(reset, "reset"), self._flags(mask, "mask")

        for source, own in zip(sources, self.inputs, strict=True):
            if source is not own:
                own.copy_(source.round() if source.is_floating_point() and not own.is_floating_point() else source)

        had_lengths, had_reset, had_mask = self._had_lengths, self._had_reset, self._had_mask
        self._had_lengths = self._had_reset = self._had_mask = True  # in case a GPU's report ends this half way
        if lengths is not None:
            self._store(lengths, self._lengths)
            torch.lt(self._times, self._lengths, out=self.mask)
            for matrix in self._matrices:
                self.clear_padding(matrix)
        elif had_lengths:
            self._lengths.fill_(self._steps)
            self.mask.fill_(True)

        if mask is not None:
            torch.logical_and(mask, self.mask, out=self._loss_mask)
        elif lengths is not None or had_lengths or had_mask:
            self._loss_mask.copy_(self.mask)

        if reset is not None:
            torch.logical_and(reset, self.mask, out=self._reset)
        elif had_reset:
            self._reset.zero_()

        self._context.advance = None if advance is None else self._store(advance, self._advance)
        self._had_lengths, self._had_reset, self._had_mask = lengths is not None, reset is not None, mask is not None

    def clear_padding(self, matrix: Tensor) -> None:
        if matrix.is_floating_point():
            bare.mask_rows(matrix, self.mask.view(-1), 0.0, matrix)
        else:
            matrix.mul_(self.mask.view(-1, 1))

    def fitted(self, given: Any, own: Tensor, name: str) -> Tensor:
        """`given` in the shape of `own`. Steps and streams may be one axis or two, and a width of 1 may be left out."""
        if given is own:
            return own
        tensor = torch.as_tensor(as_tensor(given))
        if tensor.shape == own.shape:
            return tensor
        steps, streams = self._steps, self._streams
        width = own.numel() // (steps * streams)
        shapes = [(*rows, width) for rows in ((steps, streams), (steps * streams,))]
        if tensor.shape not in shapes + [shape[:-1] for shape in shapes if width == 1]:
            raise ValueError(
                f"{name} must be {list(own.shape)} for chunk_size {steps} and batch_size {streams}, "
                f"not {list(tensor.shape)}"
            )
        return tensor.reshape(own.shape)

    def _store(self, counts: Tensor, own: Tensor) -> Tensor:
        """A count on the GPU that is out of range is reported as a bad label is, and meanwhile counts as 0."""
        if counts.is_cpu:
            return own.copy_(counts)
        bare.check_lengths(counts.to(own), self._steps + 1, own)
        return own.clamp_(min=0)

    def _flags(self, given: Any, name: str) -> Tensor | None:
        return None if given is None else self.fitted(given, self.mask, name).to(self.mask.device)

    def _counts(self, given: Any, name: str) -> Tensor | None:
        """Counts on the host are checked. Reading those on a GPU would stall the step."""
        if given is None:
            return None
        counts = torch.as_tensor(as_tensor(given))
        if counts.shape not in ((self._streams,), (self._streams, 1), (1, self._streams)) or counts.is_floating_point():
            raise ValueError(f"{name} must be {self._streams} integers, not {counts.dtype} {list(counts.shape)}")
        if counts.is_cpu and not 0 <= int(counts.min()) <= int(counts.max()) <= self._steps:
            raise ValueError(f"{name} must lie between 0 and the chunk size {self._steps}, not {counts.tolist()}")
        return counts.reshape(-1)
