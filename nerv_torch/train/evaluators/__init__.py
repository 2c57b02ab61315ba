"""Metrics accumulated over batches. `update` never waits for the GPU; `result` does."""

from .base import Evaluator
from .frames import AUC, FrameError, PrecisionRecall, WeightedSum
from .sequences import ChunkF1, EditDistance, SequenceError

EVALUATOR_TYPES: dict[str, type[Evaluator]] = {
    "frame_error": FrameError,
    "sum": WeightedSum,
    "precision_recall": PrecisionRecall,
    "auc": AUC,
    "sequence_error": SequenceError,
    "chunk": ChunkF1,
    "edit_distance": EditDistance,
}
"""The names by which a recipe asks for them."""

__all__ = [
    "AUC",
    "EVALUATOR_TYPES",
    "ChunkF1",
    "EditDistance",
    "Evaluator",
    "FrameError",
    "PrecisionRecall",
    "SequenceError",
    "WeightedSum",
]
