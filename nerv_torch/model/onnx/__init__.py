"""Models as standard ONNX graphs. Importing this needs the `onnx` extra."""

from .export import describe, to_onnx

__all__ = ["describe", "to_onnx"]
