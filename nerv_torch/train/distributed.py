"""Training on several processes: the group that torchrun starts, gradient averaging, and BMUF."""

from __future__ import annotations

import contextlib
import datetime
import hashlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import msgspec
import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor

from ..devices import is_out_of_memory, pick_device
from ..recipe.schema import Distributed

State = dict[str, Tensor]


class WorkerLost(ConnectionError):
    """Another process of the job has died or fallen silent."""


class Group:
    """The processes of a job. Without torchrun there is one, and every collective is the identity."""

    def __init__(self, device: torch.device) -> None:
        self.joined = dist.is_available() and dist.is_initialized()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if self.joined else (0, 1)
        self.leads = self.rank == 0
        # Such as "cpu:gloo,cuda:nccl". After a plain `init_process_group()`, the backend's name is "undefined".
        config = dist.get_backend_config() if self.joined else f"cpu:,{device.type}:"
        self._carried = {entry.partition(":")[0] for entry in config.split(",")}  # the device types that it can send
        self._wire = torch.device("cpu")
        if "cpu" not in self._carried:
            self._wire = device if device.type == "cuda" else pick_device("cuda")

    @classmethod
    @contextlib.contextmanager
    def join(cls, options: Distributed, device: torch.device) -> Iterator[Group]:
        """The process group that the caller has set up, or else the one in torchrun's environment."""
        with contextlib.ExitStack() as stack:
            if device.type == "cuda":
                stack.enter_context(torch.cuda.device(device))
            if "WORLD_SIZE" in os.environ and "RANK" in os.environ and not dist.is_initialized():
                backend = options.backend or ("nccl" if device.type == "cuda" else "gloo")
                dist.init_process_group(backend, timeout=datetime.timedelta(seconds=options.timeout_seconds))
                stack.callback(dist.destroy_process_group)
            yield cls(device)

    def add_up(self, *tensors: Tensor) -> None:
        """Replaces each tensor with its sum over the processes."""
        for tensor in tensors:
            sent = tensor if tensor.device.type in self._carried else tensor.to(self._wire)
            self._run(dist.all_reduce, sent)
            if sent is not tensor:
                tensor.copy_(sent)

    def total(self, values: Sequence[float]) -> list[float]:
        tensor = torch.tensor(values, dtype=torch.float64, device=self._wire)
        self.add_up(tensor)
        return tensor.tolist()

    def leaders(self, *values: int) -> list[int]:
        """The first process's values."""
        return [int(value) for value in self.total(values if self.leads else [0] * len(values))]

    def share(self, content: bytes) -> bytes:
        """The first process's bytes."""
        (size,) = self.leaders(len(content))
        if self.size == 1 or size == 0:
            return content if self.leads else b""
        buffer = torch.frombuffer(bytearray(content if self.leads else size), dtype=torch.uint8).to(self._wire)
        self._run(dist.broadcast, buffer, 0)
        return buffer.cpu().numpy().tobytes()

    def agrees(self, value: Any) -> bool:
        """Whether every process holds the same JSON value."""
        content = msgspec.json.encode(value)
        return self.total([self.share(content) != content]) == [0]

    def gather(self, state: Mapping[str, Tensor]) -> list[State]:
        """On the first process: its own state on the host, and what differs from that in each other process."""
        own = {name: tensor.cpu() for name, tensor in state.items()}
        states: list[State] = [own, *({} for _ in range(1, self.size))]
        for name in sorted(own) if self.size > 1 else ():
            raw = own[name].contiguous().reshape(-1).view(torch.uint8)
            if not self.agrees(hashlib.sha1(raw.numpy().data).hexdigest()):
                raw = raw.to(self._wire)
                parts = [torch.empty_like(raw) for _ in states] if self.leads else None
                self._run(dist.gather, raw, parts)
                for rank, part in list(enumerate(parts or ()))[1:]:
                    states[rank][name] = part.cpu().view(own[name].dtype).reshape(own[name].shape)
        return states

    def scatter(self, states: Sequence[State]) -> State:
        """The inverse of `gather`: this process's whole state. Only the first process needs to hold `states`."""
        if self.size == 1:
            return states[0]
        own: State = {}
        for rank in range(self.size):
            content = self.share(safetensors.torch.save(states[rank]) if self.leads else b"")
            if rank in (0, self.rank):
                own |= safetensors.torch.load(content)
        return own

    def _run(self, collective: Callable[..., Any], *arguments: Any) -> None:
        if not self.joined:
            return
        try:
            collective(*arguments)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            cause = str(error).strip().splitlines()[0]
            raise WorkerLost(f"lost touch with another process; run the command again to resume ({cause})") from error


class BlockFilter:
    """Block-wise model update filtering with Nesterov block momentum (Chen and Huo, 2016).

    Each process trains alone for a block of steps from the weights `start`. Then, with `G` their mean change:

        delta = momentum delta + lrate G        model += delta        start = model + momentum delta
    """

    def __init__(self, weights: Sequence[Tensor], options: Distributed, group: Group) -> None:
        self._weights, self._group = weights, group
        self._lrate = options.block_lrate
        self._momentum = 1 - 1 / group.size if options.block_momentum is None else options.block_momentum
        self._sizes = [weight.numel() for weight in weights]
        self._model = self._flat()
        self._delta = torch.zeros_like(self._model)

    def state_dict(self) -> State:
        return {"model": self._model, "delta": self._delta}

    def end_block(self, *, last: bool) -> None:
        """After an epoch's `last` block the weights are the model itself, and the next epoch starts from rest."""
        mean = self._flat()
        self._group.add_up(mean)
        change = mean.div_(self._group.size).sub_(self._start())
        self._model += self._delta.mul_(self._momentum).add_(change, alpha=self._lrate)
        if last:
            self._delta.zero_()
        for weight, part in zip(self._weights, self._start().split(self._sizes), strict=True):
            weight.copy_(part.view(weight.shape))

    def _start(self) -> Tensor:
        return torch.add(self._model, self._delta, alpha=self._momentum)

    def _flat(self) -> Tensor:
        return torch.cat([weight.reshape(-1) for weight in self._weights])
