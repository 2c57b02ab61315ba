"""Running a model on whole utterances, in batches."""

from __future__ import annotations

import gc
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data import UtteranceError
from ..devices import pick_device
from ..io.posterior import Posterior
from ..io.source import Array
from ..layers.features import audio_rows
from ..model import graph as graphs
from ..model.heads import Output, Readout
from ..model.model import Model
from ..network import Network
from ..network.stream import common_length, needs_advance, run_chunks
from .inputs import as_input, as_row, checked_frames, checked_samples, sparse_inputs
from .packing import pack, round_up, run_packed
from .streaming import Streamer
from .threads import Turns, adapt_to_fork

_FRAMES, _STREAMS, _STEPS = 1024, 32, 64  # the batch of a model without state; the streams and steps of one with
_WHOLE_FRAMES, _PER_STREAM = 16_384, 4  # a batch of whole utterances, and the most of them in one stream
_PACKED_STEPS = 4096  # a longer utterance goes in chunks, if the model allows that
_KEPT_FRAMES = 3 * _WHOLE_FRAMES  # of the networks that are kept for later batches
_WINDOW_FRAMES, _WINDOW_VALUES = 2**16, 2**26  # how far the input is read ahead, to batch utterances of like length


class Predictor:
    """Runs `model` on whole utterances. The result has a row for each frame, or stride of frames, or one in all.

    Threads may share a predictor, and take turns. A copy or a pickle holds the model, and none of the buffers.

    Args:
        output: "network" is the logits of the first loss in the list of layers or, with no loss, the graph's first
            output. "posteriors" is their softmax, and "loglikes" the log posterior minus the log prior. "path" is a
            vector of ids: the tokens on CTC's best path, a CRF's best tags, or else each row's best class.
        device: "auto" takes a GPU if there is one.
        precision: "fp32", "tf32", "bf16" or "fp64".
    """

    def __init__(
        self, model: Model, output: Output = "loglikes", *, device: str | torch.device = "auto", precision: str = "fp32"
    ) -> None:
        self.model, self._output, self._device, self._precision = model, output, pick_device(device), precision
        self._readout = Readout(model, output)
        self._turns = Turns(self._device)
        self._networks: dict[tuple[int, int, int, bool], Network] = {}
        with self._turns.take():
            probe = self._build(1, 2)
        self._first: Network | None = probe
        self._per_stream = 1 if any(layer.unpacks for layer in probe.layers.values()) else _PER_STREAM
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
        return {**vars(self), "_networks": {}, "_first": None, "_turns": Turns(self._device)}

    def __call__(self, features: Any, cmvn: Array | None = None, others: Sequence[Any] = ()) -> Array:
        """`features` are as stored, before the model's transforms; `cmvn` holds the speaker's statistics.

        A recogniser takes a vector of samples at its own rate, from -1 to 1. A sparse input may be a `Posterior`.
        `others` are the graph's further inputs, if it has any besides the labels. An i-vector is `[width]`.
        """
        return self._run([self._prepare(features, cmvn, others)])[0]

    def map(self, utterances: Iterable[Sequence[Any]]) -> Iterator[tuple[str, Array]]:
        """Yields the key and the output of each of the `utterances`, in order. They run in batches.

        Each is `(key, features)`, `(key, features, cmvn)` or `(key, features, cmvn, others)`.
        """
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
        """A `Streamer` for one speaker's utterances, with that speaker's `cmvn` statistics and vectors `others`."""
        if self._output == "path":
            raise ValueError("a best path needs the whole utterance, so stream another output")
        return Streamer(self, cmvn, others)

    def _build(self, streams: int, steps: int) -> Network:
        graph, params = graphs.build(self._readout.graph), self.model.params
        return Network(graph, params, streams, steps, self._device, self._precision, predict=True).eval()

    def _prepared(self, network: Network, *, in_chunks: bool = True) -> Network:
        """Makes a new network fit for any thread to run.

        On a GPU, its first pass loads the kernels and its second captures them. One thread must make both, because
        each thread has its own cuBLAS handle, which cannot be created during a capture.
        """
        ones = [1] * network.batch_size
        for _ in range(2 if self._device.type == "cuda" else 0):
            network.propagate(network.inputs, ones, advance=ones if in_chunks and needs_advance(network) else None)
        return network

    def _network(self, streams: int, steps: int, sequences: int = 1, *, in_chunks: bool = True) -> Network:
        """All share one copy of the weights. The latest few are kept."""
        networks, key = self._networks, (streams, steps, sequences, in_chunks)
        if (network := networks.pop(key, None)) is None:
            while networks and (len(networks) >= 24 or sum(b * t for b, t, *_ in [*networks, key]) > _KEPT_FRAMES):
                del networks[next(iter(networks))]
                gc.collect()  # a network refers to itself, so its buffers would stay until Python next looks
            self._first = self._first or self._build(1, 2)
            network = self._prepared(self._first.reshaped(streams, steps, sequences), in_chunks=in_chunks)
        networks[key] = network
        return network

    def _prepare(self, features: Any, cmvn: Array | None = None, others: Sequence[Any] = ()) -> list[Tensor]:
        """The network's inputs for one utterance, with the last frame repeated to cover the target delay."""
        adapt_to_fork()
        ports = self._ports
        if isinstance(features, Posterior):
            features, others = sparse_inputs(features, others, ports)
        if 1 + len(others) != len(ports):
            raise ValueError(f"the model takes {len(ports)} input(s), not {1 + len(others)}")
        inputs = [as_input(self._transform(features, cmvn), ports[0])]
        for values, port, one_row in zip(others, ports[1:], self.per_sequence[1:], strict=True):
            inputs.append(as_row(values, port) if one_row else as_input(checked_frames(values), port))
        common_length(x for x, one_row in zip(inputs, self.per_sequence, strict=True) if not one_row)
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
            # Chunks overlap by the look-ahead, so it is quicker to run an utterance in one pass.
            longest = math.inf if self._look_ahead == math.inf else _PACKED_STEPS if self._look_ahead else -1
            results = dict(self._run_whole(window, {at: n for at, n in enumerate(lengths) if n <= longest}))
            waiting = sorted(set(range(len(window))) - results.keys(), key=lengths.__getitem__, reverse=True)
            for first in range(0, len(waiting), _STREAMS):
                group = waiting[first : first + _STREAMS]
                network = self._network(round_up(len(group)), _STEPS + 2 * int(self._look_ahead))
                results |= zip(group, self._run_streams(network, [window[at] for at in group]), strict=True)
            outputs = [results[at] for at in range(len(window))]
        outputs = [output[self._delayed_rows :] for output in outputs]
        return [(self._best_path(output) if self._output == "path" else output).numpy() for output in outputs]

    def _run_whole(self, window: list[list[Tensor]], lengths: dict[int, int]) -> Iterator[tuple[int, Tensor]]:
        """The outputs for the utterances in `lengths`, in any order. On a GPU, each new shape costs a capture."""
        rows, bits = (_WHOLE_FRAMES, 1) if self._device.type == "cuda" else (_WHOLE_FRAMES // 2, 2)
        for streams, *shape in pack(lengths, rows, self._per_stream, bits):
            utterances = [[window[at] for at in stream] for stream in streams]
            outputs = run_packed(self._network(*shape, in_chunks=False), utterances, self._scores)
            yield from zip(itertools.chain(*streams), outputs, strict=True)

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
