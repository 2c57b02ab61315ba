"""One pass over a corpus before training: it checks every utterance, counts classes and fits the transforms."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from ..io.source import Array
from .pipeline import Fitter, Pipeline
from .reader import DataError, Reader, Slots, UtteranceError, frame_count

_LISTED = 20  # problems in one message


class CorpusError(DataError):
    """Some of `total` utterances are unusable. The message names the first ones, and `problems` holds them all.

    `usable` counts the utterances that skipping them would leave.
    """

    def __init__(self, problems: list[UtteranceError], total: int, usable: int = 0) -> None:
        super().__init__(problems, total, usable)
        self.problems, self.total, self.usable = problems, total, usable

    def __str__(self) -> str:
        lines = [f"{len(self.problems)} of {self.total} utterances are unusable:", *map(str, self.problems[:_LISTED])]
        more = len(self.problems) - _LISTED
        return "\n  ".join(lines + [f"and {more} more"] * (more > 0))


@dataclass(frozen=True)
class Survey:
    """What one pass over a corpus found.

    Attributes:
        reader: the valid utterances, with their lengths known.
        frames: how many frames they have.
        dims: each slot's width before the transforms; 0 for one integer a frame.
        class_counts: for each slot of labels, how often each class occurs.
        problems: the utterances that were left out, with the reasons.
        notes: remarks for the user.
        digests: a hash of each slot's content. Only `survey_audio` gives these.
    """

    reader: Reader
    frames: int
    dims: dict[str, int]
    class_counts: dict[str, Array]
    problems: list[UtteranceError]
    notes: list[str]
    digests: dict[str, str] = field(default_factory=dict)


def _dims(slots: Slots) -> dict[str, int]:
    return {slot: values.shape[1] if values.ndim == 2 else 0 for slot, values in slots.items()}


def _fault(slot: str, values: Array, classes: int | None, unit: str) -> str | None:
    if values.dtype.kind != "f":
        least = -1 if values.ndim == 2 else 0  # sets of ids are filled up with -1
        if values.min(initial=0) < least or (classes is not None and values.max(initial=0) >= classes):
            at = tuple(np.argwhere((values < least) | (values >= (classes or np.inf)))[0])
            bounds = "negative" if classes is None else f"outside 0 to {classes - 1}"
            return f"label {values[at]} at {unit} {at[0]} of {slot!r} is {bounds}"
    elif not (finite := np.isfinite(values)).all():
        frame, column = np.argwhere(~finite)[0]
        return f"{slot!r} has the non-finite value {values[frame, column]} at frame {frame}, column {column}"
    elif classes is not None and values.shape[1] != classes:
        return (
            f"{slot!r} holds real numbers of width {values.shape[1]}, not class ids or soft labels of width {classes}"
        )
    return None


def usable_part(
    reader: Reader, lengths: Mapping[int, tuple[int, int]], problems: list[UtteranceError], skip: bool
) -> Reader:
    """The utterances whose frames and tokens `lengths` counts. Unless `skip`, any `problems` raise a `CorpusError`."""
    if problems and not (skip and lengths):
        raise CorpusError(problems, len(reader), len(lengths))
    if not lengths:
        raise DataError("the data holds no frames")
    usable = reader.subset(lengths)
    usable.lengths, usable.token_lengths = np.array(list(lengths.values()), np.int64).T.copy()
    return usable


def survey(
    reader: Reader,
    transforms: Mapping[str, Pipeline] | None = None,
    classes: Mapping[str, int] | None = None,
    *,
    skip: bool = False,
    progress: Callable[[int], object] | None = None,
    fits: Callable[[Slots], str | None] | None = None,
) -> Survey:
    """Reads every utterance of `reader` once, to check it and to fit the `transforms`. Returns a `Survey`.

    It finds missing keys, unequal lengths and widths, labels outside `classes`, non-finite values and bad entries. They
    raise a `CorpusError`, unless `skip` leaves those utterances out. A corrupt file always raises, at once.

    Args:
        classes: the number of classes of each slot that holds labels.
        progress: called with 1 for each utterance.
        fits: given an utterance's slots, returns any further reason why it is unusable, or None.
    """
    transforms, classes = transforms or {}, classes or {}
    fitters = {slot: Fitter(pipeline) for slot, pipeline in transforms.items() if len(pipeline)}
    counts = {slot: np.zeros(count) for slot, count in classes.items()}
    dims: dict[str, int] = {}
    lengths: dict[int, tuple[int, int]] = {}  # frames and tokens
    problems, notes = [], list(reader.notes)

    def examine(index: int, weight: float) -> None:
        key, slots = reader.keys[index], reader[index]
        if not frame_count(slots):
            notes.append(f"utterance {key} has no frames")
            return
        if absent := [slot for slot in (*transforms, *classes) if slot not in slots]:
            raise UtteranceError(key, f"it has the slots {list(slots)}, and no {absent[0]!r}")
        if dims and _dims(slots) != dims:
            raise UtteranceError(key, f"its widths are {_dims(slots)}, but the earlier utterances' are {dims}")
        units = dict.fromkeys(slots, "frame") | dict.fromkeys(reader.token_slots, "token")
        found = [_fault(slot, values, classes.get(slot), units[slot]) for slot, values in slots.items()]
        if faults := [fault for fault in (*found, fits and fits(slots)) if fault]:
            raise UtteranceError(key, "; ".join(faults))
        prepared = {slot: fitter.host.read(reader, index, slot, slots[slot]) for slot, fitter in fitters.items()}
        for slot, values in prepared.items():
            fitters[slot].add(values, weight)
        for slot, total in counts.items():
            if slots[slot].dtype.kind == "f":
                total += weight * slots[slot].sum(0, np.float64)
            else:
                np.add.at(total, slots[slot][slots[slot] >= 0].astype(np.intp), weight)
        dims.update(_dims(slots))
        lengths[index] = frame_count(slots), reader.token_count(slots)

    for index, weight in enumerate(reader.weights.tolist()):
        try:
            examine(index, weight)
        except UtteranceError as problem:
            problems.append(UtteranceError(problem.key, problem.reason))  # without the traceback and its arrays
        if progress:
            progress(1)
    sound = usable_part(reader, lengths, problems, skip)
    for slot, fitter in fitters.items():
        transforms[slot].output_dim(dims[slot])
        fitter.finish()
    return Survey(sound, int(sound.lengths.sum()), dims, counts, problems, notes)
