"""Layers wired into a graph, which is itself a layer."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from .context import Context
from .elementwise import CombinerLayer
from .layer import Dims, Layer
from .params import Param, ParamRepo

INPUT, OUTPUT = "<input>", "<output>"
INPUT_AXES = ("time", "sequence", "tokens")


class Port(NamedTuple):
    owner: str
    number: int  # from 1

    def __str__(self) -> str:
        return f"{self.owner}[{self.number}]"


class Connection(NamedTuple):
    """The source's value at step `t` arrives at step `t + shift`."""

    source: Port
    destination: Port
    shift: int


class LayerRepo(Mapping[str, Layer]):
    """A mapping from id to `Layer`, which starts with `layers`."""

    def __init__(self, layers: Iterable[Layer] | Mapping[str, Layer] = ()) -> None:
        self._layers: dict[str, Layer] = {}
        for layer in layers.values() if isinstance(layers, Mapping) else layers:
            self.add(layer)

    def add(self, layer: Layer) -> None:
        """Adds `layer`. An id that is already here is a ValueError."""
        if layer.id in self._layers:
            raise ValueError(f"two layers have the id {layer.id!r}")
        self._layers[layer.id] = layer

    def get_layer(self, id: str) -> Layer:
        """The layer with that `id`."""
        return self._layers[id]

    __getitem__ = get_layer

    def __iter__(self) -> Iterator[str]:
        return iter(self._layers)

    def __len__(self) -> int:
        return len(self._layers)


class GraphLayer(Layer):
    """A layer made of `layers`, wired by `connections`.

    Args:
        connections: triples such as `("a[1]", "b[2]", shift)`: output 1 of `a` goes to input 2 of `b`, `shift` steps
            later. `<input>` and `<output>` are the graph's own ports.
        dim_in, dim_out: the widths of those ports. They are needed only where the wiring leaves one open.
        axes: each input's axis in a network: "time", the default, "sequence" for one row a sequence, or "tokens".
    """

    def __init__(
        self,
        id: str,
        layers: Iterable[Layer] | Mapping[str, Layer],
        connections: Iterable[Sequence[Any]],
        *,
        dim_in: Dims | None = None,
        dim_out: Dims | None = None,
        axes: Sequence[str] | None = None,
    ) -> None:
        super().__init__(id, () if dim_in is None else dim_in, () if dim_out is None else dim_out)
        self.layers = LayerRepo(layers)
        self.connections = [self._parse(connection) for connection in connections]
        self.dim_in = self.dim_in or self._infer(INPUT)
        self.dim_out = self.dim_out or self._infer(OUTPUT)
        self.axes = list(axes or ["time"] * len(self.dim_in))
        if len(self.axes) != len(self.dim_in) or not set(self.axes) <= set(INPUT_AXES):
            raise ValueError(f"{self}: axes must be one of {INPUT_AXES} for each of its {len(self.dim_in)} input(s)")
        self._check_wiring()

    def init(self, params: Mapping[str, Param] | None = None, context: Context | None = None) -> None:
        raise TypeError(f"{self} only describes the wiring; run it with nerv_torch.Network(graph, params, ...)")

    def get_params(self) -> ParamRepo:
        return ParamRepo({id: param for layer in self.layers.values() for id, param in layer.get_params().items()})

    def _parse(self, connection: Sequence[Any]) -> Connection:
        if isinstance(connection, str) or len(connection) not in (2, 3):
            raise ValueError(f"{self}: a connection is (source, destination, shift), not {connection!r}")
        source, destination, shift = [*connection, 0][:3]
        if not isinstance(shift, int):
            raise ValueError(f"{self}: the shift from {source} to {destination} must be an integer, not {shift!r}")
        return Connection(self._port(source, INPUT), self._port(destination, OUTPUT), shift)

    def _port(self, text: object, own: str) -> Port:
        match = re.fullmatch(r"\s*(.+?)\s*\[([1-9][0-9]{0,8})\]\s*", str(text))
        if not match:
            raise ValueError(f"{self}: a port is written like 'affine0[1]' and counted from 1, not {text!r}")
        if match[1] != own and match[1] not in self.layers:
            side = "source" if own == INPUT else "destination"
            raise ValueError(f"{self}: the {side} {text} must belong to {own} or to one of {', '.join(self.layers)}")
        return Port(match[1], int(match[2]))

    def _width(self, port: Port, *, source: bool) -> int:
        layer = self.layers.get(port.owner)
        widths = (layer.dim_out if source else layer.dim_in) if layer else (self.dim_in if source else self.dim_out)
        if port.number > len(widths):
            side = "output" if source == (layer is not None) else "input"
            raise ValueError(f"{self}: there is no port {port}, only {len(widths)} {side}(s)")
        return widths[port.number - 1]

    def _infer(self, own: str) -> list[int]:
        """The widths of the graph's own ports, from what they are wired to."""
        widths: dict[int, int] = {}
        count = 0
        for source, destination, _ in self.connections:
            near, far = (source, destination) if own == INPUT else (destination, source)
            if near.owner == own:
                count = max(count, near.number)
                if far.owner != OUTPUT or self.dim_out:
                    widths.setdefault(near.number, self._width(far, source=own == OUTPUT))
        for number in range(1, count + 1):
            if number not in widths:
                advice = "; connect it to a layer, or give dim_in" if own == INPUT else ""
                raise ValueError(f"{self}: no layer is connected to {Port(own, number)}{advice}")
        return [widths[number] for number in range(1, count + 1)]

    def _check_wiring(self) -> None:
        fed: dict[Port, Port] = {}
        for source, destination, _ in self.connections:
            gives, takes = self._width(source, source=True), self._width(destination, source=False)
            if gives != takes:
                raise ValueError(f"{self}: {source} has width {gives}, but {destination} has width {takes}")
            if destination in fed:
                raise ValueError(f"{self}: both {fed[destination]} and {source} feed {destination}")
            fed[destination] = source
        inputs = {id: layer.dim_in for id, layer in self.layers.items()} | {OUTPUT: self.dim_out}
        ports = [Port(id, i + 1) for id, widths in inputs.items() for i in range(len(widths))]
        if dangling := [str(port) for port in ports if port not in fed]:
            raise ValueError(f"{self}: nothing feeds {', '.join(dangling)}")


def chain(layers: Iterable[Layer]) -> list[tuple[str, str]]:
    """The connections that take a graph's first input through `layers`, one after another, to its first output."""
    return list(pairwise([f"{INPUT}[1]", *(f"{layer.id}[1]" for layer in layers), f"{OUTPUT}[1]"]))


class ResidualLayer(GraphLayer):
    """`x + f(x)`, where `f` is `layers`, one after another. They must keep the width and the axis."""

    def __init__(self, id: str, layers: Iterable[Layer]) -> None:
        layers = list(layers)
        if not layers or layers[0].dim_in != layers[-1].dim_out:
            widths = f"{layers[0].dim_in} to {layers[-1].dim_out}" if layers else "nothing"
            raise ValueError(f"ResidualLayer {id!r}: its layers must keep the width, but they map {widths}")
        layers.append(CombinerLayer("residual_sum", layers[0].dim_in[0]))
        super().__init__(id, layers, [*chain(layers), (f"{INPUT}[1]", "residual_sum[2]")])
