"""A run's output folder. The checkpoint is the record; every other file is written from what it holds."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import msgspec

from ..io import FormatError
from ..io.streams import PathLike, create_file
from ..model import storage
from ..model.model import CHECKPOINT_FILE, MODEL_FILE
from ..recipe.schema import Recipe
from . import curves
from .distributed import State
from .schedule import MAX_DIVERGENCES, Schedule

METRICS_FILE = "metrics.jsonl"
CURVES_FILE = "curves.svg"
RECIPE_FILE = "recipe.toml"
_DRAW_SECONDS = 10  # drawing the curves can take longer than a short epoch
_LIMIT = "schedule.max_iter"


class RunError(RuntimeError):
    """A run cannot start, or cannot go on."""


class Progress(msgspec.Struct):
    """The JSON part of a checkpoint."""

    settings: dict[str, Any]  # the recipe's
    processes: int
    data: str  # the task's fingerprint
    schedule: Schedule
    history: list[dict[str, Any]] = []  # the lines of metrics.jsonl
    batch: int = 0  # how many batches of the epoch are done
    seconds: float = 0.0  # and how long they took
    # The checkpoints of version 0.1.0 have neither of these.
    content: dict[str, str] | None = None  # the task's digests
    transforms: list[dict[str, Any]] | None = None  # their arrays are among the tensors


class Folder:
    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self.model, self.checkpoint = self.path / MODEL_FILE, self.path / CHECKPOINT_FILE
        self._board = curves.Board(self.path / "tensorboard")
        self._drawn_at: float | None = None

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Keeps other runs out. The lock is the operating system's, so it ends with the process."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / ".lock").acquire(timeout=0)
        except filelock.Timeout:
            raise RunError(f"{self.path}: another run is training in this folder") from None
        with lock, contextlib.closing(self._board):
            for name in CHECKPOINT_FILE, MODEL_FILE, METRICS_FILE, CURVES_FILE:
                for draft in self.path.glob(f".{name}.{'[0-9a-f]' * 8}"):  # what a killed run was writing
                    draft.unlink()
            yield

    def load(self, settings: dict[str, Any], processes: int, may_grow: bool) -> tuple[Progress | None, list[State]]:
        """The checkpoint, if there is one, with each process's tensors.

        It must come from the same recipe, but for the number of epochs if that `may_grow`.
        """
        if not self.checkpoint.exists():
            for name in MODEL_FILE, METRICS_FILE:
                if (self.path / name).exists():
                    raise RunError(f"{self.path} has a {name} but no checkpoint to resume; choose another folder")
            return None, []
        header, tensors = storage.read(self.checkpoint, "checkpoint")
        try:
            progress = msgspec.convert(header, Progress)
        except msgspec.ValidationError as error:
            raise FormatError(f"{self.checkpoint}: not a valid checkpoint ({error})") from None
        schedule, limit = progress.schedule, settings[_LIMIT]
        if progress.content is None:  # it does not say why it finished
            early = schedule.epoch <= progress.settings.get(_LIMIT, 0)
            schedule.settled = schedule.finished and (early or schedule.divergences >= MAX_DIVERGENCES)
        if limit < (begun := schedule.epoch - (not progress.batch)):
            raise RunError(f"{self.path} holds a run that has reached epoch {begun}, so {_LIMIT} cannot be {limit}")
        if may_grow:
            progress.settings[_LIMIT] = limit
        schedule.limit(limit)
        before = progress.settings | {"the number of processes": progress.processes}
        now = settings | {"the number of processes": processes}
        if changed := [key for key in before | now if before.get(key) != now.get(key)]:
            changes = "; ".join(f"{key} was {before.get(key)!r}, is {now.get(key)!r}" for key in changed[:5])
            raise RunError(
                f"{self.path} holds a run of another recipe ({changes}). Choose another folder; "
                f"to go on from this run's model, name it as model.init"
            )
        return progress, [storage.under(f"rank{rank}", tensors) for rank in range(processes)]

    def save(self, progress: Progress, states: Sequence[State]) -> None:
        tensors: State = {}
        for rank, state in enumerate(states):
            tensors |= storage.prefixed(f"rank{rank}", state)
        storage.write(self.checkpoint, "checkpoint", msgspec.to_builtins(progress), tensors)

    def write_recipe(self, recipe: Recipe) -> Path:
        """Returns the file. Another recipe that has its name, as one that the user has edited may, is renamed."""
        path = self.path / RECIPE_FILE
        text = f"# This run's recipe. Edit it, and give it to `nerv-torch train` with a new --out.\n{recipe.to_toml()}"
        if path.exists() and path.read_bytes() != text.encode():
            path.rename(next(old for n in itertools.count(1) if not (old := path.with_suffix(f".{n}.toml")).exists()))
        with create_file(path) as file:
            file.write(text.encode())
        return path

    def write_metrics(self, progress: Progress) -> None:
        """Appends the lines that are missing, so that `tail -f` works, and draws the curves again."""
        self._drawn_at = self._drawn_at or time.monotonic()  # the start of a run does not wait for a picture
        if not (history := progress.history):
            return
        lines = b"".join(msgspec.json.format(msgspec.json.encode(record), indent=0) + b"\n" for record in history)
        with open(self.path / METRICS_FILE, "a+b") as file:
            file.seek(0)
            written = file.read()
            kept = len(written) if lines.startswith(written) else 0
            file.truncate(kept)
            file.write(lines[kept:])
        if progress.schedule.finished or time.monotonic() - self._drawn_at > _DRAW_SECONDS:
            with create_file(self.path / CURVES_FILE) as picture:
                curves.draw(history, picture)
            self._drawn_at = time.monotonic()
        self._board.update(history)
