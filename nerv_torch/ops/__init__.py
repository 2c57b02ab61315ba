"""The operators, one module a family."""

from . import product, recurrent
from ._library import bare, raise_faults
from .activation import ACTIVATIONS, act_grad, bias_act
from .cross_entropy import softmax, softmax_ce, softmax_ce_with_grad
from .elementwise import (
    add,
    add_row,
    dropout,
    log_elem,
    mask_rows,
    mul_elem,
    scale_rows_by_col,
    scale_rows_by_row,
    thres_mask,
)
from .frame import expand_frm, rearrange_frm
from .index import copy_rows_by_idx, decompress, sum_rows_by_idx, update_select_rows
from .reduce import coldot, colsame, colsum, rowdot, rowmax, rowmax_idx, rowsum
from .update import momentum_update, update_rows

__all__ = [
    "ACTIVATIONS",
    "act_grad",
    "add",
    "add_row",
    "bare",
    "bias_act",
    "coldot",
    "colsame",
    "colsum",
    "copy_rows_by_idx",
    "decompress",
    "dropout",
    "expand_frm",
    "log_elem",
    "mask_rows",
    "momentum_update",
    "mul_elem",
    "product",
    "raise_faults",
    "rearrange_frm",
    "recurrent",
    "rowdot",
    "rowmax",
    "rowmax_idx",
    "rowsum",
    "scale_rows_by_col",
    "scale_rows_by_row",
    "softmax",
    "softmax_ce",
    "softmax_ce_with_grad",
    "sum_rows_by_idx",
    "thres_mask",
    "update_rows",
    "update_select_rows",
]
