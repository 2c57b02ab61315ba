"""One process's share of training: its networks, its buffers, and the loops over them."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Generator, Iterable
from typing import Any

import numpy as np
import torch

from ..data import Batch, BucketBuffer, Buffer, FrmBuffer, Reader, SeqBuffer
from ..data.audio_buffer import AudioBuffer
from ..data.bucket_buffer import Shape, bucket_sizes
from ..data.seq_buffer import most_sequences
from ..layers import PRECISIONS, Totals, Weight
from ..model import storage
from ..model.graph import leaves
from ..network import LayerTime, Network
from ..network.network import WEIGHTED_TOTALS
from ..recipe.builder import RecipeError, keyed
from ..recipe.schema import Recipe
from .distributed import BlockFilter, Group, State
from .evaluators.sequences import ErrorRate
from .metrics import make_evaluators
from .rules import make_rate_schedule, make_rule
from .schedule import Score
from .task import Task


def memory_advice(recipe: Recipe, task: Task) -> str:
    """The settings that decide how much memory training takes, for when it has run out."""
    options, layers = recipe.train, leaves(task.model.build()).values()
    widest = max(layers, key=lambda layer: max(*layer.dim_in, *layer.dim_out, 0))
    key, frames = max(
        ((reader.keys[int(reader.lengths.argmax())], int(reader.lengths.max())) for reader in (task.train, task.valid)),
        key=lambda longest: longest[1],
    )
    batch = "batch_frames" if options.batch_frames else "batch_size"
    return (
        f"Memory grows with train.{batch} ({getattr(options, batch):,}), train.chunk_size ({options.chunk_size}), "
        f"train.buffer_size ({options.buffer_size:,}) and model.layers (the widest is {widest.id}, "
        f"{widest.dim_in} -> {widest.dim_out}). The longest utterance is {key}, with {frames:,} frames."
    )


def batch_shapes(recipe: Recipe, task: Task) -> list[Shape]:
    """The shape of most batches, and then those for whole utterances that are too long for it, with as many rows."""
    options, delay, readers = recipe.train, task.model.target_delay, (task.train, task.valid)
    lengths, slowest = np.concatenate([reader.lengths for reader in readers]), min([1, *(recipe.data.speeds or ())])
    steps = np.ceil(lengths / (slowest if task.model.tokens else 1)).astype(int) + delay
    whole = options.chunk_size == "whole"
    sizes = bucket_sizes(steps) if whole else [int(options.chunk_size)]
    rows = options.batch_frames or (options.batch_size or 1) * sizes[0]
    # A layer that takes a stream's sequences apart pads each to the whole chunk, so packing them would gain nothing.
    packed = not (whole and any(layer.unpacks for layer in leaves(task.model.build()).values()))
    tokens = np.concatenate([reader.token_lengths for reader in readers])
    return [
        Shape(
            max(1, rows // size),
            size,
            max(most_sequences(reader, size, delay, whole) for reader in readers) if packed else 1,
            int(tokens[lengths + delay <= size].max(initial=1)),
        )
        for size in sizes
    ]


class Worker:
    """`network` is the one for most batches. Those for other shapes share its weights, optimiser and totals."""

    def __init__(self, recipe: Recipe, task: Task, device: torch.device, group: Group) -> None:
        self._recipe, self._task, self._device, self._group = recipe, task, device, group
        self._rate_schedule = make_rate_schedule(recipe)
        self._shapes = first, *others = batch_shapes(recipe, task)
        with keyed("model"):
            self.network = network = Network(
                task.model.build(),
                task.model.params,
                first.batch_size,
                first.chunk_size,
                device,
                recipe.precision,
                max_sequences=first.max_sequences or 1,
                max_tokens=first.max_tokens or 1,
                seed=recipe.seed,
                dropout_seed=recipe.seed + (group.rank << 32),
            )
        self._networks = {first.chunk_size: network}
        self._networks |= {shape.chunk_size: network.reshaped(*(size or 1 for size in shape)) for shape in others}
        self._first_loss = next(iter(network.losses))
        self._evaluators = make_evaluators(recipe, task.model, network.losses[self._first_loss])
        self._check()
        self.train_buffer = self._buffer(task.train, shuffle=True, shared=True)
        self._valid_buffer = self._buffer(task.valid, shuffle=False, shared=not self._evaluators)

        averages = group.joined and recipe.distributed.method == "average"
        self.rule = make_rule(recipe, first.batch_size * (group.size if averages else 1))
        self.lrate = self.rule.lrate  # before the rate schedule; the trainer sets it for each epoch
        if averages:
            network.gradient_hook = group.add_up
        with keyed("train"):
            network.set_rule(self.rule)
        self.bad_gradient, self._first_totals = False, Totals(0, 0, 0)  # as of the latest `score`
        self._filter: BlockFilter | None = None
        if group.joined and recipe.distributed.method == "bmuf":
            self._filter = BlockFilter([weight.trans for weight in self._trained()], recipe.distributed, group)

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
        self.network.train()
        block, last = self._recipe.distributed.block_steps, self.train_buffer.batches(epoch)
        rates = self._rates(epoch, start, last)
        with contextlib.closing(self._batches(self.train_buffer, epoch, start)) as batches:
            for number, (network, inputs, batch) in enumerate(batches, start + 1):
                self.rule.lrate = next(rates)
                network.train_step(inputs, self.rule, batch.lengths, batch.reset, batch.mask)
                if self._filter and (number % block == 0 or number == last):
                    self._filter.end_block(last=number == last)
                    network.refresh()
                if number == last:
                    self._agree()
                yield

    def score(self) -> tuple[Score, int]:
        """The score of all processes since the totals were last reset, and the rows that the first loss has counted.

        Its loss is NaN after a gradient that was not finite, too, and then `bad_gradient` is set.
        """
        network, first = self.network, self.network.losses[self._first_loss]
        own = [network.total_loss(), *first.read_totals(), not network.gradients_finite()]
        loss, first_loss, correct, rows, bad_gradients = self._group.total(own)
        self.bad_gradient, self._first_totals = bool(bad_gradients), Totals(first_loss, int(correct), int(rows))
        if bad_gradients or not math.isfinite(loss):
            return Score(math.nan, None), int(rows)
        return Score(loss / max(rows, 1), first.metrics(self._first_totals).get("accuracy")), int(rows)

    def frames_of(self, rows: int) -> float:
        """About how many frames of the training data give that many rows of the first loss."""
        axis, lengths = self.network.losses[self._first_loss].context.axis, self._task.train.lengths
        return rows * (float(lengths.mean()) if axis.per_sequence else axis.stride)

    def validate(self) -> tuple[Score, dict[str, float]]:
        """The score on the validation data, and the other metrics. If the rule averages the weights, of the average."""
        self.network.eval().reset_totals()
        for evaluator in self._evaluators:
            evaluator.reset()
        with self.network.averaged():
            for network, inputs, batch in self._batches(self._valid_buffer):
                network.propagate(inputs, batch.lengths, batch.reset, batch.mask)
                axis = (loss := network.losses[self._first_loss]).context.axis
                for evaluator in self._evaluators:
                    output, labels = map(axis.grid, loss.predictions(network.layer_inputs(self._first_loss)))
                    evaluator.update(output, labels, axis.lengths, axis.reset, axis.grid(axis.scored))
        score, rows = self.score()
        self.network.reset_totals()
        self.network.reset_state()
        extras = self.network.losses[self._first_loss].metrics(self._first_totals)
        extras.pop("accuracy", None)
        if self._task.model.is_language_model:
            extras["perplexity"] = math.exp(min(self._first_totals.loss / max(rows, 1), 700))
        return score, extras | {name: value for judge in self._evaluators for name, value in judge.result().items()}

    @property
    def examples(self) -> list[tuple[str, str]]:
        """A few references of the latest validation, each with a recogniser's transcript."""
        return [pair for judge in self._evaluators if isinstance(judge, ErrorRate) for pair in judge.examples]

    def profile(self) -> list[LayerTime]:
        """Each layer's time on the first batch. Training goes on as if this had not run."""
        with contextlib.closing(self._batches(self.train_buffer)) as batches:
            ((network, inputs, batch),) = itertools.islice(batches, 1)
            return network.profile(inputs, self.rule, batch.lengths, batch.reset, batch.mask)

    def _check(self) -> None:
        network, recipe, delay = self.network, self._recipe, self._task.model.target_delay
        loss = network.losses[self._first_loss]
        for name, layer in network.losses.items():
            axis = layer.context.axis
            if layer.output_axis(axis).per_sequence and recipe.train.chunk_size != "whole":
                raise RecipeError(f'train.chunk_size: the loss {name} scores whole utterances, so it must be "whole"')
            if delay and layer.token_ports:
                raise RecipeError(f"model.target_delay: the loss {name} finds its own alignment, so it takes no delay")
            if delay % axis.stride:
                raise RecipeError(f"model.target_delay: it must be a multiple of the model's stride, {axis.stride}")
        if network.chunk_size == 1 and (network.is_recurrent or delay):
            raise RecipeError(
                'train.chunk_size: this model reads sequences, and 1 would give it shuffled frames; try 20 or "whole"'
            )
        if recipe.schedule.criterion == "accuracy" and "accuracy" not in loss.metrics(Totals(0, 0, 0)):
            raise RecipeError(f"schedule.criterion: the loss {self._first_loss} has no accuracy")

    def _rates(self, epoch: int, start: int, last: int) -> Generator[float, None, None]:
        """The rate of each batch of an epoch from `start` on. Every epoch counts as long as the first."""
        options, train = self._recipe.schedule, self._task.train
        if options.rate is None:
            yield from itertools.repeat(self.lrate)
        if options.rate_unit == "frames":
            size, accumulate = int(train.lengths @ train.weights), 1
        else:
            size, accumulate = self.train_buffer.batches(1), self.rule.accumulate
        for number in range(start, last):
            done = ((epoch - 1) * last + number) * size // (last * accumulate)
            yield self._rate_schedule(self.lrate, done, options.max_iter * size / accumulate)

    def _batches(
        self, buffer: Buffer | BucketBuffer, epoch: int = 0, start: int = 0
    ) -> Generator[tuple[Network, list[torch.Tensor], Batch], None, None]:
        """Each batch, with the network of its shape and that network's inputs, which the buffer has just filled."""
        out: Any = {
            steps: dict(zip(self._task.inputs, net.inputs, strict=True)) for steps, net in self._networks.items()
        }
        batches = buffer.epoch(epoch, start, out if isinstance(buffer, BucketBuffer) else out[self.network.chunk_size])
        with contextlib.closing(batches):
            for batch in batches:
                network = self._networks[1 if batch.reset is None else len(batch.reset)]
                yield network, [batch.slots[name] for name in self._task.inputs], batch

    def _buffer(self, reader: Reader, *, shuffle: bool, shared: bool) -> Buffer | BucketBuffer:
        recipe, task, first = self._recipe, self._task, self._shapes[0]
        options: dict[str, Any] = {
            "transforms": {task.inputs[0]: task.model.transforms},
            "targets": task.targets,
            "buffer_size": recipe.train.buffer_size,
            "device": self._device,
            "dtype": PRECISIONS[recipe.precision],
            "shuffle": shuffle,
            "seed": recipe.seed,
        }
        if shared:
            options |= {"rank": self._group.rank, "world_size": self._group.size}
        if first.chunk_size == 1:
            return FrmBuffer(reader, batch_size=first.batch_size, **options)
        options["target_delay"] = task.model.target_delay
        if task.model.tokens:
            options |= {"kind": AudioBuffer, "speeds": (shuffle and recipe.data.speeds) or (), "fits": task.fits}
        if recipe.train.chunk_size == "whole":
            return BucketBuffer(reader, shapes=self._shapes, fill=bool(recipe.train.batch_frames), **options)
        return SeqBuffer(reader, **first._asdict(), **options)

    def _trained(self) -> list[Weight]:
        return [weight for weight in self.network.weights.values() if not weight.frozen]

    def _agree(self) -> None:
        """Each process has its own statistics, as of batch norm; under BMUF its own average. This merges them."""
        if self._group.size > 1:
            self._take_mean(w for w in self.network.weights.values() if w.statistic and w.trans.is_floating_point())
            if self._filter and self.rule.average is not None:
                with self.network.averaged():
                    self._take_mean(self._trained())

    def _take_mean(self, weights: Iterable[Weight]) -> None:
        for weight in weights:
            total = weight.trans.clone(memory_format=torch.contiguous_format)
            self._group.add_up(total)
            torch.div(total, self._group.size, out=weight.trans)
            weight.refresh()
