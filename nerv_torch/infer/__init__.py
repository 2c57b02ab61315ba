"""Running a trained model, on whole utterances or as they arrive: for its scores, or for a recogniser's words."""

from .live import LiveTranscriber
from .predictor import Predictor
from .recognizer import Recognizer
from .streaming import Streamer
from .transcript import Transcript

__all__ = ["LiveTranscriber", "Predictor", "Recognizer", "Streamer", "Transcript"]
