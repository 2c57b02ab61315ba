"""Between our models and the components of Kaldi's nnet1."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .. import layers
from ..data import Activation, Affine, Cmvn, Deltas, Normalize, Pipeline, Rearrange, Splice, Transform
from ..io import Component
from ..io.source import Array
from ..layers.graph import INPUT, OUTPUT, Port
from . import graph
from .model import Model
from .recipe import Table

_ACTIVATIONS = {"Sigmoid": "sigmoid", "Tanh": "tanh", "Softmax": "softmax", "ParametricRelu": "relu"}
_FEATURE_STEPS = {"Splice", "AddShift", "Rescale"}  # feature transforms, when they come first
_DEFAULT_CELL_CLIP = 50.0
_FROM_KALDI, _TO_KALDI = (1, 2, 0, 3), (2, 0, 1, 3)  # Kaldi's gates are g, i, f, o and ours i, f, g, o


def _reorder_gates(matrix: Array, order: Sequence[int]) -> Array:
    blocks = np.split(matrix, 4, axis=-1)
    return np.concatenate([blocks[gate] for gate in order], axis=-1)


def _activation_name(component: Component) -> str:
    arrays = component.arrays
    if component.type == "ParametricRelu" and ((arrays["alpha"] != 1).any() or arrays["beta"].any()):
        raise ValueError("<ParametricRelu> is supported only as a plain ReLU, with alpha 1 and beta 0")
    return _ACTIVATIONS[component.type]


def to_transforms(components: Sequence[Component]) -> list[Transform]:
    transforms: list[Transform] = []
    for before, component in zip([None, *components], components, strict=False):
        arrays = component.arrays
        match component.type:
            case "Splice":
                transforms.append(Splice(offsets=arrays["offsets"].tolist()))
            case "Rescale" if before is not None and before.type == "AddShift":
                transforms[-1] = Normalize(before.arrays["shift"], arrays["scale"])
            case "AddShift" | "Rescale":
                transforms.append(Normalize(**arrays))
            case "AffineTransform" | "LinearTransform":
                transforms.append(Affine(arrays["weight"].T, arrays.get("bias")))
            case "LstmProjected":
                raise ValueError("<LstmProjected> cannot be in a feature transform, or come before a <Splice>")
            case _:
                transforms.append(Activation(_activation_name(component)))  # type: ignore[arg-type]
    return transforms


def _as_layer(component: Component) -> tuple[Table, dict[str, Array]]:
    """A layer's description, and its parameters by slot."""
    arrays, options = component.arrays, component.options
    layer: Table = {"dim_out": component.dim_out}
    match component.type:
        case "AffineTransform":
            layer["type"], values = "affine", {"ltp": arrays["weight"].T, "bp": arrays["bias"]}
        case "LinearTransform":
            layer["type"], values = "projection", {"ltp": arrays["weight"].T}
        case "LstmProjected":
            clip = options.get("CellClip", _DEFAULT_CELL_CLIP)
            layer |= {"type": "lstmp", "cell_dim": int(options["CellDim"])} | ({"cell_clip": clip} if clip > 0 else {})
            gated = {"ltp": arrays["input_weight"].T, "ltp_rec": arrays["recurrent_weight"].T, "bp": arrays["bias"]}
            values = {slot: _reorder_gates(matrix, _FROM_KALDI) for slot, matrix in gated.items()}
            values["peepholes"] = np.stack([arrays[f"peephole_{gate}"] for gate in "ifo"])
            values["ltp_proj"] = arrays["projection"].T
        case "AddShift":
            return {"type": "bias", "frozen": options.get("LearnRateCoef") == 0}, {"bias": arrays["shift"]}
        case "Rescale":
            return {"type": "window", "frozen": options.get("LearnRateCoef") == 0}, {"window": arrays["scale"]}
        case _:
            return {"type": _activation_name(component)}, {}
    rates = {slot: "BiasLearnRateCoef" if slot in ("bp", "peepholes") else "LearnRateCoef" for slot in values}
    if frozen := [slot for slot, rate in rates.items() if options.get(rate) == 0]:
        layer["frozen"] = frozen
    return layer, values


def _without_delay(components: Sequence[Component]) -> tuple[Sequence[Component], int]:
    """A splice of one later frame, at the end or just before a final softmax, undoes a target delay."""
    end = len(components) - (components[-1].type == "Softmax")
    if end > 1 and components[end - 1].type == "Splice":
        offsets = components[end - 1].arrays["offsets"]
        if len(offsets) == 1 and offsets[0] > 0:
            return [*components[: end - 1], *components[end:]], int(offsets[0])
    return components, 0


def to_model(components: Sequence[Component]) -> Model:
    """All up to the last splice, and the shifts and scales after it, become fixed feature transforms."""
    if not components:
        raise ValueError("the model has no components")
    components, delay = _without_delay(components)
    cut = max((at + 1 for at, component in enumerate(components) if component.type == "Splice"), default=0)
    while cut < len(components) and components[cut].type in _FEATURE_STEPS:
        cut += 1
    descriptions, values, seen = [], {}, Counter[str]()
    for component in components[cut:]:
        layer, slots = _as_layer(component)
        id = f"{layer['type']}{seen[layer['type']]}"
        seen[layer["type"]] += 1
        descriptions.append({**layer, "id": id})
        values[id] = slots
    width = components[cut - 1].dim_out if cut else components[0].dim_in
    description = graph.stack(width, descriptions or [{"type": "identity"}])
    params = layers.ParamRepo(
        slot.kind(f"{id}_{name}", np.ascontiguousarray(values[id][name]))
        for id, layer in graph.build(description).layers.items()
        for name, slot in layer.slots().items()
    )
    return Model(description, params, Pipeline(to_transforms(components[:cut])), target_delay=delay)


def _chain(layer: layers.Layer) -> list[layers.Layer]:
    """The layers from the first input to the first output. Refuses any other wiring than a stack."""
    if not isinstance(layer, layers.GraphLayer):
        if len(layer.dim_in) > 1 and not isinstance(layer, layers.SoftmaxCELayer | layers.MSELayer):
            raise ValueError(f"nnet1 holds only stacks of layers, and {layer} has several inputs")
        return [layer]
    feeds = {connection.destination: connection for connection in layer.connections}
    chain: list[layers.Layer] = []
    port = Port(OUTPUT, 1)
    for _ in range(len(feeds)):
        source, _, shift = feeds[port]
        if shift or source.number != 1:
            break
        if source.owner == INPUT:
            return chain
        chain[:0], port = _chain(layer.layers[source.owner]), Port(source.owner, 1)
    raise ValueError(f"nnet1 holds only stacks of layers, and the connection to {port} is not part of one")


def _activation(name: str, dim: int) -> Component:
    kind = next(kind for kind, ours in _ACTIVATIONS.items() if ours == name)
    if name != "relu":
        return Component(kind, dim, dim)
    rates = {"AlphaLearnRateCoef": 0.0, "BetaLearnRateCoef": 0.0}
    return Component(kind, dim, dim, {"alpha": np.ones(dim), "beta": np.zeros(dim)}, rates)


def _product(weight: Array, bias: Array | None) -> Component:
    dim_in, dim_out = weight.shape
    if bias is None:
        return Component("LinearTransform", dim_in, dim_out, {"weight": weight.T})
    return Component("AffineTransform", dim_in, dim_out, {"weight": weight.T, "bias": bias.ravel()})


def _row(kind: str, values: Array) -> Component:
    name = "shift" if kind == "AddShift" else "scale"
    return Component(kind, values.size, values.size, {name: values.ravel()}, {"LearnRateCoef": 0.0})


def _from_layer(layer: Any, values: dict[str, Array]) -> Iterator[Component]:
    dim = layer.dim_in[0]
    name = {cls: name for name, cls in layers.LAYER_TYPES.items()}.get(type(layer))
    match layer.activation if name == "activation" else name:
        case "affine" | "projection":
            yield _product(values["ltp"], values.get("bp"))
        case "sigmoid" | "tanh" | "relu" | "softmax" as function:
            yield _activation(function, dim)
        case "softmax_ce":
            yield _activation("softmax", dim)
        case "bias":
            yield _row("AddShift", values["bias"])
        case "window":
            yield _row("Rescale", values["window"])
        case "lstm" | "lstmp" if not layer.reverse:
            cells = layer.cell_dim
            arrays = {
                "input_weight": _reorder_gates(values["ltp"], _TO_KALDI).T,
                "recurrent_weight": _reorder_gates(values["ltp_rec"], _TO_KALDI).T,
                "bias": _reorder_gates(values["bp"][0], _TO_KALDI),
                "projection": values["ltp_proj"].T if name == "lstmp" else np.eye(cells),
            }
            for gate, row in zip("ifo", values.get("peepholes", np.zeros((3, cells))), strict=True):
                arrays[f"peephole_{gate}"] = row
            options = {"CellDim": cells, "CellClip": layer.cell_clip or 0.0}
            yield Component("LstmProjected", dim, layer.dim_out[0], arrays, options)
        case "dropout" | "identity" | "linear" | "mse":
            pass
        case _:
            raise ValueError(f"nnet1 has no component for {layer}")


def _from_transforms(transforms: Sequence[Transform], dim: int) -> list[Component]:
    """Works back from `dim`, the width that they end in."""
    components: list[Component] = []
    for transform in reversed(transforms):
        match transform:
            case Splice(shifts=shifts):
                made = [Component("Splice", dim // len(shifts), dim, {"offsets": shifts})]
            case Normalize():
                made = [_row(kind, row) for kind, row in zip(("AddShift", "Rescale"), transform.arrays(), strict=True)]
            case Rearrange():
                made = [_product(transform(np.eye(dim, dtype=np.float32)), None)]
            case Affine():
                made = [_product(transform.weight, transform.bias)]
            case Activation():
                made = [_activation(transform.function, dim)]
            case _:
                raise ValueError(f"nnet1 has no component for the transform {transform.type}, unless it comes first")
        components[:0], dim = made, made[0].dim_in
    return components


def _program(transform: Cmvn | Deltas) -> str:
    if isinstance(transform, Deltas):
        return f"add-deltas --delta-order={transform.order} --delta-window={transform.window}"
    return f"apply-cmvn --norm-vars={str(transform.variance).lower()} (by {transform.per})"


def from_model(model: Model) -> tuple[list[Component], list[str]]:
    """The components, and the Kaldi programs that must come before them: nnet1 leaves CMVN and deltas outside."""
    transforms, programs = list(model.transforms), []
    while transforms and isinstance(first := transforms[0], Cmvn | Deltas):
        programs.append(_program(first))
        del transforms[0]
    wired = model.build()
    components = _from_transforms(transforms, wired.dim_in[0])
    for layer in _chain(wired):
        ids = {slot: layer.param_ids.get(slot, f"{layer.id}_{slot}") for slot in layer.slots()}
        components += _from_layer(
            layer, {slot: model.params[id].trans.float().numpy(force=True) for slot, id in ids.items()}
        )
    if model.target_delay and components:
        dim, end = components[-1].dim_out, len(components) - (components[-1].type == "Softmax")
        components.insert(end, Component("Splice", dim, dim, {"offsets": np.array([model.target_delay])}))
    return components, programs
