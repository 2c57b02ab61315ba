"""NERV's speech toolkit and PaddlePaddle's sequence operators as a PyTorch extension."""

from . import nn, ops

__all__ = ["nn", "ops"]
