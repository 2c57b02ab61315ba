"""From audio to the input of an acoustic model: filter banks, their normalisation, and SpecAugment.

A row of audio is 10 ms of samples, so the time axis counts frames, and these layers keep it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops import bare
from ..ops.features import fbank_matrices, fbank_settings, plain_fbank
from .context import Context
from .elementwise import dropout_mask
from .layer import Errors, Layer
from .params import Param

FRAME_RATE = 100  # rows a second


def audio_rows(samples: Any, hop: int) -> Tensor:
    """An array or tensor `[n]` of samples as the rows `[ceil(n / hop), hop]` of an `FbankLayer`, ending in zeros."""
    samples = torch.as_tensor(samples)
    return torch.nn.functional.pad(samples, (0, -len(samples) % hop)).view(-1, hop)


class FbankLayer(Layer):
    """Kaldi's log mel filter banks, as `ops.fbank` gives them, of rows of `dim_in` samples from -1 to 1.

    The sample rate is `100 * dim_in`, and there are `dim_out` bins. A frame starts at its row and ends within the next
    two, or in zeros beyond the sequence. An energy below `floor` counts as that. The default is about the rounding
    noise of 16-bit audio, so that digital silence is no outlier; Kaldi's is 1.2e-7.

    `low_freq` and `high_freq` are the edges of the mel filters, in Hz. A `high_freq` of 0 or less is relative to the
    Nyquist frequency.
    """

    native = whole_chunk = finds_sequences = True
    float32_ports = (1,)
    look_ahead = 2

    def __init__(
        self,
        id: str,
        dim_in: int = 160,
        dim_out: int = 80,
        *,
        low_freq: float = 20.0,
        high_freq: float = 0.0,
        floor: float = 1.0,
    ) -> None:
        super().__init__(id, [dim_in], [dim_out])
        if not 0 < floor < math.inf:
            raise ValueError(f"{self}: the floor must be positive, not {floor}")
        self.settings = fbank_settings(str(self), FRAME_RATE * dim_in, dim_out, low_freq, high_freq, floor)

    def propagate(self, input: Sequence[Tensor], output: Sequence[Tensor]) -> None:
        axis, width = self.context.axis, 3 * self.dim_in[0]
        stacked = self.scratch("stacked", width, input[0].dtype)
        bare.stack_frames(input[0], axis.begin, axis.end, None, 0, 1, None, None, stacked)
        bare.fbank(self._frames(stacked), None, *self.settings, output[0], None)

    def back_propagate(
        self, bp_err: Sequence[Tensor], next_bp_err: Errors, input: Sequence[Tensor], output: Sequence[Tensor]
    ) -> None:
        if (grad := next_bp_err[0]) is None:
            return
        axis, settings = self.context.axis, self.settings
        stacked = self.scratch("stacked", 3 * self.dim_in[0], input[0].dtype)
        dtype = self.context.master_dtype
        transform, filters = (matrix.to(dtype) for matrix in fbank_matrices(settings, self.dim_out[0], axis.device))
        backward = torch.func.vjp(lambda x: plain_fbank(self._frames(x), transform, filters, settings.floor), stacked)[
            1
        ]
        bare.stack_frames_grad(backward(bp_err[0].to(dtype))[0].to(grad.dtype), axis.begin, axis.end, None, 0, 1, grad)

    def _frames(self, stacked: Tensor) -> Tensor:
        return stacked[:, : self.settings.window].to(self.context.master_dtype)


class CmvnLayer(Layer):
    """Subtracts each sequence's mean from `[rows, dim]` and, with `variance`, divides by its standard deviation.

    If `causal`, a frame has the statistics of the frames up to it, so the layer streams. The variance of n frames is
    `(sum((x - mean)^2) + 1) / (n + 1)`, which stays positive at a sequence's start and in silence.
    """

    native = whole_chunk = finds_sequences = True

    def __init__(self, id: str, dim: int, *, causal: bool = False, variance: bool = True) -> None:
        super().__init__(id, [dim], [dim])
        self.causal, self.variance = causal, variance
        self.look_ahead = 0 if causal else math.inf

    def init(self, params: Mapping[str, Param] | None = None, context: Context | None = None) -> None:
        super().init(params, context)
        self._sums()

    def propagate(self, input: Sequence[Tensor], output: Sequence[Tensor]) -> None:
        axis, sums = self.context.axis, self._sums()
        if sums is not None and self.context.run.differentiable:
            self._sums_before().copy_(sums)
        bare.normalize_sequences(input[0], axis.begin, axis.end, axis.ends, self.variance, sums, output[0])

    def back_propagate(
        self, bp_err: Sequence[Tensor], next_bp_err: Errors, input: Sequence[Tensor], output: Sequence[Tensor]
    ) -> None:
        if next_bp_err[0] is not None:
            backward = torch.func.vjp(self._plain, input[0].double())[1]
            next_bp_err[0].copy_(backward(bp_err[0].double())[0])

    def _plain(self, rows: Tensor) -> Tensor:
        """The kernel in torch's own ops, for the rare network that trains what comes before this layer."""
        axis = self.context.axis
        x, valid, first = axis.grid(rows), axis.grid(axis.mask)[..., None], axis.begin.clamp(0, axis.steps)[..., None]
        end = axis.times[..., None].expand_as(first) + 1 if self.causal else axis.end[..., None]
        totals = torch.nn.functional.pad(torch.cat([x, x * x], -1).cumsum(0), (0, 0, 0, 0, 1, 0))
        moments = totals.take_along_dim(end, 0) - totals.take_along_dim(first, 0)
        if self.causal:
            first = axis.begin[..., None]
            moments = moments + (first < 0) * self._sums_before()
        (sums, squares), frames = moments.chunk(2, -1), (end - first).clamp(min=1)
        deviations = (squares - sums * sums / frames).clamp(min=0)
        scale = ((frames + 1) / (deviations + 1)).sqrt() if self.variance else 1
        return ((x - sums / frames) * scale * valid).flatten(0, 1)

    def _sums(self) -> Tensor | None:
        return self.carried("sums", 1, 2 * self.dim_in[0], torch.float64) if self.causal else None

    def _sums_before(self) -> Tensor:
        return self.carried("sums_before", 1, 2 * self.dim_in[0], torch.float64)


class SpecAugmentLayer(Layer):
    """In training, zeroes some bands of columns and spans of frames in each sequence of `[rows, dim]`.

    Normalise before it. Each of `freq_masks` bands is up to `freq_width` columns wide, by default a fifth of them. Each
    of `time_masks` spans has up to `time_width` frames, and up to `time_share` of its sequence's. Widths and positions
    are uniform, and follow from the network's seed and step, as dropout does.
    """

    native = whole_chunk = finds_sequences = True
    draws = "dropout"

    def __init__(
        self,
        id: str,
        dim: int,
        *,
        freq_masks: int = 2,
        freq_width: int | None = None,
        time_masks: int = 2,
        time_width: int = 40,
        time_share: float = 0.1,
    ) -> None:
        super().__init__(id, [dim], [dim])
        freq_width = dim // 5 if freq_width is None else freq_width
        limits = {"freq_masks": (freq_masks, 4), "freq_width": (freq_width, dim)}
        limits |= {"time_masks": (time_masks, 60), "time_width": (time_width, 1 << 20)}
        for name, (value, most) in limits.items():
            if not isinstance(value, int) or not 0 <= value <= most:
                raise ValueError(f"{self}: {name} must be a whole number from 0 to {most:,}, not {value!r}")
        if not 0 <= time_share <= 1:
            raise ValueError(f"{self}: time_share must be from 0 to 1, not {time_share}")
        self._masks = freq_masks, freq_width, time_masks, time_width, time_share

    def propagate(self, input: Sequence[Tensor], output: Sequence[Tensor]) -> None:
        self._mask(input[0], output[0])

    def back_propagate(
        self, bp_err: Sequence[Tensor], next_bp_err: Errors, input: Sequence[Tensor], output: Sequence[Tensor]
    ) -> None:
        if next_bp_err[0] is not None:
            self._mask(bp_err[0], next_bp_err[0])

    def _mask(self, x: Tensor, out: Tensor) -> None:
        if self.context.training:
            axis, (_, state, salt) = self.context.axis, dropout_mask(self, 0)
            bare.spec_augment(x, axis.begin, axis.end, state, salt, *self._masks, out)
        else:
            out.copy_(x)
