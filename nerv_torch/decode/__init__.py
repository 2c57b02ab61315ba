"""Searches that turn a model's scores into words or tokens, and the error rates of what they find."""

from .ctc_search import CtcSearch, Hypothesis
from .generation import beam_search
from .greedy import greedy_search
from .language_model import LanguageModel
from .scoring import ErrorRates, Errors, error_rates
from .words import Word

__all__ = [
    "CtcSearch",
    "ErrorRates",
    "Errors",
    "Hypothesis",
    "LanguageModel",
    "Word",
    "beam_search",
    "error_rates",
    "greedy_search",
]
