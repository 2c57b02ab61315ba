"""Axes: what the rows of a value mean.

Every axis is a fixed grid of `steps` by `streams`, and row `t * streams + b` is step `t` of stream `b`. Only the
tensors that say which rows are valid, and where sequences start, change between batches, so a step is one CUDA graph.
The input's time is the root. The other axes are derived from it, on the device, at the start of each forward pass.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ..ops import bare


class Axis:
    """The input's time, and the base of the derived axes.

    Args:
        max_sequences: how many sequences a stream may hold in one chunk. It sizes the derived axes.
        guard: a float64 that becomes NaN for a batch with a bad length or too many sequences, and 0 for any other.

    Attributes:
        lengths: int64 [streams], each stream's valid steps.
        mask: bool [rows], False for padding.
        scored: bool [rows], the valid rows that also have a label.
        reset: bool [steps, streams], True at the first step of a sequence.
        advance: int64 [streams], after how many steps to keep the state; or None for after all.
        number, begin, end: int64 [steps, streams], filled only after `track`. Which of its stream's sequences a row is
            in, and that sequence's steps. `begin` is negative for one that goes on from the last chunk.
        stride: how many frames of the input one step spans.
        per_sequence: whether this is the axis with one row for each sequence.
        device: where these tensors are.
    """

    parent: Axis | None = None
    stride = 1
    per_sequence = False

    def __init__(
        self, steps: int, streams: int, device: torch.device, max_sequences: int = 1, guard: Tensor | None = None
    ) -> None:
        self.steps, self.streams, self.rows, self.device = steps, streams, steps * streams, device
        self.max_sequences, self._guard = min(max_sequences, steps), guard
        self.lengths = torch.full((streams,), steps, device=device)
        self.mask = torch.ones(self.rows, dtype=torch.bool, device=device)
        self.scored, self.reset = self.mask.clone(), ~self.grid(self.mask)
        self._masks = self.lengths[:, None], self.grid(self.mask), self.reset, self.grid(self.scored)
        self.advance: Tensor | None = None
        self.times = torch.arange(steps, device=device)[:, None]
        self.stream_numbers = torch.arange(streams, device=device)
        self.tracked = False
        self._derived: dict[object, Axis] = {}
        self.filled_by_layers: dict[object, Axis] = {}  # of the root: the axes that are not in its `family`

    @property
    def name(self) -> str:
        """What error messages call this axis."""
        return "time"

    @property
    def root(self) -> Axis:
        """The input's time axis, from which this one derives."""
        return self.parent.root if self.parent else self

    @property
    def is_regrouped(self) -> bool:
        """Whether its lengths come from a layer, and so do not follow from the input's and a stride."""
        return self not in self.root.family()

    @property
    def ends(self) -> Tensor:
        """int64 [streams]: after how many steps the state is kept for the next chunk."""
        return self.lengths if self.advance is None else self.advance

    def grid(self, rows: Tensor) -> Tensor:
        """`[rows, ...]` seen as `[steps, streams, ...]`."""
        return rows.unflatten(0, (self.steps, self.streams))

    def strided(self, stride: int) -> Axis:
        """The axis of steps 0, `stride`, `2 * stride`... of each sequence."""
        if stride > 1 and stride not in self._derived:
            self._derived[stride] = StridedAxis(self, stride)
        return self._derived.get(stride, self)

    def sequences(self) -> Axis:
        """The axis with one row for each sequence."""
        root = self.root
        if "sequence" not in root._derived:
            root._derived["sequence"] = SequenceAxis(root)
        return root._derived["sequence"]

    def tokens(self, name: str, max_tokens: int) -> TokenAxis:
        """The axis of the transcripts in the input `name`, which have up to `max_tokens` tokens each."""
        sequences = self.sequences()
        sequences._derived[name] = axis = TokenAxis(sequences, name, max_tokens)
        return axis

    def spans(self) -> tuple[Tensor, Tensor]:
        """For each row of the sequence axis, int64: the row here at which that sequence starts, and its steps.

        The axis must be tracked. A row with no sequence has no steps, and starts at some row.
        """
        count = self.sequences().steps
        numbers = torch.where(self.grid(self.mask), self.number, count).t().contiguous()
        wanted = torch.arange(count + 1, device=self.device).expand(self.streams, -1).contiguous()
        firsts = torch.searchsorted(numbers, wanted).t()
        starts = torch.add(self.stream_numbers, firsts[:-1].clamp(max=self.steps - 1), alpha=self.streams)
        return starts.flatten(), firsts.diff(dim=0).flatten()

    def family(self) -> Iterator[Axis]:
        """This axis and all that are derived from it, each after its parent."""
        yield self
        for axis in self._derived.values():
            yield from axis.family()

    def track(self) -> None:
        """Asks for `number`, `begin` and `end`."""
        if not self.tracked:
            self.number, self.begin, self.end = self.lengths.new_zeros(3, self.steps, self.streams)
            self.age = self.lengths.new_zeros(self.streams, 1)  # the steps that each stream's last sequence has had
            self.tracked = True

    def mark(self, lengths: Tensor | None, reset: Tensor | None, scored: Tensor | None) -> None:
        """Sets the attributes `lengths`, `reset`, `scored` and `mask` for a new batch, with one kernel.

        None stands for full streams, no reset, and a label at every step.
        """
        bare.mask_steps(lengths, reset, scored, *self._masks, self._guard)

    def prepare(self) -> None:
        """Brings the axis in line with its parent and its masks. Call it once a pass: it moves `age` on."""
        if self.tracked:
            self._find_sequences(self.number)

    def begin_pass(self, counter: Tensor | None) -> None:
        """Prepares this root and its whole family. It also adds 1 to `counter`, where it can in the same launch."""
        if self.tracked:
            self._find_sequences(self.number, counter)
        elif counter is not None:
            counter.add_(1)
        for axis in list(self.family())[1:]:
            axis.prepare()

    def _find_sequences(self, number: Tensor | None, counter: Tensor | None = None) -> None:
        rows = self._derived.get("sequence")
        counted = (rows.lengths[:, None], rows.reset, self._guard) if rows else (None, None, None)
        found = self.age, number, self.begin, self.end, *counted
        bare.find_sequences(self.lengths, self.reset, self.advance, *found, counter)


class StridedAxis(Axis):
    """A sequence of n steps keeps `ceil(n / stride)` of them, wherever it starts and however it is cut into chunks.

    `centres` holds the parent's row for each row, and `kept` the row for each of the parent's. Both have -1 for none.
    """

    parent: Axis

    def __init__(self, parent: Axis, stride: int) -> None:
        most = parent.max_sequences
        super().__init__((parent.steps + most * (stride - 1)) // stride, parent.streams, parent.device, most)
        self.parent, self.step, self.stride = parent, stride, parent.stride * stride
        self.centres, self.kept = self.lengths.new_zeros(self.rows), self.lengths.new_zeros(parent.rows)
        self._advance = self.lengths.clone()
        parent.track()
        parent.sequences()  # which reports a stream that has too many

    @property
    def name(self) -> str:
        return f"{self.parent.name}/{self.step}"

    def prepare(self) -> None:
        parent, (lengths, *masks) = self.parent, self._masks
        self.advance = None if parent.advance is None else self._advance
        given = parent.lengths, parent.advance, parent.number, parent.begin, parent.reset, parent.grid(parent.scored)
        counts = lengths, None if self.advance is None else self.advance[:, None], self.number if self.tracked else None
        bare.stride_steps(*given, self.step, *counts, self.grid(self.centres), parent.grid(self.kept), *masks)
        if self.tracked:
            self._find_sequences(None)


class SequenceAxis(Axis):
    """Step `s` of a stream is its sequence number `s` in the chunk. Each row is a sequence of one step.

    The parent fills it, with the kernel that finds those sequences.
    """

    parent: Axis
    per_sequence = True

    def __init__(self, parent: Axis) -> None:
        super().__init__(parent.max_sequences, parent.streams, parent.device, parent.max_sequences)
        self.parent, self.scored, self.reset = parent, self.mask, self.grid(self.mask)
        parent.track()

    @property
    def name(self) -> str:
        return "sequence"

    def strided(self, stride: int) -> Axis:
        return self


class TokenAxis(Axis):
    """Transcripts, whose lengths are their own. Stream `s * B + b` holds that of the row `[s, b]` of the sequence axis.

    `given` is int64 [steps, streams]: the ids as the caller gives them, with -1 after each transcript.
    """

    parent: Axis

    def __init__(self, parent: Axis, source: str, max_tokens: int) -> None:
        super().__init__(max_tokens, parent.rows, parent.device)
        self.parent, self._source = parent, source
        self.given = self.lengths.new_full((self.steps, self.streams), -1)
        self._firsts = (self.times == 0).repeat(1, self.streams)

    @property
    def name(self) -> str:
        return f"tokens of {self._source}"

    def strided(self, stride: int) -> Axis:
        if stride > 1:
            raise ValueError(f"the axis {self.name} takes no stride")
        return self

    def sequences(self) -> Axis:
        raise ValueError(f"the axis {self.name} cannot be pooled, or joined with one row for each sequence")

    def prepare(self) -> None:
        self.mark(((self.given != -1) & self.parent.mask).sum(0), self._firsts, None)
        super().prepare()
