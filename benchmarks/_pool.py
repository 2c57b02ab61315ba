"""Runs the parts in processes that compile and check side by side. While one of them times, the others are paused.

The processes of a part all walk through its cases, and each case goes to the first that asks for it. A failure ends its
process, whose CUDA context may be broken, and a new process takes the cases that are left.
"""

from __future__ import annotations

import contextlib
import importlib
import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import torch

from ._report import Report
from .harness import Bench

# For each part: how many processes can share it, and about how many GB of GPU memory each one needs.
PARTS = {
    "recurrent": (1, 7),
    "scan": (6, 2),
    "models": (2, 10),
    "trellis": (1, 15),
    "dnn": (4, 2),
    "lstmp": (2, 3),
    "recipes": (6, 3),
    "paddle": (3, 2),
    "large_outputs": (2, 7),
    "cycles": (2, 2),
    "generation": (1, 2),
    "features": (1, 6),
    "audio": (1, 6),
    "training": (1, 3),
    "ops": (3, 12),
    "sequence": (1, 18),
    "io": (1, 1),
    "search": (1, 1),
    "transcribing": (1, 1),
}


class Job(NamedTuple):
    part: str
    card: str = ""  # to emulate

    def __str__(self) -> str:
        return f"{self.part}@{self.card}" if self.card else self.part


@dataclass(eq=False)
class Worker:
    job: Job
    process: BaseProcess
    connection: Connection
    case: str = ""  # the last that it was given

    def signal(self, number: int) -> None:
        """Sends it to the process and to those that it has started."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid or 0, number)


@dataclass
class Pool:
    settings: dict[str, Any]  # of each process's Bench
    report: Report
    processes: int
    gigabytes: float
    _queue: list[Job] = field(default_factory=list)
    _workers: list[Worker] = field(default_factory=list)
    _claimed: dict[tuple[Job, str], tuple[int, int]] = field(default_factory=dict)  # each case's place in the report
    _jobs: Sequence[Job] = ()
    _failed: list[str] = field(default_factory=list)

    def run(self, jobs: Sequence[Job]) -> list[str]:
        """Starts the jobs in their order, as far as memory allows. Returns the names of the cases that failed."""
        # Optimisers and the profiler import it too, which takes seconds. Importing Inductor here would start CUDA.
        importlib.import_module("torch._dynamo")
        self._jobs = jobs
        self._queue = [job for job in jobs for _ in range(min(PARTS[job.part][0], self.processes))]
        try:
            while self._queue or self._workers:
                self._start_workers()
                wait([worker.connection for worker in self._workers], timeout=0.5)
                if waiting := [worker for worker in list(self._workers) if self._serve(worker)]:
                    self._give_turns(waiting)
        finally:
            for worker in self._workers:
                worker.signal(signal.SIGKILL)
        return self._failed

    def _start_workers(self) -> None:
        for job in list(self._queue):
            needed = sum(PARTS[each.part][1] for each in [job, *(worker.job for worker in self._workers)])
            if not self._workers or (len(self._workers) < self.processes and needed <= self.gigabytes):
                self._queue.remove(job)
                ours, theirs = multiprocessing.Pipe()
                process = multiprocessing.get_context("fork").Process(target=_work, args=(job, self.settings, theirs))
                process.start()
                os.setpgid(process.pid or 0, 0)
                theirs.close()
                self._workers.append(Worker(job, process, ours))

    def _serve(self, worker: Worker) -> bool:
        """Answers what the worker has asked. True if it now waits to begin or to end its turn."""
        alive = worker.process.is_alive()
        try:
            while worker.connection.poll():
                request, value = worker.connection.recv()
                if request == "turn":
                    return True
                worker.connection.send(self._claim(worker, *value) if request == "case" else self._add(worker, value))
        except (EOFError, ConnectionError):
            alive = False
        if not alive:
            self._retire(worker)
        return False

    def _claim(self, worker: Worker, name: str, number: int) -> bool:
        if (worker.job, name) in self._claimed:
            return False
        self._claimed[worker.job, name], worker.case = (self._jobs.index(worker.job), number), name
        return True

    def _add(self, worker: Worker, row: dict[str, str]) -> None:
        self.report.add(self._claimed[worker.job, worker.case], row | {"part": worker.job.part})

    def _give_turns(self, waiting: list[Worker]) -> None:
        paused = [worker for worker in self._workers if worker not in waiting]
        for worker in paused:
            worker.signal(signal.SIGSTOP)
        for worker in waiting:
            self._answer(worker, bool(paused) and worker is waiting[0])
            while worker in self._workers and not self._serve(worker):
                wait([worker.connection] if worker in self._workers else [], timeout=0.5)
        for worker in waiting:
            self._answer(worker, None)
        for worker in paused:
            worker.signal(signal.SIGCONT)

    @staticmethod
    def _answer(worker: Worker, value: object) -> None:
        with contextlib.suppress(ConnectionError):  # `_serve` will find that it has died
            worker.connection.send(value)

    def _retire(self, worker: Worker) -> None:
        worker.process.join()
        worker.signal(signal.SIGKILL)
        self._workers.remove(worker)
        if worker.process.exitcode:
            self._failed.append(f"{worker.job}: {worker.case or 'before its first case'}")
            print(f"FAILED: {self._failed[-1]}", flush=True)
            self._queue[:0] = [worker.job] if worker.case else []
        else:  # every case has been claimed
            self._queue = [job for job in self._queue if job != worker.job]


def _work(job: Job, settings: dict[str, Any], connection: Connection) -> None:
    """The first use of CUDA and of torch's threads comes here, because neither survives a fork."""

    def ask(request: str, value: object = None) -> Any:
        connection.send((request, value))
        return connection.recv()

    status = 0
    try:
        os.environ |= {"NERV_TORCH_EMULATE": job.card} if job.card else {}
        device = settings["device"] or ("cuda" if torch.cuda.is_available() else "cpu")
        torch.manual_seed(settings["seed"])
        importlib.import_module(f"{__package__}.{job.part}").run(Bench(**settings | {"device": device, "ask": ask}))
    except Exception:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    os._exit(status)  # with no wait for the pools of torch.compile and of the readers
