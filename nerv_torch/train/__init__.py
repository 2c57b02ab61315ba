"""Recipes, the trainer, model files and inference."""
