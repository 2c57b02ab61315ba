"""From files to batches: readers, feature transforms and buffers."""

from .audio_buffer import AudioBuffer
from .audio_reader import AudioReader
from .audio_survey import survey_audio
from .bucket_buffer import BucketBuffer
from .buffer import Batch, Buffer
from .dataset import DatasetReader
from .frm_buffer import FrmBuffer
from .pipeline import Pipeline
from .reader import DataError, MixedReader, Reader, UtteranceError
from .seq_buffer import SeqBuffer
from .survey import CorpusError, Survey, survey
from .table import Table
from .table_reader import TableReader
from .tagged import ConllReader
from .text import TextReader, build_vocabulary
from .transforms import Activation, Affine, Cmvn, Deltas, Normalize, Rearrange, Splice, Transform

__all__ = [
    "Activation",
    "Affine",
    "AudioBuffer",
    "AudioReader",
    "Batch",
    "BucketBuffer",
    "Buffer",
    "Cmvn",
    "ConllReader",
    "CorpusError",
    "DataError",
    "DatasetReader",
    "Deltas",
    "FrmBuffer",
    "MixedReader",
    "Normalize",
    "Pipeline",
    "Reader",
    "Rearrange",
    "SeqBuffer",
    "Splice",
    "Survey",
    "Table",
    "TableReader",
    "TextReader",
    "Transform",
    "UtteranceError",
    "build_vocabulary",
    "survey",
    "survey_audio",
]
