"""Running a trained model, on whole utterances or as frames arrive."""

from .predictor import Predictor
from .streaming import Streamer

__all__ = ["Predictor", "Streamer"]
