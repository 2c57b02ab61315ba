"""Recipes, which describe a training run and also hold the wiring of a .nerv model."""

from .builder import RecipeError
from .schema import Recipe
from .user_code import import_file

__all__ = ["Recipe", "RecipeError", "import_file"]
