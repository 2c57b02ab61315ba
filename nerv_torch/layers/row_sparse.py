"""Layers in which each row of a batch uses a few rows of a large table, and no step touches the others."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..ops import bare
from ..ops.selected import sort_ids
from ..optim.updaters import MomentumUpdater
from .layer import Dims, Errors, Layer, Tensors
from .params import BiasParam, LinearTransParam
from .weight import Slot, Weight, glorot

Order = tuple[Tensor, Tensor]  # sorted ids, and where each came from
FEW_IDS = {"cuda": 48 << 10, "cpu": 256}  # up to here, our rank sort is faster than torch's


def table_slots(height: int, width: int, bias: Tensor | None = None) -> dict[str, Slot]:
    """`ltp` with a row for each class, and the column `bp`, which starts as `bias` or as zeros."""
    start = torch.zeros(height, 1) if bias is None else bias.view(height, 1)
    return {
        "ltp": Slot(height, width, LinearTransParam, width**-0.5, sparse=True),
        "bp": Slot(height, 1, BiasParam, sparse=True, like=start),
    }


class RowSparseLayer(Layer):
    """The backward pass that they share. As for an embedding, NERV's rule updates the rows used, with no momentum."""

    bias_slot = "bp"  # a column with a value for each row of the table `ltp`

    def back_propagate(self, bp_err: Tensors, next_bp_err: Errors, input: Tensors, output: Tensors) -> None:
        self.pass_gradient(bp_err, next_bp_err, input)
        self.learn(bp_err, input, self.sort(input), None)

    def selection(self, input: Tensors) -> Tensor:
        """`ids [rows, K]`: the rows of the table that each row uses, or -1. They mean nothing in the padding."""
        return input[self.id_ports[0] - 1]

    def terms(self, bp_err: Tensors, input: Tensors) -> tuple[Tensor | None, Tensor]:
        """`factors` and `x`, such that row `ids[r, k]` of the table has the gradient `factors[r, k] * x[r]`."""
        raise NotImplementedError

    # The parts of the backward pass. A plan sorts on a side stream, as soon as the ids are known.

    def pass_gradient(self, bp_err: Tensors, next_bp_err: Errors, input: Tensors) -> None:
        """Gives the inputs' gradients."""
        if next_bp_err[0] is not None:
            factors, _ = self.terms(bp_err, input)
            bare.sum_selected(factors, self.weights["ltp"].trans, self._valid_ids(input), next_bp_err[0])

    def sort(self, input: Tensors) -> Order:
        """The ids in the order that `learn` needs."""
        ids = self.selection(input)
        if ids.numel() > FEW_IDS[ids.device.type]:
            return sort_ids(self._valid_ids(input))
        order = ids.new_empty(ids.numel(), dtype=torch.int32), ids.new_empty(ids.numel(), dtype=torch.int64)
        bare.sort_few_ids(ids, self.context.mask, *order)
        return order

    def learn(self, bp_err: Tensors, input: Tensors, order: Order, updater: MomentumUpdater | None) -> None:
        """Updates the rows used, or with no updater adds to their gradients."""
        factors, x = self.terms(bp_err, input)
        table, bias = self.weights["ltp"], self.weights.get(self.bias_slot)

        def update(weight: Weight, x: Tensor, bias: Weight | None = None) -> None:
            if updater:
                targets: Sequence[Tensor | None] = weight.trans, bias.trans if bias else None, None, None
            else:
                marks = (each.row_uses if each and each.sparse else None for each in (weight, bias))
                targets = weight.grad, bias.grad if bias else None, *marks
            rule, guard = (updater.coefficients(weight), updater.guard) if updater else (None, None)
            bare.update_selected(factors, x, *order, *targets, rule, weight.decays, guard)

        if bias is None or bias.frozen:
            bias = None
        elif table.frozen or (updater and updater.coefficients(bias) is not updater.coefficients(table)):
            update(bias, x.new_ones(len(x), 1))
            bias = None
        if not table.frozen:
            update(table, x, bias)

    def _valid_ids(self, input: Tensors) -> Tensor:
        """The `selection`, with -1 in the padding."""
        ids = self.selection(input)
        return torch.where(self.context.mask[:, None], ids.round() if ids.is_floating_point() else ids, -1)


class SelectiveFCLayer(RowSparseLayer):
    """Computes only some outputs of an affine layer with `num_classes` of them, as `[rows, selected]`.

    The inputs are `x [rows, dim]` and the ids `[rows, selected]`. Each id gives `x . ltp[id] + bp[id]`, or 0 if it is
    -1.
    """

    native, fusion = True, "row_sparse"
    id_ports = (2,)

    def __init__(
        self,
        id: str,
        dim: int,
        *,
        num_classes: int,
        selected: int,
        params: Mapping[str, str] | None = None,
        frozen: bool | Sequence[str] | None = None,
    ) -> None:
        super().__init__(id, [dim, selected], selected, params=params, frozen=frozen)
        (self.num_classes,) = self._widths(num_classes)

    def slots(self) -> dict[str, Slot]:
        return table_slots(self.num_classes, self.dim_in[0])

    def classes(self) -> dict[int, int]:
        return {2: self.num_classes}

    def propagate(self, input: Tensors, output: Tensors) -> None:
        table, bias = self.weights["ltp"].trans, self.weights["bp"].trans
        bare.dot_selected(input[0], table, bias, self._valid_ids(input), output[0])

    def terms(self, bp_err: Tensors, input: Tensors) -> tuple[Tensor | None, Tensor]:
        return bp_err[0].to(self.context.master_dtype), input[0]


class SparseAffineLayer(RowSparseLayer):
    """`x @ ltp + bp`, as `[rows, dim_out]`, for a sparse `x [rows, size]` that is never made dense.

    `dim_in` is `K` for sets of up to K ids, filled up with -1, whose columns of `x` are 1. With `[K, K]`, the second
    input holds their values. An id that a row repeats counts each time. `gain` is that of an `AffineLayer`.
    """

    native, fusion = True, "row_sparse"
    id_ports, float32_ports = (1,), (2,)
    bias_slot = ""

    def __init__(
        self,
        id: str,
        dim_in: Dims,
        dim_out: int,
        *,
        size: int,
        gain: float = 1.0,
        params: Mapping[str, str] | None = None,
        frozen: bool | Sequence[str] | None = None,
    ) -> None:
        super().__init__(id, dim_in, dim_out, params=params, frozen=frozen)
        if len(self.dim_in) not in (1, 2) or len(set(self.dim_in)) > 1:
            raise ValueError(f"{self} takes ids, or ids and as many values, not the widths {self.dim_in}")
        (self.size,), self.gain = self._widths(size), gain

    def slots(self) -> dict[str, Slot]:
        width = self.dim_out[0]
        table = Slot(self.size, width, LinearTransParam, self.gain * glorot(self.size, width), sparse=True)
        return {"ltp": table, "bp": Slot(1, width, BiasParam)}

    def classes(self) -> dict[int, int]:
        return {1: self.size}

    def propagate(self, input: Tensors, output: Tensors) -> None:
        values, y = self.terms(output, input)
        bare.sum_selected(values, self.weights["ltp"].trans, self._valid_ids(input), y)
        bare.add_row(y, self.weights["bp"].trans, 1.0, y)

    def terms(self, bp_err: Tensors, input: Tensors) -> tuple[Tensor | None, Tensor]:
        return input[1].to(self.context.master_dtype) if input[1:] else None, bp_err[0]

    def pass_gradient(self, bp_err: Tensors, next_bp_err: Errors, input: Tensors) -> None:
        if next_bp_err[1:] and next_bp_err[1] is not None:
            bare.dot_selected(bp_err[0], self.weights["ltp"].trans, None, self._valid_ids(input), next_bp_err[1])

    def learn(self, bp_err: Tensors, input: Tensors, order: Order, updater: MomentumUpdater | None) -> None:
        super().learn(bp_err, input, order, updater)
        (bias := self.weights["bp"]).add_colsum(bp_err[0])
        if updater and not bias.frozen:
            updater.apply(bias)
