"""Drop-in LSTM, GRU and RNN modules.

Each subclasses torch's module, which supplies the constructor, the parameters and their initialisation. Only `forward`
is ours: it brings any input to a time-major or packed batch and runs all layers and directions in one call, unless
`_handover.py` finds that torch's own `forward` serves the call better.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ..ops import ragged, recurrent
from ..ops._modes import is_ordinary
from ..ops.recurrent_packing import describe_packed, reordered, run_ragged
from ..ops.recurrent_pass import Cell
from . import _classes, _patches
from ._handover import is_exporting_without_kernels, torch_is_better

States = Sequence[Tensor]  # (h,) or (h, c)
Lengths = Tensor | Sequence[int]

_STATES = "h_0", "c_0"
_NOT_EXPORTABLE = (
    "TorchScript and ONNX get torch's own module, which has none of nerv_torch's extra options, takes no lengths, "
    "reset or nested input, and cannot stand in for a subclass of ours. Use torch.export or torch.compile."
)


def _parameter_names(stems: Sequence[str | None], layers: int, bidirectional: bool) -> list[str | None]:
    tags = [f"_l{layer}{side}" for layer in range(layers) for side in ("", "_reverse")[: 1 + bidirectional]]
    return [stem and stem + tag for tag in tags for stem in stems]


_remembered_names = functools.cache(_parameter_names)


class RecurrentBase(torch.nn.RNNBase):
    """What the three modules share. It holds no state of its own, so a module can change class in place."""

    _extras: ClassVar[dict[str, Any]] = {}  # The options that torch lacks, with the values that give its behaviour.

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        _patches.install(RecurrentBase)  # Not in __init__, which unpickling skips.
        return super().__new__(cls)

    __deepcopy__ = _classes.deepcopy

    def _cell(self) -> Cell:
        raise NotImplementedError

    def _weight_names(self) -> Sequence[str | None]:
        """How the names of a layer's parameters start, in the order of `Weights`."""
        return "weight_ih", "weight_hh", None, *(("bias_ih", "bias_hh") if self.bias else (None, None)), None

    def _state_widths(self) -> tuple[int, ...]:
        return (self.hidden_size,)

    def _forward(self, input: Any, states: States, lengths: Lengths | None, reset: Tensor | None) -> tuple[Any, States]:
        x, batch_sizes = input[:2] if (packed := isinstance(input, PackedSequence)) else (input, None)
        nested = x.is_nested
        plain = lengths is None and reset is None and not nested
        if not plain or torch_is_better(self, x, states, batch_sizes):
            if plain and not self.extras():
                return self._forward_by_torch(input, states)
            if is_exporting_without_kernels():
                raise RuntimeError(_NOT_EXPORTABLE)
        if packed or nested:
            if lengths is not None or reset is not None:
                raise ValueError(f"{self._get_name()}: a packed or nested input takes neither lengths nor reset")
            return self._forward_packed(input, states) if packed else self._forward_jagged(input, states)
        if lengths is not None:
            lengths = torch.as_tensor(lengths, device=input.device)
        if input.ndim == 3:
            x = input.transpose(0, 1) if self.batch_first else input
            self._check(x, states, (x.shape[1],))
            y, states = self._stack(x, states, lengths, None, reset)
            return y.transpose(0, 1) if self.batch_first else y, states
        if input.dim() != 2:
            raise ValueError(f"{self._get_name()}: Expected input to be 2D or 3D, got {input.dim()}D instead")
        self._check(input, states, ())
        y, states = self._stack(
            input.unsqueeze(1),
            [state.unsqueeze(1) for state in states],
            None if lengths is None else lengths.reshape(-1),
            None,
            None if reset is None else reset.unsqueeze(-1),
        )
        return y.squeeze(1), [state.squeeze(1) for state in states]

    def _forward_by_torch(self, input: Any, states: States) -> tuple[Any, States]:
        hx = tuple(state.contiguous() for state in states)  # for cuDNN
        if self.mode == "LSTM":
            return super().forward(input, hx or None)
        y, h = super().forward(input, *hx)
        return y, (h,)

    def _weights_have_changed(self) -> bool:
        """Torch's `forward` asks this first, and looks each weight up by name.

        A quick "no" wins back some of the time that it took to decide on handing the call over.
        """
        known, weights = vars(self).get("_flat_weight_refs", ()), self._parameters.values()
        if len(known) == len(weights) and all(known) and all(map(operator.is_, map(operator.call, known), weights)):
            return False
        return super()._weights_have_changed()

    def _forward_packed(self, input: PackedSequence, states: States) -> tuple[PackedSequence, States]:
        data, batch_sizes, order, inverse = input
        lengths, starts = describe_packed(data, batch_sizes)
        if order is not None:  # Torch picks the rows that `order` names, so states may be those of a larger batch.
            states = [
                state[:, : len(order)] if state.dim() == 3 and state.size(1) > len(order) else state for state in states
            ]
        self._check(data, states, lengths.shape)
        y, states = self._stack(data, reordered(states, order), lengths, starts, batch_sizes=batch_sizes)
        return PackedSequence(y, batch_sizes, order, inverse), reordered(states, inverse)

    def _forward_jagged(self, input: Tensor, states: States) -> tuple[Tensor, States]:
        x, offsets = ragged.from_jagged(input)
        self._check(x, states, (offsets.size(0) - 1,))
        y, states = run_ragged(self._stack, x, offsets, states)
        return ragged.to_jagged(y, offsets), states

    def _stack(
        self,
        x: Tensor,
        states: States,
        lengths: Tensor | None,
        starts: Tensor | None,
        reset: Tensor | None = None,
        batch_sizes: Tensor | None = None,
    ) -> tuple[Tensor, States]:
        """All layers and directions on x [T, B, I] or, with `starts`, on packed rows.

        The states are [layers * directions, B, width], or there are none.
        """
        weights = self._weights()
        if weights[0].dtype is not x.dtype and not torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu"):
            self.check_input(x, None)  # Raises torch's error.
        h0, c0 = (*states, None, None)[:2]
        reversals, dropout = (False, True) if self.bidirectional else (False,), self.dropout if self.training else 0.0
        cell, layout = self._cell(), (lengths, reset, starts)
        y, h, c = recurrent.run_layers(cell, x, weights, h0, c0, layout, reversals, None, dropout, True, batch_sizes)
        return y, (h, c) if self.mode == "LSTM" else (h,)

    def _weights(self) -> list[Any]:
        """Those of all layers and directions. `getattr` is slow, and only reparametrised ones need it."""
        find = _parameter_names if torch.compiler.is_compiling() else _remembered_names
        names, parameters = find(self._weight_names(), self.num_layers, self.bidirectional), self._parameters
        return [name and (parameters[name] if name in parameters else getattr(self, name)) for name in names]

    def _check(self, x: Tensor, states: States, batch: tuple[int, ...]) -> None:
        """What the ops cannot word in the caller's terms. They check the rest."""
        if x.shape[-1] != self.input_size:
            raise RuntimeError(
                f"{self._get_name()}: input.size(-1) must be equal to input_size. "
                f"Expected {self.input_size}, got {x.size(-1)}"
            )
        if not states:
            return
        rows, widths, device = (self.num_layers * (1 + self.bidirectional), *batch), self._state_widths(), x.device
        for at, state in enumerate(states):
            if state.shape != (shape := (*rows, widths[at])):
                raise RuntimeError(
                    f"{self._get_name()}: Expected {_STATES[at]} of size {shape}, got {tuple(state.shape)}"
                )
            if state.device != device:
                raise RuntimeError(
                    f"{self._get_name()}: {_STATES[at]} is on {state.device}, but the input is on {device}"
                )

    def extras(self) -> dict[str, Any]:
        """The options in use that torch's module does not have."""
        return {name: getattr(self, name) for name, plain in self._extras.items() if getattr(self, name) != plain}

    def extra_repr(self) -> str:
        return super().extra_repr() + "".join(f", {name}={value!r}" for name, value in self.extras().items())

    def _get_name(self) -> str:
        return f"nerv_torch.{type(self).__name__}"

    def flatten_parameters(self) -> None:
        """Moves the weights into one buffer for cuDNN. Models call this at every step, so it skips a repeat."""
        if torch.compiler.is_compiling():
            return
        weights = vars(self).get("_flat_weights", ())
        if not is_ordinary(weights) or not all(weight is not None and weight.is_cuda for weight in weights):
            return
        if vars(self).get("_flattened_at") != [weight.data_ptr() for weight in weights]:
            super().flatten_parameters()
            self._flattened_at = [weight.data_ptr() for weight in weights]

    def __prepare_scriptable__(self) -> Any:
        if self.extras() or _classes.torch_class(self) is None:
            raise RuntimeError(_NOT_EXPORTABLE)
        return self


class LSTM(RecurrentBase, torch.nn.LSTM):
    """`torch.nn.LSTM`, with its arguments, results and state_dict, and two more options.

    `forward(input, hx=None, lengths=None, reset=None)` takes `[T, B, input_size]`, a PackedSequence or a jagged tensor.
    It gives the outputs `[T, B, directions * width]` in the same form, and `(h_n, c_n)`. Each state is
    `[layers * directions, B, width]`, where the width is `hidden_size` or, for outputs and h, any `proj_size`.
    `lengths [B]` has the valid steps of each stream. `reset` is bool `[T, B]` whatever `batch_first` is, and is True
    at the first frame of a new sequence.

    Args:
        peepholes: adds `weight_peephole_l{k}` [3, hidden_size] to each layer and direction: the cell's weights in the
            input, forget and output gates.
        cell_clip: clamps the cell to [-cell_clip, cell_clip] at every step.
    """

    _extras: ClassVar[dict[str, Any]] = {"peepholes": False, "cell_clip": None}
    _torch_class = torch.nn.LSTM
    peepholes = False
    cell_clip: float | None = None

    def __init__(self, *args: Any, peepholes: bool = False, cell_clip: float | None = None, **kwargs: Any) -> None:
        if cell_clip is not None and not cell_clip > 0:
            raise ValueError(f"LSTM: cell_clip must be positive or None, got {cell_clip}")
        torch.nn.LSTM.__init__(self, *args, **kwargs)
        self.peepholes, self.cell_clip = peepholes, cell_clip
        if peepholes:  # They come last, so one seed gives the other parameters the values that torch's module gets.
            bound = self.hidden_size**-0.5
            for name, w_ih in list(self.named_parameters()):
                if name.startswith("weight_ih"):
                    weight = w_ih.new_empty(3, self.hidden_size).uniform_(-bound, bound)
                    self.register_parameter(name.replace("_ih", "_peephole"), torch.nn.Parameter(weight))

    def forward(
        self, input: Any, hx: States | None = None, lengths: Lengths | None = None, reset: Tensor | None = None
    ) -> tuple[Any, tuple[Tensor, Tensor]]:
        if hx is not None and len(hx) != 2:
            error = IndexError if len(hx) < 2 else RuntimeError  # as in torch
            raise error(f"LSTM: hx must be the pair (h_0, c_0), got {len(hx)} items")
        y, (h, c) = self._forward(input, () if hx is None else (hx[0], hx[1]), lengths, reset)
        return y, (h, c)

    def _state_widths(self) -> tuple[int, ...]:
        return self.proj_size or self.hidden_size, self.hidden_size

    def _cell(self) -> Cell:
        return Cell("lstmp" if self.proj_size else "lstm", clip=self.cell_clip)

    def _weight_names(self) -> Sequence[str | None]:
        w_ih, w_hh, _, b_ih, b_hh, _ = RecurrentBase._weight_names(self)
        w_proj, peepholes = "weight_hr" if self.proj_size else None, "weight_peephole" if self.peepholes else None
        return w_ih, w_hh, w_proj, b_ih, b_hh, peepholes


class _OneState(RecurrentBase):
    def forward(
        self, input: Any, hx: Tensor | None = None, lengths: Lengths | None = None, reset: Tensor | None = None
    ) -> tuple[Any, Tensor]:
        y, (h,) = self._forward(input, () if hx is None else (hx,), lengths, reset)
        return y, h


class GRU(_OneState, torch.nn.GRU):
    """`torch.nn.GRU`, with its arguments, results and state_dict.

    `forward` has the arguments and shapes of `LSTM`'s, `lengths` and `reset` included, with the one state h.

    Args:
        reset_after: False gives the GRU of NERV and Paddle, whose reset gate acts before the recurrent GEMM.
    """

    _extras: ClassVar[dict[str, Any]] = {"reset_after": True}
    _torch_class = torch.nn.GRU
    reset_after = True

    def __init__(self, *args: Any, reset_after: bool = True, **kwargs: Any) -> None:
        torch.nn.GRU.__init__(self, *args, **kwargs)
        self.reset_after = reset_after

    def _cell(self) -> Cell:
        return Cell("gru" if self.reset_after else "gru_before")


class RNN(_OneState, torch.nn.RNN):
    """`torch.nn.RNN`, with its arguments, results and state_dict. `nonlinearity` may also be "sigmoid".

    `forward` has the arguments and shapes of `LSTM`'s, `lengths` and `reset` included, with the one state h.
    """

    _torch_class = torch.nn.RNN

    def __init__(
        self, input_size: int, hidden_size: int, num_layers: int = 1, nonlinearity: str = "tanh", *args: Any, **kw: Any
    ) -> None:
        known_to_torch = "tanh" if nonlinearity == "sigmoid" else nonlinearity
        torch.nn.RNN.__init__(self, input_size, hidden_size, num_layers, known_to_torch, *args, **kw)
        self.nonlinearity = nonlinearity

    def extras(self) -> dict[str, Any]:
        return {"nonlinearity": "sigmoid"} if self.nonlinearity == "sigmoid" else {}

    def _cell(self) -> Cell:
        # Torch goes by `mode`, whatever `nonlinearity` is later set to.
        activation = "sigmoid" if self.nonlinearity == "sigmoid" else "relu" if self.mode == "RNN_RELU" else "tanh"
        return Cell("rnn", ("identity", activation, "identity"))
