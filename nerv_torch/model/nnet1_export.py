"""From our transforms and layers to the components of Kaldi's nnet1."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .. import layers
from ..data import Activation, Affine, Cmvn, Deltas, Normalize, Rearrange, Splice, Transform
from ..io import Component
from ..io.source import Array
from ..network.flat import Node
from .heads import Head, main_head
from .model import Model
from .nnet1_import import rate_option, reorder_gates

_GATES_TO_KALDI = (2, 0, 1, 3)  # our gates are i, f, g, o and Kaldi's g, i, f, o


def _stack(head: Head) -> list[list[Any]]:
    """The layers from the first input to the model's output, each alone or as the two directions of a BLSTM."""
    stack: list[list[Any]] = []
    value, seen = head.value, set()
    while (node := value.producer) is not None:
        nodes = _directions(node) or [node]
        if node.layer is None or len(nodes[0].inputs) != 1 or value is not node.outputs[0] or node in seen:
            raise ValueError(f"nnet1 holds only stacks of layers, and {node.layer or node.name} is not part of one")
        seen.add(node)
        stack.insert(0, [each.layer for each in nodes])
        value = nodes[0].inputs[0]
    if value is not head.graph.inputs[0]:
        raise ValueError(f"nnet1 has one input, and the model's output comes from {value.name}")
    return [*stack, [head.loss]] if head.loss else stack


def _directions(node: Node) -> list[Node]:
    """The forward and the reverse LSTM that `node` joins, if they read one input and are alike."""
    sides: list[Any] = [value.producer for value in node.inputs]
    if not isinstance(node.layer, layers.ConcatLayer) or len(sides) != 2:
        return []
    if not all(side and type(side.layer) in (layers.LSTMLayer, layers.LSTMPLayer) for side in sides):
        return []
    first, second = ((side.inputs, side.layer.dim_out, side.layer.cell_dim, side.layer.cell_clip) for side in sides)
    return sides if first == second and [side.layer.reverse for side in sides] == [False, True] else []


def _parametric_relu(alpha: Array, beta: Array) -> Component:
    rates = {"AlphaLearnRateCoef": 0.0, "BetaLearnRateCoef": 0.0}
    return Component("ParametricRelu", len(alpha), len(alpha), {"alpha": alpha, "beta": beta}, rates)


def _activation(name: str, dim: int) -> Component:
    return _parametric_relu(np.ones(dim), np.zeros(dim)) if name == "relu" else Component(name.title(), dim, dim)


def _affine(weight: Array, bias: Array | None) -> Component:
    dim_in, dim_out = weight.shape
    if bias is None:
        return Component("LinearTransform", dim_in, dim_out, {"weight": weight.T})
    return Component("AffineTransform", dim_in, dim_out, {"weight": weight.T, "bias": bias.ravel()})


def _row(kind: str, values: Array) -> Component:
    name = "shift" if kind == "AddShift" else "scale"
    return Component(kind, values.size, values.size, {name: values.ravel()}, {"LearnRateCoef": 0.0})


def _values(layer: layers.Layer, params: layers.ParamRepo) -> dict[str, Array]:
    return {slot: params[id].trans.float().numpy(force=True) for slot, id in layer.slot_ids().items()}


def _rates(layer: layers.Layer, params: layers.ParamRepo) -> dict[str, float]:
    """The options that hold the layer's rates. Where several parameters have one option, the first decides."""
    rates: dict[str, float] = {}
    for (name, slot), id in zip(layer.slots().items(), layer.slot_ids().values(), strict=True):
        rates.setdefault(rate_option(name), 0.0 if params[id].frozen or layer.freezes(name, slot) else params[id].rate)
    return rates


def _lstm(directions: Sequence[layers.LSTMLayer], params: layers.ParamRepo) -> Component:
    first, arrays = directions[0], {}
    for prefix, layer in zip(("", "reverse_"), directions, strict=False):
        values = _values(layer, params)
        arrays[f"{prefix}input_weight"] = reorder_gates(values["ltp"], _GATES_TO_KALDI).T
        arrays[f"{prefix}recurrent_weight"] = reorder_gates(values["ltp_rec"], _GATES_TO_KALDI).T
        arrays[f"{prefix}bias"] = reorder_gates(values["bp"][0], _GATES_TO_KALDI)
        arrays[f"{prefix}projection"] = values["ltp_proj"].T if "ltp_proj" in values else np.eye(layer.cell_dim)
        for gate, row in zip("ifo", values.get("peepholes", np.zeros((3, layer.cell_dim))), strict=True):
            arrays[f"{prefix}peephole_{gate}"] = row
    kind = "LstmProjected" if len(directions) == 1 else "BlstmProjected"
    options = {"CellDim": first.cell_dim, "CellClip": first.cell_clip or 0.0}
    return Component(kind, first.dim_in[0], len(directions) * first.dim_out[0], arrays, options)


def _from_layers(group: Sequence[Any], params: layers.ParamRepo) -> Iterator[Component]:
    layer = group[0]
    dim, dim_out, values = layer.dim_in[0], layer.dim_out[0], _values(layer, params)
    name = {cls: name for name, cls in layers.LAYER_TYPES.items()}.get(type(layer))
    if any(getattr(each, "num_layers", 1) > 1 or getattr(each, "bidirectional", False) for each in group):
        raise ValueError(f"nnet1 has no component for {layer} with num_layers or bidirectional; list each one apart")
    match layer.activation if name == "activation" else name:
        case "affine" | "projection":
            yield _affine(values["ltp"], values.get("bp"))
        case "sigmoid" | "tanh" | "relu" | "softmax" as function:
            yield _activation(function, dim)
        case "softmax_ce":
            yield _activation("softmax", dim)
        case "block_softmax":
            yield Component("BlockSoftmax", dim, dim, {"blocks": np.array(layer.blocks)})
        case "parametric_relu":
            yield _parametric_relu(values["alpha"][0], values["beta"][0])
        case "length_norm":
            yield Component("LengthNormComponent", dim, dim)
        case "select":
            yield Component("Copy", dim, dim_out, {"columns": np.array(layer.columns) + 1})
        case "bias":
            yield _row("AddShift", values["bias"])
        case "window":
            yield _row("Rescale", values["window"])
        case "rnn" if layer.activation == "tanh" and not layer.reverse:
            arrays = {"input_weight": values["ltp"].T, "recurrent_weight": values["ltp_rec"].T, "bias": values["bp"][0]}
            yield Component("RecurrentComponent", dim, dim_out, arrays, {"GradClip": 0.0, "DiffClip": 0.0})
        case "lstm" | "lstmp" if not layer.reverse:
            yield _lstm(group, params)
        case "dropout" | "linear" | "mse":
            pass
        case _:
            raise ValueError(f"nnet1 has no component for {layer}")


def from_transforms(transforms: Sequence[Transform], dim: int) -> list[Component]:
    """The components for `transforms`, whose widths follow from `dim`, the width that they end in."""
    components: list[Component] = []
    for transform in reversed(transforms):
        match transform:
            case Splice(shifts=shifts):
                made = [Component("Splice", dim // len(shifts), dim, {"offsets": shifts})]
            case Normalize():
                made = [_row(kind, row) for kind, row in zip(("AddShift", "Rescale"), transform.arrays(), strict=True)]
            case Rearrange():
                made = [_affine(transform(np.eye(dim, dtype=np.float32)), None)]
            case Affine():
                made = [_affine(transform.weight, transform.bias)]
            case Activation():
                made = [_activation(transform.function, dim)]
            case _:
                raise ValueError(f"nnet1 has no component for the transform {transform.type}, unless it comes first")
        components[:0], dim = made, made[0].dim_in
    return components


def from_model(model: Model) -> tuple[list[Component], list[Cmvn | Deltas]]:
    """The components of the model's main output, and the CMVN and deltas that nnet1 leaves to other programs."""
    transforms, outside = list(model.transforms), []
    while transforms and isinstance(first := transforms[0], Cmvn | Deltas):
        outside.append(first)
        del transforms[0]
    head = main_head(model.build())
    components = from_transforms(transforms, head.graph.inputs[0].width)
    for group in _stack(head):
        for component in _from_layers(group, model.params):
            component.options |= _rates(group[0], model.params)
            components.append(component)
    if model.target_delay and components:
        if any(component.type == "BlstmProjected" for component in components):
            raise ValueError("nnet1 cannot hold a target delay together with a BLSTM, whose every frame it changes")
        dim, end = components[-1].dim_out, len(components) - (components[-1].type == "Softmax")
        components.insert(end, Component("Splice", dim, dim, {"offsets": np.array([model.target_delay])}))
    return components, outside
