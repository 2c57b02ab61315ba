"""One process's share of training: its network, its buffers, and the loops over them."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Generator
from typing import Any

import torch

from ..data import Batch, Buffer, FrmBuffer, Reader, SeqBuffer
from ..layers import PRECISIONS, SGD, SoftmaxCELayer
from ..model import storage
from ..model.graph import leaves
from ..network import LayerTime, Network
from ..network.network import WEIGHTED_TOTALS
from ..recipe.builder import Builder, RecipeError, keyed
from ..recipe.schema import Recipe
from .distributed import BlockFilter, Group, State
from .evaluators import EVALUATOR_TYPES, Evaluator
from .schedule import Score
from .task import Task

EVALUATORS = Builder(Evaluator, EVALUATOR_TYPES)


def make_evaluators(recipe: Recipe) -> list[Evaluator]:
    evaluators = []
    for index, entry in enumerate(recipe.train.evaluators):
        key = f"train.evaluators[{index}]"
        evaluators.append(EVALUATORS({"type": entry} if isinstance(entry, str) else entry, key))
        if evaluators[-1].needs_sequences and recipe.train.chunk_size == 1:
            raise RecipeError(f"{key}: this evaluator scores sequences, so train.chunk_size must be above 1")
    return evaluators


def memory_advice(recipe: Recipe, task: Task) -> str:
    """The settings that decide how much memory training takes, for when it has run out."""
    options, layers = recipe.train, leaves(task.model.build()).values()
    widest = max(layers, key=lambda layer: max(*layer.dim_in, *layer.dim_out, 0))
    key, frames = max(
        ((reader.keys[int(reader.lengths.argmax())], int(reader.lengths.max())) for reader in (task.train, task.valid)),
        key=lambda longest: longest[1],
    )
    return (
        f"Memory grows with train.batch_size ({options.batch_size:,}), train.chunk_size ({options.chunk_size}), "
        f"train.buffer_size ({options.buffer_size:,}) and model.layers (the widest is {widest.id}, "
        f"{widest.dim_in} -> {widest.dim_out}). The longest utterance is {key}, with {frames:,} frames."
    )


class Worker:
    def __init__(self, recipe: Recipe, task: Task, device: torch.device, group: Group) -> None:
        self._recipe, self._task, self._device, self._group = recipe, task, device, group
        self._evaluators = make_evaluators(recipe)
        options, chunk_size = recipe.train, recipe.train.chunk_size
        if chunk_size == "whole":
            longest = max(int(reader.lengths.max()) for reader in (task.train, task.valid))
            chunk_size = max(2, longest + task.model.target_delay)
        with keyed("model"):
            self.network = network = Network(
                task.model.build(),
                task.model.params,
                options.batch_size,
                chunk_size,
                device,
                recipe.precision,
                seed=recipe.seed,
                dropout_seed=recipe.seed + (group.rank << 32),
            )
        if chunk_size == 1 and (network.is_recurrent or task.model.target_delay):
            raise RecipeError(
                'train.chunk_size: this model reads sequences, and 1 would give it shuffled frames; try 20 or "whole"'
            )
        self._first_loss = next(iter(network.losses))
        self.classifies = isinstance(network.losses[self._first_loss], SoftmaxCELayer)
        if recipe.schedule.criterion == "accuracy" and not self.classifies:
            raise RecipeError(f"schedule.criterion: the loss {self._first_loss} has no accuracy")

        self._slots = dict(zip(task.inputs, network.inputs, strict=True))
        self.train_buffer = self._buffer(task.train, shuffle=True, shared=True)
        self._valid_buffer = self._buffer(task.valid, shuffle=False, shared=not self._evaluators)

        averages = group.joined and recipe.distributed.method == "average"
        rows = options.batch_size * (group.size if averages else 1)
        self.rule = SGD(options.lrate, options.momentum, options.wcost, options.clip, rows)
        if averages:
            network.gradient_hook = group.add_up
        self.bad_gradient, self._mean_first_loss = False, math.nan  # as of the latest `score`
        self._filter: BlockFilter | None = None
        if group.joined and recipe.distributed.method == "bmuf":
            trained = [weight.trans for weight in network.weights.values() if not weight.frozen]
            self._filter = BlockFilter(trained, recipe.distributed, group)

    def state_dict(self) -> State:
        """Views of everything that the next step depends on."""
        state = storage.prefixed("network", self.network.state_dict())
        return state | storage.prefixed("bmuf", self._filter.state_dict() if self._filter else {})

    def load_state_dict(self, state: State) -> None:
        own = storage.under("network", state)
        if WEIGHTED_TOTALS in self.network.forward_state() and WEIGHTED_TOTALS not in own:  # from version 0.1.0
            own[WEIGHTED_TOTALS] = torch.stack([own[f"totals/{name}"] for name in self.network.losses]).sum(0)
        self.network.load_state_dict(own)
        for name, tensor in self._filter.state_dict().items() if self._filter else ():
            tensor.copy_(state[f"bmuf/{name}"])

    def train(self, epoch: int, start: int) -> Generator[None, None, None]:
        """Takes one step of the epoch each time it is advanced, from batch `start` on. It never waits for the GPU."""
        network, rule, names = self.network.train(), self.rule, self._task.inputs
        block, last = self._recipe.distributed.block_steps, self.train_buffer.batches(epoch)
        with contextlib.closing(self._batches(self.train_buffer, epoch, start)) as batches:
            for number, batch in enumerate(batches, start + 1):
                network.train_step([batch.slots[name] for name in names], rule, batch.lengths, batch.reset, batch.mask)
                if self._filter and (number % block == 0 or number == last):
                    self._filter.end_block(last=number == last)
                    network.refresh()
                if number == last:
                    self._average_statistics()
                yield

    def score(self) -> tuple[Score, int]:
        """The score and the frames of all processes since the totals were last reset.

        Its loss is NaN after a gradient that was not finite, too, and then `bad_gradient` is set.
        """
        network = self.network
        own = [network.total_loss(), *network.losses[self._first_loss].read_totals(), not network.gradients_finite()]
        loss, first_loss, correct, frames, bad_gradients = self._group.total(own)
        self.bad_gradient, self._mean_first_loss = bool(bad_gradients), first_loss / max(frames, 1)
        if bad_gradients or not math.isfinite(loss):
            return Score(math.nan, None), int(frames)
        return Score(loss / max(frames, 1), 100 * correct / max(frames, 1) if self.classifies else None), int(frames)

    def validate(self) -> tuple[Score, dict[str, float]]:
        """The score on the validation data, and the evaluators' results."""
        network = self.network.eval()
        network.reset_totals()
        shape = network.chunk_size, network.batch_size, -1
        for evaluator in self._evaluators:
            evaluator.reset()
        for batch in self._batches(self._valid_buffer):
            network.propagate([batch.slots[name] for name in self._task.inputs], batch.lengths, batch.reset, batch.mask)
            for evaluator in self._evaluators:
                output, labels = (matrix.view(shape) for matrix in network.layer_inputs(self._first_loss))
                evaluator.update(output, labels, batch.lengths, batch.reset, batch.mask)
        score, _ = self.score()
        network.reset_totals()
        network.reset_state()
        extras = {"perplexity": math.exp(min(self._mean_first_loss, 700))} if self._task.model.vocabulary else {}
        return score, extras | {name: value for judge in self._evaluators for name, value in judge.result().items()}

    def profile(self) -> list[LayerTime]:
        """Each layer's time on the first batch. Training goes on as if this had not run."""
        with contextlib.closing(self._batches(self.train_buffer)) as batches:
            (batch,) = itertools.islice(batches, 1)
            inputs = [batch.slots[name] for name in self._task.inputs]
            return self.network.profile(inputs, self.rule, batch.lengths, batch.reset, batch.mask)

    def _batches(self, buffer: Buffer, epoch: int = 0, start: int = 0) -> Generator[Batch, None, None]:
        """The buffer writes straight into the network's inputs."""
        yield from buffer.epoch(epoch, start, out=self._slots)

    def _buffer(self, reader: Reader, *, shuffle: bool, shared: bool) -> Buffer:
        recipe, task = self._recipe, self._task
        options: dict[str, Any] = {
            "transforms": {task.inputs[0]: task.model.transforms},
            "targets": task.targets,
            "batch_size": recipe.train.batch_size,
            "buffer_size": recipe.train.buffer_size,
            "device": self._device,
            "dtype": PRECISIONS[recipe.precision],
            "shuffle": shuffle,
            "seed": recipe.seed,
        }
        if shared:
            options |= {"rank": self._group.rank, "world_size": self._group.size}
        if (steps := self.network.chunk_size) == 1:
            return FrmBuffer(reader, **options)
        whole = recipe.train.chunk_size == "whole"
        return SeqBuffer(reader, chunk_size=steps, target_delay=task.model.target_delay, whole=whole, **options)

    def _average_statistics(self) -> None:
        """Each process has gathered its own, as batch norm does, and the model needs one set."""
        for weight in self.network.weights.values():
            if weight.statistic and self._group.size > 1:
                total = weight.trans.clone(memory_format=torch.contiguous_format)
                self._group.add_up(total)
                torch.div(total, self._group.size, out=weight.trans)
                weight.refresh()
