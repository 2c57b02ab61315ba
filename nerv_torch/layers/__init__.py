"""Autograd-free layers, their parameters and the update rule."""

from .activation import ActivationLayer, ReluLayer, SigmoidLayer, SoftmaxLayer, TanhLayer
from .affine import AffineLayer, LSTMGateLayer, ProjectionLayer
from .columns import BlockSoftmaxLayer, ConcatLayer, LengthNormLayer, ParametricReluLayer, SelectLayer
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
from .image import BatchNormLayer, ConvLayer, CrossMapNormLayer, MaxoutLayer, PoolLayer
from .layer import Layer
from .loss import LossLayer, MSELayer, SoftmaxCELayer, Totals
from .params import BiasParam, LinearTransParam, MatrixParam, Param, ParamRepo
from .recurrent import GRULayer, LSTMLayer, LSTMPLayer, RNNLayer
from .rule import SGD
from .sequence import ContextProjectionLayer, SequencePoolLayer, SequenceSoftmaxLayer
from .similarity import CosSimLayer
from .weight import Slot, Weight

LAYER_TYPES: dict[str, type[Layer]] = {
    "activation": ActivationLayer,
    "affine": AffineLayer,
    "batch_norm": BatchNormLayer,
    "bias": BiasLayer,
    "block_softmax": BlockSoftmaxLayer,
    "combiner": CombinerLayer,
    "concat": ConcatLayer,
    "context_projection": ContextProjectionLayer,
    "conv": ConvLayer,
    "cos_sim": CosSimLayer,
    "cross_map_norm": CrossMapNormLayer,
    "dropout": DropoutLayer,
    "duplicate": DuplicateLayer,
    "elem_mul": ElemMulLayer,
    "embedding": EmbeddingLayer,
    "graph": GraphLayer,
    "gru": GRULayer,
    "identity": IdentityLayer,
    "length_norm": LengthNormLayer,
    "lstm": LSTMLayer,
    "lstm_gate": LSTMGateLayer,
    "lstmp": LSTMPLayer,
    "maxout": MaxoutLayer,
    "mse": MSELayer,
    "parametric_relu": ParametricReluLayer,
    "pool": PoolLayer,
    "projection": ProjectionLayer,
    "relu": ReluLayer,
    "rnn": RNNLayer,
    "select": SelectLayer,
    "sequence_pool": SequencePoolLayer,
    "sequence_softmax": SequenceSoftmaxLayer,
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
    "BatchNormLayer",
    "BiasLayer",
    "BiasParam",
    "BlockSoftmaxLayer",
    "CombinerLayer",
    "ConcatLayer",
    "Context",
    "ContextProjectionLayer",
    "ConvLayer",
    "CosSimLayer",
    "CrossMapNormLayer",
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
    "LengthNormLayer",
    "LinearTransParam",
    "LossLayer",
    "MSELayer",
    "MatrixParam",
    "MaxoutLayer",
    "Param",
    "ParamRepo",
    "ParametricReluLayer",
    "PoolLayer",
    "ProjectionLayer",
    "RNNLayer",
    "ReluLayer",
    "SelectLayer",
    "SequencePoolLayer",
    "SequenceSoftmaxLayer",
    "SigmoidLayer",
    "Slot",
    "SoftmaxCELayer",
    "SoftmaxLayer",
    "TanhLayer",
    "Totals",
    "Weight",
    "WindowLayer",
]
