"""Loading and saving a model in any of its formats: ours, NERV's and Kaldi's nnet1."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..data import Pipeline
from ..io import FormatError, read_kaldi_object, read_nnet1, write_kaldi_object, write_nnet1
from ..io.source import Array
from ..io.streams import PathLike, protect_inputs
from ..io.summary import sniff
from ..layers import ParamRepo
from . import nerv_model, nnet1, storage
from .model import Model
from .recipe import Recipe

FORMATS = ("safetensors", "nerv", "nnet1", "nnet1-text")
_ENDINGS = {".safetensors": "safetensors", ".nerv": "nerv", ".txt.nnet": "nnet1-text", ".nnet": "nnet1"}


@contextlib.contextmanager
def _about(path: PathLike) -> Iterator[None]:
    """Puts the file's name before an error that lacks it."""
    try:
        yield
    except FormatError:
        raise
    except ValueError as error:
        raise FormatError(f"{path}: {error}") from None


def read_class_counts(path: PathLike) -> Array:
    """A Kaldi vector, as `analyze-counts` writes it."""
    counts = read_kaldi_object(path)
    if not isinstance(counts, np.ndarray) or counts.ndim != 1 or not (np.isfinite(counts) & (counts >= 0)).all():
        raise FormatError(f"{path}: expected a vector of class counts, such as [ 120 35 7 ]")
    return counts.astype(np.float64)


def _read_nerv(path: PathLike, recipe: Recipe | None, partial: bool) -> Model:
    if recipe is not None and recipe.model.layers:
        return nerv_model.to_model(ParamRepo.load(path), recipe, partial)
    if not (beside := nerv_model.recipe_beside(path)).exists():
        raise ValueError(
            f"a .nerv file holds no wiring, so give a recipe that lists its layers, or put one at {beside}"
        )
    return nerv_model.to_model(ParamRepo.load(path), Recipe.load(beside))


def _read(path: PathLike, recipe: Recipe | None, partial: bool) -> tuple[Model, int]:
    """The model, and how many of its transforms come before a Kaldi feature transform."""
    if Path(path).is_dir() or storage.is_container(path):
        model = Model.load(path)
    elif (form := sniff(path)) == "nerv":
        model = _read_nerv(path, recipe, partial)
    elif form == "nnet1":
        model = nnet1.to_model(read_nnet1(path))
        if recipe is None:
            return model, 0
        first = Pipeline.from_recipe(recipe.data.transforms or [])
        model.transforms = Pipeline([*first, *model.transforms])
        model.target_delay = recipe.model.target_delay or model.target_delay
        return model, len(first)
    else:
        raise ValueError("this is not a nerv_torch model, a NERV chunk file or a Kaldi nnet1 model")
    return model, len(model.transforms)


def load_model(
    path: PathLike,
    recipe: Recipe | PathLike | None = None,
    feature_transform: PathLike | None = None,
    class_frame_counts: PathLike | None = None,
    *,
    partial: bool = False,
) -> Model:
    """A training run's folder, or a model file whose format its content tells. Nothing in it is run.

    A .nerv file takes its wiring from `recipe`, by default the one beside it. For .nerv and nnet1 files the features
    pass through the recipe's transforms, then Kaldi's `feature_transform`, then the model.

    `partial` is for a model that training starts from. If `recipe` has layers, a .nerv file may then hold only some
    of their parameters, and the model's graph is left empty.
    """
    recipe = recipe if recipe is None or isinstance(recipe, Recipe) else Recipe.load(recipe)
    with _about(path):
        model, at = _read(path, recipe, partial)
    if feature_transform is not None and (components := read_nnet1(feature_transform)):
        with _about(feature_transform):
            own = list(model.transforms)
            model.transforms = Pipeline([*own[:at], *nnet1.to_transforms(components), *own[at:]])
            gives = Pipeline(own[at:]).output_dim(components[-1].dim_out)
            if model.graph and gives != (takes := model.build().dim_in[0]):
                raise ValueError(f"it leads to width {gives}, but {path} takes width {takes}")
    if class_frame_counts is not None:
        model.class_counts = read_class_counts(class_frame_counts)
    return model


def _format_of(path: PathLike, format: str | None) -> str:
    format = format or next((form for ending, form in _ENDINGS.items() if str(path).endswith(ending)), None)
    if format not in FORMATS:
        raise ValueError(f"{path}: end the name in {', '.join(_ENDINGS)}, or give a format of {', '.join(FORMATS)}")
    return format


def save_model(model: Model, path: PathLike, format: str | None = None) -> list[str]:
    """Writes one of `FORMATS`, by default the one that the name ends in. Gives what the user needs to know."""
    format = _format_of(path, format)
    if format == "safetensors":
        model.save(path)
        return []
    if format == "nerv":
        return [f"wrote the wiring to {nerv_model.write(model, path)}"]
    components, programs = nnet1.from_model(model)
    write_nnet1(path, components, binary=format == "nnet1")
    notes = [f"its input must first pass through {' and '.join(programs)}"] if programs else []
    if model.class_counts is not None:
        write_kaldi_object(f"{path}.counts", model.class_counts, binary=False)
        notes.append(f"wrote the class counts to {path}.counts, for --class-frame-counts")
    return notes


def convert(
    source: PathLike,
    target: PathLike,
    recipe: Recipe | PathLike | None = None,
    feature_transform: PathLike | None = None,
    class_frame_counts: PathLike | None = None,
    format: str | None = None,
) -> list[str]:
    """`load_model`, then `save_model`."""
    format = _format_of(target, format)
    with protect_inputs():
        return save_model(load_model(source, recipe, feature_transform, class_frame_counts), target, format)
