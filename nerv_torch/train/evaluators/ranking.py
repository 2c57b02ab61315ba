"""Evaluators of rankings. Each sequence is a query, and each frame a document with a score and a relevance."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from .base import Evaluator, Frames


class _Ranking(Evaluator):
    """The score is the output's one column, or else the log-probability of its last class."""

    needs_sequences = True

    def read_labels(self, labels: Tensor) -> Tensor:
        return labels[..., -1].to(torch.float64, copy=True)

    def check_labels(self, frames: Frames) -> None:
        if not np.isfinite(frames.labels).all():
            raise ValueError(f"{type(self).__name__}: a relevance is not finite")

    def reduce(self, output: Tensor, labels: Tensor) -> Tensor:
        scores = output.to(torch.float64, copy=True)
        return scores[..., 0] if output.size(2) == 1 else scores[..., -1] - scores[..., :-1].logsumexp(2)

    @staticmethod
    def _queries(frames: Frames) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        edges = np.flatnonzero(frames.first)[1:]
        return zip(np.split(frames.values, edges), np.split(frames.labels, edges), strict=True)


def _pairs(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Of the pairs with different labels: how many the scores put in order, how many they reverse, and how many tie."""
    counts = np.full(3, np.nan if np.isnan(scores).any() else 0.0)
    for label in np.unique(labels)[1:]:
        better, worse = scores[labels == label], np.sort(scores[labels < label])
        below, up_to = (worse.searchsorted(better, side).sum() for side in ("left", "right"))
        counts += below, len(better) * len(worse) - up_to, up_to - below
    return counts


def _mean(values: list[float]) -> float:
    return float(np.mean(values)) if values else np.nan


class RankAUC(_Ranking):
    """The mean of each query's AUC, with a tie as half a pair. A query whose labels are all equal is left out."""

    def score(self, frames: Frames) -> dict[str, float]:
        pairs = [_pairs(*query) for query in self._queries(frames)]
        return {"rankauc": _mean([(each[0] + each[2] / 2) / each.sum() for each in pairs if each.any()])}


class PnPair(_Ranking):
    """The pairs that the scores put in order, over those that they reverse, within each query."""

    def score(self, frames: Frames) -> dict[str, float]:
        right, wrong, _ = np.sum([_pairs(*query) for query in self._queries(frames)], 0)
        return {"pnpair": right / wrong if wrong else np.inf if right else np.nan}


class NDCG(_Ranking):
    """The mean NDCG at `k`, with the gains `2^relevance - 1`. A query with nothing relevant is left out."""

    def __init__(self, k: int = 5) -> None:
        super().__init__()
        if k < 1:
            raise ValueError(f"NDCG: k must be at least 1, got {k}")
        self.k = k

    def score(self, frames: Frames) -> dict[str, float]:
        def dcg(scores: np.ndarray, labels: np.ndarray) -> float:
            top = labels[np.argsort(-scores, kind="stable")[: self.k]]
            return np.nan if np.isnan(scores).any() else (2**top - 1) @ (1 / np.log2(np.arange(len(top)) + 2))

        both = [(dcg(scores, labels), dcg(labels, labels)) for scores, labels in self._queries(frames)]
        return {f"ndcg{self.k}": _mean([found / ideal for found, ideal in both if ideal > 0])}
