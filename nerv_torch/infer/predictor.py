"""Running a model on whole utterances, in batches."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data import UtteranceError
from ..devices import pick_device
from ..io.source import Array
from ..layers.features import audio_rows
from ..model import graph as graphs
from ..model.heads import Output, Readout
from ..model.model import Model
from ..network import Network
from ..network.stream import needs_advance, run_chunks
from .inputs import as_input, as_row, checked_frames, checked_samples
from .streaming import Streamer
from .threads import Turns, adapt_to_fork

_FRAMES, _STREAMS, _STEPS = 1024, 32, 64  # the batch of a model without state; the streams and steps of one with
_WHOLE_FRAMES = 16_384  # the batch of a model that needs whole utterances
_WINDOW_FRAMES, _WINDOW_VALUES = 2**16, 2**26  # how far the input is read ahead, to batch utterances of like length


class Predictor:
    """A model's output for whole utterances, with one row for each frame, or stride of frames, or one in all.

    `loglikes` is the log posterior minus the log prior. `network` is what the loss reads, or what a model without
    one outputs. With several losses, it is the first in the list of layers; with none, the graph's first output.
    `path` is a vector of ids: the tokens on CTC's best path, a CRF's best tags, or else each row's best class.

    Threads may share a predictor, and take turns. A copy or a pickle holds the model, and none of the buffers.
    """

    def __init__(
        self, model: Model, output: Output = "loglikes", *, device: str | torch.device = "auto", precision: str = "fp32"
    ) -> None:
        self.model, self._output, self._device, self._precision = model, output, pick_device(device), precision
        self._readout = Readout(model, output)
        self._turns = Turns(self._device)
        self._networks: dict[tuple[int, int], Network] = {}
        with self._turns.take():
            probe = self._build(1, 2)
        self.per_sequence = [axis.per_sequence for axis in probe.input_axes]  # which inputs are one row an utterance
        self._is_recurrent, self._look_ahead = probe.is_recurrent or any(self.per_sequence), probe.look_ahead
        self._ports = [
            torch.empty(0, x.numel() // axis.rows, dtype=x.dtype, device="cpu")
            for x, axis in zip(probe.inputs, probe.input_axes, strict=True)
        ]
        axis = probe.output_axes[0]
        self.stride: int = axis.stride  # the frames to a row of the output
        self.streams = sum(model.transforms.context) + self._look_ahead < math.inf
        self._delayed_rows = 0 if axis.per_sequence else model.target_delay // axis.stride
        self.dim_out: int = probe.outputs[0].shape[-1]
        self._log_priors = self._readout.log_priors(self.dim_out)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_networks": {}, "_turns": Turns(self._device)}

    def __call__(self, features: Any, cmvn: Array | None = None, others: Sequence[Any] = ()) -> Array:
        """`features` are as stored, before the model's transforms; `cmvn` holds the speaker's statistics.

        A recogniser takes a vector of samples at its own rate, from -1 to 1.
        `others` are the graph's further inputs, if it has any besides the labels. An i-vector is `[width]`.
        """
        return self._run([self._prepare(features, cmvn, others)])[0]

    def map(self, utterances: Iterable[Sequence[Any]]) -> Iterator[tuple[str, Array]]:
        """From `(key, features)`, `(key, features, cmvn)` or with `others` too, each key and its output, in order."""
        limit = min(_WINDOW_FRAMES, _WINDOW_VALUES // self.dim_out) if self._is_recurrent else 8 * _FRAMES
        keys: list[str] = []
        window: list[list[Tensor]] = []
        frames = 0
        for key, *arguments in utterances:
            try:
                window.append(self._prepare(*arguments))
            except ValueError as error:
                raise UtteranceError(key, str(error)) from None
            keys.append(key)
            if (frames := frames + len(window[-1][0]) + 1) >= limit:
                yield from zip(keys, self._run(window), strict=True)
                keys, window, frames = [], [], 0
        yield from zip(keys, self._run(window), strict=True)

    def stream(self, cmvn: Array | None = None, others: Sequence[Any] = ()) -> Streamer:
        """For one speaker's utterances, a few frames at a time. `others` are the speaker's vectors, if any."""
        if self._output == "path":
            raise ValueError("a best path needs the whole utterance, so stream another output")
        return Streamer(self, cmvn, others)

    def _build(self, streams: int, steps: int) -> Network:
        graph, params = graphs.build(self._readout.graph), self.model.params
        return Network(graph, params, streams, steps, self._device, self._precision, predict=True).eval()

    def _prepared(self, streams: int, steps: int) -> Network:
        """A new network that any thread may run.

        On a GPU, its first pass loads the kernels and its second captures them. One thread must make both, because
        each thread has its own cuBLAS handle, which cannot be created during a capture.
        """
        network, ones = self._build(streams, steps), [1] * streams
        for _ in range(2 if self._device.type == "cuda" else 0):
            network.propagate(network.inputs, ones, advance=ones if needs_advance(network) else None)
        return network

    def _network(self, streams: int, steps: int) -> Network:
        if (streams, steps) not in self._networks:
            if len(self._networks) >= 4:  # each holds a copy of the weights
                del self._networks[next(iter(self._networks))]
            self._networks[streams, steps] = self._prepared(streams, steps)
        return self._networks[streams, steps]

    def _prepare(self, features: Any, cmvn: Array | None = None, others: Sequence[Any] = ()) -> list[Tensor]:
        """The network's inputs for one utterance, with the last frame repeated to cover the target delay."""
        adapt_to_fork()
        ports = self._ports
        if 1 + len(others) != len(ports):
            raise ValueError(f"the model takes {len(ports)} input(s), not {1 + len(others)}")
        inputs = [as_input(self._transform(features, cmvn), ports[0])]
        for values, port, one_row in zip(others, ports[1:], self.per_sequence[1:], strict=True):
            inputs.append(as_row(values, port) if one_row else as_input(checked_frames(values), port))
        frames = [len(x) for x, one_row in zip(inputs, self.per_sequence, strict=True) if not one_row]
        if len(set(frames)) > 1:
            raise ValueError(f"the inputs have unequal lengths: {frames}")
        delays = [0 if one_row else self.model.target_delay for one_row in self.per_sequence]
        return [torch.cat([x, *[x[-1:]] * delay]) for x, delay in zip(inputs, delays, strict=True)]

    def _transform(self, features: Any, cmvn: Array | None) -> Array:
        if self.model.sample_rate and np.ndim(features) == 1:
            features = audio_rows(checked_samples(features).copy(), self._ports[0].shape[1])
        values = checked_frames(features)
        return self.model.transforms(values, cmvn) if len(values) and len(self.model.transforms) else values

    def _run(self, window: list[list[Tensor]]) -> list[Array]:
        with self._turns.take():
            return self._run_batches(window) if window else []

    def _run_batches(self, window: list[list[Tensor]]) -> list[Array]:
        lengths = [len(inputs[0]) for inputs in window]
        if not self._is_recurrent:  # frames are independent, so all the utterances are one sequence
            joined = [torch.cat(port) for port in zip(*window, strict=True)]
            outputs = list(self._run_streams(self._network(1, _FRAMES), [joined])[0].split(lengths))
        else:
            outputs = [torch.empty(0)] * len(window)
            waiting = sorted(range(len(window)), key=lengths.__getitem__, reverse=True)
            while waiting:
                streams, steps = min(_STREAMS, _round_up(len(waiting))), _STEPS + 2 * self._look_ahead
                if steps == math.inf:
                    steps = _round_up(max(lengths[waiting[0]], _STEPS))
                    streams = min(streams, max(1, _WHOLE_FRAMES // steps))
                group, waiting = waiting[:streams], waiting[streams:]
                results = self._run_streams(self._network(streams, int(steps)), [window[index] for index in group])
                for index, result in zip(group, results, strict=True):
                    outputs[index] = result
        outputs = [output[self._delayed_rows :] for output in outputs]
        return [(self._best_path(output) if self._output == "path" else output).numpy() for output in outputs]

    def _best_path(self, scores: Tensor) -> Tensor:
        loss = self._readout.path_loss
        return (loss.best_path(scores, self.model.params) if loss else scores.argmax(1)).int()

    def _run_streams(self, network: Network, sequences: list[list[Tensor]]) -> list[Tensor]:
        network.reset_state()
        return [rows for (rows,) in run_chunks(network, sequences, lambda outputs: [self._scores(outputs[0])])]

    def _scores(self, output: Tensor) -> Tensor:
        """What was asked for, on the host."""
        output = output.to(torch.promote_types(output.dtype, torch.float32))
        if self._log_priors is not None:
            logs = (
                output.clamp_min(torch.finfo(output.dtype).tiny).log()
                if self._readout.has_softmax
                else output.log_softmax(-1)
            )
            output = logs.sub_(self._log_priors.to(output))
        return (output.softmax(-1) if self._output == "posteriors" and not self._readout.has_softmax else output).cpu()


def _round_up(count: int) -> int:
    """To a power of two, so that few shapes of network are needed."""
    return 1 << (count - 1).bit_length()
