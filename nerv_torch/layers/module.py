"""Any torch module or function as a layer. Autograd gives its backward pass, inside the step's CUDA graph."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..ops import bare
from .axis import Axis
from .context import Context
from .layer import Dims, Errors, Layer, Tensors
from .module_calls import SEQUENCE_MODULES, Caller, Watch, takes, window_of
from .module_layouts import Rows, Sequences
from .params import BiasParam, MatrixParam, Param
from .random import seeded
from .weight import Slot

_CPU = torch.device("cpu")
_PREFIX = "module."  # of the names in a Caller


class ModuleLayer(Layer):
    """Wraps a `torch.nn.Module`, or a function of tensors. It gets an argument for each input, and returns the outputs.

    Its parameters and buffers are slots, under the names of its `state_dict`. A network trains its own copy of them.

    Args:
        module: a module or function; or a module's class, which is then made from `options` with the network's seed.
        dim_in, dim_out: the widths of the inputs and outputs. By default `dim_out` is found by running the module once.
        reads: "rows" gives it `[rows, D]`, and it must treat each row alone. "sequences" gives it `[N, T, D]`, one
            sequence to a row with zeros after it, and it returns `[N, T, D]`; with "pool" it returns `[N, D]`. The
            default is "sequences" if it has an argument `lengths`, which gets int64 `[N]`, or is one of torch's
            sequence modules. An argument `mask` gets bool `[rows]` or `[N, T]`, False for padding.
        window: for one that reads sequences, how many frames before and after its own an output depends on. With this,
            it can stream. An `nn.Conv1d` needs none given.
        id_ports: the inputs, counted from 1, that hold ids. It gets those as int64, without the last axis.
        capturable: whether a CUDA graph may replay it. By default that is so unless it reads values on the host. Give
            False if what it does depends on Python's state, such as a counter.
    """

    native = True
    keeps_finite = False
    draws: str | None = "torch"

    def __init__(
        self,
        id: str,
        module: Any,
        dim_in: Dims,
        dim_out: Dims | None = None,
        *,
        options: Mapping[str, Any] | None = None,
        reads: Literal["rows", "sequences", "pool"] | None = None,
        window: Sequence[int] | None = None,
        id_ports: Sequence[int] | None = None,
        capturable: bool | None = None,
        params: Mapping[str, str] | None = None,
        frozen: bool | Sequence[str] | None = None,
    ) -> None:
        super().__init__(id, dim_in, () if dim_out is None else dim_out, params=params, frozen=frozen)
        self._class = module if isinstance(module, type) else None
        if not callable(module) or (options and not self._class):
            raise TypeError(f"{self} takes a module, a function, or a class and its options; not {module!r:.80}")
        self._given, self._options, self._capturable = module, dict(options or {}), capturable
        self._caller = self._new_caller(0)
        module = self._caller.module
        needs_sequences = isinstance(module, SEQUENCE_MODULES) or takes(module, "lengths")
        self.reads = reads or ("sequences" if needs_sequences else "rows")
        if needs_sequences and self.reads == "rows":
            raise ValueError(f"{self}: its module reads sequences, so reads cannot be 'rows'")
        if self.reads not in ("rows", "sequences", "pool"):
            raise ValueError(f"{self}: reads must be 'rows', 'sequences' or 'pool', not {reads!r}")
        self.id_ports = tuple([1] * isinstance(module, nn.Embedding) if id_ports is None else id_ports)
        self.whole_chunk = self.finds_sequences = self.unpacks = self.reads != "rows"
        if window is not None and (self.reads != "sequences" or self.id_ports or len(window) != 2 or min(window) < 0):
            raise ValueError(f"{self}: window is two counts, for a module of sequences and no ids; not {window}")
        self._past, self.look_ahead = window or window_of(module) or (0, math.inf if self.whole_chunk else 0)
        if dim_out is None:
            caller = copy.deepcopy(self._caller).to(_CPU, torch.float32)
            self.dim_out = self._widths([y.shape[-1] for y in self._try(caller, _CPU, torch.float32, False)[0]])
        self._expect_ports(None, max(len(self.dim_out), 1))

    @property
    def module(self) -> Callable[..., Any]:
        """The layer's own copy. After `init`, its parameters and buffers are the live weights, in their own shapes."""
        return self._caller.module

    def slots(self) -> dict[str, Slot]:
        slots = {}
        for name, tensor in self._tensors().items():
            rows = len(tensor) if tensor.dim() > 1 else 1
            trained = isinstance(tensor, nn.Parameter)
            kind = BiasParam if trained and tensor.dim() < 2 else MatrixParam
            options: Any = {"frozen": not tensor.requires_grad, "statistic": not trained, "like": tensor}
            slots[name] = Slot(rows, tensor.numel() // max(rows, 1), kind, **options)
        return slots

    def classes(self) -> dict[int, int]:
        return {1: self.module.num_embeddings} if isinstance(self.module, nn.Embedding) else {}

    def output_axis(self, axis: Axis) -> Axis:
        if self.reads == "rows":
            return axis
        if axis.per_sequence:
            raise ValueError(f"{self} reads the frames of sequences, but its input has one row for each sequence")
        sequences = axis.sequences()
        return sequences if self.reads == "pool" else axis

    def init(self, params: Mapping[str, Param] | None = None, context: Context | None = None) -> None:
        context = context or Context()
        self._caller = self._new_caller(context.random.seed_of(context.name or self.id))
        super().init(params, context)
        self._caller.to(context.device, context.master_dtype)
        for name, tensor in self._tensors().items():
            tensor.data = self.weights[name].trans.view(tensor.shape)
        self._tapes: dict[int | None, Any] = {}
        self._histories()
        self._examine()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_tapes": {}}  # autograd's records cannot be copied

    def propagate(self, input: Tensors, output: Tensors) -> None:
        context, recording = self.context, self.context.run.differentiable
        layout, inputs = self._lay_out(input)
        # New leaves at every call, so that autograd ties none of them to the stream of an earlier one.
        tensors = {
            name: self._shaped(name).clone() if weight.statistic else self._shaped(name).detach()
            for name, weight in self.weights.items()
        }
        trained = {name: tensors[name] for name, weight in self.weights.items() if not weight.frozen}
        for port, x in enumerate(inputs, 1):
            x.requires_grad_(recording and port not in self.id_ports)
        for tensor in trained.values():
            tensor.requires_grad_(recording)
        with torch.set_grad_enabled(recording):
            self._caller.train(context.training)
            # Copies, which it may overwrite. In bf16 they are float32, like its parameters, and autocast rounds both.
            arguments = [
                self._ids(x) if port in self.id_ports else x.to(context.master_dtype, copy=True)
                for port, x in enumerate(inputs, 1)
            ]
            results = self._call(self._caller, tensors, arguments, layout.mask, layout.lengths, context.dtype)[0]
        for y, out in zip(results, output, strict=True):
            layout.take(y.detach(), out)
            if self.classes():  # NaN, as from the engine's own embedding, makes the step change nothing
                out.masked_fill_(self._bad_ids, math.nan)
        for name, weight in self.weights.items() if context.training else ():
            if weight.statistic:  # a batch that is not finite must not spoil it
                new, kept = tensors[name].detach(), self._shaped(name)
                kept.copy_(torch.where(new.isnan().any() | (new.isinf() & kept.isfinite()).any(), kept, new))
        if recording:
            self._tapes[context.run.t] = layout, inputs, trained, results

    def back_propagate(self, bp_err: Tensors, next_bp_err: Errors, input: Tensors, output: Tensors) -> None:
        if (tape := self._tapes.pop(self.context.run.t, None)) is None:
            raise RuntimeError(f"{self}: each back_propagate needs a propagate before it")
        layout, inputs, trained, results = tape
        roots = [(y, layout.give_gradient(err)) for y, err in zip(results, bp_err, strict=True) if y.requires_grad]
        wanted = [(x, dx) for x, dx in zip(inputs, next_bp_err, strict=True) if dx is not None and x.requires_grad]
        leaves = [*trained.values(), *(x for x, _ in wanted)]
        grads: Sequence[Tensor | None] = [None] * len(leaves)
        if roots and leaves:
            errors = [err.to(y.dtype) for y, err in roots]
            grads = torch.autograd.grad([y for y, _ in roots], leaves, errors, allow_unused=True)
        anything = layout.mask.any()  # without a valid row to copy, the module saw zeros, and may have made NaN of them
        zero = anything.new_zeros((), dtype=self.context.master_dtype)
        for name, grad in zip(trained, grads, strict=False):
            if grad is not None:
                weight = self.weights[name]
                grad = grad.to_dense().reshape(weight.shape)
                weight.add_grad(torch.where(anything, grad, zero, out=weight.blank_grad()))
        for (_, dx), grad in zip(wanted, grads[len(trained) :], strict=True):
            dx.zero_() if grad is None else layout.take(grad, dx)

    def _lay_out(self, input: Tensors) -> tuple[Rows | Sequences, list[Tensor]]:
        """A chunk's edge ends a sequence, except in streaming, where the network is given `advance`."""
        axis = self.context.axis
        past = 0 if axis.advance is None else int(self._past)
        layout = Rows(self.context.mask) if self.reads == "rows" else Sequences(axis, self.reads == "pool", past)
        if not past:
            return layout, [layout.give(x) for x in input]
        inputs = []
        for history, x in zip(self._histories(), input, strict=True):
            inputs.append(layout.give(torch.cat([history, x])))
            bare.keep_history(x, axis.ends, history)
        return layout, inputs

    def _histories(self) -> list[Tensor]:
        ports = enumerate(self.dim_in if self._past else (), 1)
        return [self.carried(f"{port}/history", int(self._past), width, self.context.dtype) for port, width in ports]

    def _new_caller(self, seed: int) -> Caller:
        with seeded(seed, _CPU):
            if self._class:
                return Caller(self._class(**self._options))
        return Caller(copy.deepcopy(self._given) if isinstance(self._given, nn.Module) else self._given)

    def _tensors(self) -> dict[str, Tensor]:
        """The parameters and the persistent buffers. One that has several names comes once."""
        stored = self._caller.state_dict(keep_vars=True)
        named = [*self._caller.named_parameters(), *self._caller.named_buffers()]
        return {name.removeprefix(_PREFIX): tensor for name, tensor in named if name in stored}

    def _shaped(self, name: str) -> Tensor:
        return self.weights[name].trans.view(self.weights[name].natural_shape)

    def _ids(self, column: Tensor) -> Tensor:
        """A bad id would end the CUDA context inside torch's embedding, so it is reported and replaced here."""
        ids = (column.round() if column.is_floating_point() else column)[..., 0].long()
        if not (classes := self.classes()):
            return ids
        bare.check_indices(ids.flatten(), *classes.values(), checked := ids.new_empty(ids.numel()))
        self._bad_ids = (checked < 0).any()
        return checked.clamp_(min=0).view(ids.shape)

    def _call(
        self,
        caller: Caller,
        tensors: dict[str, Tensor],
        inputs: Tensors,
        mask: Tensor,
        lengths: Tensor | None,
        dtype: torch.dtype,
    ) -> tuple[list[Tensor], Watch]:
        """The outputs, with `tensors` in place of the module's own. A buffer that it assigns anew ends up there."""
        named = {_PREFIX + name: tensor for name, tensor in tensors.items()}
        autocast = torch.autocast(mask.device.type, torch.bfloat16, dtype == torch.bfloat16, cache_enabled=False)
        with autocast, Watch(mask) as watch:
            result = torch.func.functional_call(caller, named, (inputs, mask, lengths))
        tensors |= {name.removeprefix(_PREFIX): tensor for name, tensor in named.items()}
        results = list(result) if isinstance(result, list | tuple) else [result]
        rows = list(mask.shape[: 1 if self.reads == "pool" else 2])
        found: list[Any] = [list(y.shape) if isinstance(y, Tensor) else type(y).__name__ for y in results]
        widths = self.dim_out or [shape[-1] for shape in found if shape]
        if found != [[*rows, width] for width in widths]:
            raise ValueError(
                f"{self} must return {[[*rows, width] for width in widths]} for the inputs "
                f"{[list(x.shape) for x in inputs]}, not {found}"
            )
        return results, watch

    def _try(
        self, caller: Caller, device: torch.device, dtype: torch.dtype, training: bool, odd_row: float = 1.0
    ) -> tuple[list[Tensor], Watch]:
        """Runs the module, unchanged, on made-up inputs. Their second row is scaled by `odd_row`, and is padding."""
        shape = (4,) if self.reads == "rows" else (4, 13)
        mask = torch.ones(shape, dtype=torch.bool, device=device)
        mask[1] = False
        lengths = None if self.reads == "rows" else torch.full((4,), 13, device=device)
        buffers = {name.removeprefix(_PREFIX): buffer.clone() for name, buffer in caller.named_buffers()}
        with seeded(0, device), torch.no_grad():
            wide = torch.promote_types(dtype, torch.float32)
            inputs = [torch.rand(*shape, width, dtype=wide, device=device) + 0.5 for width in self.dim_in]
            for port, x in enumerate(inputs, 1):
                x[1] *= odd_row
                inputs[port - 1] = x[..., 0].long() * 0 if port in self.id_ports else x
            try:
                return self._call(caller.train(training), buffers, inputs, mask, lengths, dtype)
            except (RuntimeError, AssertionError) as error:
                shapes = [list(x.shape) for x in inputs]
                raise ValueError(f"{self} cannot take inputs of the shapes {shapes}: {error}") from error

    def _examine(self) -> None:
        """Finds whether a graph can hold the module, and refuses one that would mix the rows of different sequences."""
        device, dtype = self.context.device, self.context.dtype
        (plain, watch), (changed, _) = (self._try(self._caller, device, dtype, False, factor) for factor in (1, 3))
        for a, b in zip(plain, changed, strict=True):
            if not torch.allclose(a[::2], b[::2], 1e-5, 1e-6, equal_nan=True):
                advice = "give it an argument `lengths`" if self.reads == "rows" else "time is its second axis"
                raise ValueError(f"{self} mixes the rows of its input, which belong to different sequences; {advice}")
        waits = watch.waits or self._try(self._caller, device, dtype, True)[1].waits
        self.capturable = type(self).capturable and (not waits if self._capturable is None else self._capturable)
