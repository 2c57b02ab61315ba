"""torch.nn modules over nerv_torch's ops."""

from .channels import Activation, BatchNorm, CrossMapNorm, Maxout
from .recurrent import GRU, LSTM, RNN
from .sequence import ContextProjection, SequencePool, SequenceSoftmax
from .swap import swap_recurrent

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "Activation",
    "BatchNorm",
    "ContextProjection",
    "CrossMapNorm",
    "Maxout",
    "SequencePool",
    "SequenceSoftmax",
    "swap_recurrent",
]
