"""A recurrent layer made from one step of a cell."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ..ops.recurrent_packing import describe_packed
from ..ops.scan.layout import Layout
from ..ops.scan.tracer import Call, State, owners, tracer_of


class Scan(torch.nn.Module):
    """Runs `cell` over sequences, in the time loops of our LSTM wherever it fits them. See docs/scan.md.

    Args:
        cell: a module or function `cell(x_t, state, *static) -> state`, as `torch.nn.LSTMCell`. A state is a tensor
            [B, width], or a tuple of them.
        reverse: runs from each stream's last valid step to its first.
    """

    _path = "fastest"  # Tests and benchmarks can name a time loop.

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        made = super().__new__(cls)
        owners[id(made)] = made  # Not in __init__, which copying skips.
        return made

    def __init__(self, cell: Callable[..., Any], reverse: bool = False) -> None:
        super().__init__()
        self.cell, self.reverse = cell, reverse

    def forward(
        self,
        x: Any,
        state: State | None = None,
        lengths: Tensor | Sequence[int] | None = None,
        reset: Tensor | None = None,
        static: Sequence[Any] = (),
    ) -> tuple[Any, Any]:
        """Args:
            x: [T, B, ...], or a PackedSequence.
            state: the initial state. None is zeros for torch's own cells, and is passed on to any other.
            lengths: [B], the valid steps of each stream. Later outputs are zero.
            reset: bool [T, B], True at the first frame of a new sequence, which starts from a state of zeros.
            static: more arguments for the cell, the same at every step.

        Returns:
            y [T, B, width], which stacks the state's first tensor and is packed if x is; and each stream's last state.
        """
        packed = x if isinstance(x, PackedSequence) else None
        x, layout = self._packed(x, lengths, reset) if packed else self._padded(x, lengths, reset)
        state = self._zero_state(x, layout.batch) if state is None else state
        call = Call(self.cell, state, (static,) if isinstance(static, Tensor) else tuple(static))
        for tensor in call.states:
            if tensor.shape[:1] != (layout.batch,):
                raise RuntimeError(f"Scan: a state must have {layout.batch} rows, got shape {tuple(tensor.shape)}")
        if torch.compiler.is_dynamo_compiling():
            from ..ops.scan import dynamo  # It imports Dynamo, which takes seconds.

            y, final = dynamo.run(self, call, x, layout)
        else:
            y, final = tracer_of(self).run(call, x, layout, self._path)
        return PackedSequence(y, *packed[1:]) if packed else y.unflatten(0, layout[:2]), call.as_state(final)

    def explain(self) -> str:
        """Which path the last call took, and why."""
        trace = tracer_of(self).last
        if trace is None:
            return "Scan has not been called yet."
        if trace.cell is None:
            return f"Stepped: the cell is called from Python at each step, because {trace.refusal.rstrip('.')}."
        return f"Compiled: {trace.cell.describe()}."

    def extra_repr(self) -> str:
        function = [] if isinstance(self.cell, torch.nn.Module) else [getattr(self.cell, "__name__", "a function")]
        return ", ".join(function + ["reverse=True"] * self.reverse)

    def _padded(self, x: Tensor, lengths: Any, reset: Tensor | None) -> tuple[Tensor, Layout]:
        if x.dim() < 2:
            raise ValueError(f"Scan: x must be [steps, batch, ...], got shape {tuple(x.shape)}")
        steps, batch = x.shape[:2]
        if reset is not None and (reset.shape != (steps, batch) or reset.dtype != torch.bool):
            raise RuntimeError(f"Scan: reset must be bool [{steps}, {batch}], got {reset.dtype} {list(reset.shape)}")
        if lengths is not None:
            lengths = torch.as_tensor(lengths, device=x.device)
            if lengths.shape != (batch,) or lengths.is_floating_point():
                raise RuntimeError(f"Scan: lengths must be {batch} integers, got {lengths.dtype} {list(lengths.shape)}")
            lengths = lengths.long().contiguous()
        reset = None if reset is None else reset.contiguous()
        return x.flatten(0, 1), Layout(steps, batch, steps * batch, self.reverse, lengths, reset)

    def _packed(self, x: PackedSequence, lengths: Any, reset: Tensor | None) -> tuple[Tensor, Layout]:
        if lengths is not None or reset is not None:
            raise ValueError("Scan: a packed input takes neither lengths nor reset")
        lengths, starts = describe_packed(x.data, x.batch_sizes)
        sizes = len(starts) - 1, len(lengths), len(x.data)
        return x.data, Layout(*sizes, self.reverse, lengths, None, starts, x.sorted_indices)

    def _zero_state(self, x: Tensor, batch: int) -> State | None:
        if not isinstance(self.cell, torch.nn.RNNCellBase):
            return None
        zeros = x.new_zeros(batch, self.cell.hidden_size)
        return (zeros, zeros) if isinstance(self.cell, torch.nn.LSTMCell) else zeros
