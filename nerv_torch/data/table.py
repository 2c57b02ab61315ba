"""Random access by key to a Kaldi or HTK table. Only an index stays in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from ..io import htk, mlf
from ..io.kaldi import Commands, Fetcher, Location, may_run, parse_specifier, scan_archive, scan_script
from ..io.kaldi_objects import Value
from ..io.posterior import Posterior
from ..io.source import NO_ROWS, FormatError, Source
from ..io.streams import PathLike, open_input, resolve
from .spool import Spool, Ticket


class Table(Mapping[str, Value]):
    """`specifier` is a Kaldi rspecifier, `htk:SCRIPT`, or `mlf:FILE` with a list of `states`.

    A plain archive is indexed. A pipe, a gzipped archive or an MLF is read once, now, into a temporary file.
    """

    def __init__(
        self,
        specifier: PathLike,
        *,
        base: PathLike | None = None,
        commands: Commands = "specifier",
        states: PathLike | None = None,
        frame_period: int = 100_000,
    ) -> None:
        self.form, name = parse_specifier(specifier, ("ark", "scp", "htk", "mlf"))
        self.name = str(specifier)
        self._entries: dict[str, Any] = {}
        self._fetch: Callable[[str, Any], Value] = Fetcher(base)
        if self.form == "mlf" and states is None:
            raise ValueError(f"{specifier} needs a state list, to turn names into classes")
        with open_input(name, base, pipes=may_run(commands) and isinstance(specifier, str)) as source:
            if self.form == "scp":
                self._index(source, scan_script(source, commands))
            elif self.form == "htk":
                self._entries = htk.read_script(source, base)
                self._fetch = lambda _, entry: htk.read_htk(entry.path, entry.frames)
            elif self.form == "mlf" and states is not None:
                classes = mlf.read_state_list(resolve(states, base))
                entries = mlf.scan_mlf(source)
                self._keep(source, ((k, mlf.frame_labels(v, classes, frame_period, source.name)) for k, v in entries))
            elif source.size is None:
                self._keep(source, ((key, value) for key, _, value in scan_archive(source)))
            else:
                self._index(source, ((key, Location(name, at)) for key, at, _ in scan_archive(source, rows=NO_ROWS)))

    def _index(self, source: Source, entries: Iterable[tuple[str, Any]]) -> None:
        for key, entry in entries:
            if self._entries.setdefault(key, entry) is not entry:
                raise FormatError(f"{source.name}, before byte {source.offset}: the key {key!r} comes twice")

    def _keep(self, source: Source, values: Iterable[tuple[str, Value]]) -> None:
        spool = Spool()

        def put(value: Value) -> Ticket:
            return spool.put((value.offsets, value.ids, value.weights) if isinstance(value, Posterior) else (value,))

        def fetch(_: str, ticket: Ticket) -> Value:
            arrays = spool.get(ticket)
            return arrays[0] if len(arrays) == 1 else Posterior(*arrays)

        self._index(source, ((key, put(value)) for key, value in values))
        self._fetch = fetch

    def __getitem__(self, key: str) -> Value:
        return self._fetch(key, self._entries[key])

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def aliases(self, key: str) -> list[str]:
        """The keys that other tables may have for this one. HTK's `*/a` matches the name `data/a`."""
        if self.form != "htk":
            return [key]
        parts = self._entries[key].name.split("/")
        return ["/".join(parts[start:]) for start in range(len(parts))]
