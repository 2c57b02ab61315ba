"""Gives every value its axis, and adds the layers that bring a value to the axis of those that it is joined with."""

from __future__ import annotations

from collections.abc import Sequence

from ..layers import Axis, Layer, LossLayer, RepeatLayer, StackLayer
from ..layers.axis import StridedAxis, TokenAxis
from .flat import FlatGraph, Node, Value
from .schedule import schedule


class _RepeatOnto(RepeatLayer):
    """Repeats over the steps of any time axis."""

    def __init__(self, frames: Axis, dim: int) -> None:
        super().__init__("repeat", dim)
        self._frames = frames
        frames.sequences()  # which refuses an axis that cannot be joined with it
        frames.track()

    def output_axis(self, axis: Axis) -> Axis:
        return self._frames


def assign_axes(graph: FlatGraph, time: Axis, max_tokens: int) -> None:
    """A node's inputs must share one axis, with three exceptions.

    A value with one row a sequence is repeated over the frames that it meets. A loss's targets are taken at the frames
    that a strided layer has kept. A loss's tokens stay on their axis, as a layer's `own_axis_ports` do.
    The nodes of a cycle all have one axis.
    """
    for value in graph.inputs:
        if value.declared != "tokens":
            value.axis = time.sequences() if value.declared == "sequence" else time
        elif value.ids:
            value.axis = time.tokens(value.name, max_tokens)
        else:
            raise ValueError(f"{value.name} is on the token axis, so the layers that read it must take ids")
    moved: dict[tuple[Value, Axis], Value] = {}

    def on(axis: Axis, value: Value) -> Value:
        if value.axis is axis:
            return value
        if (value, axis) not in moved:
            layer: Layer = _RepeatOnto(axis, value.width)
            source = value
            if not value.axis.per_sequence:
                assert isinstance(axis, StridedAxis)
                layer, source = StackLayer("subsample", value.width, 1, stride=axis.step), on(axis.parent, value)
            node = Node(f"{value.name}@{axis.name}", layer, [source])
            node.axis = source.axis
            node.outputs = [moved.setdefault((value, axis), Value(node.name, value.width, node, value.ids))]
            node.outputs[0].axis = layer.output_axis(source.axis)
            graph.nodes.append(node)
        return moved[value, axis]

    for stage in schedule(graph.nodes):
        axis = _joined(stage.nodes, time)
        for node in stage.nodes:
            node.axis = axis
            others = [node.inputs[port - 1].axis for port in (node.layer.own_axis_ports if node.layer else ())]
            for value in node.outputs:
                value.axis = node.layer.output_axis(axis, *others) if node.layer else axis
        for node in stage.nodes:
            apart = _ports_apart(node)
            node.inputs = [value if port in apart else on(axis, value) for port, value in enumerate(node.inputs, 1)]
    for node in graph.nodes:
        if node.layer and node.layer.finds_sequences:
            node.axis.track()
    for value in graph.outputs:
        if value.axis.is_regrouped:
            value.axis.track()  # its reader has no other way to find the sequences


def _ports_apart(node: Node) -> tuple[int, ...]:
    """The inputs that stay on their own axes."""
    ports = node.layer.token_ports if isinstance(node.layer, LossLayer) else ()
    for port in ports:
        if not isinstance((value := node.inputs[port - 1]).axis, TokenAxis):
            raise ValueError(
                f"{node.name}[{port}] takes transcripts, but {value.name} is on the axis {value.axis.name}; "
                'declare it as "tokens" in the graph\'s axes'
            )
    return (*ports, *(node.layer.own_axis_ports if node.layer else ()))


def _joined(nodes: Sequence[Node], time: Axis) -> Axis:
    """The axis on which one node, or the nodes of a cycle, run."""
    ports = [
        (node.layer is not None and number in node.layer.targets, f"{node.name}[{number}]", value)
        for node in nodes
        for number, value in enumerate(node.inputs, 1)
        if value.producer not in nodes and not value.axis.per_sequence and number not in _ports_apart(node)
    ]
    if not ports:
        has_steps = any(node.shift or not node.inputs for node in nodes)
        return time if has_steps else time.sequences()
    _, first_port, first = min(ports, key=lambda port: port[0])
    for is_target, port, value in ports:
        has_tokens = isinstance(value.axis, TokenAxis) or isinstance(first.axis, TokenAxis)
        if value.axis is not first.axis and (has_tokens or not (is_target and first.axis in value.axis.family())):
            strides_would_do = not (has_tokens or value.axis.is_regrouped or first.axis.is_regrouped)
            raise ValueError(
                f"{first_port} reads {first.name}, on the axis {first.axis.name}, but {port} reads {value.name}, on "
                f"the axis {value.axis.name}" + "; give both the same strides" * strides_would_do
            )
    return first.axis
