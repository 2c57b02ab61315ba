"""Paddle's operators as plain loops over sequences, taps and channels."""

import itertools

import torch
import torch.nn.functional as F


def sequences(x, offsets):
    return x.split(offsets.diff().tolist())


def pool(x, offsets, mode):
    reduce = {
        "sum": lambda s: s.sum(0),
        "mean": lambda s: s.mean(0),
        "sqrt": lambda s: s.sum(0) / len(s) ** 0.5,
        "max": lambda s: s.max(0)[0],
        "first": lambda s: s[0],
        "last": lambda s: s[-1],
    }[mode]
    return torch.stack([reduce(s) if len(s) else s.sum(0) for s in sequences(x, offsets)])


def sequence_max(x, offsets):
    none = torch.full(x.shape[1:], -1)
    rows = [begin + s.max(0)[1] if len(s) else none for begin, s in zip(offsets, sequences(x, offsets), strict=False)]
    return pool(x, offsets, "max"), torch.stack(rows)


def softmax(x, offsets):
    return torch.cat([s.softmax(0) for s in sequences(x, offsets)])


def scale(x, offsets, factors):
    return x * factors.repeat_interleave(offsets.diff())[:, None]


def context_project(x, offsets, start, length, padding=None):
    before, after = max(0, -start), max(0, start + length - 1)
    table = x.new_zeros(before + after, x.shape[1]) if padding is None else padding
    rows = []
    for s in sequences(x, offsets):
        extended = torch.cat([table[:before], s, table[before:]])
        rows.append(torch.cat([extended[before + start + j :][: len(s)] for j in range(length)], 1))
    return torch.cat(rows)


def pad(x, offsets, max_length):
    return torch.stack([F.pad(s, (0, 0, 0, max_length - len(s))) for s in sequences(x, offsets)], 1)


def unpad(padded, offsets, rows=None):
    return torch.cat([stream[:n] for stream, n in zip(padded.unbind(1), offsets.diff().tolist(), strict=True)])


def batch_order(offsets, reverse):
    spans = [list(range(*ends))[:: -1 if reverse else 1] for ends in itertools.pairwise(offsets.tolist())]
    steps = itertools.zip_longest(*sorted(spans, key=len, reverse=True))
    return torch.tensor([row for step in steps for row in step if row is not None], dtype=torch.int64)


def im2col(x, kernel, stride, padding, dilation, layout):
    rank = len(kernel)
    x = F.pad(x, [padding[axis + end] for axis in reversed(range(rank)) for end in (0, rank)])
    room = [n - (k - 1) * d for n, k, d in zip(x.shape[2:], kernel, dilation, strict=True)]
    taps = []
    for tap in itertools.product(*map(range, kernel)):
        reach = [slice(t * d, t * d + n, s) for t, d, n, s in zip(tap, dilation, room, stride, strict=True)]
        taps.append(x[(..., *reach)].flatten(2))
    columns = torch.stack(taps, 2).flatten(1, 2)
    return columns.mT if layout == "ocf" else columns


def col2im(columns, size, kernel, stride, padding, dilation, layout):
    channels = columns.shape[2 if layout == "ocf" else 1] // torch.Size(kernel).numel()
    pixels = torch.arange(1.0, channels * torch.Size(size).numel() + 1, dtype=torch.float64).view(1, channels, *size)
    sources = im2col(pixels, kernel, stride, padding, dilation, layout).flatten().long()
    sums = columns.new_zeros(len(columns), pixels.numel() + 1).index_add(1, sources, columns.flatten(1))
    return sums[:, 1:].reshape(len(columns), channels, *size)


def maxout(x, groups):
    return x.unflatten(1, (x.shape[1] // groups, groups)).max(2)[0]


def cross_map_norm(x, size, alpha, beta):
    squares = F.pad(x.square().movedim(1, -1), ((size - 1) // 2, size // 2)).movedim(-1, 1)
    return x * (1 + alpha * sum(squares[:, j : j + x.shape[1]] for j in range(size))) ** -beta


def cos_sim(x, y):
    return (x * y).sum(1) / (x.norm(dim=1) * y.norm(dim=1)).clamp(min=1e-300)


def cross_entropy(p, labels):
    return -(labels * p.log()).sum(1) if labels.dim() == 2 else -p.gather(1, labels[:, None])[:, 0].log()
