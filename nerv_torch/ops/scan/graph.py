"""Traces one step of a cell into an fx graph, and splits it into the time loop and what can run before it."""

from __future__ import annotations

import enum
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from . import rewrites
from .errors import Unsupported, tracing

aten = torch.ops.aten

# Ops that treat each row by itself, although they have neither the `pointwise` tag nor a `dim`.
_BY_ROWS = {"_to_copy", "alias", "clone", "detach", "fill", "log_sigmoid_forward", "masked_fill", "_prelu_kernel"}
_BY_ROWS |= {"empty_like", "full_like", "ones_like", "zeros_like", "hardtanh", "hardswish", "leaky_relu", "threshold"}
# Ops whose second argument is the shape of their result.
_SHAPED = {"view", "_unsafe_view", "expand"}
# Ops that only change the shape, if their result has as many elements as their operand.
_RESHAPES = {"view", "_unsafe_view", "squeeze", "unsqueeze", "select", "unbind"}
_COPIES = {aten._to_copy.default, aten.alias.default, aten.clone.default}
_VIEWS = {aten.view.default, aten._unsafe_view.default}
_SPLITS = {aten.split.Tensor, aten.unsafe_split.Tensor}
_ZERO_AT_ZERO = {"_to_copy", "alias", "clone", "view", "slice", "split", "cat", "add", "sub", "neg", "relu", "tanh"}


class Varies(enum.IntEnum):
    """What a node's value depends on. The last three have a row for each stream."""

    NEVER = 0  # it is made of literals
    BY_CALL = 1  # parameters, buffers and static inputs
    BY_STREAM = 2  # the same, repeated for each step: see `over_steps`
    BY_INPUT = 3
    BY_STATE = 4


def over_steps(value: Tensor) -> Tensor:
    """Marks where a value with one row for each stream meets the rows of a step. `Evaluator` decides what it does."""
    return value


def name_of(node: fx.Node) -> str:
    target: Any = node.target
    return target if isinstance(target, str) else getattr(target, "overloadpacket", target).__name__


def op_of(node: fx.Node) -> Any:
    """The node's op, in a form that also takes other strides than those of the trace."""
    return aten.reshape.default if node.target in _VIEWS else node.target


class StepGraph:
    """`step(x, *states)` gives the new states. It may use `tensors`, which are static inputs from `first_static` on.

    Attributes:
        x, states, new_states: the graph's ends.
        tensors: for each node that is one of the given tensors, its index.
        gemms: the recurrent GEMMs of each stage. Those of the second depend on the first's.
        operands: what each stage's GEMMs multiply.
        loop: the other nodes of the time loop.
        inputs, constants: what the loop reads besides its states, with and without a row for each step.
        before_loop: the nodes that make the inputs, in order.
        literals: the rest of what it reads, each of which is filled with one number that never changes.
        examples: each node's value in the traced step.
    """

    @tracing()
    def __init__(
        self,
        step: Callable[..., Any],
        x: Tensor,
        states: Sequence[Tensor],
        tensors: Sequence[Tensor],
        first_static: int,
    ) -> None:
        self.batch = len(x)
        graph, outside = _trace(step, x, states, tensors)
        self.x, *self.states = graph.find_nodes(op="placeholder")[: 1 + len(states)]
        indices = {id(tensor): index for index, tensor in enumerate(tensors)}
        self.tensors = {node: indices[id(tensor)] for node, tensor in outside.items() if id(tensor) in indices}
        self._statics = {node for node, index in self.tensors.items() if index >= first_static}
        self.examples: dict[fx.Node, Any] = dict(zip([self.x, *self.states], [x, *states], strict=True)) | outside
        self.varies = {node: Varies.BY_CALL if node in self.tensors else Varies.NEVER for node in outside}
        self.varies |= {self.x: Varies.BY_INPUT} | dict.fromkeys(self.states, Varies.BY_STATE)
        with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
            for node in list(graph.nodes):
                if node.op == "call_function":
                    self._admit(node)
        graph.eliminate_dead_code()
        self.new_states: list[fx.Node] = list(graph.output_node().args[0])  # type: ignore[arg-type]
        self._split(list(graph.nodes))

    def forget_values(self) -> None:
        """Frees the traced step's tensors, and keeps their shapes."""
        for node, example in self.examples.items():
            if self.varies[node] > Varies.NEVER:
                self.examples[node] = example.detach().to("meta") if isinstance(example, Tensor) else None

    def size(self, node: fx.Node) -> int:
        """Of one row, or of the whole if it has no rows."""
        example = self.examples[node]
        return math.prod(example.shape[self.varies[node] >= Varies.BY_STREAM :])

    def _literal(self, node: fx.Node) -> float | None:
        """The number that fills the node, if that is the same in every call."""
        source: Any = node.args[0] if node.target is over_steps else node
        example = self.examples[source]
        if self.varies[source] > Varies.NEVER or not isinstance(example, Tensor) or len(example.unique()) != 1:
            return None
        return example.flatten()[0].item()

    def ancestors(self, nodes: Iterable[fx.Node]) -> set[fx.Node]:
        """With the nodes themselves."""
        found, waiting = set(), list(nodes)
        while waiting:
            if (node := waiting.pop()) not in found:
                found.add(node)
                waiting += node.all_input_nodes
        return found

    def is_zero_for_zero_states(self, node: fx.Node) -> bool:
        """Whether that can be proved."""
        if self.varies[node] < Varies.BY_STATE or node in self.states:
            return node in self.states
        zeros = list(map(self.is_zero_for_zero_states, node.all_input_nodes))
        if name_of(node) == "mul":
            return any(zeros)
        if name_of(node) in ("add", "sub") and not isinstance(node.args[1], fx.Node):
            return False
        return zeros[0] if name_of(node) in ("div", "getitem") else name_of(node) in _ZERO_AT_ZERO and all(zeros)

    def _admit(self, node: fx.Node) -> None:
        """Finds a node's example and what it varies by, and checks that it can run on many steps' rows at once."""
        if name_of(node) == "as_strided_scatter":
            raise Unsupported("it writes through as_strided or fill_diagonal_, whose trace has a wrong gradient")
        if node.target is aten.mm.default and self._split_concatenation(node):
            return
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.examples.__getitem__)
        self.examples[node] = op_of(node)(*args, **kwargs)
        self.varies[node] = max((self.varies[source] for source in node.all_input_nodes), default=Varies.NEVER)
        if self.varies[node] < Varies.BY_STREAM or node.target is operator.getitem:
            return
        if not self._keeps_rows(node):
            raise Unsupported(f"{node.target} is not an operation on each stream's row by itself")
        for source in [] if name_of(node) in ("mm", "embedding") else node.all_input_nodes:
            if self._has_row_for_each_stream(source, node):
                with node.graph.inserting_before(node):
                    marker = node.graph.call_function(over_steps, (source,))
                node.replace_input_with(source, marker)
                self.examples[marker], self.varies[marker] = self.examples[source], Varies.BY_STREAM

    def _split_concatenation(self, gemm: fx.Node) -> bool:
        """Rewrites `cat([x, h], 1) @ w` as `x @ w[:n] + h @ w[n:]`, so that the first term can leave the loop."""
        operand: Any = self._uncopied(gemm.args[0])  # type: ignore[arg-type]
        if operand.target is not aten.cat.default or operand.args[1:] not in ((1,), (-1,)):
            return False
        if len({self.varies[part] == Varies.BY_STATE for part in operand.args[0]}) == 1:
            return False

        def call(op: Any, *args: Any, **kwargs: Any) -> fx.Node:
            with gemm.graph.inserting_before(gemm):
                node = gemm.graph.call_function(op, args, kwargs)
            self._admit(node)
            return node

        total, first, weight = None, 0, gemm.args[1]
        for part in operand.args[0]:
            rows = call(aten.slice.Tensor, weight, 0, first, first := first + self.size(part))
            term = call(aten.mm.default, call(aten._to_copy.default, part, dtype=self.examples[rows].dtype), rows)
            total = term if total is None else call(aten.add.Tensor, total, term)
        gemm.replace_all_uses_with(total)  # type: ignore[arg-type]
        return True

    def _keeps_rows(self, node: fx.Node) -> bool:
        """Whether each row of the result is made from that row of the operands alone."""
        op: Any = node.target
        name, result = name_of(node), self.examples[node]
        results = [result] if isinstance(result, Tensor) else result[:1]
        with_rows = [source for source in node.all_input_nodes if self.varies[source] >= Varies.BY_STREAM]
        rank = self.examples[with_rows[0]].dim()
        if any(tensor.shape[:1] != (self.batch,) for tensor in results) or op._schema.is_mutable:
            return False
        if name in ("mm", "embedding"):
            return node.args[name == "mm"] not in with_rows  # which is the weight
        if name in _BY_ROWS or torch.Tag.pointwise in op.tags:
            return all(self.examples[source].dim() == results[0].dim() for source in with_rows)
        if name in _SHAPED:
            return op is not aten.view.dtype and (name != "expand" or rank == result.dim())
        if name == "native_layer_norm":
            return len(node.args[1]) < rank  # type: ignore[arg-type]
        given: Any = dict(zip((each.name for each in op._schema.arguments), node.args, strict=False)) | node.kwargs
        dims = given.get("dim", given.get("dims", -1 if name == "glu" else None))
        if name == "repeat":
            return rank == result.dim()
        if name == "permute":
            return dims[0] % rank == 0
        if name == "transpose":
            dims = given["dim0"], given["dim1"]
        if name == "slice" and dims == 0:
            return given.get("end", self.batch) > self.batch
        rank += name in ("stack", "unsqueeze")
        dims = [dims] if isinstance(dims, int) else dims
        return bool(dims) and all(dim % rank for dim in dims) and not name.startswith(("index", "gather", "scatter"))

    def _has_row_for_each_stream(self, source: fx.Node, user: fx.Node) -> bool:
        """Whether an operand that is the same at every step has them. If not, `user` broadcasts it."""
        example, result = self.examples[source], self.examples[user]
        result = result if isinstance(result, Tensor) else result[0]
        if self.varies[source] >= Varies.BY_STREAM:
            return False
        if name_of(user) not in _BY_ROWS and torch.Tag.pointwise not in user.target.tags:  # type: ignore[union-attr]
            if example.shape[:1] != (self.batch,):
                raise Unsupported(f"{user.target} has an operand without a row for each stream")
            return True
        if example.dim() != result.dim() or len(example) != self.batch:
            return False
        return self.batch > 1 or bool(self.ancestors([source]) & self._statics)

    def _uncopied(self, node: fx.Node) -> fx.Node:
        """The floating-point value that `node` is a copy of, as autocast makes."""
        while node.target in _COPIES and self.examples[node.args[0]].is_floating_point():  # type: ignore[index]
            node = node.args[0]  # type: ignore[assignment]
        return node

    def _split(self, nodes: list[fx.Node]) -> None:
        nodes = [node for node in nodes if node.op == "call_function"]
        recurrent = [node for node in nodes if self.varies[node] == Varies.BY_STATE]
        gemms = [node for node in recurrent if node.target is aten.mm.default]
        depth: dict[fx.Node, int] = {}
        for gemm in gemms:
            depth[gemm] = max((depth[node] + 1 for node in self.ancestors(gemm.all_input_nodes) & {*depth}), default=0)
        if max(depth.values(), default=0) > 1:
            raise Unsupported("it has a chain of three GEMMs that depend on the state, and the loops have room for two")
        self.gemms = [[gemm for gemm in gemms if depth[gemm] == stage] for stage in sorted(set(depth.values()))]
        self.operand_of = {gemm: self._uncopied(gemm.args[0]) for gemm in gemms}  # type: ignore[arg-type]
        self.operands = [list(dict.fromkeys(map(self.operand_of.__getitem__, stage))) for stage in self.gemms]
        if self.gemms and self.x in self.ancestors(self.operands[0]):
            raise Unsupported("its first GEMM with the state multiplies a value that also depends on the input")

        # Adding a bias and cutting the gates apart are free in the loop. Outside it, each is a pass over memory.
        inside = {node for node in recurrent if node not in depth}
        for node in reversed(nodes):
            if self.varies[node] == Varies.BY_INPUT and inside.issuperset(node.users) and self._is_free(node):
                inside.add(node)
        inside -= {node for node in inside if node.target is operator.getitem and node.args[0] not in inside}
        self.loop = [node for node in nodes if node in inside]
        read = [source for node in self.loop for source in node.all_input_nodes] + self.new_states
        outer = [node for node in dict.fromkeys(read) if node not in inside and self.varies[node] < Varies.BY_STATE]
        self.literals = {node: number for node in outer if (number := self._literal(node)) is not None}
        outer = [node for node in outer if node not in self.literals]
        self.inputs = [node for node in outer if self.varies[node] >= Varies.BY_STREAM]
        self.constants = [node for node in outer if self.varies[node] < Varies.BY_STREAM]
        before = self.ancestors(self.inputs)
        self.before_loop = [node for node in nodes if node in before]
        if any(self.varies[node] < Varies.BY_STREAM for node in self.new_states):
            raise Unsupported("it returns a state that depends neither on its input nor on its state")

    def _is_free(self, node: fx.Node) -> bool:
        """Whether it cuts a value into equal parts, or adds a bias to a GEMM's result."""
        source: Any = node.args[0]
        if node.target is operator.getitem:
            return source.target in _SPLITS and self._is_free(source)
        if node.target in _SPLITS:
            return self.size(source) % self.examples[node][0][0].numel() == 0
        others = [self.varies[other] for other in node.all_input_nodes[1:]]
        return node.target is aten.add.Tensor and source.target is aten.mm.default and others == [Varies.BY_CALL]


class Evaluator:
    """Computes nodes on demand from the `known` ones, for any number of rows."""

    def __init__(self, graph: StepGraph, known: dict[fx.Node, Any], overrides: dict[Any, Callable[..., Any]]) -> None:
        self._graph, self._known, self._overrides = graph, known, overrides

    def __call__(self, node: fx.Node) -> Any:
        if node not in self._known:
            self._known[node] = self._compute(node)
        return self._known[node]

    def _compute(self, node: fx.Node) -> Any:
        example = self._graph.examples[node]
        if node.op == "placeholder":  # a literal tensor
            return example
        args: Any = fx.node.map_arg(node.args, self.__call__)
        if self._graph.varies[node] >= Varies.BY_STREAM and name_of(node) in _SHAPED:
            args = args[0], (args[0].shape[0], *example.shape[1:]), *args[2:]
        op = op_of(node)
        return self.call(self._overrides.get(op, op), args, node.kwargs and fx.node.map_arg(node.kwargs, self))

    def call(self, op: Any, args: Sequence[Any], kwargs: Any) -> Any:
        return op(*args, **kwargs)


def _trace(
    step: Callable[..., Any], x: Tensor, states: Sequence[Tensor], tensors: Sequence[Tensor]
) -> tuple[fx.Graph, dict[fx.Node, Tensor]]:
    """A graph with no op in place. Its inputs are x, the states, and then the nodes that come with their tensors."""

    def plain_step(*inputs: Tensor) -> list[Tensor]:
        with rewrites.PlainFormulas():
            return list(step(*inputs))

    # Copies, because the trace would take two states that are one tensor for one input.
    examples = [tensor.detach().clone() for tensor in (x, *states)]
    device = x.device.type  # A cast that autocast has cached would look like a tensor from outside.
    autocast = torch.autocast(device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device), False)
    with torch.no_grad(), autocast:
        first = make_fx(plain_step)(*examples)

    outside = {node: getattr(first, str(node.target)) for node in first.graph.find_nodes(op="get_attr")}
    for node, tensor in outside.items():
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
            raise Unsupported("it uses a sparse or packed weight")
        is_literal = all(name_of(user).startswith("lift_fresh") for user in node.users)  # as torch.tensor(0.5) is
        if not is_literal and not any(tensor is other for other in tensors):
            raise Unsupported(f"it uses a tensor of shape {list(tensor.shape)} that is not among its variables")

    def replay(inputs: list[Tensor], others: list[Tensor]) -> Any:
        return fx.Interpreter(first).run(*inputs, initial_env=dict(zip(outside, others, strict=True)))

    # A second trace, because `functionalize` follows only what is made from its arguments, and not into composite ops.
    with torch.no_grad(), torch.autocast(device, enabled=False):
        graph = make_fx(torch.func.functionalize(replay), rewrites.DECOMPOSITIONS)(examples, [*outside.values()]).graph
    _join_reshapes(graph)
    graph.eliminate_dead_code()
    return graph, dict(zip(graph.find_nodes(op="placeholder")[len(examples) :], outside.values(), strict=True))


def _join_reshapes(graph: fx.Graph) -> None:
    """Makes each chain of them one view or none, so that a cell may call a layer for sequences on `x[None]`."""
    for node in list(graph.nodes):
        op: Any = node.args[0] if node.target is operator.getitem else node
        if op.op != "call_function" or name_of(op) not in _RESHAPES or op.target is aten.view.dtype:
            continue
        source, value = op.args[0], node.meta["val"]
        if not isinstance(value, Tensor) or value.numel() != source.meta["val"].numel():
            continue
        source = source.args[0] if source.target is aten.view.default else source
        if source.meta["val"].shape != value.shape:
            with graph.inserting_before(node):
                source = graph.call_function(aten.view.default, (source, list(value.shape)))
            source.meta["val"] = value
        node.replace_all_uses_with(source)
