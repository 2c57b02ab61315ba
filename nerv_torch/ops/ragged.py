"""From a ragged batch, `x [T, D]` with `offsets [B + 1]`, to the other layouts of sequences, and back."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ._library import kernel
from ._op import Needs, Op, like
from ._torch_private import assume
from .index import copy_rows_by_idx
from .sequence import sequence_scale


def _padded(x: Tensor, offsets: Tensor, steps: int, batch_first: bool) -> Tensor:
    batch = offsets.shape[0] - 1
    return x.new_empty((batch, steps, x.shape[1]) if batch_first else (steps, batch, x.shape[1]))


_write_pad = kernel("sequence_pad", "Tensor x, Tensor offsets, bool batch_first, Tensor(a!) out")
_write_unpad = kernel("sequence_unpad", "Tensor padded, Tensor offsets, bool batch_first, Tensor(a!) out")
_pad = Op(
    "sequence_pad",
    "Tensor x, Tensor offsets, SymInt max_length, bool batch_first=False",
    _padded,
    write=lambda x, offsets, steps, batch_first, out: _write_pad(x, offsets, batch_first, out),
)
_unpad = Op(
    "sequence_unpad",
    "Tensor padded, Tensor offsets, SymInt rows, bool batch_first=False",
    lambda padded, offsets, rows, batch_first: padded.new_empty(rows, padded.shape[2]),
    write=lambda padded, offsets, rows, batch_first, out: _write_unpad(padded, offsets, batch_first, out),
)
_to_batch = Op("sequence2batch", "Tensor x, Tensor offsets, bool reverse=False", like)
_to_batch_with_order = Op(
    "sequence2batch_with_order",
    "Tensor x, Tensor offsets, bool reverse=False",
    lambda x, offsets, reverse: (like(x), offsets.new_empty(2, offsets.shape[0] - 1)),
    outputs=("out", "order"),
)
_from_batch = Op("batch2sequence", "Tensor x, Tensor offsets, bool reverse=False", like)


def sequence_pad(
    x: Tensor,
    offsets: Tensor,
    max_length: int | None = None,
    *,
    batch_first: bool = False,
    norm_by_times: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """A ragged batch as `[max_length, B, D]`, with zeros after each sequence.

    Args:
        x, offsets: a ragged batch, `[T, D]` and int64 `[B + 1]`.
        max_length: a longer sequence is an error. With neither this nor `out`, the call waits for the device to learn
            the longest.
        batch_first: gives `[B, max_length, D]`.
        norm_by_times: divides each sequence by its length.
        out: receives the result, with no autograd.
    """
    if out is not None:
        _check_size("sequence_pad", out, int(batch_first), max_length)
    elif max_length is None:
        max_length = longest(x, offsets)
    return _pad(_by_length(x, offsets) if norm_by_times else x, offsets, max_length, batch_first, out=out)


def sequence_unpad(
    padded: Tensor,
    offsets: Tensor,
    rows: int | None = None,
    *,
    batch_first: bool = False,
    norm_by_times: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """The ragged batch `[rows, D]` of a padded one.

    Args:
        padded: `[steps, B, D]`, or with `batch_first` `[B, steps, D]`.
        offsets: int64 `[B + 1]`: where each sequence starts in the result, and then the number of rows.
        rows: that number. With neither this nor `out`, the call waits for the device to learn it.
        norm_by_times: divides each sequence by its length.
        out: receives the result, with no autograd.
    """
    if out is not None:
        _check_size("sequence_unpad", out, 0, rows)
    elif rows is None:
        rows = _size(offsets.flatten()[-1:].sum(), padded.shape[:2].numel())
    if not norm_by_times:
        return _unpad(padded, offsets, rows, batch_first, out=out)
    x = _unpad(padded, offsets, rows if out is None else len(out), batch_first)
    return _by_length(x, offsets, out)


def sequence2batch(x: Tensor, offsets: Tensor, reverse: bool = False, *, out: Tensor | None = None) -> Tensor:
    """The rows `[T, D]` in a PackedSequence's order: step by step, and within a step from the longest sequence down.

    Args:
        x, offsets: a ragged batch, `[T, D]` and int64 `[B + 1]`.
        reverse: each sequence runs from its last frame to its first.
        out: receives the result, with no autograd.
    """
    return _to_batch(x, offsets, reverse, out=out)


def sequence2batch_with_order(x: Tensor, offsets: Tensor, reverse: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """The rows of `sequence2batch`, and the order into which it sorted the sequences.

    Args:
        x, offsets, reverse: as in `sequence2batch`.

    Returns:
        The rows `[T, D]`, and a PackedSequence's `sorted_indices` and `unsorted_indices`, both int64 `[B]`: the
        sequences from the longest down, with ties in their first order, and the place of each sequence in that list.
    """
    rows, order = _to_batch_with_order(x, offsets, reverse)
    return rows, order[0], order[1]


def batch2sequence(x: Tensor, offsets: Tensor, reverse: bool = False, *, out: Tensor | None = None) -> Tensor:
    """Undoes `sequence2batch`, and gives the ragged batch `[T, D]`.

    Args:
        x: `[T, D]`, in the order of the time steps.
        offsets, reverse: as they were given to `sequence2batch`.
        out: receives the result, with no autograd.
    """
    return _from_batch(x, offsets, reverse, out=out)


def to_packed(x: Tensor, offsets: Tensor) -> PackedSequence:
    """The PackedSequence of the ragged batch `x [T, D]` with `offsets [B + 1]`.

    It cannot hold an empty sequence. It keeps its sizes on the host, so this waits for the device.
    """
    data, order, inverse = sequence2batch_with_order(x, offsets)
    lengths = offsets.diff().cpu()
    if not len(lengths) or lengths.min() <= 0 or lengths.sum() != len(x):
        raise ValueError(f"to_packed: needs one or more sequences, none empty, of {len(x)} rows; got lengths {lengths}")
    return PackedSequence(data, conjugate(lengths), order, inverse)


def from_packed(packed: PackedSequence) -> tuple[Tensor, Tensor]:
    """The ragged batch `x [T, D]` and `offsets [B + 1]` of `packed`, in the order that it had before packing."""
    data, batch_sizes, _, inverse = packed
    lengths = conjugate(batch_sizes).to(data.device, non_blocking=True)
    if inverse is None:
        offsets = offsets_of(lengths)
        return batch2sequence(data, offsets), offsets
    # torch's sort is not stable, so sequences of one length may be packed in another order than sequence2batch's.
    lengths = lengths[inverse]
    offsets = offsets_of(lengths)
    sequence = torch.repeat_interleave(lengths, output_size=len(data))
    step = torch.arange(len(data), device=data.device) - offsets[sequence]
    steps = offsets_of(batch_sizes).to(data.device, non_blocking=True)
    return copy_rows_by_idx(data, steps[step] + inverse[sequence]), offsets


def to_jagged(x: Tensor, offsets: Tensor) -> Tensor:
    """The ragged batch `x [T, D]` with `offsets [B + 1]`, as a jagged nested tensor `[B, *, D]` in the same memory."""
    return torch.nested.nested_tensor_from_jagged(x, offsets)


def from_jagged(nested: Tensor) -> tuple[Tensor, Tensor]:
    """The ragged batch `x [T, D]` and `offsets [B + 1]` of the jagged tensor `nested [B, *, D]`.

    They share its memory unless it has holes.
    """
    if nested.layout != torch.jagged or nested.dim() != 3 or not isinstance(nested.size(2), int):
        raise ValueError("from_jagged: expected a nested tensor [B, *, D] with layout=torch.jagged")
    x, offsets, lengths = nested.values(), nested.offsets().long(), nested.lengths()  # type: ignore[attr-defined]
    if lengths is None:
        return x, offsets
    closed = offsets_of(lengths)
    shifts = torch.repeat_interleave(offsets[:-1] - closed[:-1], lengths)
    return copy_rows_by_idx(x, shifts + torch.arange(len(shifts), device=x.device)), closed


def offsets_of(lengths: Tensor) -> Tensor:
    """The offsets `[B + 1]` of sequences with these `lengths [B]`: 0, and then their running sum."""
    if not isinstance(lengths, Tensor) or lengths.dim() != 1 or lengths.is_floating_point():
        raise TypeError(f"offsets_of: lengths must be a tensor of integers with one axis, got {lengths!r}")
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))


def longest(x: Tensor, offsets: Tensor) -> int:
    """The length of a ragged batch's longest sequence. It waits for the device."""
    return _size(offsets.diff().max().clamp(min=1), x.shape[:1].numel()) if offsets.numel() > 1 else 0


def conjugate(sizes: Tensor) -> Tensor:
    """How many of `sizes` exceed 0, 1, 2 and so on: a PackedSequence's batch sizes from its lengths, or the reverse."""
    return len(sizes) - sizes.bincount().cumsum(0)[:-1]


def _size(count: Tensor, limit: int) -> int:
    """Bad offsets must reach the kernel, which names them, and not the allocator."""
    size = int(count.clamp(0, limit).item())
    assume(size >= 0)
    return size


def _check_size(name: str, out: Tensor, axis: int, size: int | None) -> None:
    if size is not None and out.shape[axis : axis + 1] != (size,):
        raise RuntimeError(f"{name}: axis {axis} of out must have size {size}, got {list(out.shape)}")


def _by_length(x: Tensor, offsets: Tensor, out: Tensor | None = None) -> Tensor:
    lengths = offsets.diff().to(torch.promote_types(x.dtype, torch.float32))
    return sequence_scale(x, offsets, lengths.reciprocal(), out=out)


@_pad.gradient(lambda x, offsets, steps, batch_first, out: (offsets, x.shape[0], batch_first))
def _(needs: Needs, err: Tensor, offsets: Tensor, rows: int, batch_first: bool) -> tuple[Tensor]:
    return (_unpad(err, offsets, rows, batch_first),)


@_unpad.gradient(lambda padded, offsets, rows, batch_first, out: (offsets, padded.shape[batch_first], batch_first))
def _(needs: Needs, err: Tensor, offsets: Tensor, steps: int, batch_first: bool) -> tuple[Tensor]:
    return (_pad(err, offsets, steps, batch_first),)


def _to_batch_gradient(needs: Needs, err: Tensor, offsets: Tensor, reverse: bool) -> tuple[Tensor]:
    return (_from_batch(err, offsets, reverse),)


for _op in (_to_batch, _to_batch_with_order):
    _op.gradient(lambda x, offsets, reverse, *outputs: (offsets, reverse))(_to_batch_gradient)


@_from_batch.gradient(lambda x, offsets, reverse, out: (offsets, reverse))
def _(needs: Needs, err: Tensor, offsets: Tensor, reverse: bool) -> tuple[Tensor]:
    return (_to_batch(err, offsets, reverse),)
