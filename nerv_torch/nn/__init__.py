"""torch.nn modules over nerv_torch's ops."""

from nerv_torch.nn.recurrent import GRU, LSTM, RNN
from nerv_torch.nn.swap import swap_recurrent

__all__ = ["GRU", "LSTM", "RNN", "swap_recurrent"]
