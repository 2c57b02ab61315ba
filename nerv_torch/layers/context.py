"""What the layers of one network share: the device, the precision, the weights and the mini-batch at hand."""

from __future__ import annotations

import warnings
import zlib
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..ops import bare
from .padding import padded_zeros, widened
from .rule import SGD

if TYPE_CHECKING:
    from .weight import Weight

PRECISIONS = {"fp32": torch.float32, "tf32": torch.float32, "bf16": torch.bfloat16, "fp64": torch.float64}


class GradientWarning(RuntimeWarning):
    """A gradient was not finite, though the loss was."""


class Context:
    """A layer finds this as `self.context`. One made by hand serves a layer that is used alone.

    Rows are time-major: row `t * batch_size + b` is step `t` of stream `b`. A layer on a cycle is called for one step
    at a time, and then `steps`, `mask`, `lengths` and `reset` describe that step alone.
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
        self.seed = seed
        self.weights: dict[str, Weight] = {}

        self.training = True
        self.differentiable = True  # whether a backward pass may follow this forward pass
        self.networked = False  # whether a Network owns this context
        self.padded = False  # whether the matrices at hand are all its own padded buffers, as a user's may not be
        self.running = False  # whether that Network is calling its layers now

        self._streams = batch_size
        self.batch_size, self.chunk_size = batch_size or 1, 1
        self.t: int | None = None  # the step being run on a cycle, or None for the whole chunk
        self.chunk_mask: Tensor | None = None
        self.loss_mask: Tensor | None = None  # bool [rows]: the valid rows that also have a label
        self.chunk_lengths: Tensor | None = None
        self.chunk_reset: Tensor | None = None
        self.advance: Tensor | None = None  # int64 [B]: after how many steps to keep the state, if not after all

        self.random = torch.tensor([seed if dropout_seed is None else dropout_seed, 0], device=self.device)
        self.rule = torch.zeros(5, dtype=torch.float64, device=self.device)  # the coefficients, then the flag
        self.guard: Tensor | None = None  # the step's losses: no update happens unless all are finite
        self._coefficients: tuple[float, ...] = ()

    @property
    def gradient_flag(self) -> Tensor:
        """A scalar that an update sets to 1 on meeting a gradient that is not finite."""
        return self.rule[4]

    @property
    def steps(self) -> int:
        return self.chunk_size if self.t is None else 1

    @property
    def mask(self) -> Tensor | None:
        """bool [rows]: False for padding. None outside a network, like `lengths` and `reset`."""
        return None if self.chunk_mask is None else self.rows_of(self.chunk_mask)

    @property
    def lengths(self) -> Tensor | None:
        """int64 [B]: each stream's valid steps."""
        return self.chunk_lengths if self.t is None or self.mask is None else self.mask.long()

    @property
    def reset(self) -> Tensor | None:
        """bool [steps, B]: True at the first frame of a sequence."""
        return self.chunk_reset if self.t is None or self.chunk_reset is None else self.chunk_reset[self.t : self.t + 1]

    def rows_of(self, chunk: Tensor) -> Tensor:
        """The rows of a whole-chunk buffer that the current call covers."""
        return chunk if self.t is None else chunk[self.t * self.batch_size : (self.t + 1) * self.batch_size]

    def take_rows(self, rows: int) -> None:
        """Outside a network, each call's row count gives the shape of the mini-batch."""
        self.batch_size = self._streams or max(rows, 1)
        self.chunk_size, left = divmod(rows, self.batch_size)
        if left:
            raise ValueError(f"{rows} rows are not whole steps of {self.batch_size} streams")

    def zeros(self, rows: int, columns: int, dtype: torch.dtype | None = None) -> Tensor:
        """A padded matrix, by default of the activations' dtype."""
        return padded_zeros(rows, columns, dtype or self.dtype, self.device)

    def generator(self, name: str) -> torch.Generator:
        """Random numbers that depend only on the seed and the name."""
        return torch.Generator().manual_seed(zlib.crc32(f"{self.seed} {name}".encode()))

    def next_random(self) -> None:
        """Moves dropout on to its next masks."""
        if self.training:
            self.random[1:].add_(1)

    def set_rule(self, rule: SGD) -> None:
        if not isinstance(rule, SGD):
            raise TypeError(f"the rule must be a nerv_torch.SGD; for torch's optimisers use NetworkModule. Got {rule}")
        coefficients = rule.coefficients(self.batch_size)
        if coefficients != self._coefficients:
            self.rule[:4].copy_(torch.tensor(coefficients, dtype=torch.float64))
            self._coefficients = coefficients

    def check_gradients(self, *, wait: bool) -> None:
        """Warns if `gradient_flag` is set. On a GPU it looks only if it may `wait`."""
        if (wait or self.device.type == "cpu") and self.gradient_flag.item():
            warnings.warn(
                "a gradient was not finite, though the loss was, as happens with sqrt or log at 0; "
                "those elements counted as zero",
                GradientWarning,
                stacklevel=1,
            )

    def multiply(self, x: Tensor, weight: Tensor, out: Tensor, *, transposed: bool = False, add: bool = False) -> None:
        """`out (+)= x @ weight`, or `x @ weight.T`."""
        if self.padded:
            x, weight, out = widened(x), widened(weight, rows_too=True), widened(out)
        bare.gemm(x, weight.t() if transposed else weight, out, 1.0, float(add), self.tf32)

    def correlate(self, x: Tensor, err: Tensor, out: Tensor, *, add: bool) -> None:
        """`out (+)= x.T @ err`: the gradient of a weight."""
        if self.padded:
            x, err, out = widened(x), widened(err), widened(out, rows_too=True)
        bare.gemm(x.t(), err, out, 1.0, float(add), self.tf32)
