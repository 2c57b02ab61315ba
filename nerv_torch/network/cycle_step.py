"""One step of a cycle of layers as a function of torch ops, which ops/scan then traces and compiles.

Only widths, numbers and the formulas in this file reach the trace. A layer's id or a model file's text never does.
"""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from graphlib import TopologicalSorter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .. import layers as L
from ..layers import Weight
from ..layers.gserver import FormulaLayer, rows
from ..ops.scan.errors import Unsupported
from .flat import Node, Value

MOST_STATES = 8

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **{
        name: getattr(torch, name) for name in ("sigmoid", "tanh", "relu", "abs", "square", "reciprocal", "sqrt", "log")
    },
    **{name: getattr(F, name) for name in ("gelu", "silu", "softsign")},
    "linear": lambda x: x,
    "stanh": lambda x: 1.7159 * torch.tanh(x * (2 / 3)),
    "brelu": lambda x: F.hardtanh(x, 0, 24),
    "softrelu": lambda x: F.softplus(x, threshold=40),
    "exponential": torch.exp,
}


def _sum(terms: Sequence[Tensor]) -> Tensor:
    return functools.reduce(operator.add, terms)


# From a layer, its weights by slot and its inputs, to each of its outputs. The affine layers are not here. Dropout and
# an initial state get one more input: see `CycleStep.before`.
_FORMULAS: dict[type[L.Layer], Any] = {
    L.ActivationLayer: lambda layer, w, x: _ACTIVATIONS[layer.activation](x),
    L.BiasLayer: lambda layer, w, x: x + w["bias"],
    L.CombinerLayer: lambda layer, w, *xs: _sum(
        [x if factor == 1 else x * factor for x, factor in zip(xs, layer.lambdas, strict=True)]
    ),
    L.ConcatLayer: lambda layer, w, *xs: torch.cat(xs, 1),
    L.DropoutLayer: lambda layer, w, x, mask: x * mask,
    L.ElemMulLayer: lambda layer, w, a, b: a * b,
    FormulaLayer: lambda layer, w, *xs: layer.module(*(x.to(layer.context.master_dtype) for x in xs)),
    L.InitialStateLayer: lambda layer, w, x, initial: x + initial,
    L.LayerNormLayer: lambda layer, w, x: F.layer_norm(x, layer.dim_in, eps=layer.epsilon) * w["scale"] + w["bp"],
    L.ParametricReluLayer: lambda layer, w, x: x * torch.where(x > 0, w["alpha"], w["beta"]),
    L.SelectLayer: lambda layer, w, x: x[:, layer.columns[0] : layer.columns[-1] + 1],
    L.WindowLayer: lambda layer, w, x: x * w["window"],
}
_GSERVER_FORMULAS = rows.interpolation, rows.scaling, rows.slices, rows.slope_intercept
_NEUTRAL_INPUTS: dict[type[L.Layer], int] = {L.DropoutLayer: 1, L.InitialStateLayer: 0}


class Feed(NamedTuple):
    """Columns of the step's input: the sum of each of `values` times its weights, side by side; or else one value."""

    values: tuple[Value, ...]
    weights: list[list[Weight]]
    widths: list[int]


class CycleStep:
    """`step(parameters, x, *states)` gives the new states. The first of those holds the `outputs`, side by side.

    GEMMs with the same operand become one, so a hand-wired LSTM has the two that the built-in one has.

    Attributes:
        feeds: the parts of `x`, which depend only on values from outside the cycle.
        parameters: the weights that each of the step's parameters holds, side by side. The first `gemms` are operands.
        states: for each state, a shift and how many steps old its source is there. None for one of outputs alone.
        before: for dropout and an initial state, the value of the node that applies the layer to ones or to zeros,
            for the whole chunk and before the cycle. The step then only multiplies or adds.
    """

    def __init__(self, nodes: Sequence[Node], outputs: Sequence[Value], dtype: torch.dtype) -> None:
        self._nodes, self.outputs, self._dtype = nodes, outputs, dtype
        self.shifts = [node for node in nodes if node.shift]
        self._kinds = {node: _kind_of(node) for node in nodes if node.layer}
        if len({node.shift > 0 for node in self.shifts}) > 1:
            raise Unsupported("it has shifts in both directions")
        if sum(abs(node.shift) for node in self.shifts) > MOST_STATES:
            raise Unsupported(f"its shifts add up to more than {MOST_STATES} steps")
        if any(value.producer in nodes for node in self._of_kind(L.InitialStateLayer) for value in node.inputs[1:]):
            raise Unsupported("an initial state comes from the cycle itself")
        sources = {node: [source for source in node.sources if source in self._kinds] for node in self._kinds}
        self._order = list(TopologicalSorter(sources).static_order())
        self.before = {node: _on_neutral_input(node) for node in self._of_kind(*_NEUTRAL_INPUTS)}

        self.states: list[tuple[Node, int] | None] = [
            (node, age) for node in self.shifts for age in range(1, abs(node.shift) + 1)
        ]
        first = next(((node, 1) for node in self.shifts if node.inputs == outputs), None)
        self.states = [first, *(state for state in self.states if state != first)]
        self._group_gemms()
        self._rows = list(dict.fromkeys(weight for node in self._order for weight in self._rows_of(node).values()))
        self.parameters = [[weight for _, weight in terms] for terms in self._recurrent.values()]
        self.gemms = len(self.parameters)
        self.parameters += [[weight] for weight in self._rows]

    def width_of(self, state: tuple[Node, int] | None) -> int:
        return state[0].inputs[0].width if state else sum(value.width for value in self.outputs)

    def __call__(self, parameters: Sequence[Tensor], x: Tensor, *states: Tensor) -> list[Tensor]:
        by_weight = dict(zip(self._rows, parameters[self.gemms :], strict=True))
        matrices = dict(zip(self._recurrent, parameters, strict=False))
        old = dict(zip(self.states, states, strict=True))
        fed = dict(zip(self._columns, _split(x, [width for feed in self.feeds for width in feed.widths]), strict=True))
        known: dict[Any, Tensor] = fed | {node.outputs[0]: old[node, abs(node.shift)] for node in self.shifts}
        products: dict[Node, list[Tensor]] = defaultdict(list)

        def multiply_known() -> None:
            for operand in [operand for operand in matrices if operand in known]:
                readers, result = self._recurrent[operand], known[operand].to(self._dtype) @ matrices.pop(operand)
                for (node, _), part in zip(readers, _split(result, [w.shape[1] for _, w in readers]), strict=True):
                    products[node].append(part)

        for node in self._order:
            multiply_known()
            layer: Any = node.layer
            own = {slot: by_weight[weight] for slot, weight in self._rows_of(node).items()}
            inputs = [known.get(value) for value in self._inputs_of(node)]
            if self._kinds[node] is L.AffineLayer:
                # The terms with the state come first, so that the others are added inside the loop.
                diagonals = [
                    inputs[port - 1] * own[list(layer.weights)[port - 1]] for port in sorted({*layer.diagonal})
                ]
                terms = [*products[node], *diagonals, fed.get(node), own.get("bp")]
                known[node.outputs[0]] = _ACTIVATIONS[layer.activation](_sum([t for t in terms if t is not None]))
            elif all(value is not None for value in inputs):  # or else it is an initial state that only GEMMs read
                known |= dict.fromkeys(node.outputs, _FORMULAS[self._kinds[node]](layer, own, *inputs))

        def new(node: Node, age: int) -> Tensor:
            return known[node.inputs[0]] if age == 1 else old[node, age - 1]

        return [new(*state) if state else torch.cat([known[v] for v in self.outputs], 1) for state in self.states]

    def _of_kind(self, *kinds: type[L.Layer]) -> list[Node]:
        return [node for node, kind in self._kinds.items() if kind in kinds]

    def _inputs_of(self, node: Node) -> list[Value]:
        return [node.inputs[0], self.before[node]] if node in self.before else node.inputs

    def _dense_ports(self, node: Node) -> dict[int, Weight]:
        """The inputs, counted from 0, that the node multiplies by a matrix."""
        layer: Any = node.layer
        if self._kinds.get(node) is not L.AffineLayer:
            return {}
        factors = zip(range(len(node.inputs)), layer.weights.values(), strict=False)
        return {port: weight for port, weight in factors if port + 1 not in layer.diagonal}

    def _rows_of(self, node: Node) -> dict[str, Weight]:
        """Its weights that act on each unit alone, by slot."""
        assert node.layer
        dense, weights = self._dense_ports(node), {} if node in self.before else node.layer.weights
        return {slot: weight for place, (slot, weight) in enumerate(weights.items()) if place not in dense}

    def _group_gemms(self) -> None:
        """Finds the GEMMs of the loop, by operand, and the `feeds`."""
        self._recurrent: dict[Value, list[tuple[Node, Weight]]] = defaultdict(list)
        hoisted: dict[tuple[Value, ...], dict[Node, list[Weight]]] = defaultdict(dict)
        for node in self._of_kind(L.AffineLayer):
            terms = []
            for port, weight in self._dense_ports(node).items():
                value = node.inputs[port]
                # (h + initial) @ w has a term that can leave the loop, and the rest is zero after a reset.
                if (start := value.producer) and self._kinds.get(start) is L.InitialStateLayer:
                    terms.append((self.before[start], weight))
                    value = start.inputs[0]
                if value.producer in self._nodes:
                    self._recurrent[value].append((node, weight))
                else:
                    terms.append((value, weight))
            if terms:
                hoisted[tuple(value for value, _ in terms)][node] = [weight for _, weight in terms]

        def read_elementwise(nodes: Sequence[Node]) -> list[Value]:
            ports = ((node, *port) for node in nodes for port in enumerate(self._inputs_of(node)))
            return [value for node, port, value in ports if port not in self._dense_ports(node)]

        used = {*read_elementwise(self._nodes), *self.outputs, *self._recurrent}
        unused = [node for node in self._of_kind(L.InitialStateLayer) if node.outputs[0] not in used]
        read = read_elementwise([node for node in self._nodes if node not in unused])
        plain = [value for value in dict.fromkeys(read) if value.producer not in self._nodes]
        self._columns = [*(node for readers in hoisted.values() for node in readers), *plain]
        self.feeds = [
            Feed(values, [*map(list, zip(*readers.values(), strict=True))], [node.outputs[0].width for node in readers])
            for values, readers in hoisted.items()
        ]
        self.feeds += [Feed((value,), [], [value.width]) for value in plain]
        if not self.feeds:
            raise Unsupported("it has no input")


class _Fill(L.Layer):
    native = True

    def __init__(self, dim: int, number: int) -> None:
        super().__init__("fill", [], [dim])
        self.number, self.weights = number, {}

    def propagate(self, input: Sequence[Tensor], output: Sequence[Tensor]) -> None:
        output[0].fill_(self.number)


def _on_neutral_input(node: Node) -> Value:
    """The output of a new node with the same layer, whose first input is filled by another new node."""
    assert node.layer
    width = node.outputs[0].width
    fill = _Fill(width, _NEUTRAL_INPUTS[_kind_of(node)])
    fill.context = node.layer.context
    inputs: list[Value] = []
    for made in Node(f"{node.name}/fill", fill), Node(node.name, node.layer):
        made.inputs, made.outputs = inputs, [output := Value(f"{made.name}[1]", width, made)]
        made.axis = output.axis = node.axis
        inputs = [output, *node.inputs[1:]]
    return output


def _kind_of(node: Node) -> type[L.Layer]:
    """The built-in class whose methods the node's layer has."""
    layer: Any = node.layer
    kinds: list[type[L.Layer]] = [L.AffineLayer, *_FORMULAS]
    for kind in kinds:
        if all(getattr(type(layer), name) is getattr(kind, name) for name in ("propagate", "back_propagate", "update")):
            if kind is L.SelectLayer and layer.columns != list(range(layer.columns[0], layer.columns[-1] + 1)):
                break
            if kind is FormulaLayer and getattr(layer.module, "func", None) not in _GSERVER_FORMULAS:
                break
            return kind
    raise Unsupported(f"{layer} is not one of the built-in affine and elementwise layers")


def _split(matrix: Tensor, widths: list[int]) -> Sequence[Tensor]:
    """Equal parts cost the loop nothing."""
    return [matrix] if len(widths) == 1 else matrix.split(widths[0] if len(set(widths)) == 1 else widths, 1)
