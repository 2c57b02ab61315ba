"""File formats, as NumPy arrays."""

from .arpa import read_arpa
from .features import read_features
from .htk import read_htk, write_htk
from .kaldi import KaldiWriter, read_kaldi, read_kaldi_object, write_kaldi, write_kaldi_object
from .mlf import frame_labels, read_mlf, read_state_list
from .nerv import Chunk, read_nerv, write_nerv
from .nnet1 import Component, read_nnet1, write_nnet1
from .posterior import Posterior
from .source import FormatError
from .streams import CommandError
from .summary import describe

__all__ = [
    "Chunk",
    "CommandError",
    "Component",
    "FormatError",
    "KaldiWriter",
    "Posterior",
    "describe",
    "frame_labels",
    "read_arpa",
    "read_features",
    "read_htk",
    "read_kaldi",
    "read_kaldi_object",
    "read_mlf",
    "read_nerv",
    "read_nnet1",
    "read_state_list",
    "write_htk",
    "write_kaldi",
    "write_kaldi_object",
    "write_nerv",
    "write_nnet1",
]
