"""What the evaluators share: each keeps two numbers a frame on the device, and scores them on the host at the end."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Frames:
    """The valid frames seen so far, one sequence after another."""

    values: np.ndarray  # what the evaluator kept of each frame's output
    labels: np.ndarray
    first: np.ndarray  # True at the first frame of a sequence
    classes: int  # the output's width


class Evaluator:
    """Subclasses give `score`, and `reduce` if they need more of a frame than its best class."""

    needs_sequences = False
    """Whether the score depends on the order of the frames, so that shuffled frames cannot give it."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forgets every batch."""
        self._batches: list[tuple[Tensor, ...]] = []
        self._classes = 0

    def update(
        self,
        output: Tensor,
        labels: Tensor,
        lengths: Tensor | None = None,
        reset: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> None:
        """Adds a batch's `output`, which is logits `[T, B, C]` or `[B, C]`, and its `labels`: class ids or soft labels.

        Args:
            lengths: `[B]`, each stream's valid steps.
            reset: `[T, B]`, True at the first frames of sequences, which may run on into the next batch. Without it,
                each stream is one whole sequence.
            mask: `[T, B]`, False for frames to leave out, such as those of a target delay.
        """
        name = type(self).__name__
        if output.dim() != 3 and (self.needs_sequences or output.dim() != 2):
            wanted = "sequences, [T, B, C]" if self.needs_sequences else "[T, B, C] or [B, C]"
            raise ValueError(f"{name} needs {wanted}; got an output of shape {tuple(output.shape)}")
        if labels.shape not in (output.shape, output.shape[:-1], (*output.shape[:-1], 1)):
            raise ValueError(f"{name}: labels {tuple(labels.shape)} do not fit the output {tuple(output.shape)}")
        output = output.detach() if output.dim() == 3 else output.detach().unsqueeze(0)
        steps, batch, self._classes = output.shape
        if not steps * batch:
            return
        labels = self.read_labels(labels.detach().reshape(steps, batch, -1))
        time = torch.arange(steps, device=output.device).unsqueeze(1).expand(steps, batch)
        valid = time < (steps if lengths is None else lengths.to(output.device, non_blocking=True))
        first = (time == 0 if reset is None else reset.reshape(steps, batch)) & valid
        valid = valid if mask is None else valid & mask.reshape(steps, batch)
        self._batches.append((self.reduce(output, labels), labels, first, valid))

    def result(self) -> dict[str, float]:
        """The metrics of all batches since `reset`; none if they held no frame."""
        if not self._batches:
            return {}
        values, labels, first, valid = (
            torch.cat([part.flatten() for part in parts]).cpu().numpy() for parts in zip(*self._batches, strict=True)
        )
        stream = np.concatenate([np.tile(np.arange(kept[0].size(1)), len(kept[0])) for kept in self._batches])
        order = np.argsort(stream, kind="stable")
        sequence = (np.cumsum(first[order]) + stream[order])[valid[order]]
        order = order[valid[order]]
        if not len(order):
            return {}
        frames = Frames(values[order], labels[order], np.diff(sequence, prepend=-1) != 0, self._classes)
        self.check_labels(frames)
        return {name: float(value) for name, value in self.score(frames).items()}

    def read_labels(self, labels: Tensor) -> Tensor:
        """A new tensor [T, B] of class ids, from [T, B, 1] or soft labels [T, B, C]."""
        if labels.size(2) > 1:
            return labels.argmax(2)
        return (labels.round() if labels.is_floating_point() else labels).squeeze(2).to(torch.int64, copy=True)

    def check_labels(self, frames: Frames) -> None:
        """Raises a ValueError if a label of `frames` is not one of the classes."""
        count = max(frames.classes, 2)  # One column is the score of the second of two classes.
        bad = frames.labels[(frames.labels < 0) | (frames.labels >= count)]
        if len(bad):
            raise ValueError(f"{type(self).__name__}: label {bad[0]} is outside [0, {count})")

    def reduce(self, output: Tensor, labels: Tensor) -> Tensor:
        """A new tensor `[T, B]` with what `score` needs of `output [T, B, C]` and `labels`.

        It must not wait for the GPU.
        """
        return output.argmax(2) if output.size(2) > 1 else (output.squeeze(2) > 0).long()

    def score(self, frames: Frames) -> dict[str, float]:
        """The metrics by name, from the `frames` of all the batches."""
        raise NotImplementedError


def ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0
