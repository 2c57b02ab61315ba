"""Metrics accumulated over batches. `update` never waits for the GPU; `result` does."""

from .base import Evaluator
from .frames import AUC, FrameError, PrecisionRecall, WeightedSum
from .ranking import NDCG, PnPair, RankAUC
from .sequences import ChunkF1, EditDistance, SequenceError

EVALUATOR_TYPES: dict[str, type[Evaluator]] = {
    "frame_error": FrameError,
    "sum": WeightedSum,
    "precision_recall": PrecisionRecall,
    "auc": AUC,
    "sequence_error": SequenceError,
    "chunk": ChunkF1,
    "edit_distance": EditDistance,
    "rankauc": RankAUC,
    "pnpair": PnPair,
    "ndcg": NDCG,
}
"""The names by which a recipe asks for them."""

__all__ = [
    "AUC",
    "EVALUATOR_TYPES",
    "NDCG",
    "ChunkF1",
    "EditDistance",
    "Evaluator",
    "FrameError",
    "PnPair",
    "PrecisionRecall",
    "RankAUC",
    "SequenceError",
    "WeightedSum",
]
