"""Formulas that give one loss for each row."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import huber_loss, logsigmoid

from .rows import alike, column

_TINY = 1e-30  # keeps the logarithm of a saturated sigmoid finite, and leaves that of a negative number NaN


def square_error(x: Tensor, target: Tensor) -> Tensor:
    """The sum of the squared differences."""
    return (x - alike(x, target)).square().sum(1)


def sum_cost(x: Tensor) -> Tensor:
    """The row's sum."""
    return x.sum(1)


def huber_regression(x: Tensor, target: Tensor, *, delta: float = 1.0) -> Tensor:
    """The sum over the differences `d` of `d^2 / 2` up to `delta`, and of `delta (|d| - delta / 2)` beyond it."""
    return huber_loss(x, alike(x, target), reduction="none", delta=delta).sum(1)


def huber_classification(score: Tensor, label: Tensor) -> Tensor:
    """With the margin `m = (2 label - 1) score`: `-4 m` below -1, `(1 - m)^2` below 1, and else 0."""
    margin = (2 * label - 1) * column(score)[:, 0]
    return torch.where(margin < -1, -4 * margin, (1 - margin).relu().square())


def cross_entropy(probabilities: Tensor, label: Tensor) -> Tensor:
    """Minus the logarithm of the label's probability."""
    return -(probabilities.gather(1, label[:, None])[:, 0] + _TINY).log()


def selfnorm(logits: Tensor, label: Tensor, *, alpha: float = 0.1) -> Tensor:
    """The cross-entropy of the softmax, plus `alpha (log Z)^2` for its normaliser `Z`."""
    log_z = logits.logsumexp(1)
    return log_z - logits.gather(1, label[:, None])[:, 0] + alpha * log_z.square()


def soft_binary(x: Tensor, target: Tensor, *, logits: bool = False) -> Tensor:
    """The binary cross-entropy of probabilities, or of `logits`, summed over the columns."""
    yes, no = (logsigmoid(x), logsigmoid(-x)) if logits else ((x + _TINY).log(), (1 - x + _TINY).log())
    return -(alike(x, target) * yes + (1 - target) * no).sum(1)


def multi_binary_label(x: Tensor, ids: Tensor, *, logits: bool = False) -> Tensor:
    """`soft_binary` against 1 in the columns that a row's set of ids names, and 0 in the others."""
    target = x.new_zeros(len(x), 1 + x.shape[1]).scatter_(1, 1 + ids.view(len(x), -1), 1)
    return soft_binary(x, target[:, 1:], logits=logits)


def rank(left: Tensor, right: Tensor, label: Tensor) -> Tensor:
    """RankNet's: the binary cross-entropy of `left - right`, against how likely the left is to be better."""
    return soft_binary(column(left) - column(right), label, logits=True)


def lambda_rank(scores: Tensor, relevance: Tensor, *, mask: Tensor, k: int = 5) -> Tensor:
    """LambdaRank over `[queries, documents, 1]`, as a loss whose gradient is Paddle's.

    A document costs `softplus(s' - s)` for each less relevant one, times what swapping the two in the ideal ranking
    takes from the DCG, over the ideal DCG at `k`.
    """
    if k < 1:
        raise ValueError(f"k must be at least 1, not {k}")
    gains = 2 ** column(relevance)[..., 0] - 1
    ranks = gains.masked_fill(~mask, -torch.inf).argsort(dim=1, descending=True, stable=True).argsort(dim=1)
    discounts = 1 / (ranks + 2).to(gains.dtype).log()
    ideal = (gains * discounts * (mask & (ranks < k))).sum(1, keepdim=True)
    swaps = (gains[:, :, None] - gains[:, None]).relu() * (discounts[:, :, None] - discounts[:, None]) * mask[:, None]
    return -(swaps * logsigmoid(column(scores) - scores.mT)).sum(2) / torch.where(ideal > 0, ideal, torch.inf)
