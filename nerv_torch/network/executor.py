"""Runs steps: in order on the CPU; on a GPU over several streams, and as a replayed CUDA graph."""

from __future__ import annotations

import gc
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from itertools import cycle, pairwise
from typing import Any

import torch

from ..layers import Context
from ..ops import raise_faults
from ..ops._cuda_streams import new_stream
from .operations import Step

# The side streams that independent steps take in turn. An update's last blocks leave most of the GPU idle, unless
# another update can start.
TURNS = 3

# torch keeps a cuBLAS workspace for each stream, and newer versions free it with any graph captured on that stream.
# So live executors share no stream, an executor drops its graphs all at once, and streams are reused.
_idle_streams: dict[torch.device, list[list[torch.cuda.Stream]]] = defaultdict(list)


def _release(graphs: dict[Hashable, Any], device: torch.device, streams: list[torch.cuda.Stream]) -> None:
    graphs.clear()  # first, or it could free the workspace of the streams' next owner
    _idle_streams[device].append(streams)


class Executor:
    def __init__(self, context: Context, graphs: bool, overlap: bool) -> None:
        self._context = context
        on_gpu = context.device.type == "cuda"
        self.uses_graphs, self.overlaps = graphs and on_gpu, overlap and on_gpu
        self.marks_ranges = on_gpu  # for NVTX
        self.graphs: dict[Hashable, torch.cuda.CUDAGraph | None] = {}
        if on_gpu:
            try:
                streams = _idle_streams[context.device].pop()
            except IndexError:
                streams = [new_stream(context.device, priority) for priority in (-1, *[0] * (2 + TURNS))]
            self._main, *self._sides = streams
            weakref.finalize(self, _release, self.graphs, context.device, streams).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy captures its own graphs: these hold the original's addresses."""
        return Executor, (self._context, self.uses_graphs, self.overlaps)

    def run(self, steps: Sequence[Step], *, overlap: bool = True) -> None:
        """A step marked `aside` starts on a side stream, after the steps before it that are not `independent`.

        Those have one side stream, the steps that call cuBLAS have another, and the rest take the others in turn.
        All join at the end.
        """
        if not (self.overlaps and overlap):
            for step in steps:
                self._call(step)
            return
        main, (ordered, for_cublas, *others) = torch.cuda.current_stream(), self._sides
        turns, forked = cycle(others), set()
        awaited: torch.cuda.Event | None = None
        try:
            for step in steps:
                if not step.aside:
                    self._call(step)
                    continue
                side = for_cublas if step.calls_cublas else next(turns) if step.independent else ordered
                side.wait_stream(main)
                forked.add(side)
                if awaited:
                    side.wait_event(awaited)
                with torch.cuda.stream(side):
                    self._call(step)
                if not step.independent:
                    awaited = side.record_event()
        finally:
            for side in forked:
                main.wait_stream(side)

    def replay(self, key: Hashable, work: Callable[[], None]) -> None:
        """Does `work` once. Every call with this key must launch the same kernels on the same memory.

        The first call runs it as it is, which loads kernels and allocates what is allocated lazily. The second
        captures it, and a capture executes nothing. So there is no warm-up whose effects would need undoing.
        """
        if not self.uses_graphs or torch.cuda.is_current_stream_capturing():
            work()
        elif graph := self.graphs.get(key):
            graph.replay()
        elif key in self.graphs:
            self.graphs[key] = graph = self._capture(work)
            graph.replay()
        else:
            self._run_on_own_stream(work)
            self.graphs[key] = None

    def drop_graphs(self) -> None:
        if self.graphs:
            torch.cuda.synchronize(self._context.device)
            self.graphs.clear()

    def time(self, steps: Sequence[Step]) -> list[float]:
        """Each step's seconds, run one after another."""
        if self._context.device.type != "cuda":
            clock = [time.perf_counter()]
            for step in steps:
                self._call(step)
                clock.append(time.perf_counter())
            return [end - start for start, end in pairwise(clock)]
        events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in steps]
        for step, (start, end) in zip(steps, events, strict=True):
            torch.cuda._sleep(1_000_000)  # holds the GPU while the host launches the step, which would else be timed
            start.record()
            self._call(step)
            end.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) / 1e3 for start, end in events]

    def _call(self, step: Step) -> None:
        run = self._context.run
        run.t, run.running = step.t, True
        try:
            with torch.cuda.nvtx.range("{} {}", step.name, step.phase) if self.marks_ranges else nullcontext():
                step.run()
        finally:
            run.t, run.running = None, False

    def _run_on_own_stream(self, work: Callable[[], None]) -> None:
        caller = torch.cuda.current_stream()
        self._main.wait_stream(caller)
        try:
            with torch.cuda.stream(self._main):
                work()
        finally:
            caller.wait_stream(self._main)

    def _capture(self, work: Callable[[], None]) -> torch.cuda.CUDAGraph:
        torch.cuda.synchronize()
        raise_faults()  # now, or the first op captured would
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # collecting some other graph would break the capture
        try:
            # Thread-local, so that a thread that reads data may go on allocating and copying.
            with torch.cuda.graph(graph, stream=self._main, capture_error_mode="thread_local"):
                work()
        finally:
            if collecting:
                gc.enable()
        return graph
