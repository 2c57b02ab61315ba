"""Autograd-free layers, their parameters and the update rule."""

from .activation import ActivationLayer, ReluLayer, SigmoidLayer, SoftmaxLayer, TanhLayer
from .affine import AffineLayer, LSTMGateLayer, ProjectionLayer
from .context import PRECISIONS, Context
from .elementwise import (
    BiasLayer,
    CombinerLayer,
    DropoutLayer,
    DuplicateLayer,
    ElemMulLayer,
    IdentityLayer,
    WindowLayer,
)
from .embedding import EmbeddingLayer
from .graph import GraphLayer, LayerRepo
from .layer import Layer
from .loss import LossLayer, MSELayer, SoftmaxCELayer, Totals
from .params import BiasParam, LinearTransParam, MatrixParam, Param, ParamRepo
from .recurrent import GRULayer, LSTMLayer, LSTMPLayer, RNNLayer
from .rule import SGD
from .weight import Slot, Weight

LAYER_TYPES: dict[str, type[Layer]] = {
    "activation": ActivationLayer,
    "affine": AffineLayer,
    "bias": BiasLayer,
    "combiner": CombinerLayer,
    "dropout": DropoutLayer,
    "duplicate": DuplicateLayer,
    "elem_mul": ElemMulLayer,
    "embedding": EmbeddingLayer,
    "graph": GraphLayer,
    "gru": GRULayer,
    "identity": IdentityLayer,
    "lstm": LSTMLayer,
    "lstm_gate": LSTMGateLayer,
    "lstmp": LSTMPLayer,
    "mse": MSELayer,
    "projection": ProjectionLayer,
    "relu": ReluLayer,
    "rnn": RNNLayer,
    "sigmoid": SigmoidLayer,
    "softmax": SoftmaxLayer,
    "softmax_ce": SoftmaxCELayer,
    "tanh": TanhLayer,
    "window": WindowLayer,
}
"""The layer classes by the names that recipes use."""

__all__ = [
    "LAYER_TYPES",
    "PRECISIONS",
    "SGD",
    "ActivationLayer",
    "AffineLayer",
    "BiasLayer",
    "BiasParam",
    "CombinerLayer",
    "Context",
    "DropoutLayer",
    "DuplicateLayer",
    "ElemMulLayer",
    "EmbeddingLayer",
    "GRULayer",
    "GraphLayer",
    "IdentityLayer",
    "LSTMGateLayer",
    "LSTMLayer",
    "LSTMPLayer",
    "Layer",
    "LayerRepo",
    "LinearTransParam",
    "LossLayer",
    "MSELayer",
    "MatrixParam",
    "Param",
    "ParamRepo",
    "ProjectionLayer",
    "RNNLayer",
    "ReluLayer",
    "SigmoidLayer",
    "Slot",
    "SoftmaxCELayer",
    "SoftmaxLayer",
    "TanhLayer",
    "Totals",
    "Weight",
    "WindowLayer",
]
