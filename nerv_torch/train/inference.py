"""Running a model: many utterances in batches, or one as its frames arrive."""

from __future__ import annotations

import contextlib
import math
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from ..data import UtteranceError
from ..io.source import Array
from ..layers import MSELayer
from ..network import Network, Stream
from . import graph as graphs
from .devices import pick_device
from .heads import main_head, prediction_first
from .model import Model

Output = Literal["loglikes", "posteriors", "network"]
OUTPUTS = ("loglikes", "posteriors", "network")

_PRIOR_FLOOR = 1e-10  # as in Kaldi, a rarer class counts as never seen
_UNSEEN_LOG_PRIOR = math.sqrt(torch.finfo(torch.float32).max)
_FRAMES, _STREAMS, _STEPS = 1024, 32, 64  # the batch of a model without state; the streams and steps of one with
_WHOLE_FRAMES = 16_384  # the batch of a model that needs whole utterances
_WINDOW_FRAMES, _WINDOW_VALUES = 2**16, 2**26  # how far the input is read ahead, to batch utterances of like length

_process = os.getpid()


def _adapt_to_fork() -> None:
    """OpenMP's threads do not survive a fork, and the child's first parallel loop would wait for them for ever."""
    global _process
    if _process != os.getpid():
        _process = os.getpid()
        torch.set_num_threads(1)  # as a DataLoader's worker does


class _Turns:
    """Lets one thread at a time use an object's networks, whose buffers serve every call.

    All objects on GPUs take turns together, since one thread's wait for the device breaks another's graph capture.
    """

    _gpu_locks: ClassVar[dict[int, Any]] = {}

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._locks = self._gpu_locks if device.type == "cuda" else {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Turns, (self._device,)

    def take(self) -> contextlib.AbstractContextManager[Any]:
        """A lock for each process: a fork may have copied the parent's while another thread held it."""
        _adapt_to_fork()
        return self._locks.setdefault(os.getpid(), threading.RLock())


class Predictor:
    """A model's output for whole utterances, with one row for each frame of the input.

    `loglikes` is the log posterior minus the log prior. `network` is what the loss reads, or what a model without
    one outputs. With several losses, it is the first in the list of layers; with none, the graph's first output.

    Threads may share a predictor, and take turns. A copy or a pickle holds the model, and none of the buffers.
    """

    def __init__(
        self, model: Model, output: Output = "loglikes", *, device: str | torch.device = "auto", precision: str = "fp32"
    ) -> None:
        if output not in OUTPUTS:
            raise ValueError(f"the output must be one of {', '.join(OUTPUTS)}, not {output!r}")
        self.model, self._output, self._device, self._precision = model, output, pick_device(device), precision
        loss = main_head(model.build()).loss
        if output != "network" and isinstance(loss, MSELayer):
            raise ValueError(f"a model trained with mse has no {output}; ask for the output `network`")
        self._graph = (
            prediction_first(model.graph) if output == "network" or loss else graphs.without_softmax(model.graph)
        )
        self._has_softmax = main_head(graphs.build(self._graph)).is_probabilities  # as from a block_softmax
        self._turns = _Turns(self._device)
        self._networks: dict[tuple[int, int], Network] = {}
        with self._turns.take():
            probe = self._build(1, 2)
        self._is_recurrent, self._look_ahead = probe.is_recurrent, probe.look_ahead
        self._ports = [torch.empty(0, *port.shape[2:], dtype=port.dtype, device="cpu") for port in probe.inputs]
        self.dim_out: int = probe.outputs[0].shape[-1]
        self._log_priors = _log_priors(model.class_counts, self.dim_out) if output == "loglikes" else None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_networks": {}, "_turns": _Turns(self._device)}

    def __call__(self, features: Any, cmvn: Array | None = None, others: Sequence[Any] = ()) -> Array:
        """`features` are as stored, before the model's transforms; `cmvn` holds the speaker's statistics.

        `others` are the graph's further inputs, if it has any besides the labels.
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

    def stream(self, cmvn: Array | None = None) -> Streamer:
        """For one speaker's utterances, a few frames at a time."""
        return Streamer(self, cmvn)

    def _build(self, streams: int, steps: int) -> Network:
        graph, params = graphs.build(self._graph), self.model.params
        return Network(graph, params, streams, steps, self._device, self._precision, predict=True).eval()

    def _prepared(self, streams: int, steps: int) -> Network:
        """A new network that any thread may run.

        On a GPU, its first pass loads the kernels and its second captures them. One thread must make both, because
        each thread has its own cuBLAS handle, which cannot be created during a capture.
        """
        network, ones = self._build(streams, steps), [1] * streams
        for _ in range(2 if self._device.type == "cuda" else 0):
            network.propagate(network.inputs, ones, advance=ones if 0 < self._look_ahead < math.inf else None)
        return network

    def _network(self, streams: int, steps: int) -> Network:
        if (streams, steps) not in self._networks:
            if len(self._networks) >= 4:  # each holds a copy of the weights
                del self._networks[next(iter(self._networks))]
            self._networks[streams, steps] = self._prepared(streams, steps)
        return self._networks[streams, steps]

    def _prepare(self, features: Any, cmvn: Array | None = None, others: Sequence[Any] = ()) -> list[Tensor]:
        """The network's inputs for one utterance, with the last frame repeated to cover the target delay."""
        _adapt_to_fork()
        ports = self._ports
        if 1 + len(others) != len(ports):
            raise ValueError(f"the model takes {len(ports)} input(s), not {1 + len(others)}")
        inputs = [_fitted(self._transform(features, cmvn), ports[0])]
        inputs += [_fitted(_checked(values), port) for values, port in zip(others, ports[1:], strict=True)]
        if len({len(values) for values in inputs}) > 1:
            raise ValueError(f"the inputs have unequal lengths: {[len(values) for values in inputs]}")
        return [torch.cat([values, *[values[-1:]] * self.model.target_delay]) for values in inputs]

    def _transform(self, features: Any, cmvn: Array | None) -> Array:
        values = _checked(features)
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
        return [output[self.model.target_delay :].numpy() for output in outputs]

    def _run_streams(self, network: Network, sequences: list[list[Tensor]]) -> list[Tensor]:
        """Side by side, chunk by chunk. Chunks overlap by the network's look-ahead."""
        steps, streams = network.chunk_size, network.batch_size
        stride = steps if network.look_ahead == math.inf else steps - int(network.look_ahead)
        lengths = [len(inputs[0]) for inputs in sequences]
        dtype = torch.float64 if self._precision == "fp64" else torch.float32
        results = [torch.empty(length, self.dim_out, dtype=dtype) for length in lengths]
        left = torch.tensor(lengths + [0] * (streams - len(sequences)))
        network.reset_state()
        for start in range(0, max(lengths), stride):
            chunks = [port.new_zeros(steps, streams, port.shape[1]) for port in sequences[0]]
            for stream, inputs in enumerate(sequences):
                for chunk, values in zip(chunks, inputs, strict=True):
                    chunk[: max(0, min(steps, len(values) - start)), stream] = values[start : start + steps]
            valid = (left - start).clamp(0, steps)
            output = network.propagate(chunks, valid, advance=valid.clamp(max=stride) if stride < steps else None)[0]
            output = self._scores(output[:stride])
            for stream, result in enumerate(results):
                rows = result[start : start + stride]
                rows.copy_(output[: len(rows), stream])
        return results

    def _scores(self, output: Tensor) -> Tensor:
        """What was asked for, on the host."""
        output = output.to(torch.promote_types(output.dtype, torch.float32))
        if self._log_priors is not None:
            logs = (
                output.clamp_min(torch.finfo(output.dtype).tiny).log() if self._has_softmax else output.log_softmax(-1)
            )
            output = logs.sub_(self._log_priors.to(output))
        return (output.softmax(-1) if self._output == "posteriors" and not self._has_softmax else output).cpu()


class Streamer:
    """Gives the rows of one whole pass, whatever the pieces. Each comes once the frames that it needs have arrived.

    Each streamer has its own state. A copy or a pickle goes on from the same frame, apart from the original.
    """

    def __init__(self, predictor: Predictor, cmvn: Array | None = None) -> None:
        model, look_ahead = predictor.model, predictor._look_ahead
        before, after = model.transforms.context
        if math.inf in (before, after, look_ahead):
            cause = "its network" if look_ahead == math.inf else "its CMVN"
            raise ValueError(f"this model cannot stream, because {cause} needs the whole utterance")
        if len(predictor._ports) != 1:
            raise ValueError(f"streaming needs a model with one input, not {len(predictor._ports)}")
        self._predictor, self._cmvn = predictor, None if cmvn is None else np.array(cmvn)
        self._before, self._after = int(before), int(after)
        self.latency = self._after + int(look_ahead) + model.target_delay  # in frames
        self._turns = _Turns(predictor._device)
        self._saved: dict[str, Tensor] = {}  # in a copy, the state to start from
        with self._turns.take():
            self._stream: Stream | None = self._open()
        self._restart()

    def __getstate__(self) -> dict[str, Any]:
        """The network stays behind: its buffers are views of each other, which a pickle would part or share."""
        with self._turns.take():
            saved = self._saved
            if self._stream is not None:
                state = self._stream.network.forward_state() | {"look-ahead": self._stream._held[0]}
                saved = {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}
            return {**vars(self), "_stream": None, "_saved": saved, "_turns": _Turns(self._predictor._device)}

    def push(self, frames: Any) -> Array:
        """Takes the next `[frames, width]` features, and returns the rows that are now ready."""
        piece = _checked(frames)
        with self._turns.take():
            held = np.concatenate([part for part in (self._held, piece) if len(part)] or [self._held])
            return self._rows([self._feed(held, len(held) - self._after)])

    def finish(self) -> Array:
        """Ends the utterance, and returns the rows held back. The next push starts a new one."""
        with self._turns.take():
            outputs = [self._feed(self._held, len(self._held))]
            delay = torch.cat([self._last[:0], *[self._last] * self._predictor.model.target_delay])
            rows = self._rows([*outputs, self._running().push([delay])[0], self._running().finish()[0]])
            self._restart()
            return rows

    def _open(self) -> Stream:
        stream = Stream(self._predictor._prepared(1, 16 + 2 * int(self._predictor._look_ahead)))
        if self._saved:
            for name, tensor in stream.network.forward_state().items():
                tensor.copy_(self._saved[name])
            stream._held = [self._saved["look-ahead"].to(stream.network.device)]
        return stream

    def _running(self) -> Stream:
        if self._stream is None:
            self._stream = self._open()
        return self._stream

    def _restart(self) -> None:
        self._held: Array = np.empty(0)  # stored features: `_sent` frames of left context, then those not yet sent
        self._sent = 0
        self._last = _fitted(self._held, self._predictor._ports[0])
        self._to_skip = self._predictor.model.target_delay

    def _feed(self, held: Array, end: int) -> Tensor:
        """Sends the frames of `held` up to `end` through the transforms and the network."""
        end, inputs = max(end, self._sent), self._last[:0]
        ready = self._predictor._transform(held, self._cmvn)[self._sent : end]
        if len(ready):
            inputs = _fitted(ready, self._predictor._ports[0])
            self._last = inputs[-1:]
        self._sent = min(end, self._before)
        self._held = held[end - self._sent :].copy()  # the caller may reuse its buffer
        return self._running().push([inputs])[0]

    def _rows(self, outputs: list[Tensor]) -> Array:
        output = torch.cat(outputs)
        skipped = min(self._to_skip, len(output))
        self._to_skip -= skipped
        return self._predictor._scores(output[skipped:]).numpy()


def _round_up(count: int) -> int:
    """To a power of two, so that few shapes of network are needed."""
    return 1 << (count - 1).bit_length()


def _checked(frames: Any) -> Array:
    values = frames.numpy(force=True) if isinstance(frames, Tensor) else np.asarray(frames)
    if values.dtype.kind not in "fiu" or values.ndim not in (1, 2):
        raise ValueError(f"expected a matrix of frames x width, or ids; not {values.dtype} {values.shape}")
    if not (finite := np.isfinite(values)).all():
        raise ValueError(f"frame {np.argwhere(~finite)[0, 0]} has a value that is not finite")
    return values


def _fitted(values: Array, port: Tensor) -> Tensor:
    """As rows for one of a network's inputs."""
    width = port.shape[-1] if port.is_floating_point() else 1
    if len(values) and values.size != len(values) * width:
        raise ValueError(f"the network takes a width of {width}, but the input gives {values.size // len(values)}")
    if not port.is_floating_point() and values.size and values.dtype.kind == "f":
        raise ValueError("the network takes ids, but the input holds real numbers")
    dtype = torch.promote_types(port.dtype, torch.float32) if port.is_floating_point() else port.dtype
    return torch.tensor(values.reshape(len(values), width), dtype=dtype)


def _log_priors(counts: Array | None, classes: int) -> Tensor:
    if counts is None:
        raise ValueError(
            "the model has no class counts, which log-likelihoods need: give --class-frame-counts, or another --output"
        )
    if np.shape(counts) != (classes,):
        raise ValueError(f"the model has {classes} classes, but the class counts have the shape {np.shape(counts)}")
    if not (np.isfinite(counts).all() and counts.min() >= 0 and counts.any()):
        raise ValueError("the class counts must be finite, not negative and not all zero")
    priors = torch.tensor(counts, dtype=torch.float64) / float(counts.sum(dtype=np.float64))
    return torch.where(priors < _PRIOR_FLOOR, _UNSEEN_LOG_PRIOR, priors.log())
