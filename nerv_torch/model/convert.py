"""Loading and saving a model in any of its formats: ours, NERV's and Kaldi's nnet1, and saving it as ONNX."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..data import Cmvn, Deltas, Pipeline, Transform
from ..io import Component, FormatError, read_kaldi_object, read_nnet1, write_nnet1
from ..io.atomic import replace_together
from ..io.source import Array
from ..io.streams import PathLike, create_file, protect_inputs
from ..io.summary import sniff
from ..layers import ParamRepo
from ..network.flat import flatten
from ..recipe.schema import Recipe
from . import graph, kaldi_folder, nerv_model, nnet1_export, nnet1_import, storage
from .heads import main_head
from .model import MODEL_FILE, Model

FORMATS = ("safetensors", "nerv", "nnet1", "nnet1-text", "onnx")
_ENDINGS = {
    ".safetensors": "safetensors",
    ".nerv": "nerv",
    ".txt.nnet": "nnet1-text",
    ".nnet": "nnet1",
    ".onnx": "onnx",
}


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


def _starts_with(model: list[Component], transform: list[Component]) -> bool:
    def same(a: Component, b: Component) -> bool:
        return (
            (a.type, a.dim_in, a.dim_out) == (b.type, b.dim_in, b.dim_out)
            and all(np.allclose(values, b.arrays[name], rtol=1e-5) for name, values in a.arrays.items())
            and all(map(_starts_with, a.branches, b.branches))
        )

    return all(map(same, model, transform))


def _includes(model: list[Component], transform: list[Component]) -> bool:
    """Whether a model has the feature transform built in: as it is, from `nnet-concat`, or as `convert` writes it."""
    return _starts_with(model, transform) or _starts_with(
        model, nnet1_export.from_transforms(nnet1_import.to_transforms(transform), transform[-1].dim_out)
    )


def _read_nnet1(
    path: Path, recipe: Recipe | None, feature_transform: PathLike | None, prepared: bool
) -> tuple[Model, list[Transform], PathLike | None]:
    """The model, the transforms that come before the feature transform, and that transform's file."""
    components, folder = read_nnet1(path), path.parent
    model = nnet1_import.to_model(components)
    first: list[Transform]
    if recipe is not None and recipe.data.transforms is not None:
        first = list(Pipeline.from_recipe(recipe.data.transforms))
    elif prepared:
        first = []
    elif feature_transform is None or kaldi_folder.has_feature_options(folder):
        first = [*kaldi_folder.read_feature_options(folder)]
    else:  # as for the model of one iteration, which Kaldi keeps in a subfolder
        first = [*kaldi_folder.read_feature_options(Path(feature_transform).parent)]
    if recipe is not None:
        model.target_delay = recipe.model.target_delay or model.target_delay

    beside = folder / kaldi_folder.TRANSFORM
    replaced = not all(isinstance(step, Cmvn | Deltas) for step in first)  # by a recipe that splices or normalises
    if feature_transform is None and not replaced and (beside.exists() or beside.is_symlink()):
        with _about(beside):
            feature_transform = None if _includes(components, read_nnet1(beside)) else beside
    return model, first, feature_transform


def _check_trainable(model: Model) -> None:
    """Training puts one cross-entropy in place of a final softmax, which is wrong for any other probabilities."""
    if flatten(model.build()).losses():
        return
    if main_head(graph.build(graph.without_softmax(model.graph))).is_probabilities:
        raise ValueError(
            "the model has a softmax for each block of its outputs, so one cross-entropy cannot train it; "
            "list its layers in model.layers, with a `select` layer and a loss for each block"
        )


def load_model(
    path: PathLike,
    recipe: Recipe | PathLike | None = None,
    feature_transform: PathLike | None = None,
    class_frame_counts: PathLike | None = None,
    *,
    partial: bool = False,
    prepared: bool = False,
) -> Model:
    """Reads the model at `path`: a training run's folder, or a file whose content tells its format. Nothing is run.

    For .nerv and nnet1 files, the features pass through the recipe's transforms, then Kaldi's feature transform, then
    the model. What is not given for an nnet1 model comes from the files beside it, as in Kaldi's decoding: cmvn_opts,
    delta_opts, final.feature_transform and the class counts. `path` may also be the folder that holds those and
    final.nnet.

    Args:
        recipe: has the wiring of a .nerv file. By default it is the recipe beside that file.
        feature_transform, class_frame_counts: Kaldi's files of those names.
        partial: for a model that training starts from. If `recipe` has layers, a .nerv file may then hold only some of
            their parameters, and the model's graph is left empty.
        prepared: the features have already been through CMVN and deltas, so cmvn_opts and delta_opts are not read.
    """
    recipe = recipe if recipe is None or isinstance(recipe, Recipe) else Recipe.load(recipe)
    if not (Path(path) / MODEL_FILE).exists():
        path = kaldi_folder.find_model(path) or path
    after: list[Transform] = []  # the transforms that follow the feature transform
    with _about(path):
        form = "safetensors" if Path(path).is_dir() or storage.is_container(path) else sniff(path)
        if form == "safetensors":
            model = Model.load(path)
            before = list(model.transforms)
        elif form == "nerv":
            model = _read_nerv(path, recipe, partial)
            before = list(model.transforms)
        elif form == "nnet1":
            model, before, feature_transform = _read_nnet1(Path(path), recipe, feature_transform, prepared)
            after, class_frame_counts = list(model.transforms), class_frame_counts or kaldi_folder.find_counts(path)
        else:
            raise ValueError("this is not a nerv_torch model, a NERV chunk file or a Kaldi nnet1 model")
        if prepared and form != "nnet1":
            raise ValueError("only a Kaldi nnet1 model takes prepared features; this one holds its own transforms")
        if partial and not (recipe and recipe.model.layers):
            _check_trainable(model)
    if feature_transform is not None and (components := read_nnet1(feature_transform)):
        with _about(feature_transform):
            before += nnet1_import.to_transforms(components)
            gives = Pipeline(after).output_dim(components[-1].dim_out)
            if model.graph and gives != (takes := model.build().dim_in[0]):
                raise ValueError(f"it leads to width {gives}, but {path} takes width {takes}")
    model.transforms = Pipeline([*before, *after])
    if class_frame_counts is not None:
        model.class_counts = read_class_counts(class_frame_counts)
    return model


def _format_of(path: PathLike, format: str | None) -> str:
    format = format or next((form for ending, form in _ENDINGS.items() if str(path).endswith(ending)), None)
    if format not in FORMATS:
        raise ValueError(f"{path}: end the name in {', '.join(_ENDINGS)}, or give a format of {', '.join(FORMATS)}")
    return format


def _check_folder(path: Path, model: Model, components: list[Component], outside: list[Cmvn | Deltas]) -> None:
    """Refuses to write an nnet1 model where the files beside it would change its results."""
    if model.class_counts is None and Path(f"{path}.counts").exists():
        raise FileExistsError(
            f"{path}.counts would be taken for this model's class counts; remove it, or choose another name"
        )
    if not len(model.transforms):  # it may well be meant for the features that the folder describes
        return
    folder, transform = path.parent, path.parent / kaldi_folder.TRANSFORM
    if kaldi_folder.has_feature_options(folder) and kaldi_folder.read_feature_options(folder) != outside:
        raise ValueError(f"{path}: the option files beside it ask for other CMVN or deltas; choose another folder")
    if transform.exists() and not _includes(components, read_nnet1(transform)):
        raise ValueError(f"{path}: {transform} is not this model's feature transform; choose another folder")


def _write_onnx(model: Model, path: PathLike, output: str | None) -> list[str]:
    try:
        from .onnx import describe, to_onnx

        graph = to_onnx(model, output)
    except ModuleNotFoundError as error:
        raise ValueError(f"writing ONNX needs {error.name}: pip install 'nerv-torch[onnx]'") from None
    with create_file(path) as file:
        file.write(graph.SerializeToString())
    return describe(graph)


def save_model(model: Model, path: PathLike, format: str | None = None, output: str | None = None) -> list[str]:
    """Writes `model` at `path`, and returns any notes for the user.

    Args:
        format: one of `FORMATS`. By default, the one that the name ends in.
        output: for ONNX, "loglikes", "posteriors" or "network". The default is the first if there are class counts.
    """
    format = _format_of(path, format)
    if format == "onnx":
        return _write_onnx(model, path, output)
    if output:
        raise ValueError(f"{path}: only an ONNX graph is written for one output")
    with replace_together():
        if format == "safetensors":
            model.save(path)
            return []
        if format == "nerv":
            return [f"wrote the wiring to {nerv_model.write(model, path)}"]
        components, outside = nnet1_export.from_model(model)
        _check_folder(Path(path), model, components, outside)
        write_nnet1(path, components, binary=format == "nnet1")
        return kaldi_folder.write_beside(path, outside, model.class_counts)


def convert(
    source: PathLike,
    target: PathLike,
    recipe: Recipe | PathLike | None = None,
    feature_transform: PathLike | None = None,
    class_frame_counts: PathLike | None = None,
    format: str | None = None,
    output: str | None = None,
) -> list[str]:
    """`load_model`, then `save_model`."""
    format = _format_of(target, format)
    with protect_inputs():
        return save_model(load_model(source, recipe, feature_transform, class_frame_counts), target, format, output)
