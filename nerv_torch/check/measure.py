"""Timing on either device, and the distance from an exact result."""

from __future__ import annotations

import contextlib
import functools
import gc
import platform
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import extension

Work = Callable[[], object]
SPARE_BYTES = 3e9  # that the allocator may keep. It frees a graph's memory only when its cache is emptied.


def relative_error(got: Tensor, exact: Tensor) -> float:
    """The distance of `got` from a float64 result, relative to that result's norm."""
    return float((got.detach().double() - exact.detach()).norm() / exact.detach().norm().clamp(min=1e-30))


@dataclass
class Timer:
    """Measures work on `device`, which is "cpu" or "cuda". Times are in microseconds."""

    device: str
    seed: int = 0

    @property
    def cuda(self) -> bool:
        return self.device == "cuda"

    def machine(self) -> str:
        """The processor or card, any emulation, and the versions that bear on speed."""
        if self.cuda:
            card = extension.describe_gpu(torch.cuda.current_device())
            hardware = f"{card}; CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
        else:
            instructions = torch.backends.cpu.get_cpu_capability()
            hardware = f"{platform.machine()} CPU, {instructions}, {torch.get_num_threads()} threads"
        return f"{hardware}, torch {torch.__version__}"

    def random(self) -> random.Random:
        """A generator that starts from the seed at each call."""
        return random.Random(self.seed)

    def alone(self) -> contextlib.AbstractContextManager[None]:
        """Every timing runs inside this. The benchmarks pause their other processes here."""
        return contextlib.nullcontext()

    def time(self, *work: Work, seconds: float = 0.03) -> float:
        """Microseconds a call, host time included: the median of batches. Several `work`s take turns, to defeat L2."""
        self._span(work, 1)
        with self.alone():
            once = self._span(work, 1)
            rounds = max(1, min(200, int(seconds / 5 / once)))
            spans = [self._span(work, rounds) for _ in range(5 if once < seconds else 3)]
        return statistics.median(spans) / (rounds * len(work)) * 1e6

    def race(self, *rivals: Work, seconds: float = 0.05) -> list[float]:
        """`time` for each rival. They take turns in a shuffled order, so that noise on the host hits all alike."""
        self._span(rivals, 1)
        order, times = self.random(), [list[float]() for _ in rivals]
        with self.alone():
            once = [self._span([call], 1) for call in rivals]
            turns = 15 if max(once) < seconds / 10 else 5 if max(once) < seconds else 3
            rounds = [max(1, min(200, int(seconds / turns / each))) for each in once]
            for _ in range(turns):
                for at in order.sample(range(len(rivals)), len(rivals)):
                    if once[at] < seconds:
                        self._span([rivals[at]], 1)  # takes the caches over from the last rival
                    times[at].append(self._span([rivals[at]], rounds[at]) / rounds[at] * 1e6)
        return [statistics.median(each) for each in times]

    def time_graph(self, *work: Work, seconds: float = 0.03) -> float:
        """As `time`, but replayed from one CUDA graph. On the CPU it is `time`."""
        if not self.cuda:
            return self.time(*work, seconds=seconds)
        graph, stream = torch.cuda.CUDAGraph(), _side_stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for call in 2 * work:
                call()
            graph.capture_begin()  # torch.cuda.graph would also empty the allocator's cache, which is slow
            try:
                for call in work:
                    call()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
        microseconds = self.time(graph.replay, seconds=seconds) / len(work)
        if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > SPARE_BYTES:
            del graph
            torch.cuda.empty_cache()
        return microseconds

    def peak_megabytes(self, work: Work) -> float:
        """The most GPU memory that a call holds beyond what was held before it."""
        # Whatever was freed during the call would hide its memory: garbage, and the last backward pass's gradients,
        # which autograd's thread lets go of a moment after that pass has returned.
        time.sleep(0.005)
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return (torch.cuda.max_memory_allocated() - before) / 1e6

    def _span(self, work: Sequence[Work], rounds: int) -> float:
        self._finish()
        start = time.perf_counter()
        for _ in range(rounds):
            for call in work:
                call()
        self._finish()
        return time.perf_counter() - start

    def _finish(self) -> None:
        if self.cuda:
            torch.cuda.synchronize()


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()
