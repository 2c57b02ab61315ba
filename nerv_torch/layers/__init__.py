"""Layers, their parameters and their axes."""

from ..optim import SGD
from .activation import ActivationLayer, GeluLayer, ReluLayer, SigmoidLayer, SiluLayer, SoftmaxLayer, TanhLayer
from .affine import AffineLayer, LSTMGateLayer, ProjectionLayer
from .axis import Axis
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
from .features import CmvnLayer, FbankLayer, SpecAugmentLayer
from .graph import GraphLayer, LayerRepo, ResidualLayer, chain
from .image import BatchNormLayer, ConvLayer, CrossMapNormLayer, MaxoutLayer, PoolLayer
from .layer import Layer
from .ledger import Totals
from .loss import LossLayer, MSELayer, SoftmaxCELayer
from .module import ModuleLayer
from .norm import LayerNormLayer
from .params import BiasParam, LinearTransParam, MatrixParam, Param, ParamRepo
from .recurrent import GRULayer, LSTMLayer, LSTMPLayer, RNNLayer
from .sequence import GlobalPoolLayer, RepeatLayer, SequencePoolLayer, SequenceSoftmaxLayer
from .similarity import CosSimLayer
from .tdnn import ContextProjectionLayer, StackLayer, TDNNLayer
from .trellis import CRFLayer, CTCLayer
from .weight import Slot, Weight

LAYER_TYPES: dict[str, type[Layer]] = {
    "activation": ActivationLayer,
    "affine": AffineLayer,
    "batch_norm": BatchNormLayer,
    "bias": BiasLayer,
    "block_softmax": BlockSoftmaxLayer,
    "cmvn": CmvnLayer,
    "combiner": CombinerLayer,
    "concat": ConcatLayer,
    "context_projection": ContextProjectionLayer,
    "conv": ConvLayer,
    "cos_sim": CosSimLayer,
    "crf": CRFLayer,
    "cross_map_norm": CrossMapNormLayer,
    "ctc": CTCLayer,
    "dropout": DropoutLayer,
    "duplicate": DuplicateLayer,
    "elem_mul": ElemMulLayer,
    "embedding": EmbeddingLayer,
    "fbank": FbankLayer,
    "gelu": GeluLayer,
    "global_pool": GlobalPoolLayer,
    "graph": GraphLayer,
    "gru": GRULayer,
    "identity": IdentityLayer,
    "layer_norm": LayerNormLayer,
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
    "repeat": RepeatLayer,
    "residual": ResidualLayer,
    "rnn": RNNLayer,
    "select": SelectLayer,
    "sequence_pool": SequencePoolLayer,
    "sequence_softmax": SequenceSoftmaxLayer,
    "sigmoid": SigmoidLayer,
    "silu": SiluLayer,
    "softmax": SoftmaxLayer,
    "softmax_ce": SoftmaxCELayer,
    "spec_augment": SpecAugmentLayer,
    "stack": StackLayer,
    "tanh": TanhLayer,
    "tdnn": TDNNLayer,
    "window": WindowLayer,
}
"""The layer classes by the names that recipes use."""

__all__ = [
    "LAYER_TYPES",
    "PRECISIONS",
    "SGD",
    "ActivationLayer",
    "AffineLayer",
    "Axis",
    "BatchNormLayer",
    "BiasLayer",
    "BiasParam",
    "BlockSoftmaxLayer",
    "CRFLayer",
    "CTCLayer",
    "CmvnLayer",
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
    "FbankLayer",
    "GRULayer",
    "GeluLayer",
    "GlobalPoolLayer",
    "GraphLayer",
    "IdentityLayer",
    "LSTMGateLayer",
    "LSTMLayer",
    "LSTMPLayer",
    "Layer",
    "LayerNormLayer",
    "LayerRepo",
    "LengthNormLayer",
    "LinearTransParam",
    "LossLayer",
    "MSELayer",
    "MatrixParam",
    "MaxoutLayer",
    "ModuleLayer",
    "Param",
    "ParamRepo",
    "ParametricReluLayer",
    "PoolLayer",
    "ProjectionLayer",
    "RNNLayer",
    "ReluLayer",
    "RepeatLayer",
    "ResidualLayer",
    "SelectLayer",
    "SequencePoolLayer",
    "SequenceSoftmaxLayer",
    "SigmoidLayer",
    "SiluLayer",
    "Slot",
    "SoftmaxCELayer",
    "SoftmaxLayer",
    "SpecAugmentLayer",
    "StackLayer",
    "TDNNLayer",
    "TanhLayer",
    "Totals",
    "Weight",
    "WindowLayer",
    "chain",
]
