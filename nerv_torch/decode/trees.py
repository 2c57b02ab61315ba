"""Tensors nested in tuples, lists, dicts and dataclasses, as a step function's state may be."""

from __future__ import annotations

import copy
import dataclasses
import numbers
from collections.abc import Callable
from typing import Any

from torch import Tensor


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """A tree of the same form with `function`'s results. None, numbers and strings stay as they are."""
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, (tuple, list)):
        items = [map_tensors(function, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, dict):
        mapped = copy.copy(tree)
        for key, item in tree.items():
            mapped[key] = map_tensors(function, item)
        return mapped
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        fields = {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
        return dataclasses.replace(tree, **map_tensors(function, fields))
    if tree is None or isinstance(tree, (numbers.Number, str)):
        return tree
    raise TypeError(
        f"a state holds tensors in tuples, lists, dicts and dataclasses; the rows of a {type(tree).__name__} "
        "cannot be reordered"
    )


def tensors_in(tree: Any) -> list[Tensor]:
    """In the order in which `map_tensors` meets them."""
    found: list[Tensor] = []
    map_tensors(lambda tensor: found.append(tensor) or tensor, tree)  # type: ignore[func-returns-value]
    return found
