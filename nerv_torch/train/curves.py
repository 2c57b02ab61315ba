"""Learning curves: a picture that needs no plotting library, and TensorBoard logs where that is installed."""

from __future__ import annotations

import importlib.util
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

History = Sequence[Mapping[str, Any]]

_PANELS = {
    "loss": ("train_loss", "valid_loss"),
    "accuracy, %": ("train_accuracy", "valid_accuracy"),
    "lrate": ("lrate",),
}
_COLOURS = "#1f77b4", "#d95f02"
_WIDTH, _HEIGHT, _MARGIN = 280, 200, 64


def draw(history: History) -> str:
    """An SVG with a panel each for loss, accuracy and learning rate. An epoch that was rolled back is hollow."""
    panels = [(title, keys) for title, keys in _PANELS.items() if any(row[keys[0]] is not None for row in history)]
    body = "".join(
        f'<g transform="translate({_MARGIN + index * (_WIDTH + _MARGIN)} 40)">{"".join(_panel(*panel, history))}</g>\n'
        for index, panel in enumerate(panels)
    )
    size = f'width="{len(panels) * (_WIDTH + _MARGIN) + 24}" height="{_HEIGHT + 88}"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">\n'
        f'<rect {size} fill="white"/>\n{body}</svg>\n'
    )


def _ticks(low: float, high: float, least: float = 0.0) -> list[float]:
    """Round numbers that span `low` to `high`, at least `least` apart."""
    rough = max((high - low) / 5, least, abs(high) / 1000, 1e-30)
    step = min(size for factor in (1, 2, 5, 10) if (size := factor * 10 ** math.floor(math.log10(rough))) >= rough)
    first = math.floor(low / step)
    return [step * count for count in range(first, max(math.ceil(high / step), first + 1) + 1)]


def _panel(title: str, keys: Sequence[str], history: History) -> Iterator[str]:
    values = [row[key] for row in history for key in keys if row[key] is not None]
    epochs, levels = _ticks(1, len(history), 1), _ticks(min(values), max(values))

    def x(epoch: float) -> float:
        return round(_WIDTH * (epoch - epochs[0]) / (epochs[-1] - epochs[0]), 1)

    def y(value: float) -> float:
        return round(_HEIGHT * (levels[-1] - value) / (levels[-1] - levels[0]), 1)

    yield f'<text y="-14" font-weight="bold">{title}</text>'
    yield f'<text x="{_WIDTH / 2}" y="{_HEIGHT + 36}" text-anchor="middle">epoch</text>'
    for level in levels:
        yield f'<path d="M0 {y(level)}H{_WIDTH}" stroke="#ddd"/>'
        yield f'<text x="-8" y="{y(level) + 4}" text-anchor="end">{level:.5g}</text>'
    for epoch in epochs:
        yield f'<text x="{x(epoch)}" y="{_HEIGHT + 18}" text-anchor="middle">{epoch:g}</text>'
    for index, (key, colour) in enumerate(zip(keys, _COLOURS, strict=False)):
        rows = [row for row in history if row[key] is not None]
        points = " ".join(f"{x(row['epoch'])},{y(row[key])}" for row in rows)
        yield f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="1.5"/>'
        for row in rows:
            fill = colour if row["accepted"] else "white"
            yield f'<circle cx="{x(row["epoch"])}" cy="{y(row[key])}" r="3" fill="{fill}" stroke="{colour}"/>'
        if len(keys) > 1:
            yield f'<text x="{_WIDTH - 80 + 45 * index}" y="-14" fill="{colour}">{key.partition("_")[0]}</text>'


class Board:
    """TensorBoard logs. A resumed run writes them anew, so that each epoch is there once."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._written = folder, 0
        self._writer: Any = None

    def update(self, history: History) -> None:
        if importlib.util.find_spec("tensorboard") is None:
            return
        if self._writer is None:
            from torch.utils.tensorboard import SummaryWriter

            for stale in self._folder.glob("events.out.tfevents.*.nerv"):
                stale.unlink()
            self._writer = SummaryWriter(str(self._folder), filename_suffix=".nerv")
        for record in history[self._written :]:
            for name, value in record.items():
                if name != "epoch" and value is not None:
                    self._writer.add_scalar(name, value, record["epoch"])
        self._written = len(history)
        self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
        self._writer, self._written = None, 0
