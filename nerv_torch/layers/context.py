"""A layer's surroundings: the device and the precision, and the objects that it shares with the rest of its network."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..ops import bare
from .axis import Axis
from .ledger import Ledger
from .padding import padded_zeros, widened
from .random import Random

if TYPE_CHECKING:
    from ..optim.updaters import MomentumUpdater
    from .weight import Weight

PRECISIONS = {"fp32": torch.float32, "tf32": torch.float32, "bf16": torch.bfloat16, "fp64": torch.float64}


@dataclass
class Run:
    """What the network is doing now."""

    training: bool = True
    differentiable: bool = True  # whether a backward pass may follow this forward pass
    has_lengths: bool = False  # whether the mini-batch came with lengths, so that its time axis may have padding
    t: int | None = None  # the step being run on a cycle, or None for the whole chunk
    running: bool = False  # whether the network is calling its layers
    padded: bool = False  # whether the matrices at hand are all its own padded buffers, as a user's may not be
    updater: MomentumUpdater | None = None  # for the layers that have an `update` of their own


class Context:
    """A layer finds this as `self.context`. One made by hand serves layers that are used alone.

    Each layer of a network has its own, with its `name` and the `axis` of its inputs. They share the rest: `weights` by
    id, `random`, `run` and the `ledger` of losses.

    A layer on a cycle is called for one step at a time, and then `steps`, `mask`, `lengths` and `reset` describe that
    step alone. Row `t * batch_size + b` is step `t` of stream `b`.

    Args:
        device: where the layer's weights and buffers are.
        precision: "fp32", "tf32", "bf16" or "fp64".
        batch_size: the number of streams, for a layer used alone. By default each row is a stream.
        seed: draws new parameters and, unless `dropout_seed` is given, the dropout masks.
    """

    def __init__(
        self,
        device: torch.device | str = "cpu",
        precision: str = "fp32",
        *,
        batch_size: int | None = None,
        seed: int = 0,
        dropout_seed: int | None = None,
    ) -> None:
        if precision not in PRECISIONS:
            raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")
        if torch.device(device).type == "cuda" and not torch.cuda.is_available():
            raise RuntimeError(f"the device is {str(device)!r}, but this PyTorch sees no GPU; use device='cpu'")
        self.device = torch.empty(0, device=device).device
        self.precision = precision
        self.dtype = PRECISIONS[precision]
        self.master_dtype = torch.promote_types(self.dtype, torch.float32)
        self.tf32 = precision == "tf32"

        self.weights: dict[str, Weight] = {}
        self.random = Random(seed, seed if dropout_seed is None else dropout_seed, self.device)
        self.run = Run()
        self.ledger: Ledger | None = None  # a network's

        self.name: str | None = None  # the layer's path in its network
        self.param_ids: Mapping[str, str] = {}  # by slot, where the network has chosen them
        self.axis = Axis(1, batch_size or 1, self.device)
        self.input_axes: Sequence[Axis] = ()  # by port, in a network. Only a loss's tokens are not on `axis`
        self.feeds_look_ahead = True  # False if no later layer reads the outputs past the axis's `advance`
        self._streams = batch_size
        self.rows_alone: int | None = None  # of the call outside a network that `axis` was made for

    def for_layer(self, name: str, axis: Axis, input_axes: Sequence[Axis], param_ids: Mapping[str, str]) -> Context:
        """The context of the network's layer `name`, which runs on `axis`.

        `input_axes` has the axis of each input, and `param_ids` the ids that the network gives its parameters.
        """
        context = copy.copy(self)
        context.name, context.axis, context.input_axes, context.param_ids = name, axis, input_axes, param_ids
        return context

    def for_rows(self, rows: int) -> Context:
        """The context of a call outside a network, with that many `rows` in its mini-batch."""
        context, streams = copy.copy(self), self._streams or max(rows, 1)
        if rows % streams:
            raise ValueError(f"{rows} rows are not whole steps of {streams} streams")
        context.axis, context.rows_alone = Axis(rows // streams, streams, self.device), rows
        if self.axis.tracked and self.axis.streams == streams:
            context.axis.track()
            context.axis.age.copy_(self.axis.age)
        return context

    @property
    def networked(self) -> bool:
        """Whether the layer is in a network."""
        return self.ledger is not None

    @property
    def padded(self) -> bool:
        """Whether the matrices are a network's, whose rows are padded to an aligned width."""
        return self.run.padded

    @property
    def training(self) -> bool:
        """Whether the layer is in training mode."""
        return self.run.training

    @training.setter
    def training(self, mode: bool) -> None:
        self.run.training = mode

    def begin_pass(self, time: Axis, drops: bool) -> None:
        """What comes before a forward pass: derives the axes from `time`, and draws new masks if a layer `drops`."""
        time.begin_pass(self.random.step if drops and self.training else None)

    # The rows of the current call

    @property
    def batch_size(self) -> int:
        """The number of streams."""
        return self.axis.streams

    @property
    def steps(self) -> int:
        """The number of time steps in this call."""
        return self.axis.steps if self.run.t is None else 1

    @property
    def mask(self) -> Tensor:
        """bool [rows]: False for padding."""
        return self.rows_of(self.axis.mask)

    @property
    def lengths(self) -> Tensor:
        """int64 [B]: each stream's valid steps."""
        return self.axis.lengths if self.run.t is None else self.mask.long()

    @property
    def reset(self) -> Tensor:
        """bool [steps, B]: True at the first frame of a sequence."""
        t = self.run.t
        return self.axis.reset if t is None else self.axis.reset[t : t + 1]

    def rows_of(self, chunk: Tensor) -> Tensor:
        """The rows of a whole-chunk buffer that the current call covers."""
        t = self.run.t
        return chunk if t is None else chunk[t * self.batch_size : (t + 1) * self.batch_size]

    # Memory and GEMMs, in the precision

    def zeros(self, rows: int, columns: int, dtype: torch.dtype | None = None) -> Tensor:
        """Zeros `[rows, columns]` with padded rows. `dtype` defaults to that of the activations."""
        return padded_zeros(rows, columns, dtype or self.dtype, self.device)

    def multiply(self, x: Tensor, weight: Tensor, out: Tensor, *, transposed: bool = False, add: bool = False) -> None:
        """`out = x @ weight`, or `x @ weight.T` if `transposed`. With `add`, it adds to `out`."""
        if self.padded:
            x, weight, out = widened(x), widened(weight, rows_too=True), widened(out)
        bare.gemm(x, weight.t() if transposed else weight, out, 1.0, float(add), self.tf32)

    def correlate(self, x: Tensor, err: Tensor, out: Tensor, *, add: bool) -> None:
        """`out = x.T @ err`, which is the gradient of a weight. With `add`, it adds to `out`."""
        if self.padded:
            x, err, out = widened(x), widened(err), widened(out, rows_too=True)
        bare.gemm(x.t(), err, out, 1.0, float(add), self.tf32)
