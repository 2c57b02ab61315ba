"""Sequences of any length through a network of a fixed shape: all at once, or a few frames at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..layers import Axis
from ..layers.layer import as_tensor
from .network import Network


def rows_before(axis: Axis, frames: int) -> int:
    """How many rows of an axis the first `frames` of a sequence give."""
    return min(frames, 1) if axis.per_sequence else -(-frames // axis.stride)


def needs_advance(network: Network) -> bool:
    """Whether chunks of a longer sequence must tell the network where to keep its state."""
    has_history = any(name.endswith("history") for layer in network.layers.values() for name in layer.state)
    return network.look_ahead < math.inf and (network.look_ahead > 0 or has_history)


def run_chunks(
    network: Network,
    sequences: Sequence[Sequence[Tensor]],
    convert: Callable[[list[Tensor]], list[Tensor]] = list,
    *,
    done: int = 0,
    final: bool = True,
) -> list[list[Tensor]]:
    """Runs up to `batch_size` sequences side by side, from the network's state. Chunks overlap by the look-ahead.

    Args:
        sequences: for each, a tensor for each input: [frames, width], or [1, width] on the sequence axis.
        convert: maps each chunk's outputs, [steps, streams, width], to those of the first ones that are wanted.
        done: how many frames of these sequences earlier calls have covered.
        final: if False, the last `look_ahead` frames get no row and leave no trace in the state, so the next call must
            begin with them.

    Returns:
        For each sequence, its [rows, width] of each output.
    """
    steps, streams = network.chunk_size, network.batch_size
    overlap = 0 if network.look_ahead == math.inf else int(network.look_ahead)
    lengths = [frame_count(network, inputs) for inputs in sequences] + [0] * (streams - len(sequences))
    ready = [length if final else max(length - overlap, 0) for length in lengths]

    def rows(axis: Axis, start: int, end: int) -> slice:
        first = rows_before(axis, done)
        return slice(rows_before(axis, done + start) - first, rows_before(axis, done + end) - first)

    nothing = convert([output.new_empty(0, streams, output.shape[-1]) for output in network.outputs])
    results = [
        [
            y.new_empty(rows(axis, 0, count).stop, y.shape[-1])
            for y, axis in zip(nothing, network.output_axes, strict=False)
        ]
        for count in ready[: len(sequences)]
    ]
    for start in range(0, max(ready), steps - overlap):
        chunks = [
            x.new_zeros(axis.steps, streams, x.shape[1])
            for x, axis in zip(sequences[0], network.input_axes, strict=True)
        ]
        for stream, inputs in enumerate(sequences):
            for chunk, values, axis in zip(chunks, inputs, network.input_axes, strict=True):
                piece = values if axis.per_sequence else values[start : start + steps]
                chunk[: len(piece), stream] = piece
        valid = [min(max(length - start, 0), steps) for length in lengths]
        advance = [min(max(count - start, 0), steps - overlap) for count in ready]
        outputs = network.propagate(chunks, valid, advance=advance if needs_advance(network) else None)
        outputs = convert(
            [y.view(axis.steps, streams, -1) for y, axis in zip(outputs, network.output_axes, strict=True)]
        )
        for stream, wholes in enumerate(results):
            for whole, y, axis in zip(wholes, outputs, network.output_axes, strict=False):
                part = whole[rows(axis, start, start + advance[stream])]
                part.copy_(y[: len(part), stream])
    return results


def frame_count(network: Network, inputs: Sequence[Tensor]) -> int:
    """The length of the inputs that are on the time axis."""
    return common_length(x for x, axis in zip(inputs, network.input_axes, strict=True) if not axis.per_sequence)


def common_length(inputs: Iterable[Tensor]) -> int:
    """The number of rows that all the `inputs` must have, or 1 if there are none."""
    counts = [len(x) for x in inputs]
    if len(set(counts)) > 1:
        raise ValueError(f"the inputs have unequal lengths: {counts}")
    return counts[0] if counts else 1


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
        self._held: list[Tensor] = []  # of each input: the frames whose look-ahead is yet to come, or its one row
        self._restart()

    def push(self, inputs: Sequence[Any]) -> list[Tensor]:
        """Takes `[frames, D]` for each of the `inputs`, and returns `[rows now ready, D]` for each output.

        An input on the sequence axis takes its one row, `[D]` or `[1, D]`, in every push.
        """
        axes, widths = self.network.input_axes, [held.shape[1] for held in self._held]
        pieces = [torch.as_tensor(as_tensor(piece)).detach() for piece in inputs]
        pieces = [
            x.reshape(1, -1) if axis.per_sequence else x[:, None] if x.dim() == 1 else x
            for x, axis in zip(pieces, axes, strict=False)
        ]
        shapes, frames = (
            [list(x.shape) for x in pieces],
            [len(x) for x, a in zip(pieces, axes, strict=False) if not a.per_sequence],
        )
        if len(inputs) != len(axes) or [shape[1:] for shape in shapes] != [[w] for w in widths] or len(set(frames)) > 1:
            raise ValueError(f"push takes a list of matrices of equal length and widths {widths}, not {shapes}")
        for port, (held, x, axis) in enumerate(zip(self._held, pieces, axes, strict=True)):
            x = (x if held.is_floating_point() else x.round()).to(held)
            self._held[port] = torch.cat([x] if axis.per_sequence else [held, x])
        return self._run(final=False)

    def finish(self) -> list[Tensor]:
        """Ends the sequence and returns the rows held back. The next push starts a new one."""
        outputs = self._run(final=True)
        self._restart()
        return outputs

    def state_dict(self) -> dict[str, Tensor]:
        """All that it knows of the sequence so far, with the network's state, as copies on the host."""
        state = {**self.network.forward_state(), "done": torch.tensor(self._done)}
        state |= {f"held/{port}": held for port, held in enumerate(self._held)}
        return {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Goes on from `state`, the `state_dict` of another stream of the same model."""
        for name, tensor in self.network.forward_state().items():
            tensor.copy_(state[name])
        self._held = [state[f"held/{port}"].to(held) for port, held in enumerate(self._held)]
        self._done = int(state["done"])

    def _restart(self) -> None:
        network = self.network
        network.reset_state()
        self._held = [
            x.new_empty(0, x.numel() // axis.rows) for x, axis in zip(network.inputs, network.input_axes, strict=True)
        ]
        self._done = 0  # the frames before those held

    def _run(self, *, final: bool) -> list[Tensor]:
        network = self.network
        (outputs,) = run_chunks(network, [self._held], done=self._done, final=final)
        ready = max(frame_count(network, self._held) - int(network.look_ahead), 0)
        self._held = [
            x if axis.per_sequence else x[ready:] for x, axis in zip(self._held, network.input_axes, strict=True)
        ]
        self._done += ready
        return outputs
