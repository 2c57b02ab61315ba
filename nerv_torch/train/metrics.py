"""Which evaluators score the validation data."""

from __future__ import annotations

from ..layers import CTCLayer, LossLayer
from ..layers.gserver import LambdaLayer
from ..model.model import Model
from ..recipe.builder import Builder, RecipeError
from ..recipe.schema import Recipe
from .evaluators import EVALUATOR_TYPES, NDCG, ChunkF1, Evaluator
from .evaluators.sequences import ErrorRate, marks_chunks
from .rules import as_table

_RESERVED = "auc", "chunk", "edit_distance", "frame_error", "precision_recall", "sequence_error", "sum"
EVALUATORS = Builder(Evaluator, EVALUATOR_TYPES, _RESERVED)


def make_evaluators(recipe: Recipe, model: Model | None = None, loss: LossLayer | None = None) -> list[Evaluator]:
    """The recipe's, after CTC's error rate, LambdaRank's NDCG or a tagger's chunk F1. `loss` is the model's first."""
    evaluators: list[Evaluator] = []
    if isinstance(loss, CTCLayer):
        evaluators.append(ErrorRate(loss.blank, model.tokens.decode if model and model.tokens else None))
    elif isinstance(loss, LambdaLayer):
        evaluators.append(NDCG(loss.k))
    elif model and model.tags and marks_chunks(model.tags) and recipe.train.chunk_size != 1:
        evaluators.append(ChunkF1(names=model.tags))
    for index, entry in enumerate(recipe.train.evaluators):
        key, table = f"train.evaluators[{index}]", as_table(entry)
        if table.get("type") == "edit_distance" and isinstance(loss, CTCLayer):
            table = {"blank": loss.blank, "aligned": False} | table
        if table.get("type") == "chunk" and not table.keys() & {"num_chunk_types", "names"}:
            if model is None:
                continue  # the data may yet name the tags
            table["names"] = model.tags
        evaluators.append(EVALUATORS(table, key))
        if evaluators[-1].needs_sequences and recipe.train.chunk_size == 1:
            raise RecipeError(f"{key}: this evaluator scores sequences, so train.chunk_size must be above 1")
    return evaluators
