"""Recipes, the trainer, model files and inference."""

from .folder import RunError
from .inference import Predictor, Streamer
from .model import Model
from .recipe import Recipe, RecipeError
from .trainer import Trainer

__all__ = ["Model", "Predictor", "Recipe", "RecipeError", "RunError", "Streamer", "Trainer"]
