"""Graphs as plain data, the form in which recipes and model files hold them.

A description is a layer's `type` and its constructor's keywords. A graph's has `layers` and `connections`.
"""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from ..layers import LAYER_TYPES, GraphLayer, Layer, LossLayer, ResidualLayer, SoftmaxCELayer
from ..layers.graph import INPUT, OUTPUT
from ..network.flat import flatten
from ..network.naming import parameter_ids
from ..recipe.builder import RecipeError, keyed, result_class
from ..recipe.schema import Table
from .modules import LayerBuilder

MAX_LAYERS = 10_000
# Stored models rely on these names being ours. Add no more: a user may have a layer of any other name.
_RESERVED = """
    activation affine batch_norm bias block_softmax combiner concat context_projection conv cos_sim
    cross_map_norm dropout duplicate elem_mul embedding gelu global_pool graph gru identity layer_norm
    length_norm lstm lstm_gate lstmp maxout mse parametric_relu pool projection relu repeat residual rnn select
    sequence_pool sequence_softmax sigmoid silu softmax softmax_ce stack tanh tdnn window
"""
LAYERS = LayerBuilder(Layer, LAYER_TYPES, frozenset(_RESERVED.split()))


def build(description: Mapping[str, Any], key: str = "model") -> Any:
    """The layer or graph of a full description."""
    options = dict(description)
    maker = LAYERS.find(options.get("type"), key)
    if maker in (GraphLayer, ResidualLayer):
        del options["type"]
        layers = [build(layer, f"{key}.layers[{i}]") for i, layer in enumerate(options.pop("layers", ()))]
        with keyed(key):
            return maker(layers=layers, **options)
    if "params" not in options or "params" in inspect.signature(maker).parameters:
        return LAYERS(options, key)
    with keyed(f"{key}.params"):  # a user's class need not take this keyword
        ids = msgspec.convert(options.pop("params"), dict[str, str] | None)
    layer = LAYERS(options, key)
    layer.param_ids |= ids or {}
    return layer


def leaves(root: Layer) -> dict[str, Layer]:
    """The layers of a built graph and of the graphs nested in it, by path."""
    return {node.name: node.layer for node in flatten(root).nodes if node.layer}


def default_inputs(layers: Sequence[Any], features: str = "feats", labels: str = "labels") -> list[str]:
    """The data slots that a stack reads: the features, the labels, and then those that its layers name in `with`."""
    named = _named(list(_unrolled(layers, "model.layers")))
    ids = {layer["id"] for _, layer in named}
    others = [name for key, layer in named for name in _joined(layer, key) if name not in ids]
    losses = [(key, layer) for key, layer in named if _is_loss(layer, key)]
    needs_labels = not losses or any(_reads_labels(loss, key) for key, loss in losses)
    return list(dict.fromkeys([features, *[labels] * needs_labels, *others]))


def stack(dim_in: int, layers: Sequence[Table]) -> Table:
    """The full description of layers that each feed the next."""
    return complete({"layers": layers}, [dim_in])


def complete(
    graph: Mapping[str, Any],
    dim_in: Sequence[int | None],
    key: str = "model",
    names: Mapping[str, int] | None = None,
    inputs: Sequence[str] = (),
    sparse: Mapping[int, Callable[[], int]] | None = None,
) -> Table:
    """Fills in what a recipe may leave out of a graph: repeats, ids, a stack's connections, and input widths.

    `dim_in` holds the widths of the graph's inputs, where known. `names` gives the widths that options may name,
    and `inputs` the data slot of each input, which a layer of a stack may name in `with`. `sparse` has the inputs
    that hold sets of ids, by port, each with a function that finds its dense width.
    """
    if not isinstance(graph.get("layers"), list | tuple) or not graph["layers"]:
        raise RecipeError(f"{key}.layers: expected a list of one or more layers")
    layers = _named(list(_unrolled(graph["layers"], f"{key}.layers")))
    wiring = graph.get("connections") or _chain(layers, inputs)
    if graph.get("connections") and (joining := [at for at, layer in layers if "with" in layer]):
        raise RecipeError(f"{joining[0]}.with: this key wires a stack, but the graph has connections")
    layers = [(at, {name: value for name, value in layer.items() if name != "with"}) for at, layer in layers]
    with keyed(f"{key}.connections"):
        sources = {destination: source for source, destination, *_ in wiring}
    widths = {f"{INPUT}[{port}]": width for port, width in enumerate(dim_in, 1)}
    slots = {f"{INPUT}[{port}]": slot for port, slot in enumerate(inputs, 1)}
    sizes = {f"{INPUT}[{port}]": size for port, size in (sparse or {}).items()}
    for index, (at, layer) in enumerate(layers):
        fed: list[int | None] = []
        while (port := f"{layer['id']}[{len(fed) + 1}]") in sources:
            fed.append(widths.get(sources[port]))
        if layer["type"] == "affine" and (size := sizes.get(sources.get(f"{layer['id']}[1]", ""))):
            others = [sources[f"{layer['id']}[{port}]"] for port in range(2, len(fed) + 1)]
            if any(not slots.get(source, "").endswith("_values") for source in others):
                raise RecipeError(f"{at}: with a sparse input it takes no other; add two layers up with a combiner")
            layer = _sparse_affine(layer, size)
        layers[index] = at, (layer := _sized(layer, fed, at, names or {}))
        built: Layer = build(layer, at)
        widths |= {f"{built.id}[{port}]": width for port, width in enumerate(built.dim_out, 1)}
    kinds = {f"{layer['id']}[1]": (at, layer["type"]) for at, layer in layers}
    for port, (_, kind) in kinds.items():
        at, before = kinds.get(sources.get(port, ""), ("", ""))
        if (before, kind) == ("softmax", "softmax_ce"):
            raise RecipeError(f"{at}: softmax_ce applies the softmax itself, so leave this one out")
    filled = {"layers": [layer for _, layer in layers], "connections": [list(edge) for edge in wiring]}
    return {"type": "graph", "id": "net", **graph, **filled}


def with_parameter_ids(graph: Table, stored: Container[str] = ()) -> Table:
    """A full description in which layers of equal ids state their `params`, as `parameter_ids` gives them."""
    ids = parameter_ids(flatten(build(graph)), stored)

    def stated(layer: Table, prefix: str) -> Table:
        path = prefix + layer["id"]
        if layer["type"] in ("graph", "residual"):
            return {**layer, "layers": [stated(inner, f"{path}/") for inner in layer["layers"]]}
        return {**layer, "params": ids[path]} if ids.get(path) else layer

    return {**graph, "layers": [stated(layer, "") for layer in graph["layers"]]} if "layers" in graph else graph


def with_loss(graph: Table) -> Table:
    """`graph`, ready for training: cross-entropy takes the place of a final softmax, or follows the last layer."""
    if flatten(build(graph)).losses():
        return graph
    graph = without_softmax(graph)
    loss = {"type": "softmax_ce", "id": "ce", "dim": build(graph).dim_out[0], "compressed": True}
    edges = [[source, "ce[1]" if to == f"{OUTPUT}[1]" else to, shift] for source, to, shift in graph["connections"]]
    edges += [[f"{INPUT}[{len(build(graph).dim_in) + 1}]", "ce[2]", 0], ["ce[1]", f"{OUTPUT}[1]", 0]]
    axes = {"axes": [*graph["axes"], "time"]} if graph.get("axes") else {}
    return {**graph, "layers": [*graph["layers"], loss], "connections": edges, **axes}


def without_softmax(graph: Table, port: int = 1) -> Table:
    """`graph` with the logits at an output that a softmax feeds, however deeply that is nested."""
    wiring = build(graph).connections
    last = next(edge for edge in wiring if edge.destination == (OUTPUT, port))
    layers = {layer["id"]: layer for layer in graph["layers"]}
    owner = last.source.owner
    if owner != INPUT and layers[owner]["type"] == "graph":
        layers[owner] = without_softmax(layers[owner], last.source.number)
    elif owner != INPUT and layers[owner]["type"] == "softmax":
        feed = next(edge for edge in wiring if edge.destination.owner == owner)
        wiring[wiring.index(last)] = last._replace(source=feed.source, shift=feed.shift + last.shift)
        if all(edge.source.owner != owner for edge in wiring):
            wiring.remove(feed)
            del layers[owner]
    edges = [[str(source), str(destination), shift] for source, destination, shift in wiring]
    return {**graph, "layers": list(layers.values()), "connections": edges}


def consumers(graph: GraphLayer, port: int) -> Iterator[tuple[Layer, int]]:
    """The layers that read one of a graph's inputs, each with its own port. Ports count from 1."""
    for source, (owner, number), _ in graph.connections:
        if source == (INPUT, port) and owner != OUTPUT:
            layer = graph.layers[owner]
            yield from consumers(layer, number) if isinstance(layer, GraphLayer) else [(layer, number)]


def _unrolled(entries: Sequence[Any], key: str) -> Iterator[tuple[str, Table]]:
    """Each layer with its key, where `{repeat = n, layers = [...]}` stands for those layers `n` times."""
    for index, entry in enumerate(entries):
        at = f"{key}[{index}]"
        if not isinstance(entry, Mapping):
            raise RecipeError(f'{at}: expected a table such as {{ type = "relu" }}, not {entry!r}')
        entry = dict(entry)
        repeat = entry.pop("repeat", 1)
        is_group = list(entry) == ["layers"] and isinstance(entry["layers"], list)
        group = list(_unrolled(entry["layers"], f"{at}.layers")) if is_group else [(at, entry)]
        if type(repeat) is not int or not 0 <= repeat * len(group) <= MAX_LAYERS:
            raise RecipeError(f"{at}.repeat: expected a count that gives up to {MAX_LAYERS:,} layers, not {repeat!r}")
        yield from group * repeat


def _named(layers: list[tuple[str, Table]]) -> list[tuple[str, Table]]:
    """A layer with no id is named after its type and counted from 0, as in `affine0`."""
    seen: Counter[str] = Counter()
    named = []
    for key, layer in layers:
        LAYERS.find(kind := layer.get("type", ""), key)
        name = kind.rpartition(".")[2]
        named.append((key, {"type": kind, "id": f"{name}{seen[name]}", **layer}))
        seen[name] += 1
    return named


def _is_loss(layer: Table, key: str) -> bool:
    return issubclass(result_class(LAYERS.find(layer["type"], key)), LossLayer)


def _reads_labels(layer: Table, key: str) -> bool:
    """Whether a layer of a stack takes the labels without naming them. Every loss does that can have any."""
    return _is_loss(layer, key) and "with" not in layer and layer["type"] != "sum_cost"


def _joined(layer: Table, key: str) -> list[str]:
    """The names in a layer's `with`."""
    with keyed(f"{key}.with"):
        names = msgspec.convert(layer.get("with", []), str | list[str])
    return [names] if isinstance(names, str) else names


def _chain(layers: list[tuple[str, Table]], inputs: Sequence[str]) -> list[list[Any]]:
    """The connections of a stack. A layer's further inputs are what its `with` names; a loss's default to input 2."""
    ports = [f"{layer['id']}[1]" for _, layer in layers]
    edges = list(zip([f"{INPUT}[1]", *ports], [*ports, f"{OUTPUT}[1]"], strict=True))
    sources = {slot: f"{INPUT}[{port}]" for port, slot in enumerate(inputs, 1)}
    for key, layer in layers:
        if _reads_labels(layer, key):
            edges.append((f"{INPUT}[2]", f"{layer['id']}[2]"))
        for port, name in enumerate(_joined(layer, key), 2):
            if name not in sources:
                raise RecipeError(f"{key}.with: expected an input or an earlier layer, {list(sources)}, not {name!r}")
            edges.append((sources[name], f"{layer['id']}[{port}]"))
        sources[layer["id"]] = f"{layer['id']}[1]"
    return [[source, to, 0] for source, to in edges]


def _sparse_affine(affine: Table, find_size: Callable[[], int]) -> Table:
    """The layer that takes the place of an affine one on a sparse input. Its `dim_in`, if given, is the dense width."""
    layer = {**affine, "type": "sparse_affine"}
    if "size" not in layer:
        layer["size"] = layer.pop("dim_in", None) or find_size()
    return layer


def _sized(layer: Table, fed: list[int | None], key: str, names: Mapping[str, int]) -> Table:
    """`layer` with its input widths taken from what feeds it."""
    maker = LAYERS.find(layer["type"], key)
    if maker is GraphLayer:
        return complete(layer, fed, key, names)
    if maker is ResidualLayer:
        block = complete({"layers": layer.get("layers")}, fed, key, names)
        if len(block["connections"]) != len(block["layers"]) + 1:
            raise RecipeError(f'{key}: its layers can have one input each; for more, wire a type = "graph"')
        return {**layer, "layers": block["layers"]}
    layer = {
        name: names.get(value, value) if isinstance(value, str) and name != "id" else value
        for name, value in layer.items()
    }
    if inspect.isclass(maker) and issubclass(maker, SoftmaxCELayer):
        layer.setdefault("compressed", True)
    parameters = inspect.signature(maker).parameters
    known = [width for width in fed if width is not None]
    if "dim" in parameters and fed and fed[0] is not None:
        layer.setdefault("dim", fed[0])
    elif "dim_in" in parameters and known and known == fed:
        layer.setdefault("dim_in", known if len(known) > 1 else known[0])
    return layer
