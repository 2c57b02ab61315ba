"""Nested graphs flattened into nodes that read and write values."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from ..layers import Axis, DropoutLayer, GraphLayer, Layer, LossLayer
from ..layers.graph import INPUT, OUTPUT
from ..layers.norm import NormChain


@dataclass(eq=False)
class Value:
    """A matrix with a row for each step and stream of its axis. It is a network input if it has no producer."""

    name: str
    width: int
    producer: Node | None = field(default=None, repr=False)
    ids: bool = False
    declared: str = "time"  # of an input: the kind of axis that the graph gives it
    axis: Axis = field(init=False, repr=False)


@dataclass(eq=False)
class Node:
    """One use of a layer, or with no layer a time shift of its one input."""

    name: str
    layer: Layer | None
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    shift: int = 0
    axis: Axis = field(init=False, repr=False)  # that of its inputs

    # What the fusions have decided.
    folded: list[str] = field(default_factory=list)  # the layers whose work it has taken over
    activation: str | None = None  # the one that it applies for them
    input_activations: dict[int, str] = field(default_factory=dict)  # by port: it takes its errors back through these
    given_delta: bool = False  # whether the next node does that for this one's activation
    dropout: DropoutLayer | None = None  # of an embedding or a pooling layer: the one that it applies
    chain: NormChain | None = None  # of a layer norm: the steps after it that its kernels do
    filled_by: Node | None = None  # of a window: the layer norm that writes its output
    why_stepped: str = ""  # of a node on a cycle that is not compiled

    @property
    def sources(self) -> list[Node]:
        return [value.producer for value in self.inputs if value.producer]


@dataclass
class FlatGraph:
    nodes: list[Node]
    inputs: list[Value]
    outputs: list[Value]

    def readers(self) -> dict[Value, list[Node]]:
        """The nodes that read each value, once for each port."""
        readers = defaultdict(list)
        for node in self.nodes:
            for value in node.inputs:
                readers[value].append(node)
        return readers

    def losses(self) -> list[Node]:
        return [node for node in self.nodes if isinstance(node.layer, LossLayer)]

    def objective(self) -> list[Value]:
        """What training minimises the sum of: the outputs computed from losses, and the losses that nothing reads."""
        losses = [node.outputs[0] for node in self.losses()]
        scored, readers = self.downstream(losses), self.readers()
        unread = [loss for loss in losses if not readers[loss]]
        return list(dict.fromkeys([*(value for value in self.outputs if value in scored), *unread]))

    def downstream(self, values: Iterable[Value], *, shifts_only: bool = False) -> set[Value]:
        """These values, and all that depend on them."""
        readers, pending, found = self.readers(), list(values), set()
        while pending:
            if (value := pending.pop()) not in found:
                found.add(value)
                pending += [v for node in readers[value] if node.shift or not shifts_only for v in node.outputs]
        return found

    def upstream(self, values: Iterable[Value]) -> set[Node]:
        """The nodes that these values depend on."""
        pending, found = list(values), set()
        while pending:
            if (node := pending.pop().producer) and node not in found:
                found.add(node)
                pending += node.inputs
        return found


def flatten(root: Layer) -> FlatGraph:
    """Each layer is named by its path, such as `encoder/lstm0`. Shifts add up across the graphs' borders."""
    End = tuple[str, str, int]  # a path, INPUT or OUTPUT for that layer's side, and a port's number
    feeds: dict[End, tuple[End, int]] = {}
    origins: dict[End, Value] = {("", INPUT, i): Value(f"{INPUT}[{i}]", w) for i, w in enumerate(root.dim_in, 1)}
    inputs, nodes = list(origins.values()), []
    for value, axis in zip(inputs, root.axes if isinstance(root, GraphLayer) else (), strict=False):
        value.declared = axis

    if not isinstance(root, GraphLayer):
        wires = [(f"{INPUT}[{i + 1}]", f"{root.id}[{i + 1}]") for i in range(len(root.dim_in))]
        wires += [(f"{root.id}[{i + 1}]", f"{OUTPUT}[{i + 1}]") for i in range(len(root.dim_out))]
        root = GraphLayer(root.id, [root], wires)
    pending: list[tuple[str, Layer]] = [("", root)]
    while pending:
        path, layer = pending.pop()
        if isinstance(layer, GraphLayer):
            paths = {id: f"{path}/{id}" if path else id for id in layer.layers}
            pending += [(paths[id], layer.layers[id]) for id in reversed(paths)]
            for source, destination, shift in layer.connections:
                start = (path, INPUT) if source.owner == INPUT else (paths[source.owner], OUTPUT)
                end = (path, OUTPUT) if destination.owner == OUTPUT else (paths[destination.owner], INPUT)
                feeds[*end, destination.number] = (*start, source.number), shift
        else:
            node = Node(path, layer)
            node.outputs = [Value(f"{path}[{i}]", width, node) for i, width in enumerate(layer.dim_out, 1)]
            origins |= {(path, OUTPUT, i): value for i, value in enumerate(node.outputs, 1)}
            nodes.append(node)

    shifts: dict[tuple[Value, int], Node] = {}

    def resolve(end: End) -> Value:
        total, seen = 0, set()
        while end not in origins:
            if end in seen:
                raise ValueError(f"{end[0]}[{end[2]}] is fed by itself, through no layer")
            seen.add(end)
            end, shift = feeds[end]
            total += shift
        value = origins[end]
        if total and (value, total) not in shifts:
            node = shifts[value, total] = Node(f"{value.name}@{total:+}", None, [value], shift=total)
            node.outputs = [Value(node.name, value.width, node)]
        return shifts[value, total].outputs[0] if total else value

    for node in nodes:
        assert node.layer
        node.inputs = [resolve((node.name, INPUT, i + 1)) for i in range(len(node.layer.dim_in))]
    outputs = [resolve(("", OUTPUT, i + 1)) for i in range(len(root.dim_out))]
    return FlatGraph([*nodes, *shifts.values()], inputs, outputs)


def remove_copies(graph: FlatGraph) -> None:
    """The readers of an identity or duplicate layer read its input instead."""
    copies = {node for node in graph.nodes if node.layer and node.layer.fusion == "copy"}

    def original(value: Value) -> Value:
        while value.producer in copies:
            value = value.producer.inputs[0]
        return value

    graph.nodes = [node for node in graph.nodes if node not in copies]
    graph.outputs = [original(value) for value in graph.outputs]
    for node in graph.nodes:
        node.inputs = [original(value) for value in node.inputs]


def remove_losses(graph: FlatGraph) -> None:
    """Keeps only what is needed to output each loss's first input, then the outputs that depend on no loss."""
    scored = graph.downstream(node.outputs[0] for node in graph.losses())
    predictions = [prediction(graph, node) for node in graph.losses() if node.inputs[0] not in scored]
    graph.outputs = [*predictions, *(value for value in graph.outputs if value not in scored)]
    needed = graph.upstream(graph.outputs)
    graph.nodes = [node for node in graph.nodes if node in needed]
    readers = graph.readers()
    graph.inputs = [value for value in graph.inputs if readers[value] or value in graph.outputs]


def prediction(graph: FlatGraph, loss: Node) -> Value:
    """The loss's first input, or what its `scorer` makes of that in a node of the same name."""
    assert isinstance(loss.layer, LossLayer)
    if (scorer := loss.layer.scorer()) is None:
        return loss.inputs[0]
    graph.nodes.append(node := Node(loss.name, scorer, loss.inputs[:1]))
    node.outputs = [Value(f"{loss.name}[1]", scorer.dim_out[0], node)]
    return node.outputs[0]


def mark_ids(graph: FlatGraph) -> None:
    """Finds the inputs that hold ids. They stay int64, since bf16 cannot count past 256."""
    ports = [
        (f"{node.name}[{i}]", value, i in node.layer.id_ports)
        for node in graph.nodes
        if node.layer
        for i, value in enumerate(node.inputs, 1)
    ]
    read_as_ids = {value for _, value, takes_ids in ports if takes_ids}
    for input in graph.inputs:
        family = graph.downstream([input], shifts_only=True)
        for value in family:
            value.ids = not family.isdisjoint(read_as_ids)
    given = [value for node in graph.nodes if node.layer and node.layer.gives_ids for value in node.outputs]
    for value in graph.downstream(given, shifts_only=True):
        value.ids = True
    for port, value, takes_ids in ports:
        if value in given and not takes_ids:
            raise ValueError(f"{port} takes real numbers, but {value.name} gives ids")
        if takes_ids and not value.ids:
            raise ValueError(
                f"{port} takes ids, which must come from a network input or a maxid, not from {value.name}"
            )
        if value.ids and not takes_ids:
            raise ValueError(f"{port} takes real numbers, but another layer reads {value.name} as ids; use two inputs")
