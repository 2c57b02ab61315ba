"""A model as a NERV chunk file, which holds the numbers, and a recipe, which holds the wiring."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import tomli_w

from ..data import Pipeline
from ..io.streams import PathLike, create_file
from ..layers import MatrixParam, ParamRepo
from ..recipe.builder import RecipeError
from ..recipe.schema import Recipe, Table
from . import graph
from .model import Model

_HEADING = "# Written by nerv-torch convert, version 1: the wiring of the .nerv file of this name.\n"
_PREFIX = "model/"  # of the chunks that are not parameters; no layer's id has a slash


def recipe_beside(path: PathLike) -> Path:
    return Path(path).with_suffix(".toml")


def _without_none(value: Any) -> Any:
    """TOML has no null, so such keys are left to their defaults."""
    if isinstance(value, Mapping):
        return {key: _without_none(item) for key, item in value.items() if item is not None}
    return [_without_none(item) for item in value] if isinstance(value, list | tuple) else value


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
    if settings := model.text_settings():
        arrays["text_settings"] = np.frombuffer(msgspec.json.encode(settings), np.uint8)
    extras = (MatrixParam(_PREFIX + name, np.array(values, np.float64)) for name, values in arrays.items())
    params = ParamRepo([*model.params.values(), *extras])
    params.foreign = model.params.foreign
    if not (params or params.foreign):
        raise ValueError(f"{path}: the model has no parameters, so a .nerv file would be empty; use .safetensors")
    wiring = {key: model.graph[key] for key in ("layers", "connections")}
    section = {"dim_in": model.build().dim_in, "target_delay": model.target_delay, **wiring}
    section["axes"] = model.graph.get("axes")
    text = tomli_w.dumps(_without_none({"model": section, "data": {"transforms": transforms}}))
    with create_file(recipe) as file:
        file.write(f"{_HEADING}\n{text}".encode())
        params.save(path)
    return recipe


def _mismatches(model: Model) -> Iterator[str]:
    for layer in graph.leaves(model.build()).values():
        for slot, id in zip(layer.slots().values(), layer.slot_ids().values(), strict=True):
            if id not in model.params:
                yield f"{layer} needs {id!r}, which is not in the file"
            elif (shape := tuple(model.params[id].trans.shape)) != (slot.rows, slot.columns):
                yield f"{layer} needs {id!r} to be {slot.rows} x {slot.columns}, not {shape[0]} x {shape[1]}"


def _wire(recipe: Recipe, params: ParamRepo, names: Mapping[str, int]) -> Table:
    """The recipe's graph. An input width that training would take from the data is the one that fits `params`."""
    section = recipe.model
    outline: Table = {"layers": section.layers, "connections": section.connections}
    outline |= {"axes": section.axes} if section.axes else {}
    inputs = section.inputs or graph.default_inputs(section.layers)
    widths = sorted({size for param in params.values() for size in param.trans.shape} | {1}, reverse=True)
    given = [section.dim_in] if isinstance(section.dim_in, int) else section.dim_in
    failures: list[list[str]] = []
    mistakes = []
    for dim_in in [given] if given else [[width] for width in widths]:
        try:
            description = graph.with_parameter_ids(graph.complete(outline, dim_in, names=names, inputs=inputs), params)
        except RecipeError as error:
            mistakes.append(error)
            continue
        if not (faults := list(_mismatches(Model(description, params)))):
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
    transforms = Pipeline.from_state(recipe.data.transforms, extras)
    if not (partial or transforms.fitted):
        raise ValueError(
            "the recipe normalises, but the file holds no such statistics; "
            "NERV's own are the parameters of a bias and a window layer, so list those layers instead"
        )
    counts, text = extras.get("class_counts"), extras.get("vocabulary")
    words = None if text is None else text.astype(np.uint8).tobytes().decode().split("\n")
    model = Model(
        {} if partial else _wire(recipe, params, {"vocabulary": len(words)} if words else {}),
        params,
        transforms,
        None if counts is None else counts[0].astype(np.float64),
        recipe.model.target_delay or 0,
        words,
    )
    if "text_settings" in extras:
        model.load_text_settings(msgspec.json.decode(extras["text_settings"].astype(np.uint8).tobytes(), type=Table))
    return model
