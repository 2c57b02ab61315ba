"""The rows of a run: printed as they come, and kept in a CSV file in the order of their cases."""

from __future__ import annotations

import csv
import io
from pathlib import Path

# "peers" holds every peer's time, and "more" the figures that are no peers, each as `name=value; name=value`.
COLUMNS = ["device", "part", "table", "case", "ours", "peer", "best", "ratio", "target", "floor", "peers", "more"]
MACHINE = "The machine"  # the table whose case names the versions and the seed


class Report:
    """The rows follow those that the file at `path` already has."""

    def __init__(self, path: Path | None) -> None:
        self._path, self._lines, self._machines = path, list[tuple[tuple[int, int], str]](), set[str]()
        self._earlier = path.read_text() if path and path.exists() else ",".join(COLUMNS) + "\n"
        self._heading = ""
        self._write()

    def add(self, place: tuple[int, int], row: dict[str, str]) -> None:
        """`row` has the COLUMNS, and the description of its "machine"."""
        if (machine := row.pop("machine")) not in self._machines:
            self._machines.add(machine)
            print(machine, flush=True)
            self._keep((-1, 0), {"device": row["device"], "table": MACHINE, "case": machine})
        if (heading := f"{row['table']} ({row['device']})") != self._heading:
            print(f"\n{heading}")
            self._heading = heading
        shown = [f"{key}={row[key]}" for key in ("ours", "ratio", "target", "floor") if row[key]]
        missed = row["ratio"] and row["target"] and float(row["ratio"]) < float(row["target"])
        print(" ", row["case"], *shown, row["peers"], row["more"], "MISSED" * bool(missed), sep="  ", flush=True)
        self._keep(place, row)

    def _keep(self, place: tuple[int, int], row: dict[str, str]) -> None:
        csv.DictWriter(line := io.StringIO(), COLUMNS, lineterminator="\n").writerow(row)
        self._lines.append((place, line.getvalue()))
        self._lines.sort(key=lambda item: item[0])
        self._write()

    def _write(self) -> None:
        if self._path:
            partial = self._path.with_name(f"{self._path.name}.partial")
            partial.write_text(self._earlier + "".join(line for _, line in self._lines))
            partial.replace(self._path)
