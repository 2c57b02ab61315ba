"""The base class of every layer, built in or a user's own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..matrix import Matrix
from .context import PRECISIONS, Context
from .params import Param, ParamRepo
from .rule import SGD
from .weight import Slot, Weight

Dims = int | Sequence[int]
Errors = Sequence[Tensor | None]
MAX_WIDTH = 1 << 24


def as_tensor(value: Any) -> Any:
    """The tensor behind a matrix; anything else as it is."""
    return value.tensor if isinstance(value, Matrix) else value


def as_ids(column: Tensor) -> Tensor:
    """int64 [rows] from a column of ids. Floats are rounded to nearest."""
    return (column.round() if column.is_floating_point() else column).reshape(-1).long()


class Layer:
    """Maps matrices of widths `dim_in` to matrices of widths `dim_out`, a row for each frame.

    A subclass writes `propagate` and `back_propagate`, and `slots` if it has parameters. `params` gives slots other
    ids than `<layer id>_<slot>`, which is how layers share one. `frozen` is True, False, or the slots to freeze.
    """

    matrices: ClassVar[bool] = False  # the two methods receive NERV matrices in place of tensors
    capturable: ClassVar[bool] = False  # they only launch GPU work, the same each time: a CUDA graph may replay them
    built_in: ClassVar[bool] = False  # part of this package: it takes None for an error that nobody reads
    id_ports: tuple[int, ...] = ()  # the inputs, counted from 1, that take one int64 id a row
    whole_chunk = False  # it must see all the steps at once, so it cannot be on a cycle
    look_ahead: float = 0  # the future frames that an output needs; inf if it needs the whole sequence
    in_place: ClassVar[bool] = False  # `back_propagate` may be given one buffer as both its errors
    keeps_finite = True  # finite inputs give finite outputs and errors, so a built-in layer's padding needs no mask

    context: Context
    weights: dict[str, Weight]  # by slot
    state: dict[str, Tensor]  # what carries over from chunk to chunk: written in place, and zero at the start

    def __init_subclass__(cls) -> None:
        cls.built_in = cls.__module__.startswith("nerv_torch.")
        if "capturable" not in vars(cls):
            cls.capturable = cls.built_in
        for name in ("propagate", "back_propagate"):
            if name in vars(cls):
                setattr(cls, name, _entry_point(vars(cls)[name], cls.matrices))

    def __init__(
        self,
        id: str,
        dim_in: Dims,
        dim_out: Dims,
        *,
        params: Mapping[str, str] | None = None,
        frozen: bool | Sequence[str] | None = None,
    ) -> None:
        if not isinstance(id, str) or not id or id.startswith("<") or "[" in id or "/" in id:
            raise ValueError(f"a layer's id is a name with no '[', '/' or leading '<', not {id!r}")
        self.id = id
        self.dim_in, self.dim_out = self._widths(dim_in), self._widths(dim_out)
        self.state = {}
        self.param_ids = dict(params or {})
        self.frozen = [frozen] if isinstance(frozen, str) else frozen

    def slots(self) -> dict[str, Slot]:
        """The parameters that the layer needs."""
        return {}

    def init(self, params: Mapping[str, Param] | None = None, context: Context | None = None) -> None:
        """Copies the layer's parameters to the device, creating those that `params` lacks, and clears its state."""
        if not isinstance(params, Mapping | None):
            raise TypeError(f"params must be a ParamRepo, as from ParamRepo.load(path), or None; not {params!r:.80}")
        self.context = context or Context()
        self.state = {}
        self._scratch: dict[str, Tensor] = {}
        slots = self.slots()
        for name in [*self.param_ids, *(self.frozen if isinstance(self.frozen, Sequence) else ())]:
            if name not in slots:
                raise ValueError(f"{self} has no slot {name!r}; it has {', '.join(slots) or 'none'}")
        params = {} if params is None else params
        self.weights = {name: self._bind(name, slot, params) for name, slot in slots.items()}

    def propagate(self, input: Sequence[Tensor], output: Sequence[Tensor]) -> None:
        """Overwrites `output`."""
        raise NotImplementedError(f"{self} has no propagate method")

    def back_propagate(
        self, bp_err: Sequence[Tensor], next_bp_err: Errors, input: Sequence[Tensor], output: Sequence[Tensor]
    ) -> None:
        """From the outputs' errors `bp_err`, overwrites the inputs' errors and adds to each weight's `grad`."""
        raise NotImplementedError(f"{self} has no back_propagate method")

    def update(self, rule: SGD) -> None:
        """Applies the gradients gathered since the last update."""
        self.context.set_rule(rule)
        for weight in dict.fromkeys(self.weights.values()):
            weight.update()
        self.context.check_gradients(wait=False)

    def get_params(self) -> ParamRepo:
        """Copies of the parameters, on the host."""
        self.context.check_gradients(wait=True)
        return ParamRepo(weight.to_param() for weight in dict.fromkeys(self.weights.values()))

    def scratch(self, name: str, width: int | None, dtype: torch.dtype | None = None) -> Tensor:
        """A matrix, or a vector if `width` is None, with a row for each input row. It lasts until the backward pass."""
        context = self.context
        rows = context.chunk_size * context.batch_size
        if name not in self._scratch or len(self._scratch[name]) != rows:
            self._scratch[name] = (
                torch.zeros(rows, dtype=dtype or context.dtype, device=context.device)
                if width is None
                else context.zeros(rows, width, dtype)
            )
        return context.rows_of(self._scratch[name])

    def __repr__(self) -> str:
        return f"{type(self).__name__} {self.id!r}"

    def _widths(self, dims: Dims, ports: int | None = None) -> list[int]:
        widths = list(dims) if isinstance(dims, Sequence) else [dims] * (ports or 1)
        if not all(isinstance(width, int) and width > 0 for width in widths):
            raise ValueError(f"{self}: widths must be positive integers, not {dims!r}")
        if max(widths, default=0) > MAX_WIDTH:
            raise ValueError(f"{self}: a width is at most {MAX_WIDTH:,}, not {dims!r}")
        return widths

    def _expect_ports(self, inputs: int | None, outputs: int) -> None:
        if not self.dim_in or len(self.dim_in) != (inputs or len(self.dim_in)) or len(self.dim_out) != outputs:
            raise ValueError(
                f"{self} takes {inputs or 'one or more'} input(s) and {outputs} output(s), "
                f"not the widths {self.dim_in} and {self.dim_out}"
            )

    def _bind(self, name: str, slot: Slot, params: Mapping[str, Param]) -> Weight:
        id, weights = self.param_ids.get(name, f"{self.id}_{name}"), self.context.weights
        if id not in weights:
            if id in getattr(params, "foreign", ()):
                raise ValueError(f"{self} needs {id!r}, but that chunk is not of a parameter type")
            param = params[id] if id in params else slot.kind(id, slot.draw(self.context.generator(id)))
            if not isinstance(param, Param):
                raise TypeError(f"{id!r} is a {type(param).__name__}; give it as MatrixParam({id!r}, values)")
            weights[id] = Weight(param, self.context)
        weight = weights[id]
        rows, columns = weight.shape
        if (rows, columns) != (slot.rows, slot.columns):
            raise ValueError(f"{self} needs {id!r} to be {slot.rows} x {slot.columns}, not {rows} x {columns}")
        frozen = slot.frozen if self.frozen is None else self.frozen
        weight.use(slot, frozen if isinstance(frozen, bool) else name in frozen)
        return weight

    def _enter_alone(self, input: Sequence[Tensor], output: Sequence[Tensor]) -> None:
        """Checks a call that does not come from a network."""
        shapes = [[list(matrix.shape) for matrix in side] for side in (input, output)]
        rows = len(input[0]) if input else 0
        if shapes != [[[rows, width] for width in side] for side in (self.dim_in, self.dim_out)]:
            raise ValueError(
                f"{self} maps widths {self.dim_in} to {self.dim_out}, so it cannot map {shapes[0]} to {shapes[1]}"
            )
        if not hasattr(self, "context"):
            precision = next((name for name, dtype in PRECISIONS.items() if dtype == output[0].dtype), "fp32")
            self.init(None, Context(output[0].device, precision))
        if self.context.networked:
            raise RuntimeError(f"{self} belongs to a Network; call its init() to use it alone")
        self.context.take_rows(rows)


def _entry_point(method: Callable[..., None], matrices: bool) -> Callable[..., None]:
    """Lets `propagate` or `back_propagate` take tensors or matrices, whichever of them it was written for."""
    names = ("bp_err", "next_bp_err", "input", "output")[2 if method.__name__ == "propagate" else 0 :]

    @functools.wraps(method)
    def call(self: Layer, *lists: Sequence[Any], **named: Sequence[Any]) -> None:
        given = [*lists, *(named[name] for name in names[len(lists) :] if name in named)]
        tensors = [[as_tensor(item) for item in items] for items in given]
        arguments = (
            [[None if t is None else Matrix.wrap(t) for t in items] for items in tensors] if matrices else tensors
        )
        if hasattr(self, "context") and self.context.running:
            return _fill(method, self, arguments)
        self._enter_alone(*tensors[-2:])
        written = [tensor for tensor in tensors[1] if tensor is not None]
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in written):
            raise RuntimeError(f"{self} cannot write into a tensor that requires grad")
        with torch.no_grad():
            _fill(method, self, arguments)
        torch.autograd.graph.increment_version(written)

    return call


def _fill(method: Callable[..., Any], layer: Layer, arguments: list[list[Any]]) -> None:
    """Calls either method. A result that it returns, or puts in the list, would be lost: only the buffers count."""
    if layer.built_in:
        return method(layer, *arguments)
    buffers, context = list(arguments[1]), layer.context
    padded, context.padded = context.padded, False
    try:
        result = method(layer, *arguments)
    finally:
        context.padded = padded
    results = [*arguments[1], *(result if isinstance(result, list | tuple) else [result])]
    if any(item is not None and not any(item is buffer for buffer in buffers) for item in results):
        name = "output" if method.__name__ == "propagate" else "next_bp_err"
        raise TypeError(
            f"{layer}: {method.__name__} must write into `{name}`, as in {name}[0].copy_(result), "
            f"not return its result or assign it to {name}[0]"
        )
