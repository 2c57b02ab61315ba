"""Feature transforms from the tables that recipes and model files hold."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from ..data import Pipeline, Transform
from ..data.transforms import TRANSFORM_TYPES
from ..io.source import Array
from ..recipe.builder import Builder, RecipeError
from ..recipe.schema import Table

TRANSFORMS = Builder(Transform, TRANSFORM_TYPES)


def build_transforms(tables: Sequence[Table] | None, arrays: Mapping[str, Array] | None = None) -> Pipeline:
    """The inverse of `Pipeline.state`, in which a `type` may also be an imported class."""
    for index, table in enumerate(tables or ()):
        key, name = f"data.transforms[{index}]", table.get("type", "")
        cls: Any = TRANSFORMS.find(name, key)
        if name not in TRANSFORM_TYPES and not (dataclasses.is_dataclass(cls) and getattr(cls, "type", None) == name):
            raise RecipeError(f'{key}: to be saved with a model, {name} must be a dataclass that sets type = "{name}"')
        TRANSFORM_TYPES[name] = cls
    try:
        return Pipeline.from_state(tables or (), arrays or {})
    except ValueError as error:
        raise RecipeError(f"data.{error}" if "transforms[" in str(error) else f"data.transforms: {error}") from None
