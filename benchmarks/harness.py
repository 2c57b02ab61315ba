"""What the parts share: choosing cases, checking against float64, having the machine alone, floors and rows."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nerv_torch import extension
from nerv_torch.check.measure import Timer, Work, relative_error

# In seconds. Another process's kernels hold ours up for a time slice, which is 1 or 2 ms.
IDLE_FOR, HELD_UP, LONGEST_WAIT = 6e-3, 5e-4, 5.0


@dataclass
class Bench(Timer):
    compile: bool = True  # whether torch.compile is among the peers
    only: Sequence[str] = ()  # run just the cases whose name contains one of these
    ask: Callable[..., Any] = lambda request, value=None: request == "case"  # the pool, if there is one
    _title: str = ""
    _cases: int = 0
    _is_alone: bool = False

    def wants(self, name: str) -> bool:
        """Whether this process is to run the case. It is True once at most for each name."""
        self._cases += 1
        if (self.only and not any(text in name for text in self.only)) or not self.ask("case", (name, self._cases)):
            return False
        torch.manual_seed(self.seed)  # so that its data does not depend on the cases before it
        if self.cuda and torch.cuda.memory_reserved() > 2e9:
            torch.cuda.empty_cache()
        return True

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Pauses the run's other processes, and waits until the GPU has done the work that they left."""
        if self._is_alone:
            yield
            return
        self._finish()
        if self.ask("turn") and self.cuda:
            _wait_for_idle_gpu()
        self._is_alone = True
        yield  # An exception ends the process, and so its turn.
        self._finish()
        self._is_alone = False
        self.ask("turn")

    def once(self, work: Work, repeats: int = 1) -> float:
        """Microseconds for the quickest of a few calls, with no warm-up: for work that is too slow for `time`."""
        with self.alone():
            return min(self._span([work], 1) for _ in range(repeats)) * 1e6

    def check(self, name: str, got: Tensor, exact: Tensor, tolerance: float) -> float:
        """The distance of `got` from a float64 result, relative to its norm. Beyond `tolerance`, the case fails."""
        if not (error := relative_error(got, exact)) <= tolerance:
            raise AssertionError(f"{name} is {error:.2g} from the float64 result, where {tolerance:.2g} is allowed")
        return error

    def floor(self, bytes_moved: float) -> float:
        """Microseconds to read or write that many bytes at the device's copy rate."""
        return bytes_moved / self.bytes_per_microsecond

    @functools.cached_property
    def bytes_per_microsecond(self) -> float:
        source = torch.randn(1 << (28 if self.cuda else 25), device=self.device)
        target = torch.empty_like(source)
        return 2 * source.nbytes / self.time(lambda: target.copy_(source))

    def table(self, title: str) -> None:
        """Starts the table that later rows go into. Times are in microseconds, unless the title gives another unit."""
        self._title = title

    def row(
        self,
        name: str,
        ours: float,
        peers: Mapping[str, float],
        floor: float | None = None,
        target: float | None = None,
        more: Mapping[str, float | str] | None = None,
    ) -> None:
        """The ratio is the best peer's time over ours, and `target` is for that. `more` has figures of other kinds."""
        peer = min(peers, key=peers.__getitem__, default="")
        cells = {"table": self._title, "case": name, "ours": ours, "peer": peer, "best": peers.get(peer)}
        cells |= {"ratio": peer and f"{peers[peer] / ours:.3f}", "target": target, "floor": floor}
        for column, figures in ("peers", peers), ("more", more or {}):
            cells[column] = "; ".join(f"{key}={_text(value)}" for key, value in figures.items() if value != "")
        self.ask("row", self._origin | {column: _text(value) for column, value in cells.items()})

    @functools.cached_property
    def _origin(self) -> dict[str, str]:
        device = torch.cuda.get_device_name() if self.cuda else "CPU"
        card = self.cuda and extension.emulated_card()
        return {"device": f"{device} as {card}" if card else device, "machine": f"{self.machine()}, seed {self.seed}"}


def installed(name: str) -> Any:
    """The module of an optional peer, or None."""
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


def _text(value: float | str | None) -> str:
    if isinstance(value, str) or value is None:
        return value or ""
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _wait_for_idle_gpu() -> None:
    flag = torch.zeros(1, device="cuda")
    began = idle_since = time.perf_counter()
    while (now := time.perf_counter()) - idle_since < IDLE_FOR:
        if now - began > LONGEST_WAIT:
            raise RuntimeError("another program is using the GPU")
        flag.zero_()
        torch.cuda.synchronize()
        if time.perf_counter() - now > HELD_UP:
            idle_since = time.perf_counter()
