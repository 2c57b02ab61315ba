"""Layers that read a window of frames. No window crosses from one sequence into its neighbour, and they all stream."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..ops import bare
from ..ops.sequence import context_padding_rows
from .affine import AffineLayer
from .axis import Axis, StridedAxis
from .context import Context
from .graph import GraphLayer, chain
from .layer import Errors, Layer, Tensors
from .params import Param
from .weight import Slot

MAX_REACH = 1 << 20  # frames to either side


class StackLayer(Layer):
    """Puts `length` frames of `[rows, dim_in]` side by side, at every `stride`-th frame `t` of a sequence.

    They are the frames `t + start + j * dilation`, or zeros beyond the sequence. `stride` defaults to `length`, which
    is frame stacking. A sequence of n frames gives `ceil(n / stride)` rows. Past frames carry over between chunks.
    """

    native = whole_chunk = finds_sequences = True
    fusion = "window"

    def __init__(
        self, id: str, dim_in: int, length: int, *, stride: int | None = None, start: int = 0, dilation: int = 1
    ) -> None:
        super().__init__(id, [dim_in], [dim_in])
        stride = length if stride is None else stride
        for name, value in ("length", length), ("stride", stride), ("dilation", dilation):
            if not isinstance(value, int) or not 1 <= value <= MAX_REACH:
                raise ValueError(f"{self}: the {name} must be a whole number from 1 to {MAX_REACH:,}, not {value!r}")
        last = start + (length - 1) * dilation
        if not isinstance(start, int) or max(-start, last) > MAX_REACH:
            raise ValueError(f"{self}: the frames {start!r} to {last!r} must be whole numbers within {MAX_REACH:,}")
        self.dim_out = self._widths(dim_in * length)
        self.length, self.stride, self.start, self.dilation = length, stride, start, dilation
        self.look_ahead = max(last, 0)

    def output_axis(self, axis: Axis) -> Axis:
        return axis.strided(self.stride)

    def init(self, params: Mapping[str, Param] | None = None, context: Context | None = None) -> None:
        super().init(params, context)
        self.history()

    def propagate(self, input: Tensors, output: Tensors) -> None:
        self.gather(input[0], output[0])
        self.carry(input[0])

    def gather(self, x: Tensor, y: Tensor) -> None:
        """Writes the windows of `x` into `y`: the half of the forward pass that later layers wait for."""
        axis, strided = self.context.axis, self._strided()
        history = self.history() if self._carries() else None
        table = self.weights["padding"].operand if self.weights else None
        taps = strided and strided.centres, self.start, self.dilation
        bare.stack_frames(x, axis.begin, axis.end, *taps, history, table, y)

    def carry(self, x: Tensor) -> None:
        """The other half of the forward pass: keeps the last frames of `x` for the next chunk."""
        if self._carries() and (history := self.history()) is not None:
            bare.keep_history(x, self.context.axis.ends, history)

    def back_propagate(self, bp_err: Tensors, next_bp_err: Errors, input: Tensors, output: Tensors) -> None:
        if next_bp_err[0] is not None:
            axis, strided = self.context.axis, self._strided()
            taps = strided and strided.kept, self.start, self.dilation
            bare.stack_frames_grad(bp_err[0], axis.begin, axis.end, *taps, next_bp_err[0])

    def history(self) -> Tensor | None:
        """The last frames of the chunk before, if the window reads any past frames."""
        return self.carried("history", -self.start, self.dim_in[0], self.context.dtype) if self.start < 0 else None

    def _carries(self) -> bool:
        return True

    def _strided(self) -> StridedAxis | None:
        axis = self.output_axis(self.context.axis)
        return axis if axis is not self.context.axis and isinstance(axis, StridedAxis) else None


class ContextProjectionLayer(StackLayer):
    """Paddle's context window: frames `t + start` to `t + start + length - 1` of `[rows, dim_in]`, side by side.

    Those beyond the sequence are zeros or, with `trainable_padding`, rows of the parameter `padding`. A chunk's edge
    ends a sequence, except in streaming, where the network is given `advance`.
    """

    native = True

    def __init__(
        self,
        id: str,
        dim_in: int,
        start: int,
        length: int,
        *,
        trainable_padding: bool = False,
        params: Mapping[str, str] | None = None,
        frozen: bool | Sequence[str] | None = None,
    ) -> None:
        super().__init__(id, dim_in, length, stride=1, start=start)
        self.param_ids, self.frozen = dict(params or {}), [frozen] if isinstance(frozen, str) else frozen
        self.trainable_padding = trainable_padding

    def slots(self) -> dict[str, Slot]:
        rows = context_padding_rows(self.start, self.length) if self.trainable_padding else 0
        return {"padding": Slot(rows, self.dim_in[0], operand=True)} if rows else {}

    def back_propagate(self, bp_err: Tensors, next_bp_err: Errors, input: Tensors, output: Tensors) -> None:
        super().back_propagate(bp_err, next_bp_err, input, output)
        if not self.weights or (table := self.weights["padding"]).frozen:
            return
        axis, (rows, width) = self.context.axis, table.shape
        frames = axis.times[..., None] + torch.arange(self.start, self.start + self.length, device=axis.device)
        begin, end = (axis.begin if self._carries() else axis.begin.clamp(min=0))[..., None], axis.end[..., None]
        beyond = frames - torch.where(frames < begin, begin, end) + max(-self.start, 0)
        read = ((frames < begin) | (frames >= end)) & axis.grid(axis.mask)[..., None]
        sums = table.trans.new_empty(rows + 1, width)  # the last row takes the frames inside the sequence
        bare.sum_rows_by_idx(bp_err[0].reshape(-1, width).to(sums), torch.where(read, beyond, rows).flatten(), sums)
        table.add_grad(sums[:-1])

    def _carries(self) -> bool:
        return self.context.axis.advance is not None


class TDNNLayer(GraphLayer):
    """A convolution along time, from `[rows, dim_in]` to `[rows / stride, dim_out]`.

    It is an affine layer over `kernel` frames, `dilation` apart, at every `stride`-th frame. The window is centred on
    its frame or, if `causal`, ends there. Block `j` of the rows of `ltp` is for frame `j` of the window. It is built
    from a `StackLayer` and an `AffineLayer`, so it has the affine layer's `gain` and all its fusions.
    """

    def __init__(
        self,
        id: str,
        dim_in: int,
        dim_out: int,
        kernel: int = 3,
        *,
        dilation: int = 1,
        stride: int = 1,
        causal: bool = False,
        gain: float = 1.0,
        params: Mapping[str, str] | None = None,
        frozen: bool | Sequence[str] | None = None,
    ) -> None:
        span = (kernel - 1) * dilation
        start = -span if causal else -(span // 2)
        window = StackLayer(f"{id}_window", dim_in, kernel, stride=stride, start=start, dilation=dilation)
        layers = [window, AffineLayer(id, window.dim_out, dim_out, gain=gain, params=params, frozen=frozen)]
        super().__init__(id, layers, chain(layers))
