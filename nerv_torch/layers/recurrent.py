"""Recurrent layers. Each is one call of a whole-sequence op, and carries its state to the next chunk."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, Unpack

import torch
from torch import Tensor

from ..ops import recurrent_pass
from ..ops.recurrent_pass import Cell, Saved
from .context import Context
from .elementwise import drop
from .layer import Dims, Errors, Layer
from .params import BiasParam, LinearTransParam, Param
from .weight import Slot

SLOTS = ("ltp", "ltp_rec", "ltp_proj", "bp", "bp_rec", "peepholes")  # in the order of `recurrent_pass.Weights`


class RecurrentOptions(TypedDict, total=False):
    """The keywords that every recurrent layer takes."""

    reverse: bool
    bidirectional: bool
    num_layers: int
    dropout: float
    params: Mapping[str, str] | None
    frozen: bool | Sequence[str] | None


class LSTMOptions(RecurrentOptions, total=False):
    peepholes: bool
    cell_clip: float | None
    forget_bias: float


class RecurrentLayer(Layer):
    """The slots `ltp`, `ltp_rec` and `bp` hold the gates side by side, in torch's order.

    Args:
        dim_out: the width of one direction of one layer.
        reverse: runs from each sequence's end, and so starts every chunk afresh.
        bidirectional: runs both ways, and outputs the two side by side. The second way's slots end in `_reverse`.
        num_layers: stacks that many. From the second on, the slots have `_l1`, `_l2`... before that ending.
        dropout: the rate of dropout between those layers.
    """

    native = True
    gates: int

    def __init__(
        self,
        id: str,
        dim_in: Dims,
        dim_out: Dims,
        *,
        reverse: bool = False,
        bidirectional: bool = False,
        num_layers: int = 1,
        dropout: float = 0.0,
        params: Mapping[str, str] | None = None,
        frozen: bool | Sequence[str] | None = None,
    ) -> None:
        super().__init__(id, dim_in, dim_out, params=params, frozen=frozen)
        self._expect_ports(1, 1)
        if reverse and bidirectional:
            raise ValueError(f"{self} can be reverse or bidirectional, but not both")
        if not (isinstance(num_layers, int) and 1 <= num_layers <= 1000 and 0 <= dropout < 1):
            raise ValueError(f"{self} needs 1 to 1,000 layers and 0 <= dropout < 1, not {num_layers} and {dropout}")
        if dropout and num_layers == 1:
            raise ValueError(f"{self}: dropout acts between its layers, so it needs num_layers above 1")
        self.cell_dim = self._width = self.dim_out[0]
        self.reverse, self.bidirectional, self.num_layers, self.dropout = reverse, bidirectional, num_layers, dropout
        self._directions = ["", "_reverse"] if bidirectional else [""]  # like the levels, endings of the slots' names
        self._levels = [f"_l{level}" if level else "" for level in range(num_layers)]
        self.dim_out = [self._width * len(self._directions)]
        self.whole_chunk = reverse or bidirectional
        self.look_ahead = math.inf if self.whole_chunk else 0
        self.draws = "dropout" if dropout else None

    def slots(self) -> dict[str, Slot]:
        return {
            name + level + direction: slot
            for level in self._levels
            for direction in self._directions
            for name, slot in self._cell_slots(self.dim_out[0] if level else self.dim_in[0]).items()
        }

    def _cell_slots(self, dim_in: int) -> dict[str, Slot]:
        """Those of one direction of one layer."""
        width = self.gates * self.cell_dim
        return {
            "ltp": Slot(dim_in, width, LinearTransParam, self._spread, operand=True),
            "ltp_rec": Slot(self._width, width, LinearTransParam, self._spread, operand=True),
            "bp": Slot(1, width, BiasParam),
        }

    @property
    def _spread(self) -> float:
        return 1 / math.sqrt(self.cell_dim)

    @property
    def _state_widths(self) -> dict[str, int]:
        return {"h": self._width}

    @property
    def cell(self) -> Cell:
        raise NotImplementedError

    def init(self, params: Mapping[str, Param] | None = None, context: Context | None = None) -> None:
        super().init(params, context)
        self.cell.settings(self.reverse, self.context.tf32)  # refuses a bad option now, not at the first step
        # These are by level.
        self._saved: dict[tuple[str, int | None], Saved | None] = {}
        self._state_errors: dict[str, Sequence[Tensor | None]] = {}  # from the next step, on a cycle
        self._ahead: dict[str, list[Tensor]] = {}  # a copy of the state, which goes on through the look-ahead
        for level in self._levels:
            self._states(level)

    def propagate(self, input: Sequence[Tensor], output: Sequence[Tensor]) -> None:
        x = input[0]
        for level in self._levels:
            last = level == self._levels[-1]
            y = output[0] if last else self.scratch(f"output{level}", self.dim_out[0])
            self._forward_level(level, self._by_steps(x), self._by_steps(y))
            if self.dropout and not last:
                drop(self, self.dropout, y, y, level)
            x = y

    def back_propagate(
        self, bp_err: Sequence[Tensor], next_bp_err: Errors, input: Sequence[Tensor], output: Sequence[Tensor]
    ) -> None:
        err: Any = bp_err[0]
        for level in reversed(self._levels):
            if self.dropout and level != self._levels[-1]:
                drop(self, self.dropout, err, err, level)
            dx = self.scratch(f"error{level}", self.dim_out[0]) if level else next_bp_err[0]
            self._backward_level(level, self._by_steps(err), None if dx is None else self._by_steps(dx))
            err = dx

    def _forward_level(self, level: str, x: Tensor, y: Tensor) -> None:
        context, advance, t = self.context, self.context.axis.advance, self.context.run.t
        states = kept = self._states(level)
        lengths = context.lengths
        if self.whole_chunk:
            for state in states:
                (state[1] if self.bidirectional else state).zero_()
        elif advance is not None and t is None and not context.feeds_look_ahead:
            lengths = advance
        elif advance is not None:
            if not t:
                self._ahead[level] = [state.clone() for state in kept]
            states, steps = self._ahead[level], advance if t is None else (advance > t).long()
            self._run(level, x, torch.empty_like(y), kept, steps, False)
        self._run(level, x, y, states, lengths, context.run.differentiable)

    def _backward_level(self, level: str, err: Tensor, dx: Tensor | None) -> None:
        t = self.context.run.t
        if (saved := self._saved.pop((level, t), None)) is None:
            raise RuntimeError(f"{self}: each back_propagate needs a propagate before it")
        slots = self._slots_of(level)
        grads = {slot: self.weights[slot].blank_grad() for slot in slots if slot and not self.weights[slot].frozen}
        wanted = [False if grad is None else grad for grad in (dx, *_in_torch_layout(slots, grads))]
        wanted += [bool(t) and name in self._state_widths for name in ("h", "c")]
        later = (None, None) if t is None or t + 1 == self.context.axis.steps else self._state_errors[level]
        self._state_errors[level] = recurrent_pass.backward(saved, err, later[0], later[1], wanted)[-2:]
        for slot, grad in grads.items():
            self.weights[slot].add_grad(grad)

    def _run(self, level: str, x: Tensor, y: Tensor, states: Sequence[Tensor], lengths: Tensor, save: bool) -> None:
        """Writes `y`, and moves `states` on in place."""
        context, slots = self.context, self._slots_of(level)
        h, c = [*states, None][:2]
        weights = _in_torch_layout(slots, {slot: self.weights[slot].operand for slot in slots if slot})
        reset = context.reset
        if x.is_cpu and not save and (steps := max(int(lengths.max()), 1)) < len(x):  # padding costs as much as data
            y[steps:] = 0
            x, y, reset = x[:steps], y[:steps], reset[:steps]
        options = lengths, reset, self.reverse, context.tf32, save
        saved = recurrent_pass.forward(self.cell, x, weights, h, c, *options, out=(y, states[0], c))
        if save:
            self._saved[level, context.run.t] = saved

    def _slots_of(self, level: str) -> list[str]:
        """In the order of the op's weights, with an empty name for each that the cell lacks."""
        names = (slot + level + direction for direction in self._directions for slot in SLOTS)
        return [name if name in self.weights else "" for name in names]

    def _by_steps(self, matrix: Tensor) -> Tensor:
        return matrix.unflatten(0, (self.context.steps, self.context.batch_size))

    def _states(self, level: str) -> list[Tensor]:
        """[B, width], or [2, B, width] for both directions."""
        count, dtype = len(self._directions), self.context.master_dtype
        states = [self.carried(name + level, count, width, dtype) for name, width in self._state_widths.items()]
        return [state.unflatten(0, (2, -1)) for state in states] if self.bidirectional else states


def _in_torch_layout(slots: Sequence[str], matrices: Mapping[str, Tensor]) -> list[Tensor | None]:
    views = {
        slot: m.t() if slot.startswith("ltp") else m[0] if slot.startswith("bp") else m for slot, m in matrices.items()
    }
    return [views.get(slot) for slot in slots]


class RNNLayer(RecurrentLayer):
    """`h = activation(x @ W + h' @ U + b)`, from `[rows, dim_in]` to `[rows, dim_out]`.

    `activation` is "sigmoid", "tanh" or "relu". `options` are those of `RecurrentLayer`.
    """

    gates = 1

    def __init__(
        self, id: str, dim_in: Dims, dim_out: Dims, *, activation: str = "sigmoid", **options: Unpack[RecurrentOptions]
    ) -> None:
        super().__init__(id, dim_in, dim_out, **options)
        self.activation = activation

    @property
    def cell(self) -> Cell:
        return Cell("rnn", ("identity", self.activation, "identity"))


class GRULayer(RecurrentLayer):
    """NERV's GRU, from `[rows, dim_in]` to `[rows, dim_out]`. Its gates are reset, update and candidate.

    The reset gate applies before the recurrent GEMM. With `reset_after` it applies after, as in torch, and there is a
    second bias, `bp_rec`. `options` are those of `RecurrentLayer`.
    """

    gates = 3

    def __init__(
        self, id: str, dim_in: Dims, dim_out: Dims, *, reset_after: bool = False, **options: Unpack[RecurrentOptions]
    ) -> None:
        super().__init__(id, dim_in, dim_out, **options)
        self.reset_after = reset_after

    @property
    def cell(self) -> Cell:
        return Cell("gru" if self.reset_after else "gru_before", ("sigmoid", "tanh", "identity"))

    def _cell_slots(self, dim_in: int) -> dict[str, Slot]:
        slots = super()._cell_slots(dim_in)
        return slots | ({"bp_rec": slots["bp"]} if self.reset_after else {})


class LSTMLayer(RecurrentLayer):
    """An LSTM with gates i, f, g, o, from `[rows, dim_in]` to `[rows, dim_out]`.

    Args:
        peepholes: the gates i, f and o also read the cell, each through a row of weights.
        cell_clip: clamps the cell to `[-cell_clip, cell_clip]`.
        forget_bias: the value of a new forget gate's bias.
        options: those of `RecurrentLayer`.
    """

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
        **options: Unpack[RecurrentOptions],
    ) -> None:
        super().__init__(id, dim_in, dim_out, **options)
        self.peepholes, self.cell_clip, self.forget_bias = peepholes, cell_clip, forget_bias

    @property
    def cell(self) -> Cell:
        return Cell("lstm", clip=self.cell_clip)

    def _cell_slots(self, dim_in: int) -> dict[str, Slot]:
        bias = torch.tensor([0, self.forget_bias, 0, 0]).repeat_interleave(self.cell_dim)
        slots = super()._cell_slots(dim_in) | {"bp": Slot(1, len(bias), BiasParam, fill=bias)}
        return slots | ({"peepholes": Slot(3, self.cell_dim, spread=self._spread)} if self.peepholes else {})

    @property
    def _state_widths(self) -> dict[str, int]:
        return {"h": self._width, "c": self.cell_dim}


class LSTMPLayer(LSTMLayer):
    """An LSTM of `cell_dim` cells with a projection, from `[rows, dim_in]` to `[rows, dim_out]`.

    The output is projected by `ltp_proj` before it feeds back. `options` are those of `LSTMLayer`.
    """

    def __init__(self, id: str, dim_in: Dims, dim_out: Dims, *, cell_dim: int, **options: Unpack[LSTMOptions]) -> None:
        super().__init__(id, dim_in, dim_out, **options)
        (self.cell_dim,) = self._widths(cell_dim)

    @property
    def cell(self) -> Cell:
        return Cell("lstmp", clip=self.cell_clip)

    def _cell_slots(self, dim_in: int) -> dict[str, Slot]:
        projection = Slot(self.cell_dim, self._width, LinearTransParam, self._spread, operand=True)
        return super()._cell_slots(dim_in) | {"ltp_proj": projection}
