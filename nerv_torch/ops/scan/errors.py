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
    if not saved_tensors_hooks(False):
        yield
        return
    pack = torch.enable_grad()(torch.Tensor.detach)  # observe.py would take an op under no_grad for the cell's.
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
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
