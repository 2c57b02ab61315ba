"""What surrounds each call of a layer's `propagate` or `back_propagate`, from a network or from a user."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..matrix import Matrix
from .context import PRECISIONS, Context

if TYPE_CHECKING:
    from .layer import Layer


def as_tensor(value: Any) -> Any:
    """The tensor behind a matrix; anything else as it is."""
    return value.tensor if isinstance(value, Matrix) else value


def entry_point(method: Callable[..., None], matrices: bool) -> Callable[..., None]:
    """Lets `propagate` or `back_propagate` take tensors or matrices, whichever of them it was written for."""
    names = ("bp_err", "next_bp_err", "input", "output")[2 if method.__name__ == "propagate" else 0 :]

    @functools.wraps(method)
    def call(self: Layer, *lists: Sequence[Any], **named: Sequence[Any]) -> None:
        given = [*lists, *(named[name] for name in names[len(lists) :] if name in named)]
        tensors = [[as_tensor(item) for item in items] for items in given]
        if hasattr(self, "context") and self.context.run.running:
            return _fill(method, self, tensors, matrices)
        _enter_alone(self, *tensors[-2:])
        written = [tensor for tensor in tensors[1] if tensor is not None]
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in written):
            raise RuntimeError(f"{self} cannot write into a tensor that requires grad")
        with torch.no_grad():
            if method.__name__ == "propagate":
                self.context.begin_pass(self.context.axis, self.draws == "dropout")
            # Some kernels write only contiguous rows.
            packed = [t if t is None or t.stride(-1) == 1 else t.contiguous() for t in tensors[1]]
            _fill(method, self, [tensors[0], list(packed), *tensors[2:]], matrices)
            for tensor, result in zip(tensors[1], packed, strict=True):
                if result is not tensor:
                    tensor.copy_(result)
        torch.autograd.graph.increment_version(written)

    return call


def _fill(method: Callable[..., Any], layer: Layer, arguments: list[list[Any]], matrices: bool) -> None:
    """Calls either method. A result that it returns, or puts in the list, would be lost: only the buffers count."""
    if matrices:
        arguments = [[None if tensor is None else Matrix.wrap(tensor) for tensor in items] for items in arguments]
    if layer.native:
        return method(layer, *arguments)
    buffers, run = list(arguments[1]), layer.context.run
    padded, run.padded = run.padded, False
    try:
        result = method(layer, *arguments)
    finally:
        run.padded = padded
    results = [*arguments[1], *(result if isinstance(result, list | tuple) else [result])]
    if any(item is not None and not any(item is buffer for buffer in buffers) for item in results):
        name = "output" if method.__name__ == "propagate" else "next_bp_err"
        raise TypeError(
            f"{layer}: {method.__name__} must write into `{name}`, as in {name}[0].copy_(result), "
            f"not return its result or assign it to {name}[0]"
        )


def _enter_alone(layer: Layer, input: Sequence[Tensor], output: Sequence[Tensor]) -> None:
    """Checks a call that does not come from a network, and gives the layer an axis of that many rows."""
    shapes = [[list(matrix.shape) for matrix in side] for side in (input, output)]
    rows = len(input[0]) if input else 0
    if not hasattr(layer, "context") and output:
        precision = next((name for name, dtype in PRECISIONS.items() if dtype == output[0].dtype), "fp32")
        layer.init(None, Context(output[0].device, precision))
    if layer.context.networked:
        raise RuntimeError(f"{layer} belongs to a Network; call its init() to use it alone")
    if rows != layer.context.rows_alone:
        layer.context = layer.context.for_rows(rows)
    axis = layer.context.axis
    sides = (rows, layer.dim_in), (layer.output_axis(axis).rows, layer.dim_out)
    if shapes != [[[count, width] for width in widths] for count, widths in sides]:
        raise ValueError(
            f"{layer} maps widths {layer.dim_in} to {layer.dim_out}, so it cannot map {shapes[0]} to {shapes[1]}"
        )
    if layer.finds_sequences:
        axis.track()
