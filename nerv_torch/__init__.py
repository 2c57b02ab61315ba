"""NERV's speech toolkit and PaddlePaddle's sequence operators as a PyTorch extension."""

from . import ops

__all__ = ["ops"]
