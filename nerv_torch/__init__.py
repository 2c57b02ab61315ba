"""NERV's speech toolkit and PaddlePaddle's sequence operators as a PyTorch extension."""

from . import decode, io, layers, network, nn, ops, optim
from .layers import BiasParam, LayerRepo, LinearTransParam, MatrixParam, Param, ParamRepo
from .matrix import CuMatrixDouble, CuMatrixFloat, Matrix, MMatrixDouble, MMatrixFloat, MMatrixInt
from .network import Network
from .optim import SGD, Optimizer

__version__ = "0.1.0"
__all__ = [
    "SGD",
    "BiasParam",
    "CuMatrixDouble",
    "CuMatrixFloat",
    "LayerRepo",
    "LinearTransParam",
    "MMatrixDouble",
    "MMatrixFloat",
    "MMatrixInt",
    "Matrix",
    "MatrixParam",
    "Network",
    "Optimizer",
    "Param",
    "ParamRepo",
    "decode",
    "io",
    "layers",
    "network",
    "nn",
    "ops",
    "optim",
]
