"""Formulas on `[rows, D]` tensors, each row alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn


def column(w: Tensor) -> Tensor:
    """`w`, which must be one number a row."""
    if w.shape[-1] != 1:
        raise ValueError(f"expected one number a row, not {w.shape[-1]}")
    return w


def alike(a: Tensor, b: Tensor) -> Tensor:
    """`b`, which must be as wide as `a`."""
    if a.shape != b.shape:
        raise ValueError(f"expected equal widths, not {a.shape[-1]} and {b.shape[-1]}")
    return b


def scaling(x: Tensor, w: Tensor) -> Tensor:
    """`w x`, with one `w` a row."""
    return column(w) * x


def power(x: Tensor, w: Tensor) -> Tensor:
    """`x ** w`, with one `w` a row."""
    return x ** column(w)


def interpolation(a: Tensor, b: Tensor, w: Tensor) -> Tensor:
    """`w a + (1 - w) b`, with one `w` a row."""
    return torch.lerp(alike(a, b), a, column(w))


def slope_intercept(x: Tensor, *, slope: float = 1.0, intercept: float = 0.0) -> Tensor:
    """`slope x + intercept`."""
    return slope * x + intercept


def sum_to_one_norm(x: Tensor) -> Tensor:
    """Each row divided by its sum."""
    return x / x.sum(1, keepdim=True)


def out_prod(a: Tensor, b: Tensor) -> Tensor:
    """The outer product, flattened."""
    return (a[:, :, None] * b[:, None]).flatten(1)


def convex_comb(vectors: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum of the M vectors that lie side by side in a row, with M `weights` a row."""
    return (vectors.unflatten(1, (weights.shape[1], -1)) * weights[:, :, None]).sum(1)


def cos_vm(vector: Tensor, vectors: Tensor, *, scale: float = 1.0) -> Tensor:
    """`scale` times the cosine of `vector` with each of the `vectors` that lie side by side in a row."""
    return scale * torch.cosine_similarity(vector[:, None], vectors.unflatten(1, (-1, vector.shape[1])), 2)


def conv_shift(a: Tensor, b: Tensor) -> Tensor:
    """The circular convolution `y[i] = sum_j a[(i + j - (N - 1) / 2) mod M] b[j]`, for an odd width N of `b`."""
    width, taps = a.shape[1], b.shape[1]
    if taps % 2 == 0:
        raise ValueError(f"the second input's width must be odd, not {taps}")
    wrapped = a.roll(taps // 2, 1).repeat(1, 2 + taps // width)[:, : width + taps - 1]
    return (wrapped.unfold(1, taps, 1) * b[:, None]).sum(2)


def featmap_expand(x: Tensor, *, num_filters: int, as_row_vector: bool = True) -> Tensor:
    """The row `num_filters` times over, or else each of its elements so."""
    return x.repeat(1, num_filters) if as_row_vector else x[:, :, None].expand(-1, -1, num_filters).flatten(1)


def slices(x: Tensor, *, slices: Sequence[tuple[int, int]]) -> Tensor:
    """The columns from `start` up to `end` for each pair, side by side."""
    if not slices or not all(0 <= start < end <= x.shape[1] for start, end in slices):
        raise ValueError(f"slices must be pairs [start, end] within {x.shape[1]} columns, not {slices}")
    return torch.cat([x[:, start:end] for start, end in slices], 1)


def trans(x: Tensor, *, height: int) -> Tensor:
    """The transpose of the matrix of `height` rows that each row holds."""
    return x.unflatten(1, (height, -1)).mT.flatten(1)


def multiplex(index: Tensor, first: Tensor, *others: Tensor) -> Tensor:
    """For each row, that of the input which its id names, counted from 0 after the ids."""
    for number, other in enumerate(others, 1):
        first = torch.where(index[:, None] == number, alike(first, other), first)
    return first


def maxid(x: Tensor, *, beam_size: int = 1) -> Tensor:
    """The columns of the `beam_size` largest values, from the largest down."""
    return x.argmax(1, keepdim=True) if beam_size == 1 else x.topk(beam_size).indices


def sampling_id(probabilities: Tensor) -> Tensor:
    """A column drawn with those probabilities."""
    return maxid(probabilities / torch.empty_like(probabilities).exponential_())


def eos_id(ids: Tensor, *, eos_id: int) -> Tensor:
    """1 where the id is `eos_id`, and 0 elsewhere."""
    return (ids[:, None] == eos_id).float()


class Bilinear(nn.Bilinear):
    """`torch.nn.Bilinear`: output `k` is `a @ weight[k] @ b + bias[k]`."""

    def __init__(self, widths: Sequence[int], *, dim_out: int, bias: bool = True) -> None:
        super().__init__(widths[0], widths[1], dim_out, bias)

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return nn.functional.linear(out_prod(a, b), self.weight.flatten(1), self.bias)  # torch's loops over the outputs


class PRelu(nn.Module):
    """`x` where it is positive, or else `weight x`. Each run of `partial_sum` columns shares a weight."""

    def __init__(self, widths: Sequence[int], *, partial_sum: int = 1) -> None:
        super().__init__()
        if partial_sum < 1 or widths[0] % partial_sum:
            raise ValueError(f"partial_sum must divide the width {widths[0]}, and {partial_sum} does not")
        self.weight = nn.Parameter(torch.full((widths[0] // partial_sum,), 0.25))

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.prelu(x.unflatten(1, (len(self.weight), -1)), self.weight).flatten(1)


class ScaleShift(nn.Module):
    """`weight x + bias`, with one trained number for each."""

    def __init__(self, widths: Sequence[int], *, bias: bool = True) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(1)), nn.Parameter(torch.zeros(1)) if bias else 0

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * x + self.bias


class DataNorm(nn.Module):
    """Normalises by the fixed `statistics`, whose rows are min, 1 / (max - min), mean, 1 / std and 1 / 10^j."""

    def __init__(
        self, widths: Sequence[int], *, strategy: Literal["z-score", "min-max", "decimal-scaling"] = "z-score"
    ) -> None:
        super().__init__()
        if strategy not in (rows := {"min-max": 1, "z-score": 3, "decimal-scaling": 4}):
            raise ValueError(f"the strategy must be one of {', '.join(rows)}, not {strategy!r}")
        self._scale = rows[strategy]
        self.statistics = nn.Parameter(torch.tensor([[0.0], [1], [0], [1], [1]]).repeat(1, widths[0]), False)

    def forward(self, x: Tensor) -> Tensor:
        return (x if self._scale == 4 else x - self.statistics[self._scale - 1]) * self.statistics[self._scale]
