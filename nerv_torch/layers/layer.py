"""The base class of every layer, built in or a user's own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..optim import SGD
from ..optim.updaters import MomentumUpdater
from .axis import Axis
from .calls import as_tensor as as_tensor
from .calls import entry_point
from .context import Context
from .ledger import Ledger
from .padding import padded_shape
from .params import Param, ParamRepo
from .weight import Slot, Weight

Dims = int | Sequence[int]
Tensors = Sequence[Tensor]
Errors = Sequence[Tensor | None]
MAX_WIDTH = 1 << 24

_METHODS = ("propagate", "back_propagate")
_PROMISES = {"native": False, "capturable": False, "in_place": False, "fusion": None}


def as_ids(column: Tensor) -> Tensor:
    """int64 [rows] from a column of ids. Floats are rounded to nearest."""
    return (column.round() if column.is_floating_point() else column).reshape(-1).long()


class Layer:
    """Maps matrices of widths `dim_in` to matrices of widths `dim_out`, with a row for each step of an axis.

    A subclass writes `propagate` and `back_propagate`, and `slots` if it has parameters.

    A `native` layer, as the built-in ones are, is capturable, accepts None for an input's gradient that nobody reads,
    and gives `Context.multiply` only the network's padded matrices.

    `native`, `capturable`, `in_place` and `fusion` are promises about those two methods. A subclass inherits them
    unless it overrides one of the methods, and then has only those that it states itself.

    Args:
        id: the layer's name in its graph. It comes first for every kind of layer.
        params: other ids for its parameters than `<layer id>_<slot>`, by slot. Layers that give one id share it.
        frozen: True, False, or the slots whose parameters training leaves alone.
    """

    matrices: ClassVar[bool] = False  # the two methods receive NERV matrices in place of tensors
    capturable: bool = False  # they only launch GPU work, the same each time: a CUDA graph may replay them
    native: ClassVar[bool] = False  # see above
    in_place: ClassVar[bool] = False  # `back_propagate` may be given one buffer as both its gradients
    fusion: ClassVar[str | None] = None  # the part that it can take in the planner's rewrites

    id_ports: tuple[int, ...] = ()  # the inputs, counted from 1, that take one int64 id a row
    float32_ports: tuple[int, ...] = ()  # a network input that only these inputs read stays float32 in bf16
    own_axis_ports: tuple[int, ...] = ()  # the inputs that stay on their own axes, which `output_axis` is given too
    gives_ids = False  # its outputs are int64 ids
    targets: tuple[int, ...] = ()  # for a loss: the inputs that hold what its first should predict
    whole_chunk = False  # it must see all the steps at once, so it cannot be on a cycle
    look_ahead: float = 0  # the future steps that an output needs; inf if it needs the whole sequence
    finds_sequences = False  # it reads its axis's `number`, `begin` or `end`
    unpacks = False  # it pads each sequence of a stream to a whole chunk, so its memory grows with `max_sequences`
    keeps_finite = True  # finite inputs give finite results, so the padding rows of a native layer need no clearing
    draws: str | None = None  # whose random numbers it uses: "dropout" for the context's, or "torch"

    context: Context
    weights: dict[str, Weight]  # by slot
    state: dict[str, Tensor]  # what carries over from chunk to chunk: written in place, and zero at the start

    def __init_subclass__(cls) -> None:
        def depth(*names: str) -> int:
            return next(i for i, base in enumerate(cls.__mro__) if any(name in vars(base) for name in names))

        if vars(cls).get("native") and "capturable" not in vars(cls):
            cls.capturable = True
        for promise, default in _PROMISES.items():
            if depth(promise) > depth(*_METHODS):
                setattr(cls, promise, default)
        for name in _METHODS:
            if name in vars(cls):
                setattr(cls, name, entry_point(vars(cls)[name], cls.matrices))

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

    def slot_ids(self) -> dict[str, str]:
        """The id of each slot's parameter: `<layer id>_<slot>`, unless `params` names another."""
        return {slot: self.param_ids.get(slot, f"{self.id}_{slot}") for slot in self.slots()}

    def freezes(self, name: str, slot: Slot) -> bool:
        """Whether training leaves alone the parameter of `slot`, which is called `name`, by this layer's choice."""
        frozen = slot.frozen if self.frozen is None else self.frozen
        return frozen if isinstance(frozen, bool) else name in frozen

    def classes(self) -> dict[int, int]:
        """For the inputs that hold class ids or soft labels, by port: how many classes there are."""
        return {}

    def output_axis(self, axis: Axis) -> Axis:
        """The axis of the outputs, given that of the inputs. Most layers keep it."""
        return axis

    def init(self, params: Mapping[str, Param] | None = None, context: Context | None = None) -> None:
        """Copies the parameters to `context`'s device, creating those that `params` lacks, and clears the state."""
        if not isinstance(params, Mapping | None):
            raise TypeError(f"params must be a ParamRepo, as from ParamRepo.load(path), or None; not {params!r:.80}")
        self.context = context or Context()
        self.state = {}
        self._scratch: dict[str, Tensor] = {}
        self._updater: MomentumUpdater | None = None
        self._rule: tuple[Any, ...] = ()
        slots = self.slots()
        for name in [*self.param_ids, *(self.frozen if isinstance(self.frozen, Sequence) else ())]:
            if name not in slots:
                raise ValueError(f"{self} has no slot {name!r}; it has {', '.join(slots) or 'none'}")
        params = {} if params is None else params
        ids = {**self.slot_ids(), **self.context.param_ids}
        self.weights = {name: self._bind(name, ids[name], slot, params) for name, slot in slots.items()}

    def propagate(self, input: Tensors, output: Tensors) -> None:
        """The forward pass: reads a matrix for each port from `input`, and overwrites those in `output`."""
        raise NotImplementedError(f"{self} has no propagate method")

    def back_propagate(self, bp_err: Tensors, next_bp_err: Errors, input: Tensors, output: Tensors) -> None:
        """The backward pass, after `propagate(input, output)`.

        From the outputs' gradients `bp_err`, it overwrites the inputs' gradients `next_bp_err`, and adds to the
        weights' gradients.
        """
        raise NotImplementedError(f"{self} has no back_propagate method")

    def update(self, rule: SGD) -> None:
        """Applies `rule` to the gradients gathered since the last update."""
        weights = [weight for weight in dict.fromkeys(self.weights.values()) if not weight.frozen]
        updater = self.context.run.updater or self._updater_alone(rule, weights)
        for weight in weights:
            updater.apply(weight)
            weight.pending = False
        updater.warn_if_flagged(wait=False)

    def get_params(self) -> ParamRepo:
        """Copies of the parameters, on the host."""
        if updater := self.context.run.updater or self._updater:
            updater.warn_if_flagged(wait=True)
        return ParamRepo(weight.to_param() for weight in dict.fromkeys(self.weights.values()))

    def scratch(self, name: str, width: int | None, dtype: torch.dtype | None = None) -> Tensor:
        """The buffer `name`, `[rows, width]`, or `[rows]` if `width` is None. It lasts until the backward pass.

        `dtype` defaults to that of the activations.
        """
        context = self.context
        rows = context.axis.rows
        if name not in self._scratch or len(self._scratch[name]) != rows:
            self._scratch[name] = (
                torch.zeros(rows, dtype=dtype or context.dtype, device=context.device)
                if width is None
                else context.zeros(rows, width, dtype)
            )
        return context.rows_of(self._scratch[name])

    def carried(self, name: str, steps: int, width: int, dtype: torch.dtype) -> Tensor:
        """`state[name]`, of `dtype` and shape `[steps * streams, width]`.

        Outside a network, it starts again from zeros when the number of streams changes.
        """
        rows = steps * self.context.batch_size
        if name not in self.state or len(self.state[name]) != rows:
            self.state[name] = torch.zeros(rows, width, dtype=dtype, device=self.context.device)
        return self.state[name]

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

    def _bind(self, name: str, id: str, slot: Slot, params: Mapping[str, Param]) -> Weight:
        weights = self.context.weights
        if id not in weights:
            if id in getattr(params, "foreign", ()):
                raise ValueError(f"{self} needs {id!r}, but that chunk is not of a parameter type")
            generator = torch.Generator().manual_seed(self.context.random.seed_of(id))
            param = params[id] if id in params else slot.kind(id, slot.draw(generator))
            if not isinstance(param, Param):
                raise TypeError(f"{id!r} is a {type(param).__name__}; give it as MatrixParam({id!r}, values)")
            weights[id] = Weight(param, self.context, slot.like)
        weight = weights[id]
        rows, columns = weight.shape
        if (rows, columns) != (slot.rows, slot.columns):
            raise ValueError(f"{self} needs {id!r} to be {slot.rows} x {slot.columns}, not {rows} x {columns}")
        if slot.like is None and weight.storage_shape != padded_shape(rows, columns, weight.trans.dtype):
            raise ValueError(f"{self} cannot share {id!r} with a torch module that comes before it in the graph")
        weight.use(slot, self.freezes(name, slot))
        return weight

    def _updater_alone(self, rule: SGD, weights: Sequence[Weight]) -> MomentumUpdater:
        if not isinstance(rule, SGD) or rule.l1 or (rule.clip_norm, rule.accumulate, rule.average) != (None, 1, None):
            raise TypeError(f"{self} alone takes a plain nerv_torch.SGD; {rule} needs a Network")
        rule.check()
        if self._updater is None or rule.structure() != self._rule:
            ledger = Ledger((), self.context.device)
            self._updater, self._rule = MomentumUpdater(rule, weights, ledger.guard, ledger.rows), rule.structure()
        self._updater.set(rule, self.context.batch_size)
        return self._updater
