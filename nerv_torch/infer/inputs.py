"""From a caller's arrays to a network's inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..io.posterior import Posterior
from ..io.source import Array


def checked_frames(frames: Any) -> Array:
    """`frames` as an array of finite numbers: [frames, width], or [frames] for ids."""
    values = frames.numpy(force=True) if isinstance(frames, Tensor) else np.asarray(frames)
    if values.dtype.kind not in "fiu" or values.ndim not in (1, 2):
        raise ValueError(f"expected a matrix of frames x width, or ids; not {values.dtype} {values.shape}")
    if not (finite := np.isfinite(values)).all():
        raise ValueError(f"frame {np.argwhere(~finite)[0, 0]} has a value that is not finite")
    return values


def checked_samples(samples: Any) -> Array:
    """Mono audio as float32 from -1 to 1. It may come as floats, or as int16."""
    values = samples.numpy(force=True) if isinstance(samples, Tensor) else np.asarray(samples)
    if values.ndim == 2 and 1 in values.shape:
        values = values.ravel()
    if values.ndim != 1 or not (values.dtype.kind == "f" or values.dtype == np.int16):
        raise ValueError(f"expected one channel of samples, as floats or int16; not {values.dtype} {values.shape}")
    if not (finite := np.isfinite(values)).all():
        raise ValueError(f"sample {finite.argmin()} is not finite")
    return values.astype(np.float32, copy=False) if values.dtype.kind == "f" else values / np.float32(32768)


def sparse_inputs(features: Posterior, others: Sequence[Any], ports: Sequence[Tensor]) -> tuple[Array, Sequence[Any]]:
    """The ids for the first of the `ports`, and `others` after the values, if those are the one input that is left."""
    if ports[0].is_floating_point():
        raise ValueError("the network takes a matrix of frames x width, not a posterior")
    ids, values = features.padded(ports[0].shape[1])
    if len(ports) == 2 + len(others):
        return ids, [values, *others]
    if (features.weights != 1).any():
        raise ValueError("the network takes sets of ids, but the input has values other than 1")
    return ids, others


def as_row(values: Any, port: Tensor) -> Tensor:
    """An utterance's one vector or id, as the row for an input on the sequence axis."""
    values = values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)
    if values.shape[:-1] not in ((), (1,)):
        raise ValueError(f"expected one vector or id for the utterance, not the shape {values.shape}")
    return as_input(checked_frames(values.reshape(1, -1)), port)


def as_input(values: Array, port: Tensor) -> Tensor:
    """As rows for one of a network's inputs."""
    width = port.shape[-1]
    if len(values) and values.size != len(values) * width:
        raise ValueError(f"the network takes a width of {width}, but the input gives {values.size // len(values)}")
    if not port.is_floating_point() and values.size and values.dtype.kind == "f":
        raise ValueError("the network takes ids, but the input holds real numbers")
    dtype = torch.promote_types(port.dtype, torch.float32) if port.is_floating_point() else port.dtype
    return torch.tensor(values.reshape(len(values), width), dtype=dtype)
