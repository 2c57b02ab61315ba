"""Recurrent layers. Each is one call of a whole-sequence op, and carries its state to the next chunk."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..ops import recurrent_pass
from ..ops.recurrent_pass import Cell, Saved, Weights
from .context import Context
from .layer import Dims, Errors, Layer
from .params import BiasParam, LinearTransParam, Param
from .weight import Slot

_SLOTS = ("ltp", "ltp_rec", "ltp_proj", "bp", "bp_rec", "peepholes")  # in the order of `Weights`


class RecurrentLayer(Layer):
    """The slots `ltp`, `ltp_rec` and `bp` hold the gates side by side, in torch's order.

    With `reverse` it runs from each sequence's end, and so starts every chunk afresh.
    """

    gates: int

    def __init__(
        self,
        id: str,
        dim_in: Dims,
        dim_out: Dims,
        *,
        reverse: bool = False,
        params: Mapping[str, str] | None = None,
        frozen: bool | Sequence[str] | None = None,
    ) -> None:
        super().__init__(id, dim_in, dim_out, params=params, frozen=frozen)
        self._expect_ports(1, 1)
        self.cell_dim = self.dim_out[0]
        self.reverse = self.whole_chunk = reverse
        self.look_ahead = math.inf if reverse else 0

    def slots(self) -> dict[str, Slot]:
        width = self.gates * self.cell_dim
        return {
            "ltp": Slot(self.dim_in[0], width, LinearTransParam, self._spread, operand=True),
            "ltp_rec": Slot(self.dim_out[0], width, LinearTransParam, self._spread, operand=True),
            "bp": Slot(1, width, BiasParam),
        }

    @property
    def _spread(self) -> float:
        return 1 / math.sqrt(self.cell_dim)

    @property
    def _state_widths(self) -> dict[str, int]:
        return {"h": self.dim_out[0]}

    @property
    def cell(self) -> Cell:
        raise NotImplementedError

    def init(self, params: Mapping[str, Param] | None = None, context: Context | None = None) -> None:
        super().init(params, context)
        self.cell.settings(self.reverse, self.context.tf32)  # refuses a bad option now, not at the first step
        self._saved: dict[int | None, Saved | None] = {}
        self._state_errors: Sequence[Tensor | None] = (None, None)  # from the next step, on a cycle
        self._fit_state()

    def propagate(self, input: Sequence[Tensor], output: Sequence[Tensor]) -> None:
        context, advance = self.context, self.context.advance
        x, y = self._by_steps(input[0]), self._by_steps(output[0])
        kept = self._fit_state()
        if advance is None or self.reverse:
            return self._run(x, y, kept, context.lengths, context.differentiable)
        # The state that goes on through the look-ahead is a copy.
        if not context.t:
            self._ahead = [state.clone() for state in kept]
        self._run(x, y, self._ahead, context.lengths, context.differentiable)
        self._run(x, torch.empty_like(y), kept, advance if context.t is None else (advance > context.t).long(), False)

    def back_propagate(
        self, bp_err: Sequence[Tensor], next_bp_err: Errors, input: Sequence[Tensor], output: Sequence[Tensor]
    ) -> None:
        t = self.context.t
        if (saved := self._saved.pop(t, None)) is None:
            raise RuntimeError(f"{self}: each back_propagate needs a propagate before it")
        grads = {slot: weight.blank_grad() for slot, weight in self.weights.items() if not weight.frozen}
        dx = None if next_bp_err[0] is None else self._by_steps(next_bp_err[0])
        wanted = [False if grad is None else grad for grad in (dx, *_in_torch_layout(grads))]
        later = (None, None) if t is None or t + 1 == self.context.chunk_size else self._state_errors
        wanted += [bool(t) and name in self.state for name in ("h", "c")]
        self._state_errors = recurrent_pass.backward(saved, self._by_steps(bp_err[0]), later[0], later[1], wanted)[-2:]
        for slot, grad in grads.items():
            self.weights[slot].add_grad(grad)

    def _run(self, x: Tensor, y: Tensor, states: Sequence[Tensor], lengths: Tensor | None, save: bool) -> None:
        """Writes `y`, and moves `states` on in place."""
        context = self.context
        h, c = [*states, None][:2]
        weights = _in_torch_layout({slot: weight.operand for slot, weight in self.weights.items()})
        h0, c0 = (None, None) if self.reverse else (h, c)
        options = lengths, context.reset, self.reverse, context.tf32, save
        saved = recurrent_pass.forward(self.cell, x, weights, h0, c0, *options, out=(y, states[0], c))
        if save:
            self._saved[context.t] = saved

    def _by_steps(self, matrix: Tensor) -> Tensor:
        return matrix.unflatten(0, (self.context.steps, self.context.batch_size))

    def _fit_state(self) -> list[Tensor]:
        """The states, made afresh if the number of streams has changed, which it does only outside a network."""
        context = self.context
        if not self.state or len(self.state["h"]) != context.batch_size:
            self.state = {
                name: torch.zeros(context.batch_size, width, dtype=context.master_dtype, device=context.device)
                for name, width in self._state_widths.items()
            }
        return list(self.state.values())


def _in_torch_layout(matrices: Mapping[str, Tensor]) -> Weights:
    views = {
        slot: m.t() if slot.startswith("ltp") else m[0] if slot.startswith("bp") else m for slot, m in matrices.items()
    }
    return Weights._make(map(views.get, _SLOTS))


class RNNLayer(RecurrentLayer):
    """`h = activation(x @ W + h' @ U + b)`, with sigmoid, tanh or relu."""

    gates = 1

    def __init__(
        self,
        id: str,
        dim_in: Dims,
        dim_out: Dims,
        *,
        activation: str = "sigmoid",
        reverse: bool = False,
        params: Mapping[str, str] | None = None,
        frozen: bool | Sequence[str] | None = None,
    ) -> None:
        super().__init__(id, dim_in, dim_out, reverse=reverse, params=params, frozen=frozen)
        self.activation = activation

    @property
    def cell(self) -> Cell:
        return Cell("rnn", ("identity", self.activation, "identity"))


class GRULayer(RecurrentLayer):
    """NERV's reset-before GRU, with gates r, u, k. With `reset_after` it is torch's, and has a second bias `bp_rec`."""

    gates = 3

    def __init__(
        self,
        id: str,
        dim_in: Dims,
        dim_out: Dims,
        *,
        reset_after: bool = False,
        reverse: bool = False,
        params: Mapping[str, str] | None = None,
        frozen: bool | Sequence[str] | None = None,
    ) -> None:
        super().__init__(id, dim_in, dim_out, reverse=reverse, params=params, frozen=frozen)
        self.reset_after = reset_after

    @property
    def cell(self) -> Cell:
        return Cell("gru" if self.reset_after else "gru_before", ("sigmoid", "tanh", "identity"))

    def slots(self) -> dict[str, Slot]:
        slots = super().slots()
        return slots | ({"bp_rec": slots["bp"]} if self.reset_after else {})


class LSTMLayer(RecurrentLayer):
    """Gates i, f, g, o, and by default `peepholes`: a row each for i, f and o. A new forget bias is `forget_bias`."""

    gates = 4

    def __init__(
        self,
        id: str,
        dim_in: Dims,
        dim_out: Dims,
        *,
        peepholes: bool = True,
        cell_clip: float | None = None,
        forget_bias: float = 1.0,
        reverse: bool = False,
        params: Mapping[str, str] | None = None,
        frozen: bool | Sequence[str] | None = None,
    ) -> None:
        super().__init__(id, dim_in, dim_out, reverse=reverse, params=params, frozen=frozen)
        self.peepholes, self.cell_clip, self.forget_bias = peepholes, cell_clip, forget_bias

    @property
    def cell(self) -> Cell:
        return Cell("lstm", clip=self.cell_clip)

    def slots(self) -> dict[str, Slot]:
        bias = torch.tensor([0, self.forget_bias, 0, 0]).repeat_interleave(self.cell_dim)
        slots = super().slots() | {"bp": Slot(1, len(bias), BiasParam, fill=bias)}
        return slots | ({"peepholes": Slot(3, self.cell_dim, spread=self._spread)} if self.peepholes else {})

    @property
    def _state_widths(self) -> dict[str, int]:
        return {"h": self.dim_out[0], "c": self.cell_dim}


class LSTMPLayer(LSTMLayer):
    """An LSTM of `cell_dim` cells, whose output is projected to `dim_out` by `ltp_proj` before it feeds back."""

    def __init__(
        self,
        id: str,
        dim_in: Dims,
        dim_out: Dims,
        *,
        cell_dim: int,
        peepholes: bool = True,
        cell_clip: float | None = None,
        forget_bias: float = 1.0,
        reverse: bool = False,
        params: Mapping[str, str] | None = None,
        frozen: bool | Sequence[str] | None = None,
    ) -> None:
        super().__init__(
            id,
            dim_in,
            dim_out,
            peepholes=peepholes,
            cell_clip=cell_clip,
            forget_bias=forget_bias,
            reverse=reverse,
            params=params,
            frozen=frozen,
        )
        (self.cell_dim,) = self._widths(cell_dim)

    @property
    def cell(self) -> Cell:
        return Cell("lstmp", clip=self.cell_clip)

    def slots(self) -> dict[str, Slot]:
        return super().slots() | {
            "ltp_proj": Slot(self.cell_dim, self.dim_out[0], LinearTransParam, self._spread, operand=True)
        }
