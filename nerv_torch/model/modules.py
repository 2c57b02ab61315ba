"""Torch modules as the `type` of a layer: torch's own by name, and those of an imported file."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from torch import Tensor, nn

from ..layers import Layer, ModuleLayer
from ..recipe.builder import Builder, UnknownType, suggest

_PREFIX = "torch.nn."
_TORCH = {
    _PREFIX + name: value
    for name, value in vars(nn).items()
    if inspect.isclass(value) and issubclass(value, nn.Module) and not name.startswith(("_", "Lazy"))
}
_FINDERS: tuple[Builder[Any], ...] = Builder(nn.Module, _TORCH), Builder(Tensor, {})
# The arguments that stand for the input's width, which a recipe may leave out.
_WIDTHS = ("in_features", "in_channels", "input_size", "num_features", "normalized_shape", "d_model", "embed_dim")


class LayerBuilder(Builder[Layer]):
    """Also knows module classes, and imported functions that are annotated to return a tensor."""

    def find(self, name: object, key: str) -> Callable[..., Layer]:
        try:
            return super().find(name, key)
        except UnknownType as unknown:
            for finder in _FINDERS:
                try:
                    return _layer_maker(finder.find(name, key))
                except UnknownType:
                    continue
            if isinstance(name, str) and name.startswith("torch."):
                raise UnknownType(
                    f"{key}.type: {name!r} is not a module of torch.nn{suggest(name[9:], _TORCH)}"
                ) from None
            raise unknown from None

    def defines(self, name: str) -> bool:
        return super().defines(name) or any(finder.defines(name) for finder in _FINDERS)


def _arguments(module: Callable[..., Any]) -> Mapping[str, Any]:
    recurrent = inspect.isclass(module) and issubclass(module, nn.RNNBase)  # these take *args
    return inspect.signature(nn.RNNBase if recurrent else module).parameters


def _layer_maker(module: Callable[..., Any]) -> Callable[..., ModuleLayer]:
    """The keys that are not `ModuleLayer`'s go to the module's class, or to the function at every call."""

    def make(
        id: str,
        dim_in: int | Sequence[int],
        dim_out: int | Sequence[int] | None = None,
        *,
        reads: Literal["rows", "sequences", "pool"] | None = None,
        window: Sequence[int] | None = None,
        id_ports: Sequence[int] | None = None,
        capturable: bool | None = None,
        params: Mapping[str, str] | None = None,
        frozen: bool | Sequence[str] | None = None,
        **options: Any,
    ) -> ModuleLayer:
        own: Any = {"reads": reads, "window": window, "id_ports": id_ports, "capturable": capturable}
        own |= {"params": params, "frozen": frozen}
        if not inspect.isclass(module):
            return ModuleLayer(id, functools.partial(module, **options), dim_in, dim_out, **own)
        known = dict.fromkeys(_WIDTHS if module in _TORCH.values() else (*_WIDTHS, "dim", "dim_in"), dim_in)
        known |= {} if dim_out is None else {"dim_out": dim_out, "out_features": dim_out, "out_channels": dim_out}
        options = {name: value for name, value in known.items() if name in _arguments(module)} | options
        return ModuleLayer(id, module, dim_in, dim_out, options=options, **own)

    return make
