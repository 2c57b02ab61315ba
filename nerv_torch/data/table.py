"""Random access by key to a Kaldi or HTK table. Only an index stays in memory."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from ..io import htk, kaldi, mlf
from ..io.kaldi import Commands, Fetcher, Location
from ..io.kaldi_objects import Kind, Value, could_be_posterior
from ..io.posterior import Posterior
from ..io.source import NO_ROWS, EntryError, FormatError, Source
from ..io.streams import PathLike, is_command, resolve
from .spool import Spool, Ticket

_GLOBAL = ""  # the key of an object that has none


class Table(Mapping[str, Value]):
    """Random access, by key, to a Kaldi rspecifier, `htk:SCRIPT`, or `mlf:FILE`, which is the `specifier`.

    A plain archive is indexed. A pipe, a gzipped archive or an MLF is read once, now, into a temporary file. An
    unusable entry of a valid file raises `EntryError`, only when it is read.

    Args:
        base: the folder in which relative paths start.
        commands: which pipes may run: "none", those in the "specifier" itself, or "all", in script files too.
        states, frame_period: for an MLF, the file that lists its states, and the frame period in units of 100 ns.
        dtype: what text is read as.
        keyless: the file may instead be one object with no key, which `find` gives for every name.
        kind: settles whether an ambiguous entry is a vector or a posterior.
    """

    def __init__(
        self,
        specifier: PathLike,
        *,
        base: PathLike | None = None,
        commands: Commands = "specifier",
        states: PathLike | None = None,
        frame_period: int = 100_000,
        dtype: npt.DTypeLike = np.float32,
        keyless: bool = False,
        kind: Kind = "auto",
    ) -> None:
        self.form, name = kaldi.parse_specifier(specifier, ("ark", "scp", "htk", "mlf"))
        self.name = str(specifier)
        self._entries: dict[str, Location | htk.ScriptEntry | Ticket | EntryError] = {}
        self._fetcher = Fetcher(base, kind, dtype=dtype)
        if self.form == "mlf" and states is None:
            raise ValueError(f"{specifier} needs a state list, to turn names into classes")
        classes = mlf.read_state_list(resolve(states, base)) if self.form == "mlf" and states is not None else {}
        with kaldi.open_table(specifier, self.form, name, base, commands) as source:
            if self.form == "scp":
                self._index(source, kaldi.scan_script(source, commands, base))
            elif self.form == "htk":
                self._entries.update(htk.read_script(source, base))
            elif self.form == "mlf":
                self._keep_labels(source, classes, frame_period)
            elif keyless and kaldi.is_keyless(source):
                source.start = b""
                self._entries[_GLOBAL] = self._keep(kaldi.read_keyless(source, dtype))
            elif source.size is None or (path := source.path) is None:
                objects = kaldi.scan_archive(source, kind, dtype=dtype)
                self._index(source, ((key, self._keep(value)) for key, _, value in objects))
            else:
                self._fetcher = Fetcher(None, kind, dtype=dtype)  # the source's path already starts at `base`
                objects = kaldi.scan_archive(source, kind, rows=NO_ROWS)
                self._index(source, ((key, Location(path, offset)) for key, offset, _ in objects))

    def _index(self, source: Source, entries: Iterable[tuple[str, Any]]) -> None:
        for key, entry in entries:
            if self._entries.setdefault(key, entry) is not entry:
                raise FormatError(f"{source.name}, before byte {source.offset}: the key {key!r} comes twice")

    @functools.cached_property
    def _spool(self) -> Spool:
        return Spool()

    def _keep(self, value: Value) -> Ticket:
        return self._spool.put((value.offsets, value.ids, value.weights) if isinstance(value, Posterior) else (value,))

    def _keep_labels(self, source: Source, classes: Mapping[str, int], frame_period: int) -> None:
        for key, labels in mlf.scan_mlf(source):
            try:
                ids = mlf.frame_labels(labels, classes, frame_period, source.name)
                if key not in self._entries:
                    self._entries[key] = self._keep(ids)
                elif not np.array_equal(self._read(key), ids):  # type: ignore[arg-type]
                    raise EntryError(f"{source.name}: {key!r} comes twice, with different labels")
            except EntryError as error:
                self._entries[key] = EntryError(str(error))  # without the traceback and its labels

    def _read(self, key: str) -> Value:
        entry = self._entries[key]
        if isinstance(entry, Location):
            return self._fetcher(key, entry)
        if isinstance(entry, htk.ScriptEntry):
            return htk.read_htk(entry.path, entry.frames)
        if isinstance(entry, EntryError):
            raise EntryError(str(entry))
        arrays = self._spool.get(entry)
        return arrays[0] if len(arrays) == 1 else Posterior(*arrays)

    @functools.cached_property
    def _holds_posteriors(self) -> bool:
        """Judged by the first entry that can be only one thing."""
        for key in () if self.form == "mlf" else self:
            with contextlib.suppress(FormatError, FileNotFoundError):  # raised when it is read for itself
                if not could_be_posterior(value := self._read(key)):
                    return isinstance(value, Posterior)
        return False

    def __getitem__(self, key: str) -> Value:
        value = self._read(key)
        if isinstance(value, Posterior) or not (could_be_posterior(value) and self._holds_posteriors):
            return value
        if value.dtype.kind == "f":
            return Posterior.from_counts([len(value) // 2], value[::2], value[1::2])
        if value.any():
            raise FormatError(f"{self.name}: the posterior of {key!r} is cut short")
        return Posterior.from_counts(value, np.empty(0), np.empty(0))  # every frame has no pairs

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def runs_commands(self) -> bool:
        """Whether reading some entry runs a command, which may give something else each time."""
        return any(isinstance(entry, Location) and is_command(entry.path) for entry in self._entries.values())

    def aliases(self, key: str) -> list[str]:
        """The keys that other tables may have for `key`. HTK's `*/a` matches the name `data/a`."""
        if not isinstance(entry := self._entries[key], htk.ScriptEntry):
            return [key]
        parts = entry.name.split("/")
        return ["/".join(parts[start:]) for start in range(len(parts))]

    @functools.cached_property
    def _patterns(self) -> mlf.Patterns:
        return mlf.Patterns(self._entries)

    def find(self, aliases: Sequence[str]) -> str | None:
        """The key of the entry for an utterance that has these `aliases` in another table, or None."""
        if self.form == "mlf":
            return self._patterns.find(aliases)
        for name in (*aliases, _GLOBAL):
            if name in self._entries:
                return name
        return None
