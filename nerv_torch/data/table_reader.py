"""Kaldi and HTK tables, joined by key into utterances."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from ..io.data_folder import find_tables
from ..io.kaldi import Commands, read_pairs
from ..io.kaldi_objects import Value
from ..io.posterior import Posterior
from ..io.source import Array, EntryError
from ..io.streams import PathLike, line_error, open_file, resolve, split_fields
from .reader import Reader, Slots, UtteranceError, one_row
from .table import Table

_NAMED = 10  # keys in a note


def read_speakers(path: PathLike) -> dict[str, str]:
    """A `utt2spk` file."""
    speakers: dict[str, str] = {}
    with open_file(path) as source:
        for number, key, speaker in read_pairs(source):
            if key in speakers or len(split_fields(speaker)) > 1:
                raise line_error(source, number, f"expected a new utterance and one speaker, not {key} {speaker[:80]}")
            speakers[key] = speaker
    return speakers


class TableReader(Reader):
    """Reads one `Table` for each slot, joined by key. The first table's keys are the utterances.

    Args:
        slots: each slot's specifier, by name.
        per_utterance: further slots, whose tables hold one vector or class id for each utterance, or else for its
            speaker, as Kaldi's i-vectors do.
        utt2spk: the file that gives each utterance's speaker.
        cmvn: a table of the first slot's statistics, by speaker or by utterance, or a file of global statistics with no
            key. Without it they are computed.
        classes: by slot, a width that makes its posteriors soft labels. Otherwise they become class ids.
        sparse: by slot, the most ids that a frame may have. Its posteriors then stay sparse: the slot holds the ids,
            filled up with -1, and the slot `<slot>_values` holds their weights.
        base, states, frame_period, commands: as in `Table`.
    """

    repeatable = True
    sparse: dict[str, int]

    def __init__(
        self,
        slots: Mapping[str, PathLike],
        *,
        per_utterance: Mapping[str, PathLike] | None = None,
        base: PathLike | None = None,
        utt2spk: PathLike | None = None,
        cmvn: PathLike | None = None,
        classes: Mapping[str, int] | None = None,
        sparse: Mapping[str, int] | None = None,
        states: PathLike | None = None,
        frame_period: int = 100_000,
        commands: Commands = "specifier",
    ) -> None:
        if not slots:
            raise ValueError("a reader needs at least one slot")
        self.per_utterance = tuple(per_utterance or ())
        if twice := [slot for slot in self.per_utterance if slot in slots]:
            raise ValueError(f"the slot {twice[0]!r} is given both for each frame and in per_utterance")
        options: Any = {"base": base, "commands": commands, "states": states, "frame_period": frame_period}
        self._tables = {
            slot: Table(specifier, kind="posterior" if slot in (sparse or ()) else "auto", **options)
            for slot, specifier in {**slots, **(per_utterance or {})}.items()
        }
        self.repeatable &= not any(table.runs_commands for table in self._tables.values())
        self._first_slot = next(iter(slots))
        self._first = self._tables[self._first_slot]
        self.classes, self.sparse = dict(classes or {}), dict(sparse or {})
        if unknown := [slot for slot in self.sparse if slot not in slots]:
            raise ValueError(f"the sparse slot {unknown[0]!r} is not one of {list(slots)}")
        self.sets: list[str] = []  # the sparse slots whose values nothing reads, and which must therefore be 1
        self._values_of = {f"{slot}_values": slot for slot in self.sparse}
        self._statistics = None
        if cmvn is not None:
            self._statistics = Table(cmvn, base=base, commands=commands, dtype=np.float64, keyless=True)
        self.keys = list(self._first)
        if utt2spk is not None:
            listed = read_speakers(resolve(utt2spk, base))
            self.speakers = {  # the longest name that is listed comes last, and so stays
                key: listed[name] for key in self.keys for name in self._first.aliases(key)[::-1] if name in listed
            }
        self.notes = [note for slot in slots if (note := self._unused(self._tables[slot]))]

    @classmethod
    def from_folder(
        cls,
        folder: PathLike,
        labels: str | None = None,
        *,
        base: PathLike | None = None,
        commands: Commands = "specifier",
    ) -> Self:
        """Reads a Kaldi data `folder`: `feats.scp` as the slot "feats", with `utt2spk` and `cmvn.scp` if present.

        `labels` is the specifier of the slot "labels". `base` and `commands` are as in `Table`.
        """
        feats, utt2spk, cmvn = find_tables(folder, base)
        slots = {"feats": feats, **({"labels": labels} if labels else {})}
        return cls(slots, base=base, utt2spk=utt2spk, cmvn=cmvn, commands=commands)

    def _match(self, key: str, table: Table) -> str | None:
        return key if table is self._first else table.find(self._first.aliases(key))

    @staticmethod
    def _read(key: str, table: Table, name: str) -> Value:
        try:
            return table[name]
        except EntryError as error:
            raise UtteranceError(key, str(error)) from None

    def _unused(self, table: Table) -> str | None:
        used = {self._match(key, table) for key in self.keys}
        if not (unused := [key for key in table if key not in used]):
            return None
        names = ", ".join(unused[:_NAMED]) + (", ..." if len(unused) > _NAMED else "")
        return (
            f"{len(unused)} of the keys in {table.name} are missing from {self._first.name}, so are not used: {names}"
        )

    def features(self, index: int, slot: str) -> Array:
        key, table = self.keys[index], self._tables[self._values_of.get(slot, slot)]
        name, hint = self._match(key, table), ""
        if name is None and slot in self.per_utterance:
            name = self.speaker(index) if self.speaker(index) in table else None
            hint = "; if its keys are speakers, utt2spk is needed" if self.speakers is None else ", as is its speaker"
        if name is None:
            raise UtteranceError(key, f"it is missing from {table.name}{hint}")
        values = self._as_array(key, slot, self._read(key, table, name))
        return one_row(key, slot, values) if slot in self.per_utterance else values

    def _as_array(self, key: str, slot: str, value: Value) -> Array:
        if (source := self._values_of.get(slot, slot)) in self.sparse:
            if not isinstance(value, Posterior):
                raise UtteranceError(key, f"{source!r} is sparse, so it must hold a posterior, as in [ 3 0.5 17 1 ]")
            if source in self.sets and (value.weights != 1).any():
                raise UtteranceError(key, f"{source!r} has values other than 1, but no layer reads {source}_values")
            try:
                return value.padded(self.sparse[source])[source != slot]
            except ValueError as error:
                raise UtteranceError(key, f"in the sparse slot {source!r}, {error}") from None
        if not isinstance(value, Posterior):
            return value
        if slot in self.classes:
            try:
                return value.dense(self.classes[slot])
            except ValueError as error:
                raise UtteranceError(key, f"in {slot!r}, {error}") from None
        if not value.is_alignment:
            raise UtteranceError(key, f"{slot!r} holds soft labels, so the reader needs its number of classes")
        return value.ids

    def load(self, index: int) -> Slots:
        if self.speakers is not None and self.keys[index] not in self.speakers:
            raise UtteranceError(self.keys[index], "it is missing from utt2spk")
        return {slot: self.features(index, slot) for slot in (*self._tables, *self._values_of)}

    def cmvn(self, index: int, slot: str) -> Array:
        if self._statistics is None or slot != self._first_slot:
            return super().cmvn(index, slot)
        key, speaker = self.keys[index], self.speaker(index)
        name = speaker if speaker in self._statistics else self._match(key, self._statistics)
        if name is not None and (name, slot) in self._cmvn:
            return self._cmvn[name, slot]
        if name is None or isinstance(statistics := self._read(key, self._statistics, name), Posterior):
            hint = "; utt2spk is needed to find its speaker" if self.speakers is None else ""
            raise UtteranceError(key, f"{self._statistics.name} has no statistics for {speaker}{hint}")
        statistics = np.atleast_2d(statistics)
        if name != key:  # an utterance's own are not worth keeping
            self._cmvn[name, slot] = statistics
        return statistics
