"""What every reader is, and the readers made from other readers."""

from __future__ import annotations

import abc
import bisect
import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..io.source import Array

Slots = dict[str, Array]


class DataError(ValueError):
    """The files are sound, but what they hold cannot be trained on."""


class UtteranceError(DataError):
    """The utterance `key` is unusable, for that `reason`."""

    def __init__(self, key: str, reason: str) -> None:
        super().__init__(key, reason)
        self.key, self.reason = key, reason

    def __str__(self) -> str:
        return f"utterance {self.key}: {self.reason}"


def frame_count(slots: Slots) -> int:
    return len(next(iter(slots.values())))


def one_row(key: str, slot: str, values: Array) -> Array:
    """An utterance's vector as `[1, width]`, or its one class id as `[1]`."""
    if values.dtype.kind in "iub" and values.size == 1:
        return values.reshape(1)
    if values.dtype.kind != "f" or not values.size or values.shape[:-1] not in ((), (1,)):
        raise UtteranceError(key, f"{slot!r} is {values.dtype} {values.shape}, not one vector or one class id")
    return values.reshape(1, -1)


def _transcript(key: str, slot: str, values: Array) -> Array:
    if not values.size:
        return np.empty(0, np.int64)
    if values.ndim != 1 or values.dtype.kind not in "iu":
        raise UtteranceError(key, f"{slot!r} is {values.dtype} {values.shape}, not a vector of token ids")
    return values


def _has_one_row(slots: Slots) -> bool:
    """Whether a slot looks like one vector, which has become a column, or like one label."""
    return any(len(values) == 1 or values.shape[1:] == (1,) for values in slots.values())


def cmvn_statistics(features: Array) -> Array:
    """Kaldi's `2 x (width + 1)` form: the sums and the count, then the sums of squares."""
    values, statistics = features.astype(np.float64), np.zeros((2, features.shape[1] + 1))
    statistics[0, -1] = len(values)
    statistics[0, :-1], statistics[1, :-1] = np.einsum("nd->d", values), np.einsum("nd,nd->d", values, values)
    return statistics


class Reader(abc.ABC):
    """Utterances by index. Each maps a slot's name to a `frames x width` matrix, or to one integer a frame.

    The slots in `per_utterance` are on the sequence axis instead: each is one row, or one integer, as `[1, ...]`.
    Those in `token_slots` are transcripts: integers, with a length of their own.

    A subclass sets `keys` and defines `load`. Buffers call `load` from a background thread.
    """

    keys: Sequence[str]
    speakers: Mapping[str, str] | None = None  # by key
    per_utterance: Collection[str] = ()
    token_slots: Collection[str] = ()
    notes: Sequence[str] = ()  # what the user should know, though it stops nothing
    sparse: Collection[str] = ()  # the slots whose rows are sets of ids, filled up with -1
    repeatable = False  # whether `load` gives the same every time, so that a buffer may keep what it has read

    def __init_subclass__(cls) -> None:
        cls.repeatable = vars(cls).get("repeatable", False)  # not inherited: a subclass may add random changes

    @abc.abstractmethod
    def load(self, index: int) -> Mapping[str, Any]:
        """The slots of utterance `index`, by name."""

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: int) -> Slots:
        """The slots with a row for each frame come first."""
        key, slots, rows = self.keys[index], {}, {}
        for slot, value in self.load(index).items():
            values = np.asarray(value)
            if slot in self.per_utterance:
                rows[slot] = one_row(key, slot, values)
                continue
            if slot in self.token_slots:
                rows[slot] = _transcript(key, slot, values)
                continue
            if values.ndim not in (1, 2) or values.dtype.kind not in "fiub":
                raise UtteranceError(key, f"{slot!r} is {values.dtype} {values.shape}, not frames x width numbers")
            slots[slot] = values[:, None] if values.ndim == 1 and values.dtype.kind == "f" else values
        if len({len(values) for values in slots.values()}) != 1:
            counts = ", ".join(f"{slot!r} has {len(values)} frames" for slot, values in slots.items())
            counts += "; a vector or a label for the whole utterance belongs in per_utterance" * _has_one_row(slots)
            raise UtteranceError(key, f"unequal lengths: {counts}" if slots else "it has no slots")
        return slots | rows

    def __iter__(self) -> Iterator[Slots]:
        return map(self.__getitem__, range(len(self)))

    @functools.cached_property
    def lengths(self) -> Array:
        """Each utterance's frames. Found by one pass over the data, unless `survey` has made it."""
        return np.fromiter(map(frame_count, self), np.int64, len(self))

    @functools.cached_property
    def token_lengths(self) -> Array:
        """Each utterance's tokens, in the longest of its `token_slots`. Found as `lengths` is."""
        if not self.token_slots:
            return np.zeros(len(self), np.int64)
        return np.fromiter(map(self.token_count, self), np.int64, len(self))

    def token_count(self, slots: Slots) -> int:
        """The length of the longest transcript among one utterance's slots."""
        return max((len(slots[slot]) for slot in self.token_slots if slot in slots), default=0)

    @property
    def weights(self) -> Array:
        """How many times an epoch each utterance is used, on average."""
        return np.ones(len(self))

    def speaker(self, index: int) -> str:
        """The speaker of utterance `index`, or its key if none is known."""
        key = self.keys[index]
        return key if self.speakers is None else self.speakers.get(key, key)

    def cmvn(self, index: int, slot: str) -> Array:
        """Kaldi's CMVN statistics of `slot`, over the valid utterances of the speaker of utterance `index`."""
        if self.speakers is None:
            raise DataError('speaker CMVN needs utt2spk or CMVN statistics; or else set per = "utterance"')
        speaker = self.speaker(index)
        if (speaker, slot) not in self._cmvn:
            own = self.features(index, slot)
            total = cmvn_statistics(own[:0, None] if own.ndim == 1 else own[:0])
            for member in self._members[speaker]:
                try:
                    features = self.features(member, slot)
                except UtteranceError:  # reported when it is read for itself
                    continue
                if features.shape[1:] == (total.shape[1] - 1,) and np.isfinite(features).all():
                    total += cmvn_statistics(features)
            self._cmvn[speaker, slot] = total
        return self._cmvn[speaker, slot]

    def features(self, index: int, slot: str) -> Array:
        """One `slot` of utterance `index`, which may be there although the others are not."""
        return self[index][slot]

    @functools.cached_property
    def _cmvn(self) -> dict[tuple[str, str], Array]:
        return {}

    @functools.cached_property
    def _members(self) -> dict[str, list[int]]:
        members: dict[str, list[int]] = {}
        for index in range(len(self)):
            members.setdefault(self.speaker(index), []).append(index)
        return members

    def origin(self, index: int) -> tuple[Reader, int]:
        """The reader that an utterance comes from, behind any subsets and mixtures, and its index there."""
        return self, index

    def subset(self, indices: Iterable[int]) -> Reader:
        """A reader of the utterances at `indices`, in that order."""
        return _Subset(self, [int(index) for index in indices])

    def with_tokens(self, slots: Collection[str]) -> Reader:
        """The same utterances, in which `slots` are transcripts too."""
        if set(slots) <= set(self.token_slots):
            return self
        view = MixedReader([self])
        view.token_slots = (*self.token_slots, *slots)
        return view

    def hold_out(self, fraction: float = 0.1, seed: int = 0, *, by_speaker: bool = True) -> tuple[Reader, Reader]:
        """Readers for training and validation. The second has `fraction` of the speakers, and at least one.

        `seed` chooses them. Without `by_speaker`, it has that share of the utterances instead.
        """
        if not 0 < fraction < 1:
            raise ValueError(f"the fraction held out must be between 0 and 1, not {fraction}")
        members = self._members if by_speaker else {str(index): [index] for index in range(len(self))}
        speakers = sorted(members)
        if len(speakers) < 2:
            kind = "speakers" if by_speaker else "utterances"
            raise DataError(f"holding {kind} out needs two or more, not {len(speakers)}; give validation data")
        count = min(max(1, round(fraction * len(speakers))), len(speakers) - 1)
        held = np.zeros(len(self), bool)
        for choice in np.random.default_rng(seed).permutation(len(speakers))[:count]:
            held[members[speakers[choice]]] = True
        training, validation = self.subset(np.flatnonzero(~held)), self.subset(np.flatnonzero(held))
        validation.notes = ()
        return training, validation


class _View(Reader):
    """A reader whose utterances are other readers'."""

    @abc.abstractmethod
    def _origin(self, index: int) -> tuple[Reader, int]: ...

    def origin(self, index: int) -> tuple[Reader, int]:
        reader, index = self._origin(index)
        return reader.origin(index)

    def load(self, index: int) -> Mapping[str, Any]:
        reader, index = self._origin(index)
        return reader.load(index)

    def speaker(self, index: int) -> str:
        reader, index = self._origin(index)
        return reader.speaker(index)

    def features(self, index: int, slot: str) -> Array:
        reader, index = self._origin(index)
        return reader.features(index, slot)

    def cmvn(self, index: int, slot: str) -> Array:
        reader, index = self._origin(index)
        return reader.cmvn(index, slot)


class _Subset(_View):
    def __init__(self, reader: Reader, indices: list[int]) -> None:
        self._reader, self._indices = reader, indices
        self.keys = [reader.keys[index] for index in indices]
        self.notes, self.per_utterance, self.token_slots = reader.notes, reader.per_utterance, reader.token_slots
        self.repeatable = reader.repeatable
        for known in vars(reader).keys() & {"lengths", "token_lengths"}:
            setattr(self, known, getattr(reader, known)[indices])

    def _origin(self, index: int) -> tuple[Reader, int]:
        return self._reader, self._indices[index]

    @property
    def weights(self) -> Array:
        return self._reader.weights[self._indices]


class MixedReader(_View):
    """Several `readers` with the same slots, shuffled together.

    `weights` says how much of each a training epoch uses: 2 gives it twice, and 0.5 gives a new random half.
    """

    def __init__(self, readers: Sequence[Reader], weights: Sequence[float] | None = None) -> None:
        self._readers = list(readers)
        self._weights = [1.0] * len(readers) if weights is None else list(weights)
        if not readers or len(self._weights) != len(readers) or not all(0 < w < np.inf for w in self._weights):
            raise ValueError(f"expected a positive weight for each of one or more readers, not {self._weights}")
        self.per_utterance, self.token_slots = readers[0].per_utterance, readers[0].token_slots
        for kind in "per_utterance", "token_slots":
            if any(set(getattr(reader, kind)) != set(getattr(self, kind)) for reader in readers):
                raise ValueError(f"readers that are mixed must have the same {kind.removesuffix('_slots')} slots")
        self.repeatable = all(reader.repeatable for reader in readers)
        self._starts = [0, *itertools.accumulate(map(len, readers))]
        self.keys = [key for reader in readers for key in reader.keys]
        self.notes = [note for reader in readers for note in reader.notes]

    def _origin(self, index: int) -> tuple[Reader, int]:
        index = range(len(self))[index]
        part = bisect.bisect_right(self._starts, index) - 1
        return self._readers[part], index - self._starts[part]

    @property
    def weights(self) -> Array:
        return np.concatenate([part.weights * w for part, w in zip(self._readers, self._weights, strict=True)])
