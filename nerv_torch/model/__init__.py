"""What a trained model is, and its file formats."""

from .convert import load_model, save_model
from .model import Model

__all__ = ["Model", "load_model", "save_model"]
