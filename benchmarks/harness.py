"""What the parts share: choosing cases, checking against float64, floors and the tables."""

from __future__ import annotations

import contextlib
import functools
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from nerv_torch.check.measure import Timer, relative_error


@dataclass
class Row:
    """Times are in microseconds, unless the table's title gives another unit."""

    name: str
    ours: float
    peers: dict[str, float]
    floor: float | None = None
    target: float | None = None  # for the ratio to the best peer
    more: dict[str, float | str] = field(default_factory=dict)

    def cells(self) -> dict[str, float | str | None]:
        ratio = min(self.peers.values()) / self.ours if self.peers else None
        cells: dict[str, float | str | None] = {"case": self.name, "ours": self.ours, **self.peers}
        cells["ratio"] = ratio and f"{ratio:.2f}x"
        cells["target"] = ratio and self.target and f"{self.target:g}x" + ("" if ratio >= self.target else " missed")
        cells["floor"], cells["ours / floor"] = self.floor, self.floor and f"{self.ours / self.floor:.2f}"
        return cells | self.more


@dataclass
class Bench(Timer):
    compile: bool = True  # whether torch.compile is among the peers
    only: Sequence[str] = ()  # run just the cases whose name contains one of these
    tables: dict[str, list[Row]] = field(default_factory=dict)
    failed: list[str] = field(default_factory=list)
    _title: str = ""

    def wants(self, name: str) -> bool:
        return not self.only or any(text in name for text in self.only)

    @contextlib.contextmanager
    def surviving(self, name: str) -> Iterator[None]:
        """Prints an exception and notes that `name` failed, so that the run goes on."""
        try:
            yield
        except Exception:
            print(f"FAILED: {name}\n{traceback.format_exc()}", flush=True)
            self.failed.append(name)

    def check(self, name: str, got: Tensor, exact: Tensor, tolerance: float) -> None:
        """Stops unless `got` is within `tolerance` of a float64 result, relative to its norm."""
        if not (error := relative_error(got, exact)) <= tolerance:
            raise AssertionError(f"{name} is {error:.2g} from the float64 result, where {tolerance:g} is allowed")

    def floor(self, bytes_moved: float) -> float:
        """Microseconds to read or write that many bytes at the device's copy rate."""
        return bytes_moved / self.bytes_per_microsecond

    @functools.cached_property
    def bytes_per_microsecond(self) -> float:
        source = torch.randn(1 << (28 if self.cuda else 25), device=self.device)
        target = torch.empty_like(source)
        return 2 * source.nbytes / self.time(lambda: target.copy_(source))

    def table(self, title: str) -> None:
        """Starts the table that later rows go into."""
        self._title = title

    def row(
        self,
        name: str,
        ours: float,
        peers: dict[str, float],
        floor: float | None = None,
        target: float | None = None,
        more: dict[str, float | str] | None = None,
    ) -> None:
        """The ratio is the best peer's time over ours. `more` adds columns that are not peers."""
        row = Row(name, ours, peers, floor, target, more or {})
        self.tables.setdefault(self._title, []).append(row)
        print("  ".join(f"{key}={_text(value)}" for key, value in row.cells().items() if value), flush=True)

    def markdown(self) -> str:
        return "\n".join(f"### {title}\n\n{_markdown(rows)}\n" for title, rows in self.tables.items())


def _text(value: float | str | None) -> str:
    if isinstance(value, str) or value is None:
        return value or ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _markdown(rows: list[Row]) -> str:
    cells = [row.cells() for row in rows]
    columns = list(dict.fromkeys(key for row in cells for key, value in row.items() if value))
    lines = [columns, ["---"] * len(columns), *([_text(row.get(key)) for key in columns] for row in cells)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
