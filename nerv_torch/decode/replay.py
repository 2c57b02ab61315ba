"""Applies a function to its own result again and again, as a replayed CUDA graph where that changes nothing.

A graph repeats kernels and not Python. So the function is first watched for one step, and is captured only if that step
stays on the GPU, keeps its shapes, and leaves everything that its Python can reach as it was.
"""

from __future__ import annotations

import functools
import gc
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

import torch
from torch import Tensor

from ..ops._cuda_streams import new_stream
from ..ops._torch_private import TorchDispatchMode, count_dispatch_modes, fp32_precision
from ..ops.scan.observe import tensors_among
from ..ops.scan.snapshot import Snapshot
from .trees import tensors_in

V = TypeVar("V")

STEPS_BEFORE_CAPTURE = 8  # over all calls. Watching and capturing cost about as much as these
_KEPT_RECORDS = 8
_KEPT_BYTES = 1 << 27  # a graph with more state than this is freed after its search


class _Watch(TorchDispatchMode):
    """Notes whether every op suits a graph. One that reads memory other than `known` could outlive that memory."""

    supports_higher_order_operators = True

    def __init__(self, known: Iterable[Tensor]) -> None:
        super().__init__()
        self.capturable, self._known = True, _gpu_storages(known)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not hasattr(func, "tags"):  # as torch.cond, whose own ops cannot be seen
            self.capturable = False
            return func(*args, **kwargs)
        if torch.is_inference_mode_enabled():  # Composite ops then arrive whole.
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = func(*args, **kwargs)
        inputs, outputs = tensors_among([*args, *kwargs.values()]), tensors_among(result)
        on_host = [tensor for tensor in (*inputs, *outputs) if not tensor.is_cuda]
        self.capturable &= _gpu_storages(inputs) <= self._known and not _needs_host(func, args, on_host)
        self._known |= _gpu_storages(outputs)
        return result


def _gpu_storages(tensors: Iterable[Tensor]) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors if tensor.is_cuda and tensor.numel()}


def _needs_host(op: Any, args: Any, on_host: list[Tensor]) -> bool:
    """Whether an op reads a value on the host, has a shape that depends on one, or copies to or from the host."""
    name = op.overloadpacket.__name__
    if name in ("index", "index_put", "index_put_"):  # A mask must be counted.
        return bool(on_host) or any(index is not None and index.itemsize == 1 for index in args[1])
    if name in ("_to_copy", "copy_") or torch.Tag.nondeterministic_seeded in op.tags:
        return any(tensor.numel() for tensor in on_host) and "attention" not in name  # whose seeds may be there
    waits = torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags
    return waits or any(tensor.dim() and tensor.numel() for tensor in on_host)


# torch keeps a cuBLAS workspace for each stream, and frees it with any graph of that stream. So graphs share none.
_idle_streams: dict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


class _Graph(Generic[V]):
    """Takes one step from `value`, and captures the next. A replay moves the attribute `value` on in place."""

    def __init__(self, function: Callable[[V], V], value: V, device: torch.device) -> None:
        idle = _idle_streams[device]
        self._stream = idle.pop() if idle else new_stream(device, 0)
        self._graphs: list[torch.cuda.CUDAGraph] = []
        weakref.finalize(self, _release, self._graphs, self._stream, idle).atexit = False
        self.value, caller = value, torch.cuda.current_stream(device)
        self._stream.wait_stream(caller)
        # A weight's cast that autocast has cached would be freed under the graph.
        autocast = torch.autocast("cuda", torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda"), False)
        try:
            with torch.cuda.device(device), torch.cuda.stream(self._stream), autocast:
                self.load(function(value))  # also loads kernels, and makes this stream's workspace
                self._capture(function)
        finally:
            caller.wait_stream(self._stream)

    @property
    def is_captured(self) -> bool:
        return bool(self._graphs)

    def load(self, value: V) -> None:
        for own, given in zip(tensors_in(self.value), tensors_in(value), strict=True):
            if own is not given:
                own.copy_(given)

    def replay(self) -> None:
        self._graphs[0].replay()

    def _capture(self, function: Callable[[V], V]) -> None:
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # collecting some other graph would break the capture
        try:
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                self.load(function(self.value))
            finally:
                graph.capture_end()
            self._graphs.append(graph)
        except RuntimeError:  # The same call has just worked, so it has an op that no graph can hold.
            pass
        finally:
            if collecting:
                gc.enable()


def _release(graphs: list[torch.cuda.CUDAGraph], stream: torch.cuda.Stream, idle: list[torch.cuda.Stream]) -> None:
    graphs.clear()  # first, or it could free the workspace of the stream's next owner
    idle.append(stream)


@dataclass
class _Record:
    """What is known of one function on values of one form."""

    steps: int = 0
    capturable: bool | None = None  # None until it has been watched
    graph: _Graph | None = None


_records: dict[Hashable, _Record] = {}  # the least recently used first. One that is in use is taken out
_records_lock = threading.Lock()


@functools.lru_cache(64)
def _names_used_by(*code: Any) -> set[str]:
    """The set that snapshots of that code fill, and then search faster with."""
    return set()


class Repeater(Generic[V]):
    """Each `step()` does `value = function(value)`. Read `value` inside the `with` block.

    Args:
        value: tensors of the caller's own, which share no memory, in a tree as in trees.py.
        sources: all that `function` depends on besides its argument, with the user's functions.
    """

    def __init__(self, function: Callable[[V], V], value: V, sources: tuple[Any, ...], use_graphs: bool) -> None:
        self.value, self._function, self._sources = value, function, sources
        code: list[Any] = [getattr(item, "__code__", type(item)) for item in sources]
        self._names = _names_used_by(*code)
        self._device = tensors_in(value)[0].device
        self._steps, self._record = 0, _Record()
        self._key: Hashable | None = None
        self._may_capture = (
            use_graphs
            and self._device.type == "cuda"
            and TorchDispatchMode is not object
            and not count_dispatch_modes()
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        record = self._record
        if self._key is None or (record.graph and sum(own.nbytes for own in tensors_in(self.value)) > _KEPT_BYTES):
            return
        with _records_lock:
            _records[self._key] = record
            if len(_records) > _KEPT_RECORDS:
                del _records[next(iter(_records))]

    def step(self) -> None:
        # The first step often changes the state's form, as from None or from float32 under autocast.
        if self._may_capture and self._steps < 2 and not self._record.graph:
            self._look_up()
        record = self._record
        self._steps, record.steps = self._steps + 1, record.steps + 1
        if record.graph:
            record.graph.replay()
        elif self._key is None or record.capturable is False or record.steps < STEPS_BEFORE_CAPTURE or self._steps < 2:
            self.value = self._function(self.value)
        elif record.capturable is None:
            self._watch()
        else:
            graph = _Graph(self._function, self.value, self._device)
            record.capturable, record.graph = graph.is_captured, graph if graph.is_captured else None

    def _look_up(self) -> None:
        key = self._identify()[0]
        self._may_capture = key is not None
        if key == self._key:
            return
        with _records_lock:
            self._key, self._record = key, _records.pop(key, _Record())
        if graph := self._record.graph:
            graph.load(self.value)
            self.value = graph.value

    def _watch(self) -> None:
        before, read = self._identify()
        with _Watch([*read, *tensors_in(self.value)]) as watch:
            self.value = self._function(self.value)
        self._record.capturable = watch.capturable and before == self._key == self._identify()[0]

    def _identify(self) -> tuple[Hashable | None, list[Tensor]]:
        """A key that is equal wherever one graph serves, or None if none can; and the tensors in `sources`."""
        try:
            snapshot = Snapshot(self._sources, (self.value,), self._names)
        except Exception:  # It has met some library's object that it cannot read, which only costs the graph.
            return None, []
        own, read = tensors_in(self.value), snapshot.tensors[: snapshot.first_static]
        plain = all(type(tensor) in (Tensor, torch.nn.Parameter) for tensor in (*own, *read))
        if snapshot.opaque or not plain or any(t.device != self._device or t.is_sparse for t in (*own, *read)):
            return None, []
        autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
        modes = autocast, torch.is_inference_mode_enabled(), *(fp32_precision("cuda", op) for op in ("matmul", "rnn"))
        places = ((tensor.data_ptr(), tensor.stride()) for tensor in read)
        return (snapshot.key, *modes, *places, *(tensor.shape for tensor in own)), read
