"""Why a cell runs step by step, and what keeps tracing it from failing a call."""

import contextlib
import threading
from collections.abc import Iterator

import torch

from .._torch_private import saved_tensors_hooks

_one_trace_at_a_time = threading.RLock()  # torch's tracer keeps its state in globals.


class Unsupported(Exception):
    """The compiled loops cannot run the cell. The message is for `Scan.explain`, and names the cause."""


@contextlib.contextmanager
def outside_checkpoint() -> Iterator[None]:
    """Hides the tensors that autograd saves from `torch.utils.checkpoint`, whose second run must save the same ones."""
    keep = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
    with keep if saved_tensors_hooks(False) else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """Turns a failure into `Unsupported`, because the same step works without the tracer."""
    with _one_trace_at_a_time, outside_checkpoint():
        try:
            yield
        except Unsupported:
            raise
        except Exception as error:
            raise Unsupported(f"tracing it failed with {error!r:.200}") from error
