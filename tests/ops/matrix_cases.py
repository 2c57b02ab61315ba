"""NERV's ops, each beside its definition in plain PyTorch."""

import torch
import torch.nn.functional as F

from nerv_torch.ops import ACTIVATIONS
from tests.ops.rules import Case, normal

FUNCTIONS = {
    "linear": lambda x: x,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "relu": torch.relu,
    "stanh": lambda x: 1.7159 * torch.tanh(2 * x / 3),
    "brelu": lambda x: F.hardtanh(x, 0, 24),
    "softrelu": lambda x: torch.logaddexp(x, torch.zeros_like(x)),
    "softsign": F.softsign,
    "abs": torch.abs,
    "square": torch.square,
    "exponential": torch.exp,
    "reciprocal": torch.reciprocal,
    "sqrt": torch.sqrt,
    "log": torch.log,
}


def one(rows, cols):
    return (normal(rows, cols),)


def two(rows, cols):
    return normal(rows, cols), normal(rows, cols)


def below(limit, count):
    return torch.randint(max(limit, 1), (count,))


def hard_labels(rows, cols):
    return 2 * normal(rows, cols), below(cols, rows)


def soft_labels(rows, cols):
    return 2 * normal(rows, cols), normal(rows, cols).softmax(1) * (normal(rows, cols) > -1)


def random_offsets(rows):
    return torch.cat([torch.tensor([0, 0]), below(rows + 1, 2 + rows // 9).sort()[0], torch.tensor([rows, rows])])


def changed(tensor, at, value):
    tensor = tensor.clone()
    tensor[at] = value
    return tensor


def label_past_the_end(logits, labels, *rest):
    return logits, changed(labels, 1, logits.shape[1]), *rest


def cross_entropy(logits, labels):
    if labels.dim() == 1:
        return -logits.log_softmax(1).gather(1, labels[:, None])[:, 0]
    return -(labels * logits.log_softmax(1)).sum(1)


def cross_entropy_with_grad(logits, labels, mask=None):
    y = labels if labels.dim() == 2 else (labels[:, None] == torch.arange(logits.shape[1])).double()
    loss, grad = cross_entropy(logits, labels), logits.softmax(1) * y.sum(1, keepdim=True) - y
    mask = torch.ones(len(loss), dtype=torch.bool) if mask is None else mask
    return loss.where(mask, 0), logits.argmax(1).where(mask, 0), grad.where(mask[:, None], 0)


def expand_frm(x, context, offsets=None):
    offsets = torch.tensor([0, len(x)]) if offsets is None else offsets
    first, end = (edges.repeat_interleave(offsets.diff())[:, None] for edges in (offsets[:-1], offsets[1:]))
    return x[(torch.arange(len(x))[:, None] + torch.arange(-context, context + 1)).clamp(first, end - 1)].flatten(1)


def rearrange_frm(x, step):
    j = torch.arange(x.shape[1])
    return x[:, j // step + j % step * (x.shape[1] // step)]


def bias_act(name):
    return Case(
        "bias_act",
        lambda r, c: (normal(r, c), normal(c), name),
        lambda x, bias, name: FUNCTIONS[name](x + bias),
        name,
        in_place=True,
        functional=lambda x, bias, name: (x, bias, ACTIVATIONS[name].code),
    )


CASES = [
    Case("rowsum", one, lambda x: x.sum(1, keepdim=True)),
    Case("colsum", one, lambda x: x.sum(0, keepdim=True)),
    Case("rowdot", two, lambda a, b: (a * b).sum(1, keepdim=True)),
    Case("coldot", two, lambda a, b: (a * b).sum(0, keepdim=True)),
    Case("rowmax", one, lambda x: x.max(1, keepdim=True)[0], needs_columns=True),
    Case("rowmax_idx", one, lambda x: tuple(x.max(1, keepdim=True)), needs_columns=True),
    Case(
        "colsame",
        lambda r, c: (normal(r, c).round(), normal(r, c).round()),
        lambda a, b: (a == b).sum(0, keepdim=True).double(),
        differentiable=False,
    ),
    Case("softmax", one, lambda x: x.softmax(1), in_place=True),
    Case("softmax_ce", hard_labels, cross_entropy, "hard", needs_columns=True, spoil=label_past_the_end),
    Case("softmax_ce", soft_labels, cross_entropy, "soft", needs_columns=True),
    Case(
        "softmax_ce_with_grad",
        lambda r, c: (*hard_labels(r, c), torch.arange(r) % 4 != 2),
        cross_entropy_with_grad,
        "hard",
        differentiable=False,
        in_place=True,
        needs_columns=True,
        spoil=label_past_the_end,
    ),
    Case(
        "softmax_ce_with_grad",
        soft_labels,
        cross_entropy_with_grad,
        "soft",
        differentiable=False,
        in_place=True,
        needs_columns=True,
    ),
    Case("expand_frm", lambda r, c: (normal(r, c), 1), expand_frm),
    Case(
        "expand_frm",
        lambda r, c: (normal(r, c), 2, random_offsets(r)),
        expand_frm,
        "offsets",
        spoil=lambda x, context, offsets: (x, context, changed(offsets, -1, len(x) + 1)),
    ),
    Case("rearrange_frm", lambda r, c: (normal(r, 3 * c), 3), rearrange_frm),
    Case(
        "decompress",
        lambda r, c: (below(c, r), c),
        lambda labels, ncol: (labels[:, None] == torch.arange(ncol)).double(),
        differentiable=False,
        needs_columns=True,
        spoil=lambda labels, ncol: (changed(labels, 1, ncol), ncol),
    ),
    Case(
        "copy_rows_by_idx",
        lambda r, c: (normal(r + 2, c), below(r + 2, r)),
        lambda x, idx: x[idx],
        spoil=lambda x, idx: (x, changed(idx, 1, -1)),
    ),
    Case(
        "sum_rows_by_idx",
        lambda r, c: (normal(r, c), below(r // 3 + 1, r), r // 3 + 1),
        lambda x, idx, nrow: x.new_zeros(nrow, x.shape[1]).index_add(0, idx, x),
        spoil=lambda x, idx, nrow: (x, changed(idx, 1, nrow), nrow),
    ),
    Case(
        "sum_rows_by_idx",
        lambda r, c: (normal(r, c), below(r + 1, r), r + 1),
        lambda x, idx, nrow: x.new_zeros(nrow, x.shape[1]).index_add(0, idx, x),
        "sparse",
    ),
    Case("add", lambda r, c: (*two(r, c), 0.5, -2.0), lambda a, b, alpha, beta: alpha * a + beta * b, in_place=True),
    Case("mul_elem", two, torch.mul, in_place=True),
    Case("add_row", lambda r, c: (normal(r, c), normal(1, c), 0.25), lambda x, v, beta: x + beta * v, in_place=True),
    Case("scale_rows_by_row", lambda r, c: (normal(r, c), normal(c)), lambda x, v: x * v, in_place=True),
    Case("scale_rows_by_col", lambda r, c: (normal(r, c), normal(r, 1)), lambda x, v: x * v, in_place=True),
    Case(
        "log_elem",
        lambda r, c: (normal(r, c).abs() + 0.1,),
        lambda x: x.clamp(min=torch.finfo(torch.float32).tiny).log(),
        in_place=True,
    ),
    Case(
        "thres_mask",
        lambda r, c: (normal(r, c), 0.25, -1.0, 3.0),
        lambda x, threshold, low, high: torch.where(x < threshold, low, high) + 0 * x,
        differentiable=False,
        in_place=True,
    ),
    Case(
        "mask_rows",
        lambda r, c: (normal(r, c), normal(r) > 0, 1.5),
        lambda x, mask, value: x.where(mask[:, None], value),
        in_place=True,
    ),
    bias_act("sigmoid"),
    bias_act("square"),
]
