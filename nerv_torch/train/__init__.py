"""The trainer, with the classes that a training script needs beside it."""

from ..infer import Predictor, Streamer
from ..model import Model
from ..recipe import Recipe, RecipeError, import_file
from . import convert
from .folder import RunError
from .recogniser import default_recipe
from .trainer import Trainer

__all__ = [
    "Model",
    "Predictor",
    "Recipe",
    "RecipeError",
    "RunError",
    "Streamer",
    "Trainer",
    "convert",
    "default_recipe",
    "import_file",
]
