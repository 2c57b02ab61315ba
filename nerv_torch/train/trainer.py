"""A training run from start to finish: epochs, the schedule, checkpoints and resumption."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import time
import warnings
from typing import Any

import msgspec
import numpy as np
import torch

from ..data import DatasetReader, Pipeline, Reader
from ..devices import memory_note, pick_device
from ..io.streams import PathLike
from ..model import storage
from ..model.model import Model
from ..optim.updaters import GradientWarning
from ..recipe.builder import RecipeError
from ..recipe.schema import Recipe
from .display import Display
from .distributed import Group, State
from .fingerprint import differing
from .folder import Folder, Progress, RunError
from .metrics import make_evaluators
from .recogniser import data_folder
from .rules import make_rate_schedule, make_rule
from .schedule import MAX_DIVERGENCES, Schedule, Score
from .task import prepare
from .worker import Worker, memory_advice

_LOOK_SECONDS = 0.5  # between two looks at the loss and the clock, each of which waits for the GPU


class Trainer:
    """Trains `recipe` in the folder `out`, or resumes the run that is there.

    Args:
        data: the folder in which the recipe's relative paths start.
        train, valid: readers or datasets that replace its corpora.
        quiet: prints nothing.
        plan, profile: print the step's plan, and each layer's time, before training.
        write_recipe: keeps the recipe in `out`, as recipe.toml.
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
        write_recipe: bool = False,
    ) -> None:
        self._recipe, self._folder, self._data = recipe, Folder(out), data_folder(data)
        self._writes_recipe = write_recipe
        self._readers = [r if r is None or isinstance(r, Reader) else DatasetReader(r) for r in (train, valid)]
        self._quiet, self._plan, self._profile = quiet, plan or profile, profile
        self._device = pick_device(recipe.device)
        make_evaluators(recipe), make_rule(recipe)  # a mistake in them shows before the data is read
        self._may_grow = not make_rate_schedule(recipe).needs_total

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
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore", GradientWarning)  # the epoch's end reports it
            with memory_note(lambda: "It was opening data.train, data.valid, model.init or the checkpoint."):
                saved, state = self._load()
            stack.enter_context(memory_note(lambda: memory_advice(self._recipe, self._task)))
            self._start(saved, state)
            while not self._progress.schedule.finished:
                self._epoch()
            return self._finish()

    def _load(self) -> tuple[Progress | None, State]:
        """Makes the task, and gives the checkpoint with this process's tensors if it is of the same task."""
        group, settings = self._group, self._recipe.settings()
        saved, states = self._folder.load(settings, group.size, self._may_grow) if group.leads else (None, [])
        saved = msgspec.json.decode(group.share(msgspec.json.encode(saved)), type=Progress | None)
        state = group.scatter(states) if saved else {}
        resumed = storage.under("best/network/weight", state).keys() if saved else None
        train, valid = self._readers
        self._task = task = prepare(self._recipe, self._data, self._display, train, valid, resumed)

        @functools.cache
        def random() -> set[str]:
            """The digests that change with every reading, as those of augmented data do. They identify nothing."""
            again = prepare(self._recipe, self._data, Display(quiet=True), train, valid, resumed)
            return differing(task.content, again.content)

        if not group.agrees([settings, task.fingerprint()]) or not (
            group.agrees(task.content) or group.agrees(task.content | dict.fromkeys(random()))
        ):
            raise RunError("the processes of this job have different recipes or data")
        if saved is None:
            return None, state

        fitted = self._saved_transforms(saved, state)
        if saved.data != task.fingerprint():
            changed = {"the utterances or their labels"}
        elif saved.content is not None:
            changed = differing(saved.content, task.content)
            changed -= random() if changed else set()
        else:  # all that such a checkpoint tells of its features is the normalisation
            now, before = task.model.transforms.state()[1], fitted.state()[1]
            same = now.keys() == before.keys() and all(
                now[name].shape == before[name].shape and np.allclose(now[name], before[name], 1e-4, 1e-6)
                for name in now
            )
            changed = set() if same or random() else {"the features"}
        if changed:
            raise RunError(
                f"{self._folder.path} holds a run on other data, with a change in {' and '.join(sorted(changed))}. "
                "Choose another folder; to go on from this run's model, name it as model.init"
            )
        task.model.transforms = fitted
        return saved, state

    def _saved_transforms(self, saved: Progress, state: State) -> Pipeline:
        """Those that the checkpoint's weights were trained with. If it holds none, the model beside it does."""
        if saved.transforms is not None:
            arrays = {name: tensor.numpy() for name, tensor in storage.under("transforms", state).items()}
            return Pipeline.from_state(saved.transforms, arrays)
        kept = self._group.leads and self._folder.model.exists()
        entries, arrays = (Model.load(self._folder.model) if kept else self._task.model).transforms.state()
        content = self._group.share(msgspec.json.encode({name: array.tolist() for name, array in arrays.items()}))
        return Pipeline.from_state(entries, msgspec.json.decode(content))

    def _start(self, saved: Progress | None, state: State) -> None:
        recipe, task = self._recipe, self._task
        self._worker = worker = Worker(recipe, task, self._device, self._group)
        self._best: State = {}
        self._introduce()
        if saved is None:
            score, _ = worker.validate()
            if not math.isfinite(score.loss):
                raise RunError("the validation loss is not finite before any training")
            schedule = Schedule(worker.lrate, score)
            self._progress = Progress(recipe.settings(), self._group.size, task.fingerprint(), schedule)
            self._publish(model=False)
            if self._writes_recipe and self._group.leads:
                self._display.say(f"recipe: {self._folder.write_recipe(recipe)}")
        else:
            self._progress, schedule = saved, saved.schedule
            worker.load_state_dict(storage.under("best", state))
        self._keep()
        if saved:
            if saved.content is None:  # its best loss left the losses' weights out
                schedule.best = schedule.best._replace(loss=worker.validate()[0].loss)
            self._publish(model=schedule.best_epoch > 0)  # a crash may have come before these were written
            if saved.batch:
                worker.load_state_dict(storage.under("latest", state))
            if schedule.finished:
                reason = "its schedule ended it" if schedule.settled else "raise schedule.max_iter to go on"
                self._display.say(f"this run has already finished: {reason}")
            else:
                self._display.say(f"resuming epoch {schedule.epoch} at batch {saved.batch}")
            state.clear()
        self._progress.content, self._progress.transforms = task.content, task.model.transforms.state()[0]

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
            used = {id.rpartition("/")[2] for id in network.weights} | network.weights.keys()
            if unused := [id for id in given if id not in used]:
                display.warn(f"no layer uses {', '.join(unused)} of model.init")
        if network.look_ahead == math.inf and recipe.train.chunk_size != "whole":
            display.warn('this model looks to the end of the utterance, but sees only chunks; see chunk_size = "whole"')
        elif network.chunk_size < 10 * network.look_ahead < math.inf and recipe.train.chunk_size != "whole":
            display.warn(
                f"this model looks {network.look_ahead} frames ahead, and finds zeros beyond the end of each chunk of "
                f'{network.chunk_size}; see chunk_size = "whole"'
            )
        if self._plan:
            display.say(network.describe())
        if self._profile and self._group.leads:
            display.profile(self._worker.profile())

    def _epoch(self) -> None:
        progress, worker = self._progress, self._worker
        epoch, worker.lrate = progress.schedule.epoch, progress.schedule.lrate
        trained, frames = self._train(epoch)
        if worker.bad_gradient:
            self._display.warn(f"epoch {epoch} met a gradient that was not finite, as that of sqrt or log is at 0")
        undefined = {"perplexity": math.nan} if self._task.model.is_language_model else {}
        validated, extras = worker.validate() if math.isfinite(trained.loss) else (trained, undefined)
        accepted = progress.schedule.judge(validated, self._recipe.schedule)
        record = {
            "epoch": epoch,
            "lrate": worker.rule.lrate,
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
            self._keep()
        else:
            worker.load_state_dict(self._best)
        self._save()
        self._publish(model=accepted)
        self._display.epoch(progress.history[-1])
        self._display.examples(worker.examples, last=progress.schedule.finished)

    def _train(self, epoch: int) -> tuple[Score, float]:
        """The rest of an epoch, in bursts of steps. A loss or gradient that is not finite ends it."""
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
                score, rows = worker.score()
                frames = worker.frames_of(rows)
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
                f"the loss or a gradient was not finite in the last {schedule.divergences} epoch(s), so training "
                f"stopped ({kept}). Try a lower train.lrate, or train.clip_norm"
            )
        if not schedule.best_epoch:
            self._display.warn("every epoch made the model worse, so it is the one that training started from")
            self._publish(model=True)
        accuracy = "" if schedule.best.accuracy is None else f", valid accuracy {schedule.best.accuracy:.2f}%"
        if (
            schedule.best_epoch
            and (rate := self.history[schedule.best_epoch - 1].get("valid_word_error_rate")) is not None
        ):
            accuracy = f", greedy word error rate {rate:.2f}%"
        which = f"{'best' if self._recipe.schedule.halves else 'last'}: epoch {schedule.best_epoch}"
        self._display.say(f"{which}, valid loss {schedule.best.loss:.4f}{accuracy}, in {self._folder.model}")
        return self._model()

    def _keep(self) -> None:
        """Remembers the state to roll back to. An optimiser may have more of it after its first step."""
        for name, tensor in self._worker.state_dict().items():
            if name in self._best:
                self._best[name].copy_(tensor)
            else:
                self._best[name] = tensor.to("cpu", copy=True)

    def _model(self) -> Model:
        with self._worker.network.averaged() as network:
            return dataclasses.replace(self._task.model, params=network.get_params())

    def _save(self) -> None:
        """Between epochs, the latest state is the best one."""
        latest = self._worker.state_dict() if self._progress.batch else {}
        arrays = {name: torch.tensor(array) for name, array in self._task.model.transforms.state()[1].items()}
        state = storage.prefixed("best", self._best) | storage.prefixed("latest", latest)
        states = self._group.gather(state | storage.prefixed("transforms", arrays))
        if self._group.leads:
            self._folder.save(self._progress, states)

    def _publish(self, *, model: bool) -> None:
        if self._group.leads:
            if model:
                self._model().save(self._folder.model)
            self._folder.write_metrics(self._progress)
