"""The fixed buffers that a mini-batch is copied into, which is what lets one CUDA graph serve every batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..layers import Axis
from ..layers.axis import TokenAxis
from ..layers.layer import as_tensor
from ..ops import bare
from .flat import Value


def shaped(matrix: Tensor, axis: Axis) -> Tensor:
    """Rows as the caller sees them: [B, D], or [T, B, D] on an axis of several steps."""
    return matrix if axis.steps == 1 else axis.grid(matrix)


def masked(matrix: Tensor, axis: Axis) -> Tensor:
    """A copy for the caller, with zeros in the padding."""
    return shaped(torch.where(axis.mask[:, None], matrix, 0), axis)


def clear_padding(matrix: Tensor, axis: Axis) -> None:
    if matrix.is_floating_point():
        bare.mask_rows(matrix, axis.mask, 0.0, matrix)
    else:
        matrix.mul_(axis.mask[:, None])


def fitted(given: Any, own: Tensor, axis: Axis, name: str) -> Tensor:
    """`given` in the shape of `own`. Steps and streams may be one axis or two, and a width of 1 may be left out."""
    if given is own:
        return own
    tensor = torch.as_tensor(as_tensor(given))
    if tensor.shape == own.shape:
        return tensor
    width = own.numel() // axis.rows
    shapes = [(*rows, width) for rows in ((axis.steps, axis.streams), (axis.rows,))]
    if tensor.shape not in shapes + [shape[:-1] for shape in shapes if width == 1]:
        steps = {"time": "chunk_size", "sequence": "max_sequences"}.get(axis.name, f"the axis {axis.name} of length")
        sizes = f"{steps} {axis.steps} and batch_size {axis.streams}"
        if isinstance(axis, TokenAxis):
            sizes = "[max_tokens, max_sequences * batch_size]"
        raise ValueError(f"{name} must be {list(own.shape)} for {sizes}, not {list(tensor.shape)}")
    return tensor.reshape(own.shape)


def _as_input(value: Value, matrix: Tensor) -> Tensor:
    """The tensor that a caller fills. Tokens have their own, since clearing the padding would lose their ends."""
    if isinstance(value.axis, TokenAxis):
        return value.axis.given
    return shaped(matrix, value.axis)[..., 0] if value.ids and value.width == 1 else shaped(matrix, value.axis)


class Batch:
    """Fills the inputs' buffers and the `time` axis. The plan clears the padding, so no layer sees what it held."""

    def __init__(self, time: Axis, buffers: Mapping[Value, Tensor]) -> None:
        self._time, self._buffers = time, buffers
        self.inputs = [_as_input(value, matrix) for value, matrix in buffers.items()]
        self._tokens = [(m, v.axis.given.view(-1, 1)) for v, m in buffers.items() if isinstance(v.axis, TokenAxis)]
        self._advance = time.lengths.clone()
        self._marked = False  # whether the axis has other masks than those of a full batch

    def load(self, inputs: Sequence[Any], lengths: Any, reset: Any, mask: Any, advance: Any = None) -> None:
        """Checks everything, then launches only what changes: nothing, for a full batch written in place."""
        time, values = self._time, self._buffers
        if not isinstance(inputs, list | tuple) or len(inputs) != len(self.inputs):
            given = f"{len(inputs)} inputs" if isinstance(inputs, list | tuple) else f"a {type(inputs).__name__}"
            raise ValueError(f"the network takes a list of {', '.join(value.name for value in values)}, not {given}")
        sources = [fitted(x, own, v.axis, v.name) for x, own, v in zip(inputs, self.inputs, values, strict=True)]
        lengths, advance = self._counts(lengths, "lengths"), self._counts(advance, "advance")
        reset, mask = self._flags(reset, "reset"), self._flags(mask, "mask")

        for source, own in zip(sources, self.inputs, strict=True):
            if source is not own:
                own.copy_(source.round() if source.is_floating_point() and not own.is_floating_point() else source)
        for matrix, ids in self._tokens:
            matrix.copy_(ids)

        marks = not (lengths is None and reset is None and mask is None)
        if marks or self._marked:
            self._marked = True  # in case a GPU's report ends this half way
            time.mark(lengths, reset, mask)
            self._marked = marks

        time.advance = None
        if advance is not None:
            bare.check_lengths(advance, time.steps + 1, self._advance)
            time.advance = self._advance.clamp_(min=0)

    def _flags(self, given: Any, name: str) -> Tensor | None:
        own = self._time.reset
        return None if given is None else fitted(given, own, self._time, name).to(own)

    def _counts(self, given: Any, name: str) -> Tensor | None:
        """Counts on the host are checked now. Reading those on a GPU would stall the step, so a kernel reports them."""
        if given is None:
            return None
        counts, steps, streams = torch.as_tensor(as_tensor(given)), self._time.steps, self._time.streams
        if counts.shape not in ((streams,), (streams, 1), (1, streams)) or counts.is_floating_point():
            raise ValueError(f"{name} must be {streams} integers, not {counts.dtype} {list(counts.shape)}")
        if counts.is_cpu and not 0 <= int(counts.min()) <= int(counts.max()) <= steps:
            raise ValueError(f"{name} must lie between 0 and the chunk size {steps}, not {counts.tolist()}")
        return counts.reshape(-1).to(self._advance)
