"""A whole model as one ONNX graph: its transforms, its layers, and the output that `forward` would write."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx

from ...data import Pipeline
from ...layers import CRFLayer, Layer, ModuleLayer
from ...layers.recurrent import RecurrentLayer
from ...network import Network
from ...network.flat import FlatGraph, Node, Value, flatten, mark_ids, remove_copies, remove_losses
from ...network.schedule import Stage, schedule
from ..heads import Readout
from ..model import Model
from .builder import END, FLOAT, INT64, OPSET, Builder, Signal
from .features import audio_input
from .layers import across_rows, by_row, is_built_in
from .modules import module
from .recurrent import Weights
from .transforms import transform

_IR_VERSION = 8  # the oldest that has this opset, so that old runtimes read the file


def to_onnx(model: Model, output: str | None = None) -> onnx.ModelProto:
    """The graph that docs/onnx.md describes. Raises ValueError, with the layer's name, if it has no such form.

    Args:
        output: "loglikes", "posteriors" or "network". By default the first if there are class counts, else the last.
    """
    output = output or ("network" if model.class_counts is None else "loglikes")
    if output == "path":
        raise ValueError("an ONNX graph gives scores, and not their best path")
    readout = Readout(model, output)
    root = dataclasses.replace(model, graph=readout.graph).build()
    look_ahead = Network(root, model.params, 1, 2, "cpu", predict=True).look_ahead  # which also checks the wiring
    graph = flatten(root)
    remove_copies(graph)
    remove_losses(graph)
    mark_ids(graph)
    needed = graph.upstream(graph.outputs[:1])
    nodes = [node for node in graph.nodes if node in needed]
    whole = any(isinstance(node.layer, ModuleLayer) and node.layer.reads != "rows" for node in nodes)
    has_memory = any(not node.layer or _reads_other_rows(node.layer) for node in nodes)
    context = sum(model.transforms.context)
    streams = not whole and context + look_ahead < math.inf and bool(has_memory or context or model.target_delay)

    g = Builder(streams)
    signals = _inputs(g, model, graph)
    for stage in schedule(nodes):
        if stage.lags is None:
            signals |= _node(g, model, stage.nodes[0], signals)
        else:
            signals |= _cycle(g, model, stage, signals)
    declared = _output(g, readout, signals[graph.outputs[0]], model.target_delay)

    inputs, outputs = [*g.inputs, *g.state_inputs], [declared, *g.state_outputs]
    proto = onnx.helper.make_model(
        onnx.helper.make_graph(g.nodes, "nerv_torch", inputs, outputs, g.initializers),
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        ir_version=_IR_VERSION,
        producer_name="nerv_torch",
    )
    onnx.helper.set_model_props(proto, _facts(model, readout, signals[graph.outputs[0]]))
    return proto


def describe(model: onnx.ModelProto) -> list[str]:
    """A line for each input and output of the graph."""

    def line(role: str, value: Any) -> str:
        tensor = value.type.tensor_type
        shape = ", ".join(size.dim_param or str(size.dim_value) for size in tensor.shape.dim)
        return f"{role} {value.name}: {onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)} [{shape}]"

    return [*(line("input", x) for x in model.graph.input), *(line("output", y) for y in model.graph.output)]


def _reads_other_rows(layer: Layer) -> bool:
    return layer.finds_sequences or isinstance(layer, RecurrentLayer)


@contextlib.contextmanager
def _writing(g: Builder, name: str, what: object) -> Iterator[None]:
    g.scope = name
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{what} cannot be written as ONNX: {error}") from None


def _inputs(g: Builder, model: Model, graph: FlatGraph) -> dict[Value, Signal]:
    """Ids become floats, which hold them exactly, so that every value has one type."""
    signals: list[Signal] = []
    for port, value in enumerate(graph.inputs, 1):
        if port == 1 and model.sample_rate:
            signals.append(audio_input(g, value.width))
            continue
        name, is_one_row = f"input{port}" if port > 1 else "ids" if value.ids else "feats", value.declared == "sequence"
        width = _stored_width(model.transforms, value.width) if port == 1 else value.width
        shape: list[Any] = ["batch", *["frames"] * (not is_one_row), *[width] * (not value.ids)]
        x = g.input(name, INT64 if value.ids else FLOAT, shape)
        if port == 1:
            g.start(x)
        x = g.Unsqueeze(g.Cast(x, to=FLOAT), [-1]) if value.ids else x
        signals.append(Signal(g.Unsqueeze(x, [1]), width, None) if is_one_row else Signal(x, width))
    for step in model.transforms:
        with _writing(g, step.type, f"the transform `{step.type}`"):
            signals[0] = transform(g, step, signals[0])

    g.scope, first = "delay", signals[0].clock
    if first is None:
        raise ValueError("the model cannot be written as ONNX, because its first input has no frames")
    g.network_clock = clock = first._replace(extra=model.target_delay)
    return {
        value: g.window(x, [0], beyond="edge", clock=clock) if x.clock not in (None, clock) else x
        for value, x in zip(graph.inputs, signals, strict=True)
    }


def _stored_width(transforms: Pipeline, width: int) -> int:
    """The width of the features that the transforms bring to `width`."""
    for stored in range(1, max(width, 1 << 16) + 1):
        with contextlib.suppress(ValueError):
            if transforms.output_dim(stored) == width:
                return stored
    raise ValueError(f"the model's transforms bring no width of features to the {width} that its layers take")


def _weights(model: Model, layer: Layer) -> Weights:
    if not is_built_in(layer):
        raise ValueError("only built-in layers and wrapped torch modules have an ONNX form")
    return {slot: model.params[id].trans.double().numpy(force=True) for slot, id in layer.slot_ids().items()}


def _node(g: Builder, model: Model, node: Node, signals: dict[Value, Signal]) -> dict[Value, Signal]:
    """The outputs of a node that is on no cycle."""
    layer = node.layer
    with _writing(g, node.name, layer or f"the shift {node.name}"):
        inputs = g.join([signals[value] for value in node.inputs])
        if layer is None:
            return {node.outputs[0]: g.window(inputs[0], [-node.shift])}
        weights, clock = _weights(model, layer), inputs[0].clock
        if (result := across_rows(g, layer, weights, inputs[0])) is not None:
            return {node.outputs[0]: result}
        if isinstance(layer, ModuleLayer):
            names = module(g, layer, model.params, [x.name for x in inputs])
            clock = None if layer.reads == "pool" else clock
        elif name := by_row(g, layer, weights, [x.name for x in inputs]):
            names = [name] * len(node.outputs)
        else:
            raise ValueError("this kind of layer has no ONNX form")
    return {value: Signal(name, value.width, clock) for value, name in zip(node.outputs, names, strict=True)}


def _cycle(g: Builder, model: Model, stage: Stage, signals: dict[Value, Signal]) -> dict[Value, Signal]:
    """The outputs of a cycle's nodes, from one Scan. Its state is the rows that each shift holds."""
    shifts = [node for node in stage.nodes if node.shift]
    outer = list(dict.fromkeys(v for node in stage.nodes for v in node.inputs if v.producer not in stage.nodes))
    made = [value for node in stage.nodes if node.layer for value in node.outputs]
    made += [node.outputs[0] for node in shifts]

    def step(rows: Sequence[str], held: Sequence[str]) -> Any:
        names = {value: g.Unsqueeze(row, [1]) for value, row in zip(outer, rows, strict=False)}
        names |= {node.outputs[0]: g.Slice(past, [0], [1], [1]) for node, past in zip(shifts, held, strict=True)}
        for node in stage.nodes:
            if node.layer:
                name = by_row(g, node.layer, _weights(model, node.layer), [names[value] for value in node.inputs])
                if name is None:
                    raise ValueError(f"{node.layer} is on it")
                names |= dict.fromkeys(node.outputs, name)
        later = [
            g.Concat(g.Slice(past, [1], [END], [1]), names[node.inputs[0]], axis=1)
            for node, past in zip(shifts, held, strict=True)
        ]
        return [g.Squeeze(names[value], [1]) for value in made], later

    name = next(node.name for node in stage.nodes if node.layer)
    with _writing(g, name, f"the cycle through {name}"):
        if any(node.shift < 0 for node in shifts):
            raise ValueError("a shift on it looks ahead")
        inputs = g.join([signals[value] for value in outer])
        if not inputs or (clock := inputs[0].clock) is None:
            raise ValueError("no frames enter it")
        states, keepers = zip(*(g.state("past", node.shift, node.inputs[0].width) for node in shifts), strict=True)
        outputs, last = g.recur(inputs, states, lambda rows, held: g.scan(rows, held, step))
    for keep, state in zip(keepers, last, strict=True):
        keep(state)
    return {value: Signal(name, value.width, clock) for value, name in zip(made, outputs, strict=True)}


def _output(g: Builder, readout: Readout, y: Signal, delay: int) -> Any:
    g.scope, rows = "output", y.name
    if y.clock is None:
        rows = g.Squeeze(rows, [1])
    elif late := delay // y.clock.stride:
        rows = g.Slice(rows, g.Max(g.Sub([late], g.span(y.clock)[0]), [0]), [END], [1])
    if (log_priors := readout.log_priors(y.width)) is not None:
        logs = g.Log(g.Max(rows, np.finfo(np.float32).tiny)) if readout.has_softmax else g.LogSoftmax(rows)
        rows = g.Sub(logs, log_priors.numpy())
    elif readout.output == "posteriors" and not readout.has_softmax:
        rows = g.Softmax(rows)
    return g.output(readout.output, rows, FLOAT, ["batch", *["rows"] * (y.clock is not None), y.width])


def _facts(model: Model, readout: Readout, y: Signal) -> dict[str, str]:
    """What a program needs to read the output, as JSON."""
    facts: dict[str, Any] = {"stride": y.clock and y.clock.stride, "vocabulary": model.vocabulary, "tags": model.tags}
    if isinstance(loss := readout.path_loss, CRFLayer):
        facts["transitions"] = _weights(model, loss)["transitions"].tolist()
    if tokens := model.tokens:
        facts |= {"tokens": tokens.symbols, "blank": tokens.blank, "sample_rate": model.sample_rate}
        facts["separator"] = tokens.separator
    return {name: json.dumps(fact, ensure_ascii=False) for name, fact in facts.items() if fact is not None}
