"""The layers and costs of PaddlePaddle's gserver that are a few lines of torch, by the names that recipes use."""

from __future__ import annotations

from collections.abc import Callable

from ..graph import GraphLayer, chain
from ..layer import Layer
from ..regroup import SeqReshapeLayer
from . import costs, images, rows
from .formula import CostLayer, FormulaLayer, IdLayer, LambdaLayer, SamplingLayer, maker
from .mdlstm import MDLSTM

_blocks = maker(images.blocks)


def _block_expand(
    id: str, dim_in: int, shape: list[int], kernel: images.Pair, stride: images.Pair = 1, padding: images.Pair = 0
) -> GraphLayer:
    """Turns each row's image into a run of frames, one for each block."""
    blocks = _blocks(f"{id}_blocks", dim_in, shape=shape, kernel=kernel, stride=stride, padding=padding)
    channels = dim_in // (shape[1] * shape[2]) if shape[0] == -1 else shape[0]
    width = channels * (kernel**2 if isinstance(kernel, int) else kernel[0] * kernel[1])
    layers = [blocks, SeqReshapeLayer(id, blocks.dim_out[0], width)]
    return GraphLayer(id, layers, chain(layers))


GSERVER_TYPES: dict[str, Callable[..., Layer]] = {
    "conv_shift": maker(rows.conv_shift),
    "convex_comb": maker(rows.convex_comb),
    "cos_vm": maker(rows.cos_vm),
    "data_norm": maker(rows.DataNorm),
    "eos_id": maker(rows.eos_id, id_port=1),
    "featmap_expand": maker(rows.featmap_expand),
    "interpolation": maker(rows.interpolation),
    "maxid": maker(rows.maxid, IdLayer),
    "multiplex": maker(rows.multiplex, id_port=1, classes=lambda widths: len(widths) - 1),
    "out_prod": maker(rows.out_prod),
    "power": maker(rows.power),
    "prelu": maker(rows.PRelu),
    "sampling_id": maker(rows.sampling_id, SamplingLayer),
    "scale_shift": maker(rows.ScaleShift),
    "scaling": maker(rows.scaling),
    "slice": maker(rows.slices),
    "slope_intercept": maker(rows.slope_intercept),
    "sum_to_one_norm": maker(rows.sum_to_one_norm),
    "tensor": maker(rows.Bilinear),
    "trans": maker(rows.trans),
    "bilinear_interp": maker(images.bilinear_interp),
    "block_expand": _block_expand,
    "conv_operator": maker(images.conv_operator),
    "conv_trans": maker(images.ConvTrans),
    "spp": maker(images.spp),
    "mdlstm": maker(MDLSTM, reads="sequences"),
    "cross_entropy": maker(costs.cross_entropy, CostLayer, id_port=2, classes=lambda widths: widths[0], accuracy=True),
    "huber_classification": maker(costs.huber_classification, CostLayer, id_port=2, classes=lambda _: 2, accuracy=True),
    "huber_regression": maker(costs.huber_regression, CostLayer),
    "lambda": maker(costs.lambda_rank, LambdaLayer, reads="sequences"),
    "multi_binary_label": maker(costs.multi_binary_label, CostLayer, id_port=2, classes=lambda w: w[0], sets=True),
    "rank": maker(costs.rank, CostLayer),
    "selfnorm": maker(
        costs.selfnorm, CostLayer, id_port=2, classes=lambda widths: widths[0], accuracy=True, reads_logits=True
    ),
    "smooth_l1": maker(costs.huber_regression, CostLayer),
    "soft_binary": maker(costs.soft_binary, CostLayer),
    "square_error": maker(costs.square_error, CostLayer),
    "sum_cost": maker(costs.sum_cost, CostLayer),
}
"""Each takes `(id, dim_in, **options)`, and gives a layer."""

__all__ = ["GSERVER_TYPES", "CostLayer", "FormulaLayer", "LambdaLayer"]
