"""What a run shows on the terminal."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column, Table

from ..network import LayerTime

_REDRAW_SECONDS = 0.25
_EXAMPLE_SECONDS = 5
_RATES = {"valid_error_rate": "token error rate", "valid_word_error_rate": "word error rate"}


class Display:
    """Results go to standard output; warnings and progress bars to standard error. Nothing runs in the background."""

    def __init__(self, *, quiet: bool = False) -> None:
        self._out, self._err = (
            Console(stderr=stderr, quiet=quiet, markup=False, emoji=False, highlight=False, soft_wrap=True)
            for stderr in (False, True)
        )
        self._examples_at = -math.inf

    def say(self, text: object) -> None:
        self._out.print(text)

    def warn(self, text: str) -> None:
        self._err.print(f"warning: {text}")

    @contextlib.contextmanager
    def bar(self, title: str, total: int | None, done: int = 0) -> Iterator[Callable[..., None]]:
        """Yields `advance(steps, note="")`."""
        progress = Progress(
            *(TextColumn(title), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), "{task.description}"),
            console=self._err,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            disable=not self._err.is_terminal,
        )
        task, drawn = progress.add_task("", total=total, completed=done), 0.0

        def advance(steps: int, note: str = "") -> None:
            nonlocal done, drawn
            done += steps
            if (now := time.monotonic()) - drawn > _REDRAW_SECONDS:
                drawn = now
                progress.update(task, completed=done, description=note, refresh=True)

        with progress:
            yield advance

    def epoch(self, record: Mapping[str, Any]) -> None:
        def shown(name: str, form: str = ".4f") -> str:
            return "not finite" if record[name] is None else format(record[name], form)

        parts = [f"lrate {record['lrate']:.4g}", f"train loss {shown('train_loss')}"]
        if record["valid_loss"] is not None:
            parts.append(f"valid loss {shown('valid_loss')}")
        if record["valid_accuracy"] is not None:
            parts.append(f"valid accuracy {record['valid_accuracy']:.2f}%")
        others = [name for name in record if name.startswith("valid_") and name not in ("valid_loss", "valid_accuracy")]
        for name in others:
            rate = _RATES.get(name) if record[name] is not None else None
            parts.append(f"{rate} {record[name]:.2f}%" if rate else f"{name[len('valid_') :]} {shown(name, '.4g')}")
        parts.append(f"{record['frames_per_second']:,.0f} frames/s")
        self.say(f"epoch {record['epoch']}: {', '.join(parts)}{'' if record['accepted'] else ', rolled back'}")

    def examples(self, pairs: Sequence[tuple[str, str]], *, last: bool) -> None:
        """References with their transcripts. Of epochs that come quickly, only some show them, and the `last`."""
        if pairs and (last or time.monotonic() - self._examples_at > _EXAMPLE_SECONDS):
            self._examples_at = time.monotonic()
            for pair in pairs:
                for label, text in zip(("said: ", "heard:"), pair, strict=True):
                    self.say(f"    {label} {text[:100]}{'...' * (len(text) > 100)}".rstrip())

    def profile(self, times: Sequence[LayerTime]) -> None:
        total = LayerTime("total", *(sum(column) for column in list(zip(*times, strict=True))[1:]))
        columns = (Column(name, justify="right") for name in ("forward us", "backward us", "update us", "share"))
        table = Table("layer", *columns, box=None, pad_edge=False)
        for name, *seconds in (*times, total):
            table.add_row(name, *(f"{part * 1e6:,.0f}" for part in seconds), f"{sum(seconds) / sum(total[1:]):.1%}")
        self.say(table)
