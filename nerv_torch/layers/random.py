"""A network's random numbers. They depend on its seeds and its step alone, so a run resumes exactly."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterator

import torch


def _hash(*parts: object) -> int:
    return zlib.crc32(" ".join(map(str, parts)).encode())


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds torch's default generator of a device, and puts it back afterwards. A replayed graph follows this too."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    before = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(before)


class Random:
    """`seed` draws new parameters, and `dropout_seed` what changes from step to step.

    Attributes:
        state: int64 (seed, step) on the device, for the dropout kernel.
        step: a view of that step. Each forward pass in training adds 1, which moves dropout on to its next masks.
        torch_state: the same on the host, from which torch's generator is seeded for wrapped modules.
    """

    def __init__(self, seed: int, dropout_seed: int, device: torch.device) -> None:
        self._seed = seed
        self.torch_state = torch.tensor([dropout_seed, 0], device="cpu")
        self.state = self.torch_state.to(device, copy=True)
        self.step = self.state[1:]

    def seed_of(self, name: str) -> int:
        """A seed that depends only on the network's and on the name."""
        return _hash(self._seed, name)

    def next_torch_step(self) -> contextlib.AbstractContextManager[None]:
        """Within this, torch's own random functions draw the next step's numbers."""
        device = self.state.device
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return contextlib.nullcontext()  # the caller's graph, whose replays torch moves on by itself
        self.torch_state[1] += 1
        return seeded(_hash(*self.torch_state.tolist()), device)
