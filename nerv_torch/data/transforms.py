"""Feature transforms. Each maps one utterance's `frames x width` matrix to another with as many frames."""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import torch

from ..io.source import Array
from .reader import cmvn_statistics

MAX_CONTEXT = 1000  # frames to either side
_LEAST_VARIANCE = 1e-20  # Kaldi's floor


def _check_count(name: str, value: Any, least: int, most: float = MAX_CONTEXT) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise ValueError(f"{name} must be a whole number from {least} to {most}, not {value!r}")


class Transform(abc.ABC):
    """A step of a `Pipeline`, which maps one utterance's features `[frames, dim]` to new ones."""

    type: ClassVar[str]  # its name in recipes and model files

    @abc.abstractmethod
    def __call__(self, x: Array, cmvn: Array | None = None) -> Array:
        """`cmvn` holds the statistics of the utterance's speaker."""

    def output_dim(self, dim: int) -> int:
        """The width of the result, for features of width `dim`."""
        return dim

    @property
    def reach(self) -> tuple[float, float]:
        """How many frames before and after it an output frame depends on."""
        return 0, 0


@dataclass(frozen=True)
class Cmvn(Transform):
    """Removes the mean `per` speaker or utterance and, with `variance`, scales to unit variance, as `apply-cmvn`."""

    type = "cmvn"
    variance: bool = False
    per: Literal["speaker", "utterance"] = "speaker"

    def __post_init__(self) -> None:
        if not isinstance(self.variance, bool):
            raise ValueError(f"variance must be true or false, not {self.variance!r}")
        if self.per not in ("speaker", "utterance"):
            raise ValueError(f"per must be 'speaker' or 'utterance', not {self.per!r}")

    @property
    def reach(self) -> tuple[float, float]:
        return (0, 0) if self.per == "speaker" else (math.inf, math.inf)

    def __call__(self, x: Array, cmvn: Array | None = None) -> Array:
        if not len(x):
            return x
        if self.per == "utterance":
            cmvn = cmvn_statistics(x)
        if cmvn is None:
            raise ValueError("speaker CMVN needs the speaker's statistics, from cmvn.scp or through utt2spk")
        if cmvn.shape == (1, x.shape[1] + 1) and not self.variance:  # the sums of squares are not needed
            cmvn = cmvn.repeat(2, axis=0)
        if cmvn.shape != (2, x.shape[1] + 1):
            raise ValueError(f"CMVN statistics of shape {cmvn.shape} do not suit features of width {x.shape[1]}")
        if not (cmvn[0, -1] >= 1 and np.isfinite(cmvn).all()):
            raise ValueError("the CMVN statistics are not finite, or count no frames")
        mean, square = cmvn[:, :-1].astype(np.float64) / cmvn[0, -1]
        centred = x - mean.astype(x.dtype)
        if self.variance:
            centred *= (np.maximum(square - mean**2, _LEAST_VARIANCE) ** -0.5).astype(x.dtype)
        return centred


@dataclass(frozen=True)
class Deltas(Transform):
    """Appends the time derivatives up to `order`, each a regression over `window` frames a side, as `add-deltas`."""

    type = "deltas"
    order: int = 2
    window: int = 2

    def __post_init__(self) -> None:
        _check_count("order", self.order, 0, 10)
        _check_count("window", self.window, 1, 100)

    def output_dim(self, dim: int) -> int:
        return dim * (self.order + 1)

    @property
    def reach(self) -> tuple[float, float]:
        return self.order * self.window, self.order * self.window

    @functools.cached_property
    def _filters(self) -> list[Array]:
        """One for each order from 1. Kaldi applies each to the features themselves, which matters at the edges."""
        slope = np.arange(-self.window, self.window + 1.0)
        filters = [np.ones(1)]
        for _ in range(self.order):
            filters.append(np.convolve(filters[-1], slope / np.square(slope).sum()))
        return filters[1:]

    def __call__(self, x: Array, cmvn: Array | None = None) -> Array:
        frames, dim = x.shape
        if not x.size:
            return np.empty((frames, self.output_dim(dim)), x.dtype)
        reach = self.order * self.window
        padded = x.take(np.arange(-reach, frames + reach), axis=0, mode="clip")
        # Row k is the whole utterance moved by k frames, so a filter is a few passes over contiguous memory.
        shifted: Array = np.ndarray((2 * reach + 1, x.size), x.dtype, padded, strides=padded.strides)
        parts = [x]
        for taps in self._filters:
            rows = shifted[reach - len(taps) // 2 :][: len(taps)]
            parts.append(np.einsum("k,kn->n", taps.astype(x.dtype), rows).reshape(x.shape))
        return np.concatenate(parts, axis=1)


@dataclass(frozen=True)
class Splice(Transform):
    """Puts frames side by side: `context` on each side of the current one, or those at the listed `offsets`."""

    type = "splice"
    context: int | None = None
    offsets: Sequence[int] | None = None

    def __post_init__(self) -> None:
        if (self.context is None) == (self.offsets is None):
            raise ValueError("give either context or offsets")
        if self.offsets is None:
            _check_count("context", self.context, 0)
            return
        if not isinstance(self.offsets, list | tuple | range) or not self.offsets:
            raise ValueError(f"offsets must be a list of one or more numbers, not {self.offsets!r}")
        for offset in self.offsets:
            _check_count("an offset", offset, -MAX_CONTEXT)
        side = len(self.offsets) // 2
        plain = list(self.offsets) == list(range(-side, side + 1))
        object.__setattr__(self, "context", side if plain else None)
        object.__setattr__(self, "offsets", None if plain else tuple(self.offsets))

    @functools.cached_property
    def shifts(self) -> Array:
        """The offsets, however they were given."""
        return np.array(self.offsets) if self.context is None else np.arange(-self.context, self.context + 1)

    def output_dim(self, dim: int) -> int:
        return dim * len(self.shifts)

    @property
    def reach(self) -> tuple[float, float]:
        return max(0, -int(self.shifts.min())), max(0, int(self.shifts.max()))

    def __call__(self, x: Array, cmvn: Array | None = None) -> Array:
        rows = np.arange(len(x))[:, None] + self.shifts
        return x.take(rows, axis=0, mode="clip").reshape(len(x), self.output_dim(x.shape[1]))


@dataclass(frozen=True)
class Rearrange(Transform):
    """NERV's `rearrange_frm`: turns `step` spliced frames into one run of `step` values for each feature."""

    type = "rearrange"
    step: int

    def __post_init__(self) -> None:
        _check_count("step", self.step, 1, 2**31 - 1)

    def output_dim(self, dim: int) -> int:
        if dim % self.step:
            raise ValueError(f"the step {self.step} of rearrange does not divide the width {dim}")
        return dim

    def __call__(self, x: Array, cmvn: Array | None = None) -> Array:
        return x.reshape(len(x), self.step, self.output_dim(x.shape[1]) // self.step).swapaxes(1, 2).reshape(x.shape)


@dataclass(eq=False)
class Normalize(Transform):
    """`(x + shift) * scale`. Given neither, it is fitted to zero mean and unit variance on the training set."""

    type = "normalize"
    shift: Array | None = None
    scale: Array | None = None

    def __post_init__(self) -> None:
        if self.shift is None and self.scale is None:
            return
        given = [None if value is None else np.array(value, np.float32).ravel() for value in (self.shift, self.scale)]
        self.shift = np.zeros_like(given[1]) if given[0] is None else given[0]
        self.scale = np.ones_like(given[0]) if given[1] is None else given[1]
        if self.shift.shape != self.scale.shape or not np.isfinite([self.shift, self.scale]).all():
            raise ValueError("shift and scale must be finite, and of one length")

    def fit(self, mean: Array, square: Array) -> None:
        """From each column's mean and mean square. A column that is constant, up to rounding, is left unscaled."""
        variance = square - mean**2
        varies = variance > np.maximum(1e-12 * square, _LEAST_VARIANCE)
        self.shift, self.scale = -mean.astype(np.float32), (np.where(varies, variance, 1) ** -0.5).astype(np.float32)

    def output_dim(self, dim: int) -> int:
        if self.shift is not None and len(self.shift) != dim:
            raise ValueError(f"the normalisation is for width {len(self.shift)}, not {dim}")
        return dim

    def arrays(self) -> tuple[Array, Array]:
        """The shift and the scale, which must have been given or fitted."""
        if self.shift is None or self.scale is None:
            raise ValueError("the normalisation has not been fitted; `survey` does that")
        return self.shift, self.scale

    def __call__(self, x: Array, cmvn: Array | None = None) -> Array:
        self.output_dim(x.shape[1])
        shift, scale = self.arrays()
        return (x + shift) * scale


@dataclass(eq=False)
class Affine(Transform):
    """A fixed `x @ weight + bias`, such as LDA."""

    type = "affine"
    weight: Array
    bias: Array | None = None

    def __post_init__(self) -> None:
        self.weight = np.array(self.weight, np.float32, order="C")
        self.bias = None if self.bias is None else np.array(self.bias, np.float32).ravel()
        if self.weight.ndim != 2 or (self.bias is not None and len(self.bias) != self.weight.shape[1]):
            raise ValueError("weight must be a matrix, with a column for each element of bias")

    def output_dim(self, dim: int) -> int:
        if dim != len(self.weight):
            raise ValueError(f"the affine transform is for width {len(self.weight)}, not {dim}")
        return self.weight.shape[1]

    def __call__(self, x: Array, cmvn: Array | None = None) -> Array:
        self.output_dim(x.shape[1])
        return x @ self.weight if self.bias is None else x @ self.weight + self.bias


@dataclass(frozen=True)
class Activation(Transform):
    """Applies `function` to the features: "sigmoid", "tanh", "relu", or "softmax" over each frame.

    With `Affine`, it makes a fixed network in front of a splice, as for Kaldi's stacked bottleneck features.
    """

    type = "activation"
    function: Literal["sigmoid", "tanh", "relu", "softmax"]

    def __post_init__(self) -> None:
        if self.function not in ("sigmoid", "tanh", "relu", "softmax"):
            raise ValueError(f"function must be sigmoid, tanh, relu or softmax, not {self.function!r}")

    def __call__(self, x: Array, cmvn: Array | None = None) -> Array:
        values = torch.tensor(x, device="cpu")
        return (values.softmax(1) if self.function == "softmax" else getattr(values, self.function)()).numpy()


TRANSFORM_TYPES: dict[str, type[Transform]] = {
    kind.type: kind for kind in (Cmvn, Deltas, Splice, Rearrange, Normalize, Affine, Activation)
}
