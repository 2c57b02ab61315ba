"""Layer normalisation."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .. import extension
from ..ops import bare
from .elementwise import DropoutLayer, folded_mask
from .layer import Errors, Layer, Tensors
from .params import BiasParam
from .tdnn import StackLayer
from .weight import Slot

ROWS_IN_A_PARTIAL_SUM = 16  # at least
CPU_PARTIAL_SUMS = 64  # at most; fixed, so that the result does not depend on the number of threads


@dataclass
class NormChain:
    """The later layers whose work a layer norm's kernels do too, in order. A residual is added before the window."""

    relu: bool = False
    dropout: DropoutLayer | None = None
    window: StackLayer | None = None

    def arguments(self) -> tuple[Any, ...]:
        """The kernels' arguments from `relu` to `dilation`."""
        mask, window = folded_mask(self.dropout), self.window
        if window is None:
            return self.relu, *mask, None, None, 0, 1
        return self.relu, *mask, window.context.axis.begin, window.context.axis.end, window.start, window.dilation


class LayerNormLayer(Layer):
    """`(x - mean) / sqrt(variance + epsilon) * scale + bp` over each row of `[rows, dim]`, as `torch.nn.LayerNorm`."""

    native = True
    fusion = "layer_norm"

    def __init__(
        self,
        id: str,
        dim: int,
        *,
        epsilon: float = 1e-5,
        params: Mapping[str, str] | None = None,
        frozen: bool | Sequence[str] | None = None,
    ) -> None:
        super().__init__(id, [dim], [dim], params=params, frozen=frozen)
        if not epsilon > 0:
            raise ValueError(f"{self}: epsilon must be positive, not {epsilon}")
        self.epsilon = epsilon

    def slots(self) -> dict[str, Slot]:
        return {"scale": Slot(1, self.dim_in[0], BiasParam, fill=1.0), "bp": Slot(1, self.dim_in[0], BiasParam)}

    def propagate(self, input: Tensors, output: Tensors) -> None:
        self.forward(NormChain(), input[0], output[0])

    def back_propagate(self, bp_err: Tensors, next_bp_err: Errors, input: Tensors, output: Tensors) -> None:
        sums = self.new_partial_sums(len(input[0]))
        self.backward(NormChain(), input[0], bp_err, next_bp_err, sums)
        self.add_gradients(sums)

    # The parts, which a plan calls with the chain that it has folded in. csrc/norm/layer_norm.cpp has the details.

    def forward(
        self, chain: NormChain, x: Tensor, y: Tensor, residual: Tensor | None = None, stacked: Tensor | None = None
    ) -> None:
        """Runs `chain`, this layer and its fused neighbours, on `x` and the `residual`, in one kernel.

        `y` gets the result before the chain's window over frames, and `stacked` the result after it.
        """
        history = chain.window and chain.window.history()
        bare.layer_norm(*self._arguments(chain, x), self.epsilon, residual, history, y, stacked)

    def backward(
        self,
        chain: NormChain,
        x: Tensor,
        grads: Tensors,
        input_grads: Errors,
        sums: Tensor,
        stacked_grad: Tensor | None = None,
        x_is_relu: bool = False,
    ) -> None:
        """The backward pass of `forward(chain, x, ...)`.

        Args:
            grads, stacked_grad: up to two gradients of `y`, which are added, and the gradient of `stacked`.
            input_grads: receive the gradients of `x` and of the residual.
            sums: from `new_partial_sums`; receives the parameters' gradients.
            x_is_relu: `x` came from a ReLU, whose derivative is applied too.
        """
        given, wanted = [*grads, None, None][:2], [*input_grads, None][:2]
        bare.layer_norm_grad(*self._arguments(chain, x), x_is_relu, *given, stacked_grad, *wanted, sums.flatten(1))

    def new_partial_sums(self, rows: int) -> Tensor:
        """A buffer `[n, 3, dim]` for a backward pass over that many `rows`.

        It holds n partial sums each of the scale's gradient, the bias's gradient, and the rows of the input's gradient.
        """
        scale = self.weights["scale"].trans
        most = extension.gpu(scale.device).sm_count if scale.is_cuda else CPU_PARTIAL_SUMS
        return scale.new_empty(min(rows // ROWS_IN_A_PARTIAL_SUM + 1, most), 3, self.dim_in[0])

    def add_gradients(self, sums: Tensor) -> None:
        """Adds the partial sums to the weights' gradients."""
        self.weights["scale"].add_colsum(sums[:, 0])
        self.weights["bp"].add_colsum(sums[:, 1])

    def _arguments(self, chain: NormChain, x: Tensor) -> tuple[Any, ...]:
        statistics = self.scratch("statistics", 2, self.context.master_dtype)
        return x, self.weights["scale"].trans, self.weights["bp"].trans, statistics, *chain.arguments()
