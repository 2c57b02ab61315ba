"""Learning curves: a picture, and TensorBoard logs where that is installed."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

History = Sequence[Mapping[str, Any]]

_PANELS = {
    "loss": ("train_loss", "valid_loss"),
    "accuracy, %": ("train_accuracy", "valid_accuracy"),
    "validation error rate, %": ("valid_error_rate", "valid_word_error_rate"),
    "lrate": ("lrate",),
}
_LABELS = {"valid_error_rate": "tokens", "valid_word_error_rate": "words"}


def draw(history: History, file: IO[bytes]) -> None:
    """Writes an SVG of the loss, the accuracy or error rate, and the learning rate. A rolled back epoch is hollow."""
    import matplotlib.figure  # slow to import

    panels = {title: keys for title, keys in _PANELS.items() if any(row.get(keys[0]) is not None for row in history)}
    figure = matplotlib.figure.Figure((4 * len(panels), 3.2))
    grid = figure.subplots(1, len(panels), squeeze=False, gridspec_kw={"bottom": 0.16, "wspace": 0.3})
    for axes, (title, keys) in zip(grid[0], panels.items(), strict=True):
        for key in keys:
            if not (rows := [row for row in history if row.get(key) is not None]):
                continue
            epochs, values = [row["epoch"] for row in rows], [row[key] for row in rows]
            colour = axes.plot(epochs, values, label=_LABELS.get(key, key.partition("_")[0]))[0].get_color()
            fills = [colour if row["accepted"] else "white" for row in rows]
            axes.scatter(epochs, values, 20, facecolors=fills, edgecolors=colour, zorder=3, gid=key)
        axes.set(title=title, xlabel="epoch")
        axes.locator_params("x", integer=True, min_n_ticks=1)
        axes.grid(alpha=0.3)
        if len(keys) > 1:
            axes.legend()
    with matplotlib.rc_context({"svg.hashsalt": "curves"}):  # with no date either, one history gives the same bytes
        figure.savefig(file, format="svg", metadata={"Date": None})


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
