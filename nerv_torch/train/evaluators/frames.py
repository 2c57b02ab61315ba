"""Evaluators of single frames."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor

from .base import Evaluator, Frames


class FrameError(Evaluator):
    """The share of frames whose label is not among the `top_k` best classes. A tie goes to the first; NaN is wrong."""

    def __init__(self, top_k: int = 1) -> None:
        super().__init__()
        if top_k < 1:
            raise ValueError(f"{type(self).__name__}: top_k must be at least 1, got {top_k}")
        self.top_k = top_k

    def reduce(self, output: Tensor, labels: Tensor) -> Tensor:
        if output.size(2) == 1:
            output = torch.cat([torch.zeros_like(output), output], 2)
        label = labels.clamp(0, output.size(2) - 1).unsqueeze(2)  # Padding may hold anything.
        own = output.gather(2, label)
        ahead = torch.where(torch.arange(output.size(2), device=output.device) < label, output >= own, output > own)
        return (ahead.sum(2) >= self.top_k) | output.isnan().any(2)

    def score(self, frames: Frames) -> dict[str, float]:
        return {"frame_error" if self.top_k == 1 else f"top{self.top_k}_error": frames.values.mean()}


class WeightedSum(Evaluator):
    """The sum of the output, or of one `column` of it, and its mean a frame.

    With `weighted`, the labels are one weight a frame, and the mean divides by their sum.
    """

    def __init__(self, column: int | None = None, weighted: bool = False) -> None:
        super().__init__()
        self.column, self.weighted = column, weighted

    def read_labels(self, labels: Tensor) -> Tensor:
        if not self.weighted:
            return labels.new_ones(labels.shape[:2], dtype=torch.float64)
        if labels.size(2) != 1:
            raise ValueError(f"WeightedSum needs one weight a frame, got {labels.size(2)}")
        return labels.squeeze(2).to(torch.float64, copy=True)

    def check_labels(self, frames: Frames) -> None:
        """Any weight will do."""

    def reduce(self, output: Tensor, labels: Tensor) -> Tensor:
        return (output if self.column is None else output[..., self.column, None]).sum(2, dtype=torch.float64)

    def score(self, frames: Frames) -> dict[str, float]:
        total, weight = frames.values @ frames.labels, frames.labels.sum()
        return {"sum": total, "mean": total / weight if weight else np.nan}


class PrecisionRecall(Evaluator):
    """Precision, recall and F1 of the class `positive_label`, or their `average` over the classes that occur."""

    def __init__(self, positive_label: int | None = None, average: Literal["macro", "micro"] = "macro") -> None:
        super().__init__()
        if average not in ("macro", "micro"):
            raise ValueError(f"PrecisionRecall: average must be 'macro' or 'micro', got {average!r}")
        self.positive_label, self.average = positive_label, average

    def reduce(self, output: Tensor, labels: Tensor) -> Tensor:
        if self.positive_label is not None:
            _check_class(self, self.positive_label, output)
        return super().reduce(output, labels)

    def score(self, frames: Frames) -> dict[str, float]:
        right, found, true = (
            np.bincount(classes, minlength=max(frames.classes, 2))
            for classes in (frames.labels[frames.labels == frames.values], frames.values, frames.labels)
        )
        counted = np.flatnonzero(found + true) if self.positive_label is None else [self.positive_label]
        right, found, true = (
            counts[counted].sum() if self.average == "micro" else counts[counted] for counts in (right, found, true)
        )
        ratios = {"precision": (right, found), "recall": (right, true), "f1": (2 * right, found + true)}
        return {name: float(np.mean(part / np.maximum(whole, 1))) for name, (part, whole) in ratios.items()}


class AUC(Evaluator):
    """The exact area under the ROC curve of `positive_label` against the rest; NaN unless both occur."""

    def __init__(self, positive_label: int = 1) -> None:
        super().__init__()
        self.positive_label = positive_label

    def reduce(self, output: Tensor, labels: Tensor) -> Tensor:
        _check_class(self, self.positive_label, output)
        logits = output.to(torch.promote_types(output.dtype, torch.float32))
        if logits.size(2) == 1:
            logits = torch.cat([torch.zeros_like(logits), logits], 2)
        # The log odds rank frames as the posterior does, and still tell them apart where it has rounded to 1.
        others = torch.cat([logits[..., : self.positive_label], logits[..., self.positive_label + 1 :]], 2)
        return logits[..., self.positive_label] - others.logsumexp(2)

    def score(self, frames: Frames) -> dict[str, float]:
        positive = frames.labels == self.positive_label
        if positive.all() or not positive.any() or np.isnan(frames.values).any():
            return {"auc": np.nan}
        # The share of the pairs of a positive and a negative frame that are in order. A tie counts as a half.
        positives, negatives = frames.values[positive], np.sort(frames.values[~positive])
        halves = sum(negatives.searchsorted(positives, side).sum() for side in ("left", "right"))
        return {"auc": halves / (2 * len(positives) * len(negatives))}


def _check_class(evaluator: Evaluator, label: int, output: Tensor) -> None:
    count = max(output.size(2), 2)
    if not 0 <= label < count:
        raise ValueError(f"{type(evaluator).__name__}: positive_label {label} is outside [0, {count})")
