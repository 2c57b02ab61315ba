"""A recurrent module of ours beside torch's, with the same weights and input."""

from __future__ import annotations

import copy
import warnings
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

from .. import extension, nn
from .measure import Work, relative_error


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype  # of the weights and the input
    tolerance: float  # of `relative_error`
    autocast: bool = False  # to bf16


PRECISIONS = {
    "fp32": Precision(torch.float32, 1e-5),
    "tf32": Precision(torch.float32, 3e-3),  # float32 on a GPU, under cuDNN's default flag
    "bf16": Precision(torch.bfloat16, 2e-2),
    "fp16": Precision(torch.float16, 3e-3),
    "autocast": Precision(torch.float32, 2e-2, autocast=True),
}


def gpu_has(precision: str) -> bool:
    """Turing has no bf16. Nor has it tf32, but float32 tensors work there."""
    return precision not in ("bf16", "autocast") or extension.gpu().has_mma


@dataclass(frozen=True)
class Shape:
    """A module and its input, which is as wide as the state."""

    cell: str  # LSTM, GRU or RNN
    hidden: int
    steps: int
    batch: int
    projection: int = 0
    layers: int = 1
    bidirectional: bool = False
    lengths: tuple[int, ...] = ()  # of each sequence, for a PackedSequence
    carries_state: bool = False  # whether the call is given an initial state, as in streaming

    def __str__(self) -> str:
        name = f"LSTMP {self.hidden} to {self.projection}" if self.projection else f"{self.cell} {self.hidden}"
        stack = f"{self.layers} x " * (self.layers > 1) + "bi" * self.bidirectional
        packed = f", packed, mean T {sum(self.lengths) / self.batch:.0f}" if self.lengths else ""
        return f"{stack}{name}, T {self.steps}, B {self.batch}{packed}"

    @property
    def width(self) -> int:
        return self.projection or self.hidden

    def module(self, namespace: Any, **extras: Any) -> torch.nn.Module:
        """From `torch.nn` or `nerv_torch.nn`."""
        extras |= {"proj_size": self.projection} if self.projection else {}
        make = getattr(namespace, self.cell)
        return make(self.width, self.hidden, self.layers, bidirectional=self.bidirectional, **extras)


class Case:
    """`peer` is torch's module and `ours` a swapped copy of it. `precision` is a key of PRECISIONS."""

    def __init__(self, shape: Shape, precision: str, device: str) -> None:
        # torch's own module warns that it cannot flatten bf16 weights for cuDNN, nor give projections to oneDNN.
        warnings.filterwarnings("ignore", "LSTM with projections is not supported")
        warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")
        self.shape, self.precision = shape, PRECISIONS[precision]
        with torch.device(device):
            self.peer = shape.module(torch.nn).to(self.precision.dtype)
        self.ours = nn.swap_recurrent(copy.deepcopy(self.peer)).to(device)  # `to` puts the weights back in one block

        def random(*size: int) -> Tensor:
            return torch.randn(size, dtype=self.precision.dtype, device=device)

        self.x = random(shape.steps, shape.batch, shape.width)
        self.packing: list[Any] = []  # the other fields of a PackedSequence
        if shape.lengths:
            self.x, *self.packing = pack_padded_sequence(self.x, torch.tensor(shape.lengths), enforce_sorted=False)
        self.x.requires_grad_()
        widths = (shape.width, shape.hidden)[: 1 + (shape.cell == "LSTM")] if shape.carries_state else ()
        self.states = [random(shape.layers * (1 + shape.bidirectional), shape.batch, width) for width in widths]

    def inference(self, module: torch.nn.Module) -> Work:
        """A forward pass with no autograd."""
        return torch.no_grad()(self._forward(module, self.x, self.states))

    def training(self, module: torch.nn.Module, **options: Any) -> Work:
        """A forward pass, and the gradients of the input and the weights."""
        forward, leaves = self._forward(module, self.x, self.states, **options), [self.x, *module.parameters()]
        dy = torch.randn_like(forward())
        return lambda: torch.autograd.grad(forward(), leaves, dy)

    def errors(self, training: bool = True) -> dict[str, float]:
        """Of our output and, in training, of our gradients, against torch's module in float64."""
        reference, exact_x = copy.deepcopy(self.peer).double(), self.x.detach().double().requires_grad_()
        with torch.set_grad_enabled(training):
            y = self._forward(self.ours, self.x, self.states)()
            exact_y = self._forward(reference, exact_x, [state.double() for state in self.states])()
        errors = {"output": relative_error(y, exact_y)}
        if training:
            dy = torch.randn_like(y)
            dx, *dw = torch.autograd.grad(y, [self.x, *self.ours.parameters()], dy)
            exact_dx, *exact_dw = torch.autograd.grad(exact_y, [exact_x, *reference.parameters()], dy.double())
            errors["input's gradient"] = relative_error(dx, exact_dx)
            errors["weights' gradient"] = relative_error(_joined(dw), _joined(exact_dw))
        return errors

    def verify(self, training: bool = True) -> float:
        """The largest of `errors`. One that is beyond the precision's tolerance is an AssertionError."""
        errors, allowed = self.errors(training), self.precision.tolerance
        for name, error in errors.items():
            if not error <= allowed:
                raise AssertionError(f"the {name} is {error:.2g} from the float64 result, where {allowed:g} is allowed")
        return max(errors.values())

    def handed_to_cudnn(self, training: bool = True) -> bool:
        """Whether our module calls cuDNN for this case, so that its time is not that of our kernels."""
        module = self.ours
        with mock.patch.object(module, "_forward_by_torch", wraps=module._forward_by_torch) as by_torch:
            (self.training if training else self.inference)(module)()
        return by_torch.called

    def _forward(self, module: torch.nn.Module, x: Tensor, states: list[Tensor], **options: Any) -> Any:
        """A call that gives the output tensor. It does little else, because the host's time is measured too."""
        hx = tuple(states) if len(states) == 2 else states[0] if states else None

        def forward() -> Tensor:
            if self.packing:
                return module(PackedSequence(x, *self.packing), hx, **options)[0].data
            return module(x, hx, **options)[0]

        if self.precision.autocast and x.dtype != torch.float64:
            return torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False)(forward)
        return forward


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])
