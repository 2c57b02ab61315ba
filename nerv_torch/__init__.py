"""NERV's speech toolkit and PaddlePaddle's sequence operators as a PyTorch extension."""

from . import layers, network, nn, ops
from .layers import SGD, BiasParam, LayerRepo, LinearTransParam, MatrixParam, Param, ParamRepo
from .network import Network

__all__ = [
    "SGD",
    "BiasParam",
    "LayerRepo",
    "LinearTransParam",
    "MatrixParam",
    "Network",
    "Param",
    "ParamRepo",
    "layers",
    "network",
    "nn",
    "ops",
]
