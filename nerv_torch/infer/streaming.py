"""Running a model on one utterance as its frames arrive."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ..io.source import Array
from ..network import Stream
from .inputs import as_input, checked_frames
from .threads import Turns

if TYPE_CHECKING:
    from .predictor import Predictor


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
        self._turns = Turns(predictor._device)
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
            return {**vars(self), "_stream": None, "_saved": saved, "_turns": Turns(self._predictor._device)}

    def push(self, frames: Any) -> Array:
        """Takes the next `[frames, width]` features, and returns the rows that are now ready."""
        piece = checked_frames(frames)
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
        self._last = as_input(self._held, self._predictor._ports[0])
        self._to_skip = self._predictor.model.target_delay

    def _feed(self, held: Array, end: int) -> Tensor:
        """Sends the frames of `held` up to `end` through the transforms and the network."""
        end, inputs = max(end, self._sent), self._last[:0]
        ready = self._predictor._transform(held, self._cmvn)[self._sent : end]
        if len(ready):
            inputs = as_input(ready, self._predictor._ports[0])
            self._last = inputs[-1:]
        self._sent = min(end, self._before)
        self._held = held[end - self._sent :].copy()  # the caller may reuse its buffer
        return self._running().push([inputs])[0]

    def _rows(self, outputs: list[Tensor]) -> Array:
        output = torch.cat(outputs)
        skipped = min(self._to_skip, len(output))
        self._to_skip -= skipped
        return self._predictor._scores(output[skipped:]).numpy()
