"""From a caller's arrays to a network's inputs."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..io.source import Array


def checked_frames(frames: Any) -> Array:
    """`frames` as an array of finite numbers: [frames, width], or [frames] for ids."""
    values = frames.numpy(force=True) if isinstance(frames, Tensor) else np.asarray(frames)
    if values.dtype.kind not in "fiu" or values.ndim not in (1, 2):
        raise ValueError(f"expected a matrix of frames x width, or ids; not {values.dtype} {values.shape}")
    if not (finite := np.isfinite(values)).all():
        raise ValueError(f"frame {np.argwhere(~finite)[0, 0]} has a value that is not finite")
    return values


def as_row(values: Any, port: Tensor) -> Tensor:
    """An utterance's one vector or id, as the row for an input on the sequence axis."""
    values = values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)
    if values.shape[:-1] not in ((), (1,)):
        raise ValueError(f"expected one vector or id for the utterance, not the shape {values.shape}")
    return as_input(checked_frames(values.reshape(1, -1)), port)


def as_input(values: Array, port: Tensor) -> Tensor:
    """As rows for one of a network's inputs."""
    width = port.shape[-1] if port.is_floating_point() else 1
    if len(values) and values.size != len(values) * width:
        raise ValueError(f"the network takes a width of {width}, but the input gives {values.size // len(values)}")
    if not port.is_floating_point() and values.size and values.dtype.kind == "f":
        raise ValueError("the network takes ids, but the input holds real numbers")
    dtype = torch.promote_types(port.dtype, torch.float32) if port.is_floating_point() else port.dtype
    return torch.tensor(values.reshape(len(values), width), dtype=dtype)
