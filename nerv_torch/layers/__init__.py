"""Layers, their parameters and their axes."""

from collections.abc import Callable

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
from .gserver import GSERVER_TYPES
from .image import BatchNormLayer, ConvLayer, CrossMapNormLayer, MaxoutLayer, PoolLayer
from .initial import InitialStateLayer
from .large_output import HSigmoidLayer, NCELayer
from .layer import Layer
from .ledger import Totals
from .loss import LossLayer, MSELayer, SoftmaxCELayer
from .module import ModuleLayer
from .norm import LayerNormLayer
from .params import BiasParam, LinearTransParam, MatrixParam, Param, ParamRepo
from .probes import ClipGradientLayer, PrintLayer
from .recurrent import GRULayer, LSTMLayer, LSTMPLayer, RNNLayer
from .regroup import SeqConcatLayer, SeqReshapeLayer, SubSeqLayer
from .row_conv import RowConvLayer
from .row_sparse import SelectiveFCLayer, SparseAffineLayer
from .sequence import GlobalPoolLayer, RepeatLayer, SequencePoolLayer, SequenceSoftmaxLayer
from .similarity import CosSimLayer
from .tdnn import ContextProjectionLayer, StackLayer, TDNNLayer
from .transposed import TransposedAffineLayer
from .trellis import CRFLayer, CTCLayer
from .weight import Slot, Weight

LAYER_TYPES: dict[str, Callable[..., Layer]] = {
    "activation": ActivationLayer,
    "affine": AffineLayer,
    "batch_norm": BatchNormLayer,
    "bias": BiasLayer,
    "block_softmax": BlockSoftmaxLayer,
    "clip_gradient": ClipGradientLayer,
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
    "hsigmoid": HSigmoidLayer,
    "identity": IdentityLayer,
    "initial_state": InitialStateLayer,
    "layer_norm": LayerNormLayer,
    "length_norm": LengthNormLayer,
    "lstm": LSTMLayer,
    "lstm_gate": LSTMGateLayer,
    "lstmp": LSTMPLayer,
    "maxout": MaxoutLayer,
    "mse": MSELayer,
    "nce": NCELayer,
    "parametric_relu": ParametricReluLayer,
    "pool": PoolLayer,
    "print": PrintLayer,
    "projection": ProjectionLayer,
    "relu": ReluLayer,
    "repeat": RepeatLayer,
    "residual": ResidualLayer,
    "rnn": RNNLayer,
    "row_conv": RowConvLayer,
    "select": SelectLayer,
    "selective_fc": SelectiveFCLayer,
    "seqconcat": SeqConcatLayer,
    "seqreshape": SeqReshapeLayer,
    "sequence_pool": SequencePoolLayer,
    "sequence_softmax": SequenceSoftmaxLayer,
    "sigmoid": SigmoidLayer,
    "silu": SiluLayer,
    "softmax": SoftmaxLayer,
    "softmax_ce": SoftmaxCELayer,
    "sparse_affine": SparseAffineLayer,
    "spec_augment": SpecAugmentLayer,
    "stack": StackLayer,
    "subseq": SubSeqLayer,
    "tanh": TanhLayer,
    "tdnn": TDNNLayer,
    "trans_fc": TransposedAffineLayer,
    "window": WindowLayer,
    **GSERVER_TYPES,
}
"""The layer classes, and the functions that make layers, by the names that recipes use."""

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
    "ClipGradientLayer",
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
    "HSigmoidLayer",
    "IdentityLayer",
    "InitialStateLayer",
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
    "NCELayer",
    "Param",
    "ParamRepo",
    "ParametricReluLayer",
    "PoolLayer",
    "PrintLayer",
    "ProjectionLayer",
    "RNNLayer",
    "ReluLayer",
    "RepeatLayer",
    "ResidualLayer",
    "RowConvLayer",
    "SelectLayer",
    "SelectiveFCLayer",
    "SeqConcatLayer",
    "SeqReshapeLayer",
    "SequencePoolLayer",
    "SequenceSoftmaxLayer",
    "SigmoidLayer",
    "SiluLayer",
    "Slot",
    "SoftmaxCELayer",
    "SoftmaxLayer",
    "SparseAffineLayer",
    "SpecAugmentLayer",
    "StackLayer",
    "SubSeqLayer",
    "TDNNLayer",
    "TanhLayer",
    "Totals",
    "TransposedAffineLayer",
    "Weight",
    "WindowLayer",
    "chain",
]
