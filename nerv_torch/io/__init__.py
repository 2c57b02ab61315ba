"""File formats, as NumPy arrays."""

from .nerv import Chunk, read_nerv, write_nerv
from .source import FormatError
from .streams import CommandError

__all__ = ["Chunk", "CommandError", "FormatError", "read_nerv", "write_nerv"]
