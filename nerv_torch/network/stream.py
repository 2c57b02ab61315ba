"""One sequence through a network, a few frames at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..layers.layer import as_tensor
from .network import Network


class Stream:
    """Gives the rows of one whole pass, whatever the pieces. It holds back the frames whose look-ahead is yet to come.

    The network needs `batch_size` 1 and a `chunk_size` above its `look_ahead`, and is put in evaluation mode.
    """

    def __init__(self, network: Network) -> None:
        if network.look_ahead == math.inf:
            raise ValueError("this network needs the whole utterance, so it cannot stream")
        if network.batch_size != 1 or network.chunk_size <= network.look_ahead:
            raise ValueError(
                f"streaming needs batch_size 1 and a chunk_size above the look-ahead of {network.look_ahead} frames, "
                f"not {network.batch_size} and {network.chunk_size}"
            )
        self.network = network.eval()
        self._chunks = [buffer.view(network.chunk_size, -1) for buffer in network.inputs]
        self._held: list[Tensor] = []
        self._restart()

    def push(self, inputs: Sequence[Any]) -> list[Tensor]:
        """Takes [frames, D] for each input, and returns [frames now ready, D] for each output."""
        pieces = [torch.as_tensor(as_tensor(piece)).detach() for piece in inputs]
        pieces = [piece[:, None] if piece.dim() == 1 else piece for piece in pieces]
        shapes, widths = [list(piece.shape) for piece in pieces], [chunk.shape[1] for chunk in self._chunks]
        if not shapes or shapes != [[*shapes[0][:1], width] for width in widths]:
            raise ValueError(f"push takes a list of matrices of equal length and widths {widths}, not {shapes}")
        self._held = [
            torch.cat([held, (piece if held.is_floating_point() else piece.round()).to(held)])
            for held, piece in zip(self._held, pieces, strict=True)
        ]
        return self._drain(final=False)

    def finish(self) -> list[Tensor]:
        """Ends the sequence and returns the frames held back. The next push starts a new one."""
        outputs = self._drain(final=True)
        self._restart()
        return outputs

    def _restart(self) -> None:
        self.network.reset_state()
        self._held = [chunk[:0].clone() for chunk in self._chunks]

    def _drain(self, *, final: bool) -> list[Tensor]:
        network, ahead = self.network, int(self.network.look_ahead)
        results = [[output.new_empty(0, output.shape[-1])] for output in network.outputs]
        while (held := len(self._held[0])) > (0 if final else ahead):
            length = min(held, network.chunk_size)
            ready = length if final and length == held else length - ahead
            for chunk, frames in zip(self._chunks, self._held, strict=True):
                chunk[:length] = frames[:length]
            outputs = network.propagate(network.inputs, [length], advance=[ready] if ahead else None)
            for pieces, output in zip(results, outputs, strict=True):
                pieces.append(output.view(network.chunk_size, -1)[:ready])
            self._held = [frames[ready:] for frames in self._held]
        return [torch.cat(pieces) for pieces in results]
