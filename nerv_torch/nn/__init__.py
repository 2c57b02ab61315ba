"""torch.nn modules over nerv_torch's ops."""

from .channels import Activation, BatchNorm, CrossMapNorm, Maxout
from .recurrent import GRU, LSTM, RNN
from .scan import Scan
from .sequence import ContextProjection, SequencePool, SequenceSoftmax
from .swap import swap_recurrent
from .trellis import CRF, CTCLoss

__all__ = [
    "CRF",
    "GRU",
    "LSTM",
    "RNN",
    "Activation",
    "BatchNorm",
    "CTCLoss",
    "ContextProjection",
    "CrossMapNorm",
    "Maxout",
    "Scan",
    "SequencePool",
    "SequenceSoftmax",
    "swap_recurrent",
]
