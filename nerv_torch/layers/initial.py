"""A recurrent state that starts from something other than zeros."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .layer import Errors, Layer, Tensors
from .params import BiasParam
from .weight import Slot


class InitialStateLayer(Layer):
    """Adds an initial state to `[rows, dim]` at each sequence's first step, where a delayed value is zero.

    Args:
        given: the initial state is a second input, usually with a row for each sequence, and not the parameter `bias`.
        reverse: adds it at each sequence's last step, for a cycle that runs backwards.
    """

    native = True
    finds_sequences = True

    def __init__(
        self,
        id: str,
        dim: int,
        *,
        given: bool = False,
        reverse: bool = False,
        params: Mapping[str, str] | None = None,
        frozen: bool | Sequence[str] | None = None,
    ) -> None:
        super().__init__(id, [dim] * (1 + given), [dim], params=params, frozen=frozen)
        self.given, self.reverse, self.look_ahead = given, reverse, int(reverse)

    def slots(self) -> dict[str, Slot]:
        return {} if self.given else {"bias": Slot(1, self.dim_in[0], BiasParam)}

    def propagate(self, input: Tensors, output: Tensors) -> None:
        initial = input[1] if self.given else self.weights["bias"].trans
        torch.add(input[0], self._at_starts(initial), out=output[0])

    def back_propagate(self, bp_err: Tensors, next_bp_err: Errors, input: Tensors, output: Tensors) -> None:
        if next_bp_err[0] is not None:
            next_bp_err[0].copy_(bp_err[0])
        if not self.given:
            self.weights["bias"].add_colsum(self._at_starts(bp_err[0]))
        elif next_bp_err[1] is not None:
            next_bp_err[1].copy_(self._at_starts(bp_err[0]))

    def _at_starts(self, values: Tensor) -> Tensor:
        """The current rows of `values`, with zeros for all but those that start a sequence."""
        axis, t = self.context.axis, self.context.run.t
        steps = slice(None) if t is None else slice(t, t + 1)
        start = axis.end[steps] - 1 if self.reverse else axis.begin[steps]
        return torch.where((start == axis.times[steps]).view(-1, 1), values, 0)
