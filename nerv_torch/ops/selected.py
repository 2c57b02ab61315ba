"""Output layers with very many classes, in which each row of a batch uses only a few rows of the weight."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import linear, logsigmoid

from ._library import kernel
from ._modes import check_one_device
from ._op import Needs, Op, beside, sum_dtype

# The sources in csrc/selected say what the arguments hold.
_DECISIONS = "Tensor(a!) ids, Tensor(b!) signs"
_write_paths = kernel("hsigmoid_paths", f"Tensor labels, Tensor? mask, int classes, {_DECISIONS}")
kernel("nce_samples", f"Tensor labels, Tensor? mask, Tensor cumulative, Tensor state, int salt, {_DECISIONS}")
kernel(
    "decision_losses", "Tensor(a!) scores, Tensor ids, Tensor signs, Tensor? shifts, Tensor(b!) losses, Tensor(c!) grad"
)
_write_dots = kernel("dot_selected", "Tensor x, Tensor weight, Tensor? bias, Tensor ids, Tensor(a!) out")
_update = kernel(
    "update_selected",
    "Tensor? factors, Tensor x, Tensor ids, Tensor order, Tensor(a!) weight, Tensor(b!)? bias, Tensor(c!)? used, "
    "Tensor(d!)? bias_used, Tensor(e!)? rule, bool decay, Tensor? guard",
)


def sort_ids(ids: Tensor) -> tuple[Tensor, Tensor]:
    """The `ids` and `order` that the kernel `update_selected` takes."""
    values, order = ids.flatten().int().sort(stable=True)
    return values, order


def tree_depth(classes: int) -> int:
    """The steps of the longest path of a hierarchical sigmoid."""
    return (2 * classes - 1).bit_length() - 1


def _write_outer(factors: Tensor, x: Tensor, ids: Tensor, values: Tensor, order: Tensor, _: int, out: Tensor) -> None:
    _update(factors, x, values, order, out.zero_(), None, None, None, None, False, None)


_dot = Op(
    "dot_selected",
    "Tensor x, Tensor weight, Tensor? bias, Tensor ids, bool sparse",
    lambda x, weight, bias, ids, sparse: x.new_empty(ids.shape, dtype=sum_dtype(x)),
    write=lambda x, weight, bias, ids, sparse, out: _write_dots(x, weight, bias, ids, out),
)
_sum = Op(
    "sum_selected",
    "Tensor factors, Tensor weight, Tensor ids",
    lambda factors, weight, ids: weight.new_empty(ids.shape[0], weight.shape[1]),
    write=kernel("sum_selected", "Tensor? factors, Tensor weight, Tensor ids, Tensor(a!) out"),
)
_outer = Op(
    "outer_selected",
    "Tensor factors, Tensor x, Tensor ids, Tensor sorted_ids, Tensor order, SymInt height",
    lambda factors, x, ids, values, order, height: x.new_empty(height, x.shape[1], dtype=sum_dtype(x)),
    write=_write_outer,
)
_paths = Op(
    "hsigmoid_paths",
    "Tensor labels, int classes",
    lambda labels, classes: tuple(
        labels.new_empty(labels.numel(), tree_depth(classes), dtype=dtype) for dtype in (torch.int32, torch.float32)
    ),
    outputs=("ids", "signs"),
    write=lambda labels, classes, ids, signs: _write_paths(labels, None, classes, ids, signs),
    differentiable=False,
)


@_dot.gradient(lambda x, weight, bias, ids, sparse, out: (x, weight, bias, ids, sparse))
def _(
    needs: Needs, err: Tensor, x: Tensor, weight: Tensor, bias: Tensor, ids: Tensor, sparse: bool
) -> tuple[Tensor | None, ...]:
    by_weight = by_bias = None
    if needs[2] or (needs[1] and not sparse):
        index = ids, *sort_ids(ids), weight.shape[0]
        by_weight = _outer(err, x, *index) if needs[1] and not sparse else None
        by_bias = _outer(err, x.new_ones(x.shape[0], 1), *index).view(bias.shape) if needs[2] else None
    if needs[1] and sparse:
        used = (ids >= 0) & (ids < weight.shape[0])
        rows = (torch.where(used, err, 0)[..., None] * x[:, None]).flatten(0, 1).to(weight.dtype)
        by_weight = torch.sparse_coo_tensor((ids * used).view(1, -1), rows, weight.shape, check_invariants=False)
    return _sum(err, weight, ids) if needs[0] else None, by_weight, by_bias


@_sum.gradient(lambda factors, weight, ids, out: (factors, weight, ids))
def _(needs: Needs, err: Tensor, factors: Tensor, weight: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    return _dot(err, weight, None, ids, False), _outer(factors, err, ids, *sort_ids(ids), weight.shape[0])


@_outer.gradient(lambda factors, x, ids, values, order, height, out: (factors, x, ids))
def _(needs: Needs, err: Tensor, factors: Tensor, x: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    return _dot(x, err, None, ids, False), _sum(factors, err, ids)


def selective_fc(x: Tensor, ids: Tensor, weight: Tensor, bias: Tensor | None = None, *, sparse: bool = False) -> Tensor:
    """`linear(x, weight, bias).gather(1, ids)` as `[R, K]`, computing only those columns.

    Args:
        x: `[R, D]`.
        ids: integers `[R, K]`. The id -1 selects nothing, and gives 0.
        weight, bias: `[C, D]` and `[C]`.
        sparse: the weight's gradient is a sparse tensor, as for `torch.nn.Embedding`.
    """
    return _dot(x, beside(x, weight), bias, ids, sparse).to(x.dtype)


def hsigmoid_loss(
    x: Tensor, labels: Tensor, weight: Tensor, bias: Tensor | None = None, *, sparse: bool = False
) -> Tensor:
    """Each row's negative log-probability `[R]` of its label under a hierarchical sigmoid, in float32 or float64.

    With `c = label + C`, step `j` of the path uses row `(c >> (j + 1)) - 1` of the weight to predict bit `j` of `c`.

    Args:
        x: `[R, D]`.
        labels: `[R]` or `[R, 1]`, from 0 to `C - 1`.
        weight, bias: `[C - 1, D]` and `[C - 1]`, for the inner nodes of the tree.
        sparse: the weight's gradient is a sparse tensor, as for `torch.nn.Embedding`.
    """
    if x.dim() != 2 or weight.shape[1:] != x.shape[1:] or labels.shape not in (x.shape[:1], (x.shape[0], 1)):
        shapes = ", ".join(str(list(each.shape)) for each in (x, labels, weight))
        raise RuntimeError(f"hsigmoid_loss: expected x [R, D], labels [R] and weight [C - 1, D], got {shapes}")
    ids, signs = _paths(labels, weight.shape[0] + 1)
    scores = _dot(x, beside(x, weight), bias, ids, sparse)
    return -(logsigmoid(signs * scores) * signs.abs()).sum(1)


def hsigmoid_log_probs(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The log-probabilities `[R, C]` of all the classes, for the `x`, `weight` and `bias` of `hsigmoid_loss`."""
    check_one_device("hsigmoid_log_probs", (x, weight, bias))
    return tree_log_probs(linear(x, weight, None if bias is None else bias.flatten()))


def tree_log_probs(scores: Tensor) -> Tensor:
    """The same, from the scores `[R, C - 1]` of the inner nodes. It goes down the tree a level at a time."""
    inner = int(scores.shape[1])
    levels = [scores.new_zeros(scores.shape[0], 1)]
    for depth in range(tree_depth(inner + 1)):
        nodes = scores[:, 2**depth - 1 : 2 ** (depth + 1) - 1]
        turns = logsigmoid(torch.stack([-nodes, nodes], 2))
        levels.append((levels[-1][:, : nodes.shape[1], None] + turns).flatten(1))
    return torch.cat(levels[-2:], 1)[:, -inner - 1 :]
