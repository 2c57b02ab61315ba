"""A model as a NERV chunk file, which holds the numbers, and a recipe, which holds the wiring."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..data import Pipeline
from ..io.streams import PathLike, create_file
from ..layers import GraphLayer, Layer, MatrixParam, ParamRepo
from . import graph
from .model import Model
from .recipe import Recipe, RecipeError, Table

_HEADING = "# Written by nerv-torch convert, version 1: the wiring of the .nerv file of this name.\n"
_PREFIX = "model/"  # of the chunks that are not parameters; no layer's id has a slash


def recipe_beside(path: PathLike) -> Path:
    return Path(path).with_suffix(".toml")


def _toml(value: Any) -> str:
    if isinstance(value, Mapping):
        pairs = (
            f"{key if key.isascii() and key.isidentifier() else _toml(key)} = {_toml(item)}"
            for key, item in value.items()
            if item is not None
        )
        return "{ " + ", ".join(pairs) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return repr(value) if isinstance(value, float) else json.dumps(value, ensure_ascii=False)


def _toml_list(key: str, items: list[Any]) -> str:
    return f"{key} = [\n" + "".join(f"    {_toml(item)},\n" for item in items) + "]\n"


def write(model: Model, path: PathLike) -> Path:
    """Writes both files, and gives the recipe's path. A recipe that someone else wrote is never replaced."""
    recipe = recipe_beside(path)
    if recipe.exists() and not recipe.read_bytes().startswith(_HEADING.encode()):
        raise FileExistsError(f"{recipe} would be replaced by the wiring of {path}; choose another name")
    transforms, arrays = model.transforms.state()
    if model.class_counts is not None:
        arrays["class_counts"] = model.class_counts
    if model.vocabulary is not None:
        arrays["vocabulary"] = np.frombuffer("\n".join(model.vocabulary).encode(), np.uint8)
    extras = (MatrixParam(_PREFIX + name, np.array(values, np.float64)) for name, values in arrays.items())
    params = ParamRepo([*model.params.values(), *extras])
    params.foreign = model.params.foreign
    if not (params or params.foreign):
        raise ValueError(f"{path}: the model has no parameters, so a .nerv file would be empty; use .safetensors")
    text = [
        _HEADING,
        f"\n[model]\ndim_in = {_toml(model.build().dim_in)}\ntarget_delay = {model.target_delay}\n",
        *(_toml_list(key, model.graph[key]) for key in ("layers", "connections")),
        "\n[data]\n" + _toml_list("transforms", transforms),
    ]
    with create_file(recipe) as file:
        file.write("".join(text).encode())
        params.save(path)
    return recipe


def _mismatches(layer: Layer, params: ParamRepo) -> Iterator[str]:
    for inner in layer.layers.values() if isinstance(layer, GraphLayer) else ():
        yield from _mismatches(inner, params)
    for name, slot in layer.slots().items():
        id = layer.param_ids.get(name, f"{layer.id}_{name}")
        if id not in params:
            yield f"{layer} needs {id!r}, which is not in the file"
        elif (shape := tuple(params[id].trans.shape)) != (slot.rows, slot.columns):
            yield f"{layer} needs {id!r} to be {slot.rows} x {slot.columns}, not {shape[0]} x {shape[1]}"


def _wire(recipe: Recipe, params: ParamRepo, names: Mapping[str, int]) -> Table:
    """The recipe's graph. An input width that training would take from the data is the one that fits `params`."""
    section = recipe.model
    outline = {"layers": section.layers, "connections": section.connections}
    widths = sorted({size for param in params.values() for size in param.trans.shape} | {1}, reverse=True)
    given = [section.dim_in] if isinstance(section.dim_in, int) else section.dim_in
    failures: list[list[str]] = []
    mistakes = []
    for dim_in in [given] if given else [[width] for width in widths]:
        try:
            description = graph.complete(outline, dim_in, names=names)
        except RecipeError as error:
            mistakes.append(error)
            continue
        if not (faults := list(_mismatches(graph.build(description), params))):
            return description
        failures.append(faults)
    if not failures:
        raise mistakes[0]
    raise ValueError("the recipe does not fit: " + "; ".join(min(failures, key=len)[:5]))


def to_model(chunks: ParamRepo, recipe: Recipe, partial: bool = False) -> Model:
    """With `partial`, the graph is left empty, and the file need not hold all that the recipe needs."""
    params = ParamRepo(param for id, param in chunks.items() if not id.startswith(_PREFIX))
    params.foreign = chunks.foreign
    extras = {id.removeprefix(_PREFIX): param.trans.numpy() for id, param in chunks.items() if id not in params}
    transforms = Pipeline.from_state(recipe.data.transforms or [], extras)
    if not (partial or transforms.fitted):
        raise ValueError(
            "the recipe normalises, but the file holds no such statistics; "
            "NERV's own are the parameters of a bias and a window layer, so list those layers instead"
        )
    counts, text = extras.get("class_counts"), extras.get("vocabulary")
    words = None if text is None else text.astype(np.uint8).tobytes().decode().split("\n")
    return Model(
        {} if partial else _wire(recipe, params, {"vocabulary": len(words)} if words else {}),
        params,
        transforms,
        None if counts is None else counts[0].astype(np.float64),
        recipe.model.target_delay or 0,
        words,
    )
