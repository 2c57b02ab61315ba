"""Running a model on one utterance as its frames arrive."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ..io.source import Array
from ..layers.features import audio_rows
from ..network import Stream
from .inputs import as_input, as_row, checked_frames, checked_samples
from .packing import round_up
from .threads import Turns

if TYPE_CHECKING:
    from .predictor import Predictor

_FEWEST_STEPS, _MOST_STEPS = 8, 256  # the frames of one pass, without the look-ahead


class Streamer:
    """Runs a `predictor` a few frames at a time. `cmvn` and `others` are as in `Predictor.stream`, which makes one.

    The rows are those of one whole pass, whatever the pieces. Each comes once the frames that it needs have arrived.
    Each streamer has its own state. A copy or a pickle goes on from the same frame, apart from the original.
    """

    def __init__(self, predictor: Predictor, cmvn: Array | None = None, others: Sequence[Any] = ()) -> None:
        model, look_ahead = predictor.model, predictor._look_ahead
        before, after = model.transforms.context
        if math.inf in (before, after, look_ahead):
            cause = "its network" if look_ahead == math.inf else "its CMVN"
            raise ValueError(f"this model cannot stream, because {cause} needs the whole utterance")
        if (count := predictor.per_sequence.count(False)) != 1:
            raise ValueError(f"streaming needs a model with one input of frames, not {count}")
        if len(others) != len(predictor._ports) - 1:
            raise ValueError(f"the model takes {len(predictor._ports) - 1} vector(s) as `others`, not {len(others)}")
        self._others = [as_row(values, port) for values, port in zip(others, predictor._ports[1:], strict=True)]
        self._predictor, self._cmvn = predictor, None if cmvn is None else np.array(cmvn)
        self._before, self._after = int(before), int(after)
        self.latency = self._after + int(look_ahead) + model.target_delay  # in frames
        self._turns = Turns(predictor._device)
        self._saved: dict[str, Tensor] = {}  # in a copy, the state to start from
        self._stream: Stream | None = None
        self._streams: dict[int, Stream] = {}  # by the frames of one pass
        self._samples: Array  # a recogniser's, which do not fill a frame yet
        with self._turns.take():
            self._running()
        self._restart()

    def __getstate__(self) -> dict[str, Any]:
        """The network stays behind: its buffers are views of each other, which a pickle would part or share."""
        with self._turns.take():
            saved = self._saved if self._stream is None else self._stream.state_dict()
            return {
                **vars(self),
                "_stream": None,
                "_streams": {},
                "_saved": saved,
                "_turns": Turns(self._predictor._device),
            }

    def push(self, frames: Any) -> Array:
        """Takes the next `[frames, width]` features, or a recogniser's samples, and returns the rows now ready."""
        is_audio = bool(self._predictor.model.sample_rate) and np.ndim(frames) == 1
        piece = checked_samples(frames) if is_audio else checked_frames(frames)
        with self._turns.take():
            if is_audio:
                samples, hop = np.concatenate([self._samples, piece]), self._predictor._ports[0].shape[1]
                piece, self._samples = np.split(samples, [len(samples) // hop * hop])
                piece = piece.reshape(-1, hop)
            held = self._followed_by(piece)
            return self._run([self._transform(held, len(held) - self._after)], final=False)

    def finish(self) -> Array:
        """Ends the utterance, and returns the rows held back. The next push starts a new one."""
        with self._turns.take():
            held = self._followed_by(audio_rows(self._samples, self._predictor._ports[0].shape[1]).numpy())
            rest = self._transform(held, len(held))
            rows = self._run([rest, *[self._last] * self._predictor.model.target_delay], final=True)
            self._restart()
            return rows

    def _followed_by(self, piece: Array) -> Array:
        return np.concatenate([part for part in (self._held, piece) if len(part)] or [self._held])

    def _running(self, frames: int = 0) -> Stream:
        """A pass costs much the same however few of its steps are used, so the state moves to a network that fits.

        It stays where it is if that network's chunk is at most twice what these `frames` need.
        """
        predictor, steps = self._predictor, min(max(round_up(frames), _FEWEST_STEPS), _MOST_STEPS)
        if self._stream and steps <= self._stream.network.chunk_size - predictor._look_ahead <= 2 * steps:
            return self._stream
        if steps not in self._streams:
            shape = 1, steps + int(predictor._look_ahead)
            network = self._stream.network.reshaped(*shape) if self._stream else predictor._build(*shape)
            self._streams[steps] = Stream(predictor._prepared(network))
        stream = self._streams[steps]
        if state := self._saved if self._stream is None else self._stream.state_dict():
            stream.load_state_dict(state)
        self._stream = stream
        return stream

    def _restart(self) -> None:
        self._held: Array = np.empty(0)  # stored features: `_sent` frames of left context, then those not yet sent
        self._sent = 0
        self._samples = np.empty(0, np.float32)
        self._last = as_input(self._held, self._predictor._ports[0])
        self._to_skip = self._predictor._delayed_rows

    def _transform(self, held: Array, end: int) -> Tensor:
        """The network's inputs for the frames of `held` up to `end`."""
        end, inputs = max(end, self._sent), self._last[:0]
        ready = self._predictor._transform(held, self._cmvn)[self._sent : end]
        if len(ready):
            inputs = as_input(ready, self._predictor._ports[0])
            self._last = inputs[-1:]
        self._sent = min(end, self._before)
        self._held = held[end - self._sent :].copy()  # the caller may reuse its buffer
        return inputs

    def _run(self, pieces: list[Tensor], *, final: bool) -> Array:
        stream = self._running(sum(map(len, pieces)) + (self.latency if final else 0))
        outputs = [stream.push([torch.cat(pieces), *self._others])[0], *(stream.finish()[:1] if final else ())]
        rows = torch.cat(outputs)
        skipped = min(self._to_skip, len(rows))
        self._to_skip -= skipped
        return self._predictor._scores(rows[skipped:]).numpy()
