"""From the components of Kaldi's nnet1 to our transforms and layers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .. import layers
from ..data import Activation, Affine, Normalize, Pipeline, Splice, Transform
from ..io import Component
from ..io.source import Array
from ..layers.graph import INPUT, OUTPUT
from ..recipe.schema import Table
from . import graph
from .model import Model

_ACTIVATIONS = {"Sigmoid": "sigmoid", "Tanh": "tanh", "Softmax": "softmax", "HiddenSoftmax": "softmax"}
_FEATURE_STEPS = {"Splice", "AddShift", "Rescale"}  # feature transforms, when they come first
_DEFAULT_CELL_CLIP = 50.0
_GATES_FROM_KALDI = (1, 2, 0, 3)  # Kaldi's gates are g, i, f, o and ours i, f, g, o
_RATE_OPTIONS = {
    "bp": "BiasLearnRateCoef",
    "peepholes": "BiasLearnRateCoef",
    "alpha": "AlphaLearnRateCoef",
    "beta": "BetaLearnRateCoef",
}
_DEFAULT_RATES = {"AlphaLearnRateCoef": 0.0, "BetaLearnRateCoef": 0.0}


def rate_option(slot: str) -> str:
    """The option that holds the rate of a slot's parameter. A rate of 0 freezes it."""
    return _RATE_OPTIONS.get(slot, "LearnRateCoef")


def reorder_gates(matrix: Array, order: Sequence[int]) -> Array:
    """`matrix`, whose last axis holds an LSTM's four gates, with those in another order."""
    blocks = np.split(matrix, 4, axis=-1)
    return np.concatenate([blocks[gate] for gate in order], axis=-1)


def _activation(component: Component) -> Any:
    """The name of the function without parameters that a component computes, or None."""
    arrays = component.arrays
    if component.type == "ParametricRelu" and (arrays["alpha"] == 1).all() and not arrays["beta"].any():
        return "relu"
    return _ACTIVATIONS.get(component.type)


def to_transforms(components: Sequence[Component]) -> list[Transform]:
    """The fixed feature transforms that compute what `components` do."""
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
            case "Copy":
                transforms.append(Affine(np.arange(1, component.dim_in + 1)[:, None] == arrays["columns"]))
            case "ParallelComponent":
                transforms += _parallel_transforms(component)
            case "Dropout":
                pass
            case _ if function := _activation(component):
                transforms.append(Activation(function))
            case _:
                raise ValueError(f"<{component.type}> is not supported in a feature transform, or before a <Splice>")
    return transforms


def _parallel_transforms(component: Component) -> list[Transform]:
    """One splice and one affine transform, for branches that are linear. Kaldi puts i-vectors beside features so."""
    branches = []
    for branch in component.branches:
        steps = to_transforms(branch)
        first = steps.pop(0) if steps and isinstance(steps[0], Splice) else Splice(0)
        if not all(isinstance(step, Normalize | Affine) for step in steps):
            raise ValueError(
                "in a feature transform, or before a <Splice>, each branch of a <ParallelComponent> must be linear, "
                "and may splice only at its start"
            )
        assert isinstance(first, Splice)
        branches.append((branch[0].dim_in, first.shifts, Pipeline(steps)))
    offsets = np.unique(np.concatenate([shifts for _, shifts, _ in branches]))
    # What a row of zeros becomes is the bias. What each unit vector adds to that is a row of the weight.
    count = len(offsets) * component.dim_in
    probes = np.eye(count + 1, count).reshape(count + 1, len(offsets), component.dim_in)
    outputs, start = [], 0
    for width, shifts, pipeline in branches:
        outputs.append(
            pipeline(probes[:, np.searchsorted(offsets, shifts), start : start + width].reshape(count + 1, -1))
        )
        start += width
    rows = np.concatenate(outputs, axis=1)
    return [Splice(offsets=offsets.tolist()), Affine(rows[:-1] - rows[-1], rows[-1])]


class _Wiring:
    """Collects a flat graph. Each method takes the port that feeds what it adds, and returns the port of its output."""

    def __init__(self) -> None:
        self.layers: list[Table] = []
        self.connections: list[list[Any]] = []
        self.values: dict[str, Mapping[str, Array]] = {}  # by layer, then by slot
        self.rates: dict[str, Mapping[str, float]] = {}  # the same
        self._counts = Counter[str]()

    def stack(self, components: Sequence[Component], port: str) -> str:
        for component in components:
            port = self._component(component, port)
        return port

    def layer(self, type: str, *sources: str, values: Mapping[str, Array] | None = None, **options: Any) -> str:
        id = f"{type}{self._counts[type]}"
        self._counts[type] += 1
        self.layers.append({"type": type, "id": id, **options})
        self.connections += [[source, f"{id}[{number}]", 0] for number, source in enumerate(sources, 1)]
        self.values[id] = values or {}
        return f"{id}[1]"

    def _trained(self, component: Component, type: str, port: str, values: dict[str, Array], **options: Any) -> str:
        given = _DEFAULT_RATES | component.options
        rates = {slot: given.get(rate_option(slot), 1.0) for slot in values}
        frozen = [slot for slot in values if rates[slot] == 0]
        if frozen or type in ("bias", "window"):  # these two are frozen by default
            options["frozen"] = bool(frozen) if type in ("bias", "window") else frozen
        port = self.layer(type, port, values=values, **options)
        self.rates[self.layers[-1]["id"]] = {slot: rate for slot, rate in rates.items() if rate}
        return port

    def _component(self, component: Component, port: str) -> str:
        arrays, options, dim_out = component.arrays, component.options, component.dim_out
        match component.type:
            case "AffineTransform":
                values = {"ltp": arrays["weight"].T, "bp": arrays["bias"]}
                return self._trained(component, "affine", port, values, dim_out=dim_out)
            case "LinearTransform":
                return self._trained(component, "projection", port, {"ltp": arrays["weight"].T}, dim_out=dim_out)
            case "AddShift":
                return self._trained(component, "bias", port, {"bias": arrays["shift"]})
            case "Rescale":
                return self._trained(component, "window", port, {"window": arrays["scale"]})
            case "ParametricRelu" if not _activation(component):
                return self._trained(component, "parametric_relu", port, arrays)
            case "BlockSoftmax":
                return self.layer("block_softmax", port, blocks=arrays["blocks"].tolist())
            case "Dropout":
                return self.layer(
                    "dropout", port, rate=options.get("DropoutRate", 1 - options.get("DropoutRetention", 0.5))
                )
            case "LengthNormComponent":
                return self.layer("length_norm", port)
            case "Copy":
                return self.layer("select", port, columns=(arrays["columns"] - 1).tolist())
            case "RecurrentComponent":
                values = {
                    "ltp": arrays["input_weight"].T,
                    "ltp_rec": arrays["recurrent_weight"].T,
                    "bp": arrays["bias"],
                }
                return self._trained(component, "rnn", port, values, dim_out=dim_out, activation="tanh")
            case "LstmProjected":
                return self._lstm(component, port, reverse=False)
            case "BlstmProjected":
                return self.layer("concat", *(self._lstm(component, port, reverse) for reverse in (False, True)))
            case "ConvolutionalComponent":
                return self._convolution(component, port)
            case "MaxPoolingComponent" | "AveragePoolingComponent":
                size, step, stride = (int(options[f"Pool{name}"]) for name in ("Size", "Step", "Stride"))
                mode = "max" if component.type == "MaxPoolingComponent" else "avg"
                return self.layer("pool", port, shape=[1, -1, stride], kernel=[size, 1], stride=[step, 1], mode=mode)
            case "ParallelComponent":
                return self._parallel(component, port)
            case _:
                return self.layer(_activation(component), port)

    def _lstm(self, component: Component, port: str, reverse: bool) -> str:
        prefix, options = "reverse_" if reverse else "", component.options
        arrays = {
            name.removeprefix(prefix): array for name, array in component.arrays.items() if name.startswith(prefix)
        }
        gated = {"ltp": arrays["input_weight"].T, "ltp_rec": arrays["recurrent_weight"].T, "bp": arrays["bias"]}
        values = {slot: reorder_gates(matrix, _GATES_FROM_KALDI) for slot, matrix in gated.items()}
        values["peepholes"] = np.stack([arrays[f"peephole_{gate}"] for gate in "ifo"])
        values["ltp_proj"] = arrays["projection"].T
        settings: Table = {"dim_out": len(arrays["projection"]), "cell_dim": int(options["CellDim"])}
        if (clip := options.get("CellClip", _DEFAULT_CELL_CLIP)) > 0:
            settings["cell_clip"] = clip
        return self._trained(component, "lstmp", port, values, **settings, **({"reverse": True} if reverse else {}))

    def _convolution(self, component: Component, port: str) -> str:
        """The spliced frames are the channels. Kaldi's output is patch by patch, and ours filter by filter."""
        size, step, stride = (int(component.options[f"Patch{name}"]) for name in ("Dim", "Step", "Stride"))
        filters = component.arrays["Filters"]
        window = {"shape": [-1, 1, stride], "channels": len(filters), "kernel": [1, size], "stride": [1, step]}
        port = self._trained(component, "conv", port, {"ltp": filters.T, "bp": component.arrays["Bias"]}, **window)
        return self.layer(
            "select", port, columns=np.arange(component.dim_out).reshape(len(filters), -1).T.ravel().tolist()
        )

    def _parallel(self, component: Component, port: str) -> str:
        outputs, start = [], 0
        for branch in component.branches:
            end = start + branch[0].dim_in
            outputs.append(self.stack(branch, self.layer("select", port, columns=list(range(start, end)))))
            start = end
        return self.layer("concat", *outputs)


def _without_delay(components: Sequence[Component]) -> tuple[Sequence[Component], int]:
    """A splice of one later frame, at the end or just before a final softmax, undoes a target delay."""
    end = len(components) - (components[-1].type == "Softmax")
    if end > 1 and components[end - 1].type == "Splice":
        offsets = components[end - 1].arrays["offsets"]
        if len(offsets) == 1 and offsets[0] > 0:
            return [*components[: end - 1], *components[end:]], int(offsets[0])
    return components, 0


def _splices(component: Component) -> bool:
    return component.type == "Splice" or any(_splices(inner) for branch in component.branches for inner in branch)


def to_model(components: Sequence[Component]) -> Model:
    """All up to the last splice, and the shifts and scales after it, become fixed feature transforms."""
    if not components:
        raise ValueError("the model has no components")
    components, delay = _without_delay(components)
    cut = max((at + 1 for at, component in enumerate(components) if _splices(component)), default=0)
    while cut < len(components) and components[cut].type in _FEATURE_STEPS:
        cut += 1
    wiring, start = _Wiring(), f"{INPUT}[1]"
    end = wiring.stack(components[cut:], start) if cut < len(components) else wiring.layer("identity", start)
    outline = {"layers": wiring.layers, "connections": [*wiring.connections, [end, f"{OUTPUT}[1]", 0]]}
    description = graph.complete(outline, [components[cut - 1].dim_out if cut else components[0].dim_in])
    params = layers.ParamRepo(
        slot.kind(
            layer.slot_ids()[name],
            np.ascontiguousarray(wiring.values[id][name]),
            rate=wiring.rates.get(id, {}).get(name, 1.0),
        )
        for id, layer in graph.build(description).layers.items()
        for name, slot in layer.slots().items()
    )
    return Model(description, params, Pipeline(to_transforms(components[:cut])), target_delay=delay)
