"""A training run from start to finish: epochs, the schedule, checkpoints and resumption."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import time
from typing import Any

import msgspec

from ..data import DatasetReader, Reader
from ..io.streams import PathLike
from . import storage
from .devices import pick_device
from .display import Display
from .distributed import Group
from .folder import Folder, Progress, RunError
from .model import Model
from .recipe import Recipe, RecipeError
from .schedule import MAX_DIVERGENCES, Schedule, Score
from .task import prepare
from .worker import Worker, make_evaluators

_LOOK_SECONDS = 0.5  # between two looks at the loss and the clock, each of which waits for the GPU


class Trainer:
    """Trains `recipe` in the folder `out`, or resumes the run that is there.

    The recipe's relative paths start at `data`. `train` and `valid`, readers or datasets, replace its corpora.
    `plan` and `profile` print the step's plan and each layer's time before training.
    """

    def __init__(
        self,
        recipe: Recipe,
        out: PathLike,
        *,
        data: PathLike = ".",
        train: Any = None,
        valid: Any = None,
        quiet: bool = False,
        plan: bool = False,
        profile: bool = False,
    ) -> None:
        self._recipe, self._folder, self._data = recipe, Folder(out), data
        self._readers = [r if r is None or isinstance(r, Reader) else DatasetReader(r) for r in (train, valid)]
        self._quiet, self._plan, self._profile = quiet, plan or profile, profile
        self._device = pick_device(recipe.device)
        make_evaluators(recipe)  # a mistake in them shows before the data is read

    @property
    def history(self) -> list[dict[str, Any]]:
        """After `run`, the lines of metrics.jsonl."""
        return self._progress.history

    def run(self) -> Model:
        """Returns the model of the best epoch."""
        with contextlib.ExitStack() as stack:
            self._group = group = stack.enter_context(Group.join(self._recipe.distributed, self._device))
            self._display = Display(quiet=self._quiet or not group.leads)
            if group.leads:
                stack.enter_context(self._folder.claim())
            self._start()
            while not self._progress.schedule.finished:
                self._epoch()
            return self._finish()

    def _start(self) -> None:
        recipe, group, display = self._recipe, self._group, self._display
        settings = recipe.settings()
        saved, states = self._folder.load(settings, group.size) if group.leads else (None, [])
        saved = msgspec.json.decode(group.share(msgspec.json.encode(saved)), type=Progress | None)
        self._task = task = prepare(recipe, self._data, display, *self._readers)
        fingerprint = task.fingerprint()
        if not group.agrees([settings, fingerprint]):
            raise RunError("the processes of this job have different recipes or data")
        if saved and saved.data != fingerprint:
            raise RunError(
                f"{self._folder.path} holds a run on other data: the utterances or their labels have changed"
            )
        self._worker = Worker(recipe, task, self._device, group)
        self._introduce()

        if saved is None:
            score, _ = self._worker.validate()
            if not math.isfinite(score.loss):
                raise RunError("the validation loss is not finite before any training")
            self._progress = Progress(settings, group.size, fingerprint, Schedule(recipe.train.lrate, score))
            self._best = {name: tensor.to("cpu", copy=True) for name, tensor in self._worker.state_dict().items()}
            return
        self._progress, state = saved, group.scatter(states)
        self._best = storage.under("best", state)
        self._worker.load_state_dict(self._best)
        self._publish(model=saved.schedule.best_epoch > 0)  # a crash may have come before these were written
        if saved.batch:
            self._worker.load_state_dict(storage.under("latest", state))
        place = f"resuming epoch {saved.schedule.epoch} at batch {saved.batch}"
        display.say("this run has already finished" if saved.schedule.finished else place)

    def _introduce(self) -> None:
        recipe, network, display = self._recipe, self._worker.network, self._display
        count = sum(weight.trans.numel() for weight in network.weights.values())
        company = f", {self._group.size} process(es), {recipe.distributed.method}" if self._group.joined else ""
        display.say(f"model: {count:,} parameters, {recipe.precision} on {self._device}{company}")
        if given := self._task.model.params:
            if not given.keys() & network.weights.keys():
                raise RecipeError(
                    f"model.init: it has {', '.join(given)}; the layers need {', '.join(network.weights)}"
                )
            if fresh := [id for id in network.weights if id not in given]:
                display.warn(f"model.init has no {', '.join(fresh)}, so they start from their initialisers")
            if unused := [id for id in given if id not in network.weights]:
                display.warn(f"no layer uses {', '.join(unused)} of model.init")
        if network.look_ahead == math.inf and recipe.train.chunk_size != "whole":
            display.warn('this model looks to the end of the utterance, but sees only chunks; see chunk_size = "whole"')
        if self._plan:
            display.say(network.describe())
        if self._profile and self._group.leads:
            display.profile(self._worker.profile())

    def _epoch(self) -> None:
        progress, worker = self._progress, self._worker
        epoch, lrate = progress.schedule.epoch, progress.schedule.lrate
        worker.rule.lrate = lrate
        trained, frames = self._train(epoch)
        validated, extras = worker.validate() if math.isfinite(trained.loss) else (trained, {})
        if self._task.model.vocabulary:
            extras = {"perplexity": math.exp(min(validated.loss, 700)), **extras}
        accepted = progress.schedule.judge(validated, self._recipe.schedule)
        record = {
            "epoch": epoch,
            "lrate": lrate,
            "train_loss": trained.loss,
            "train_accuracy": trained.accuracy,
            "valid_loss": validated.loss,
            "valid_accuracy": validated.accuracy,
            **{f"valid_{name}": value for name, value in extras.items()},
            "frames_per_second": round(frames / progress.seconds, 1),
            "accepted": accepted,
        }
        progress.history.append(msgspec.json.decode(msgspec.json.encode(record)))  # what is not finite becomes null
        progress.batch, progress.seconds = 0, 0.0
        if accepted:
            for name, tensor in worker.state_dict().items():
                self._best[name].copy_(tensor)
        else:
            worker.load_state_dict(self._best)
        self._save()
        self._publish(model=accepted)
        self._display.epoch(progress.history[-1])

    def _train(self, epoch: int) -> tuple[Score, int]:
        """The rest of an epoch, in bursts of steps. A loss that is not finite ends it."""
        progress, worker = self._progress, self._worker
        total, interval = worker.train_buffer.batches(epoch), self._recipe.train.checkpoint_seconds
        saved_at = time.perf_counter()
        began, burst = saved_at - progress.seconds, 1
        with (
            contextlib.closing(worker.train(epoch, progress.batch)) as steps,
            self._display.bar(f"epoch {epoch}", total, progress.batch) as advance,
        ):
            while True:
                before = time.perf_counter()
                taken = sum(1 for _ in itertools.islice(steps, burst))
                score, frames = worker.score()
                now = time.perf_counter()
                progress.batch, progress.seconds = progress.batch + taken, now - began
                if progress.batch >= total or not math.isfinite(score.loss):
                    return score, frames
                advance(taken, f"loss {score.loss:.3f}, {frames / progress.seconds:,.0f} frames/s")
                fitting = int(burst * min(min(_LOOK_SECONDS, interval) / (now - before), 16))
                burst, due = self._group.leaders(max(1, fitting), now - saved_at >= interval)
                if due:
                    self._save()
                    saved_at = time.perf_counter()

    def _finish(self) -> Model:
        schedule = self._progress.schedule
        if schedule.divergences >= MAX_DIVERGENCES or (schedule.divergences and not schedule.best_epoch):
            kept = f"{self._folder.model} holds epoch {schedule.best_epoch}" if schedule.best_epoch else "no model"
            raise RunError(
                f"the loss was not finite in the last {schedule.divergences} epoch(s), so training stopped ({kept}). "
                f"Try a lower train.lrate, or train.clip"
            )
        if not schedule.best_epoch:
            self._display.warn("every epoch made the model worse, so it is the one that training started from")
            self._publish(model=True)
        accuracy = "" if schedule.best.accuracy is None else f", valid accuracy {schedule.best.accuracy:.2f}%"
        self._display.say(
            f"best: epoch {schedule.best_epoch}, valid loss {schedule.best.loss:.4f}{accuracy}, in {self._folder.model}"
        )
        return self._model()

    def _model(self) -> Model:
        return dataclasses.replace(self._task.model, params=self._worker.network.get_params())

    def _save(self) -> None:
        """Between epochs, the latest state is the best one."""
        latest = self._worker.state_dict() if self._progress.batch else {}
        states = self._group.gather(storage.prefixed("best", self._best) | storage.prefixed("latest", latest))
        if self._group.leads:
            self._folder.save(self._progress, states)

    def _publish(self, *, model: bool) -> None:
        if self._group.leads:
            if model:
                self._model().save(self._folder.model)
            self._folder.write_metrics(self._progress.history)
