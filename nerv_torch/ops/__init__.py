"""The operators, one module a family."""

from . import _engine, product, recurrent  # noqa: F401 (`_engine` only declares kernels)
from ._library import bare, raise_faults
from .activation import ACTIVATIONS, act_grad, bias_act
from .aten import avg_pool, batch_norm, batched_gemm, conv, gemv, max_pool, max_pool_with_index, max_unpool
from .cost import cos_sim, cross_entropy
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
from .features import fbank, mfcc
from .frame import expand_frm, rearrange_frm
from .image import col2im, col2vol, cross_map_norm, im2col, maxout, vol2col
from .index import copy_rows_by_idx, decompress, sum_rows_by_idx, update_select_rows
from .logits import softmax, softmax_ce, softmax_ce_with_grad
from .ragged import (
    batch2sequence,
    from_jagged,
    from_packed,
    offsets_of,
    sequence2batch,
    sequence2batch_with_order,
    sequence_pad,
    sequence_unpad,
    to_jagged,
    to_packed,
)
from .reduce import coldot, colsame, colsum, rowdot, rowmax, rowmax_idx, rowsum
from .row_conv import row_conv
from .selected import hsigmoid_log_probs, hsigmoid_loss, selective_fc
from .selected_rows import SelectedRows
from .sequence import (
    context_padding_rows,
    context_project,
    sequence_max,
    sequence_pool,
    sequence_scale,
    sequence_softmax,
)
from .trellis.crf import crf_decode, crf_loss, crf_loss_with_grad, crf_marginals
from .trellis.ctc import ctc_align, ctc_loss, ctc_loss_with_grad
from .trellis.joiner import joiner_loss
from .trellis.transducer import transducer_loss, transducer_loss_with_grad
from .update import momentum_update, update_rows

__all__ = [
    "ACTIVATIONS",
    "SelectedRows",
    "act_grad",
    "add",
    "add_row",
    "avg_pool",
    "bare",
    "batch2sequence",
    "batch_norm",
    "batched_gemm",
    "bias_act",
    "col2im",
    "col2vol",
    "coldot",
    "colsame",
    "colsum",
    "context_padding_rows",
    "context_project",
    "conv",
    "copy_rows_by_idx",
    "cos_sim",
    "crf_decode",
    "crf_loss",
    "crf_loss_with_grad",
    "crf_marginals",
    "cross_entropy",
    "cross_map_norm",
    "ctc_align",
    "ctc_loss",
    "ctc_loss_with_grad",
    "decompress",
    "dropout",
    "expand_frm",
    "fbank",
    "from_jagged",
    "from_packed",
    "gemv",
    "hsigmoid_log_probs",
    "hsigmoid_loss",
    "im2col",
    "joiner_loss",
    "log_elem",
    "mask_rows",
    "max_pool",
    "max_pool_with_index",
    "max_unpool",
    "maxout",
    "mfcc",
    "momentum_update",
    "mul_elem",
    "offsets_of",
    "product",
    "raise_faults",
    "rearrange_frm",
    "recurrent",
    "row_conv",
    "rowdot",
    "rowmax",
    "rowmax_idx",
    "rowsum",
    "scale_rows_by_col",
    "scale_rows_by_row",
    "selective_fc",
    "sequence2batch",
    "sequence2batch_with_order",
    "sequence_max",
    "sequence_pad",
    "sequence_pool",
    "sequence_scale",
    "sequence_softmax",
    "sequence_unpad",
    "softmax",
    "softmax_ce",
    "softmax_ce_with_grad",
    "sum_rows_by_idx",
    "thres_mask",
    "to_jagged",
    "to_packed",
    "transducer_loss",
    "transducer_loss_with_grad",
    "update_rows",
    "update_select_rows",
    "vol2col",
]
