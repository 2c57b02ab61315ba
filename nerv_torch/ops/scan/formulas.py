"""The time loop's forward and backward pass, as scalar formulas of one unit.

A row of n * width elements is n blocks, such as the gates, and unit u has element u of each. Torch's autograd gives the
backward pass, and its decompositions reduce both passes to a few primitives. The result then runs once more, on tensors
of integer codes, which say of every element which formula it is, and of which unit. Views, slices and concatenations
simply move the codes. An elementwise op checks that its operands' units agree, and makes a formula for each block.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from .._torch_private import decompositions
from .errors import Unsupported
from .graph import Evaluator, StepGraph, Varies, name_of, op_of

aten = torch.ops.aten

_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_FROM_CMATH = ("expm1", "sin", "cos", "tan", "atan", "sinh", "cosh", "erf", "floor", "ceil")
# The primitives in C++. A comparison gives 0 or 1.
PRIMITIVES = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "divide({}, {})",
    "neg": "-{}",
    "abs": "std::fabs({})",
    "sign": "F({0} > 0) - F({0} < 0)",
    "rsqrt": "reciprocal_sqrt({})",
    "tanh": "O::tanh({})",
    "round": "std::nearbyint({})",
    "where": "{} != 0 ? {} : {}",
    "isnan": "{0} != {0}",
    "logical_not": "{} == 0",
    "logical_and": "({} != 0) & ({} != 0)",
    "logical_or": "({} != 0) | ({} != 0)",
    **{name: f"{{}} {sign} {{}}" for name, sign in _COMPARISONS.items()},
    **{name: f"{name}({{}})" for name in ("exp", "log", "log1p", "sqrt", "sigmoid")},
    **{name: f"{name}({{}}, {{}})" for name in ("maximum", "minimum")},
    **{name: f"std::{name}({{}})" for name in _FROM_CMATH},
    "pow": "std::pow({}, {})",
}
_SAME_AS = {"bitwise_not": "logical_not", "bitwise_and": "logical_and", "bitwise_or": "logical_or", "sgn": "sign"}
_SAME_AS |= {"true_divide": "div", "clamp_min": "maximum", "clamp_max": "minimum"}
_IDENTITIES = {"alias", "clone", "detach", "_to_copy", "convert_element_type", "view_of"}
# These only move elements, and fill the rest with zeros.
_MOVES = {"view", "_unsafe_view", "expand", "broadcast_in_dim", "squeeze", "unsqueeze", "permute", "transpose", "t"}
_MOVES |= {"cat", "stack", "slice", "select", "split", "unsafe_split", "split_with_sizes", "unbind", "flip", "repeat"}
_MOVES |= {"slice_scatter", "select_scatter", "slice_backward", "select_backward"}
_FILLS = {"full", "full_like", "new_full", "scalar_tensor", "fill"}
_FILLS |= {form.format(kind) for kind in ("zeros", "ones") for form in ("{}", "{}_like", "new_{}")}
_KNOWN = {*PRIMITIVES, *_SAME_AS, *_IDENTITIES, *_MOVES, *_FILLS, "sum", "amax", "copy", "reciprocal"}


@dataclass(frozen=True, eq=False)
class Formula:
    """`op` is a primitive, "total" for a sum over units, "number", or a leaf such as "state" with its place."""

    op: str
    args: tuple[Any, ...]
    index: int

    @property
    def operands(self) -> tuple[Formula, ...]:
        return self.args if self.op in PRIMITIVES or self.op == "total" else ()


@dataclass
class Blocks:
    """A tensor that the loop reads or makes, with the gradient that the backward pass gives it."""

    width: int
    values: list[Formula]
    gradients: list[Formula] | None = None
    repeated: bool = False  # whether the tensor has one number, which every unit reads


class Formulas:
    """Args:
        needs_gradient: for each of the graph's inputs.
        exact: whether a variance takes two sums over the units, one after the other, and not two side by side.

    Attributes:
        states: the cell's, followed by each `extra_operands`. With `new_states`, they are the loop's.
        extra_operands: what the first GEMM multiplies, where that is not simply a state. Each step computes them for
            the next one.
        accumulators: the results of each stage's GEMMs. `middle` is what the second one multiplies.
    """

    def __init__(self, graph: StepGraph, needs_gradient: Sequence[bool], exact: bool) -> None:
        self.graph = graph
        first, second = (graph.operands[s] if s < len(graph.operands) else [] for s in (0, 1))
        self.extra_operands, self._middle_nodes = [node for node in first if node not in graph.states], second
        self._gemms = [gemm for stage in graph.gemms for gemm in stage]
        self._sources = [*graph.states, *self._gemms, *graph.inputs, *graph.constants]
        wanted = [True] * (len(graph.states) + len(self._gemms)) + [*needs_gradient] + [True] * len(graph.constants)
        joint = self._trace(wanted, exact)
        # Where a state is cut into parts, the blocks are smaller than any of the tensors.
        errors = []
        for widths in self._possible_widths():
            try:
                self._lower(joint, widths)
                return
            except _MixedUnits as error:
                errors.append(error)
            except _NoFormula as error:
                composite = sorted({name_of(node) for node in graph.loop} - {*_KNOWN, "getitem"})
                raise Unsupported(
                    f"{' or '.join(composite) or 'it'} needs {error}, which the loops do not have"
                ) from error
        raise errors[0]

    def _possible_widths(self) -> list[dict[fx.Node, int]]:
        """For each source and operand. Nodes between two GEMMs may have a width of their own, as in a projection."""
        graph = self.graph
        ends = [*self._sources, *self.extra_operands, *self._middle_nodes]
        sized = [node for node in ends if graph.size(node) > 1 or graph.varies[node] == Varies.BY_STATE]
        links = [(node, source) for node in graph.loop for source in node.all_input_nodes]
        links = [link for link in links if link[1] in ends or link[1] in graph.loop]
        links += zip(graph.states, graph.new_states, strict=True)
        inner = {*graph.gemms[0], *self._middle_nodes} if self._middle_nodes else set()
        while more := {node for link in links if inner.intersection(link) for node in link} - inner:
            inner |= more
        if inner and inner.intersection([*graph.gemms[1], *graph.operands[0]]):
            inner = set()
        widths = {
            side: math.gcd(*(graph.size(node) for node in sized if (node in inner) == side)) for side in (False, True)
        }
        return [
            {node: widths[node in inner] // parts for node in ends}
            for parts in (1, 2, 3, 4)
            if widths[False] % parts == 0 == widths[True] % parts
        ]

    def _trace(self, wanted: Sequence[bool], exact: bool) -> fx.Graph:
        """For one row: from the sources and the results' gradients, to the results and the sources' gradients."""
        graph = self.graph
        results = [*graph.new_states, *self.extra_operands, *self._middle_nodes]

        def example(node: fx.Node) -> Tensor:
            tensor = graph.examples[node]
            if not (tensor.is_floating_point() or tensor.dtype == torch.bool):
                raise Unsupported(f"a value of {tensor.dtype} meets the state")
            shape = (1, *tensor.shape[1:]) if graph.varies[node] >= Varies.BY_STREAM else tensor.shape
            return torch.ones(shape, dtype=torch.float64, device="cpu")

        def joint(sources: list[Tensor], result_gradients: list[Tensor]) -> tuple[list[Tensor], list[Tensor | None]]:
            known = {
                node: tensor != 0 if graph.examples[node].dtype == torch.bool else tensor
                for node, tensor in zip(self._sources, sources, strict=True)
            }
            now = _OneRow(graph, dict(known), {})
            new_states = list(map(now, graph.new_states))
            later = _OneRow(graph, known | dict(zip(graph.states, new_states, strict=True)), {})
            values = [*new_states, *map(later, self.extra_operands), *map(now, self._middle_nodes)]
            pairs = [pair for pair in zip(values, result_gradients, strict=True) if pair[0].requires_grad]
            leaves = [tensor for tensor in sources if tensor.requires_grad]
            outputs, gradients = zip(*pairs, strict=True) if pairs else ((), ())
            found = iter(torch.autograd.grad(outputs, leaves, gradients, allow_unused=True) if pairs else ())
            return values, [next(found, None) if tensor.requires_grad else None for tensor in sources]

        with torch.inference_mode(False), torch.enable_grad():
            sources = [example(node).requires_grad_(want) for node, want in zip(self._sources, wanted, strict=True)]
            module = make_fx(joint, _decompositions(exact))(sources, list(map(example, results)))
        module.graph.eliminate_dead_code()
        return module.graph

    def _lower(self, joint: fx.Graph, widths: dict[fx.Node, int]) -> None:
        graph, codes = self.graph, _Codes(max(widths.values()))
        counts: dict[str, int] = {}

        def leaves(kind: str, node: fx.Node) -> Blocks:
            count, first = max(graph.size(node) // widths[node], 1), counts.get(kind, 0)
            counts[kind] = first + count
            values = [codes.formula(kind, first + block) for block in range(count)]
            return Blocks(widths[node], values, repeated=graph.size(node) < widths[node])

        state_nodes = [*graph.states, *self.extra_operands]
        self.states = [leaves("state", node) for node in state_nodes]
        self.accumulators = [[leaves(f"accumulator{s}", gemm) for gemm in gemms] for s, gemms in enumerate(graph.gemms)]
        self.inputs = [leaves("input", node) for node in graph.inputs]
        self.constants = [leaves("constant", node) for node in graph.constants]
        self.operand_states = [
            value.args[0]
            for node in (graph.operands or [[]])[0]
            for value in self.states[state_nodes.index(node)].values
        ]
        self.new_states = [leaves("d_state", node) for node in state_nodes]
        self.middle = [leaves("d_middle", node) for node in self._middle_nodes]
        accumulators = [blocks for stage in self.accumulators for blocks in stage]
        sources = [*self.states[: len(graph.states)], *accumulators, *self.inputs, *self.constants]
        results = [*self.new_states, *self.middle]

        known = {
            node: codes.of_blocks(blocks).view(node.meta["val"].shape)
            for node, blocks in zip(joint.find_nodes(op="placeholder"), [*sources, *results], strict=True)
        }
        for node in joint.nodes:
            if node.op == "call_function":
                known[node] = codes.run(node, *fx.node.map_arg((node.args, node.kwargs), known.__getitem__))
        outputs: Any = fx.node.map_arg(joint.output_node().args[0], known.__getitem__)
        for blocks, output in zip(results, outputs, strict=False):
            blocks.values, blocks.gradients = codes.to_blocks(output, blocks.width), blocks.values
        for blocks, output in zip(sources, outputs[len(results) :], strict=True):
            if output is not None and blocks.repeated:
                blocks.gradients = [codes.share_of_unit(codes.to_blocks(output, 1)[0], blocks.width)]
            elif output is not None:
                blocks.gradients = codes.to_blocks(output, blocks.width)
        self.zero = codes.number(0)


class _NoFormula(Exception):
    """Of an op that is no primitive, and that torch does not decompose."""


class _MixedUnits(Unsupported):
    def __init__(self, op: Any) -> None:
        super().__init__(f"{op} combines different units of the state, which only a GEMM or a sum over all may do")


class _OneRow(Evaluator):
    """Runs the loop's nodes in float64 on the CPU. The loop has one precision, so casts between floats are dropped."""

    def __call__(self, node: fx.Node) -> Any:
        graph = self._graph
        if node in graph.literals:
            example, number = graph.examples[node], graph.literals[node]
            shape = (1, *example.shape[1:]) if graph.varies[node] == Varies.BY_STREAM else example.shape
            full = torch.full(shape, float(number), dtype=torch.float64, device="cpu")
            return full != 0 if example.dtype == torch.bool else full
        return super().__call__(node)

    def call(self, op: Any, args: Sequence[Any], kwargs: Any) -> Any:
        dtype = kwargs.get("dtype") or torch.float64
        is_float = dtype.is_floating_point and dtype.itemsize > 1  # A cast to 8 bits is there to round.
        if op is aten._to_copy.default and (is_float or dtype == torch.bool):
            return args[0] != 0 if dtype == torch.bool else args[0].double() if "dtype" in kwargs else args[0]
        if not is_float:
            raise Unsupported(f"{op} makes a value of {dtype} from the state")
        if op in (aten._softmax.default, aten._log_softmax.default):
            args = *args[:2], False
        return op(*args, **{name: value for name, value in kwargs.items() if name not in ("dtype", "device")})


class _Codes:
    """A code is `formula.index * span + unit + 1`. A value that is the same for all units has unit -1."""

    def __init__(self, width: int) -> None:
        self._span = width + 1
        self._all: list[Formula] = []
        self._made: dict[tuple[Any, ...], Formula] = {}
        self._widths: dict[Formula, int] = {}  # of those that differ between units
        self.number(0)  # so that code 0, with which views pad, is the number 0

    def formula(self, op: str, *args: Any) -> Formula:
        if (op, args) not in self._made:
            self._made[op, args] = made = Formula(op, args, len(self._all))
            self._all.append(made)
            if op != "total" and (widths := [self._widths[arg] for arg in made.operands if arg in self._widths]):
                self._widths[made] = widths[0]
        return self._made[op, args]

    def number(self, value: float) -> Formula:
        return self.formula("number", float(value))

    def of_blocks(self, blocks: Blocks) -> Tensor:
        units = torch.zeros(1, dtype=torch.long, device="cpu")
        if not blocks.repeated:
            units = torch.arange(1, blocks.width + 1, device="cpu")
            self._widths |= dict.fromkeys(blocks.values, blocks.width)
        return torch.cat([value.index * self._span + units for value in blocks.values])

    def to_blocks(self, codes: Tensor, width: int) -> list[Formula]:
        indices, units = np.divmod(codes.numpy().reshape(-1, width), self._span)
        if (indices != indices[:, :1]).any() or ((units != np.arange(1, width + 1)) & (units != 0)).any():
            raise _MixedUnits("a slice, a concatenation or a permutation")
        return [self._all[index] for index in indices[:, 0]]

    def share_of_unit(self, value: Formula, width: int) -> Formula:
        """A formula whose sum over `width` units is `value`. Where that is itself such a sum, the loop is spared it."""
        if value.op == "total" and self._widths[value.args[0]] == width:
            return value.args[0]
        if value.op in ("add", "neg"):
            return self.apply(value.op, *(self.share_of_unit(term, width) for term in value.args))
        return self.apply("mul", value, self.number(1 / width))

    def apply(self, op: str, *args: Formula) -> Formula:
        numbers = [arg.args[0] if arg.op == "number" else None for arg in args]
        if op in ("add", "mul") and (neutral := float(op == "mul")) in numbers:
            return args[1 - numbers.index(neutral)]
        if op == "div" and numbers[1]:
            return self.apply("mul", args[0], self.number(1 / numbers[1]))
        if op == "pow" and (exponent := numbers[1]) is not None:
            if exponent in (0.5, -0.5):
                return self.formula("sqrt" if exponent > 0 else "rsqrt", args[0])
            if exponent in range(-4, 5):
                factors = [args[0]] * int(abs(exponent))
                power = functools.reduce(functools.partial(self.apply, "mul"), factors, self.number(1))
                return power if exponent >= 0 else self.formula("div", self.number(1), power)
        return self.formula(op, *args)

    def run(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        op = op_of(node)
        name = name_of(node).removesuffix("_")  # The trace follows a tensor that was changed in place.
        name = _SAME_AS.get(name, name)
        if op is operator.getitem or name in _MOVES:
            return op(*args, **kwargs)
        if name in _IDENTITIES:
            return args[0]
        if name in _FILLS or name.startswith("empty"):
            value = 1 if "ones" in name else args[-1] if name in _FILLS and "zeros" not in name else 0
            return self._as_codes(value).expand(node.meta["val"].shape)
        if name == "copy":
            return args[1].expand(args[0].shape)
        if name in ("sum", "amax"):
            return self._reduce(name, args[0], args[1] if len(args) > 1 else None).reshape(node.meta["val"].shape)
        if name == "add" and node.meta["val"].dtype == torch.bool:
            name = "logical_or"
        if name == "reciprocal":
            name, args = "div", (1, args[0])
        if name not in PRIMITIVES or set(kwargs) - {"alpha"} or len(args) != _count_operands(name):
            raise _NoFormula(op)
        if "alpha" in kwargs:
            args = args[0], self._elementwise("mul", args[1], kwargs["alpha"])
        return self._elementwise(name, *args)

    def _as_codes(self, value: Any) -> Tensor:
        return value if isinstance(value, Tensor) else torch.tensor(self.number(value).index * self._span, device="cpu")

    def _elementwise(self, op: str, *operands: Any) -> Tensor:
        codes = np.stack(np.broadcast_arrays(*(self._as_codes(operand).numpy() for operand in operands)))
        indices, units = np.divmod(codes.reshape(len(codes), -1), self._span)
        unit = units.max(0)
        if ((units != unit) & (units != 0)).any():
            raise _MixedUnits(op)
        keys = np.ravel_multi_index(tuple(indices), [len(self._all)] * len(codes))
        _, firsts, which = np.unique(keys, return_index=True, return_inverse=True)
        made = [self.apply(op, *(self._all[index] for index in indices[:, first])) for first in firsts]
        index, varies = np.array([(value.index, value in self._widths) for value in made])[which].T
        return torch.from_numpy((index * self._span + unit * varies).reshape(codes.shape[1:]))

    def _reduce(self, op: str, codes: Tensor, dims: Sequence[int] | None) -> Tensor:
        dims = dims or range(codes.dim())
        count = math.prod(codes.shape[dim] for dim in dims)
        rows = codes.movedim(tuple(dims), tuple(range(-len(dims), 0))).reshape(-1, count)
        if count <= 16 and (rows % self._span == rows[:, :1] % self._span).all():  # over the blocks of one unit
            merge = functools.partial(self._elementwise, "add" if op == "sum" else "maximum")
            return functools.reduce(merge, rows.unbind(1))
        if op != "sum" or len(rows) > 16:
            raise _MixedUnits(op)
        return torch.tensor([self._total(row.numpy()).index * self._span for row in rows], device="cpu")

    def _total(self, codes: np.ndarray) -> Formula:
        same = term = self.number(0)
        width = 0
        for index in np.unique(codes // self._span):
            value, units = self._all[index], np.sort(codes[codes // self._span == index] % self._span)
            if value not in self._widths:
                same = self.apply("add", same, self.apply("mul", value, self.number(len(units))))
                continue
            width, copies = self._widths[value], len(units) // self._widths[value]
            if not np.array_equal(units, np.arange(1, width + 1).repeat(copies)):
                raise _MixedUnits("sum")
            term = self.apply("add", term, self.apply("mul", value, self.number(copies)))
        return self.apply("add", same, self.formula("total", term)) if width else same


def _count_operands(primitive: str) -> int:
    return PRIMITIVES[primitive].count("{}") or 1


@functools.cache
def _decompositions(exact: bool) -> dict[Any, Any]:
    def mean(x: Tensor, dim: Any = None, keepdim: bool = False, **_: Any) -> Tensor:
        total = x.sum(dim, keepdim)
        return total * (total.numel() / x.numel())

    def var(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Tensor:
        centre = mean(x, dim, True)
        count = x.numel() // centre.numel()
        # The difference loses less to cancellation than the rounding of the GEMMs' operands has already cost.
        spread = (
            mean((x - centre) ** 2, dim, True) if exact else (mean(x * x, dim, True) - centre * centre).clamp_min(0)
        )
        spread = spread * (count / (count - (1 if correction is None else correction)))
        return spread if keepdim else spread.sum(dim)

    def std(*args: Any, **kwargs: Any) -> Tensor:
        return var(*args, **kwargs).sqrt()

    def with_mean(spread: Any, x: Tensor, dim: Any = None, *, keepdim: bool = False, **rest: Any) -> Any:
        return spread(x, dim, keepdim=keepdim, **rest), mean(x, dim, keepdim)

    def layer_norm(x: Tensor, shape: Sequence[int], weight: None, bias: None, eps: float) -> tuple[Tensor, ...]:
        assert weight is None is bias, "rewrites.py has made them ops of their own"
        dims = list(range(-len(shape), 0))
        centre, scale = mean(x, dims, True), (var(x, dims, correction=0, keepdim=True) + eps).rsqrt()
        return (x - centre) * scale, centre, scale

    def layer_norm_backward(
        grad: Tensor, x: Tensor, shape: Sequence[int], centre: Tensor, scale: Tensor, *_: Any
    ) -> Any:
        dims, y = list(range(-len(shape), 0)), (x - centre) * scale
        return (grad - mean(grad, dims, True) - y * mean(grad * y, dims, True)) * scale, None, None

    table = {
        op: rule for op, rule in decompositions().items() if op.__name__.split(".")[0].removesuffix("_") not in _KNOWN
    }
    return table | {
        aten.mean.dim: mean,
        aten.var.correction: var,
        aten.std.correction: std,
        aten.var_mean.correction: functools.partial(with_mean, var),
        aten.std_mean.correction: functools.partial(with_mean, std),
        aten.native_layer_norm.default: layer_norm,
        aten.native_layer_norm_backward.default: layer_norm_backward,
    }
