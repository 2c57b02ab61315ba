"""From a recipe to something that can be trained: checked data, and a model sized to fit it."""

from __future__ import annotations

import contextlib
import copy
import functools
import hashlib
from collections.abc import Callable, Container, Sequence, Sized
from dataclasses import dataclass

import numpy as np

from ..data import (
    CorpusError,
    DataError,
    Pipeline,
    Reader,
    Survey,
    UtteranceError,
    survey,
    survey_audio,
)
from ..data.reader import Slots
from ..devices import memory_note
from ..io.streams import PathLike, resolve
from ..layers import GraphLayer, Layer, ParamRepo
from ..layers.features import FRAME_RATE
from ..layers.gserver import CostLayer
from ..model import graph as graphs
from ..model.convert import load_model
from ..model.model import Model
from ..network.flat import flatten
from ..recipe.builder import RecipeError, keyed
from ..recipe.schema import Recipe, Table
from .display import Display
from .fingerprint import DigestReader
from .recordings import hold_out_recordings
from .sources import Sources
from .transcripts import token_inputs, transcript_check


@dataclass
class Task:
    model: Model  # where training starts
    train: Reader
    valid: Reader
    inputs: list[str]  # the slot that feeds each of the graph's inputs
    targets: list[str]  # those of them that only losses read
    content: dict[str, str]  # digests of the values, by names such as "the training data's 'feats'"
    fits: Callable[[Slots], str | None] | None  # says why an utterance's transcript cannot be trained on

    def fingerprint(self) -> str:
        """Changes with the utterances, their lengths or the class counts."""
        digest = hashlib.sha1(np.asarray(self.model.class_counts, np.float64).round(2).tobytes())
        for reader in self.train, self.valid:
            digest.update(reader.lengths.astype(np.int64).tobytes())
            if self.model.vocabulary is None:  # a text's keys hold its path, which may move
                digest.update("\n".join(reader.keys).encode(errors="replace"))
        return digest.hexdigest()


def prepare(
    recipe: Recipe,
    base: PathLike,
    display: Display,
    train: Reader | None = None,
    valid: Reader | None = None,
    resumed: Container[str] | None = None,
) -> Task:
    """Reads all the data once. `train` and `valid` take the place of the recipe's corpora.

    `resumed` holds the ids of the parameters in the checkpoint, if there is one.
    """
    model = _starting_model(recipe, base)
    if resumed is None:
        recipe.check_effects(model.transforms.needs_speaker, display.warn)
    sources = Sources(recipe, base, model, display.say)
    train, valid = sources.open(train, valid)
    if train is None:
        raise RecipeError("data.train: a value is required")
    usual = ["words", "tags" if model.tags else "next"] if model.vocabulary else ["feats", "labels"]
    usual = ["audio", "tokens"] if model.tokens else usual
    sparse = train.origin(0)[0].sparse if len(train) else ()
    layers = _with_sparse_values(recipe, train, usual[0]) if sparse else recipe.model.layers
    inputs = recipe.model.inputs or graphs.default_inputs(layers, *usual)
    axes = [_axis(train, slot) for slot in inputs]
    if axes[0] == "sequence":
        raise RecipeError(f"model.inputs: the first input needs a row for each frame, but {inputs[0]!r} has one in all")

    if recipe.model.layers:
        widths = [_width(train, slot) for slot in inputs]
        # A loss knows the width of its targets, and says later what is wrong with them.
        if absent := [slot for slot, width in zip(inputs, widths, strict=True) if width is None and slot != usual[1]]:
            survey(train)  # says why no utterance can be read
            raise RecipeError(f"model.inputs: the data has no slot {absent[0]!r}")
        with keyed("data.transforms"):
            widths[0] = model.transforms.output_dim(widths[0] or 0)
        description: Table = {"layers": layers, "connections": recipe.model.connections}
        sets: dict[str, Sized | None] = {"vocabulary": model.vocabulary, "tags": model.tags, "tokens": model.tokens}
        names = {name: len(members) for name, members in sets.items() if members}
        sizes = {
            port: functools.partial(_dense_width, slot, train, *([valid] if valid else []))
            for port, slot in enumerate(inputs, 1)
            if slot in sparse
        }
        init_graph = model.graph
        model.graph = graphs.complete(description, widths, names=names, inputs=inputs, sparse=sizes)
        tokens = token_inputs(graphs.build(model.graph), inputs)
        axes = ["tokens" if slot in tokens else axis for slot, axis in zip(inputs, axes, strict=True)]
        model.graph |= {"axes": axes} if set(axes) != {"time"} else {}
        model.graph = graphs.with_parameter_ids(model.graph, resumed or ())
        _copy_into_blocks(model.params, model.graph, init_graph)
    graph = model.build()
    if not (losses := flatten(graph).losses()):
        raise RecipeError('model.layers: training needs a loss, such as { type = "softmax_ce" }')
    if len(graph.dim_in) != len(inputs):
        raise RecipeError(f"model.inputs: the graph has {len(graph.dim_in)} input(s), but the slots are {inputs}")
    if tokens := token_inputs(graph, inputs):
        train, valid = train.with_tokens(tokens), None if valid is None else valid.with_tokens(tokens)
    if graph.axes != (axes := [_axis(train, slot) for slot in inputs]):
        raise RecipeError(f"model.inputs: the graph's inputs have the axes {graph.axes}, but {inputs} have {axes}")

    readers = [(slot, *reader) for port, slot in enumerate(inputs, 1) for reader in graphs.consumers(graph, port)]
    _check_sparse(readers, sparse)
    labelled = [(slot, layer, port) for slot, layer, port in readers if port in layer.classes()]
    classes = {slot: layer.classes()[port] for slot, layer, port in labelled}
    for table in sources.tables:
        table.classes |= {slot: classes[slot] for slot, layer, port in labelled if port not in layer.id_ports}
        table.sets = [slot for slot in table.sparse if f"{slot}_values" not in inputs]

    content = {"the vocabulary": hashlib.sha1(ascii(model.vocabulary).encode()).hexdigest()}
    content |= {"the tags": hashlib.sha1(ascii(model.tags).encode()).hexdigest()} if model.tags else {}
    if model.tokens:
        content["the tokens"] = hashlib.sha1(ascii([model.tokens.state(), model.sample_rate]).encode()).hexdigest()
    with keyed("model"):
        fits = transcript_check(graph, inputs)

    def check(name: str, source: Reader) -> Survey:
        reader = DigestReader(source)
        with (
            display.bar(f"checking the {name} data", len(reader)) as advance,
            memory_note(lambda: f"It was reading utterance {reader.latest}, and applying data.transforms to it."),
        ):
            transforms, skip = {inputs[0]: model.transforms}, recipe.data.skip_bad
            if model.tokens:
                found = survey_audio(source, skip=skip, progress=advance, fits=fits)
            else:
                found = survey(reader, transforms, classes, skip=skip, progress=advance, fits=fits)
        digests = found.digests or reader.finish()
        content.update({f"the {name} data's {slot!r}": digest for slot, digest in digests.items()})
        for note in (*found.notes, *(f"left out {problem}" for problem in found.problems)):
            display.warn(note)
        _check_widths(found, graph, inputs, model.transforms)
        amount = f"{found.frames / FRAME_RATE / 60:,.1f} minutes" if model.tokens else f"{found.frames:,} frames"
        display.say(f"{name} data: {len(found.reader):,} utterances, {amount}")
        return found

    if valid is None:  # what is held out is the same for every seed
        fraction = recipe.data.valid_fraction
        train, valid = hold_out_recordings(train, fraction) if model.tokens else train.hold_out(fraction)
    seen, held = _check_both(check, train, valid)
    if model.tokens:
        model.utterance_seconds = float(np.quantile(seen.reader.lengths, 0.95)) / FRAME_RATE
    counted = (slot for slot, layer, _ in labelled if layer is losses[0].layer and slot not in tokens)
    model.class_counts = next((seen.class_counts[slot] for slot in counted), None)
    features = {inputs[0], *(slot for slot, layer, _ in readers if not layer.targets)}
    targets = [slot for slot in inputs if slot not in features]
    return Task(model, seen.reader, held.reader, inputs, targets, content, fits)


def _check_both(check: Callable[[str, Reader], Survey], train: Reader, valid: Reader) -> list[Survey]:
    """One error names the unusable utterances of both."""
    surveys, errors = [], []
    for name, reader in ("training", train), ("validation", valid):
        try:
            surveys.append(check(name, reader))
        except CorpusError as error:
            errors.append(error)
    if not errors:
        return surveys
    problems, total = [problem for error in errors for problem in error.problems], sum(error.total for error in errors)
    refusal = CorpusError(problems, total, min(error.usable for error in errors))
    if refusal.usable:
        refusal.add_note("Set data.skip_bad = true to train without them, as with --set data.skip_bad=true.")
    raise refusal


def _copy_into_blocks(params: ParamRepo, graph: Table, init_graph: Table) -> None:
    """Repeated blocks each start from a copy of what `model.init` has for tied blocks, or for a single one."""
    layers = graphs.leaves(Model(graph, ParamRepo()).build())
    init_paths = graphs.leaves(graphs.build(init_graph)).keys() if init_graph else set()
    existing = {id for path in init_paths & layers.keys() for id in layers[path].param_ids.values()}
    used = {id for layer in layers.values() for id in layer.param_ids.values()}
    for id in sorted(used - params.keys()):
        short = id.rpartition("/")[2]
        if short in params and (id in existing or short not in used):
            param = copy.copy(params[short])
            param.id = id
            params.add(param)


def _starting_model(recipe: Recipe, base: PathLike) -> Model:
    """What the recipe states, over what `init` holds. The graph is still empty if the recipe has layers."""
    stated = recipe.model
    transforms = Pipeline.from_recipe(recipe.data.transforms)
    if stated.init is None:
        model = Model({}, ParamRepo(), transforms)
    else:
        transform = stated.feature_transform and resolve(stated.feature_transform, base)
        model = load_model(resolve(stated.init, base), recipe, transform, partial=True)
        if not stated.layers:
            model.graph = graphs.with_loss(model.graph)
        if not len(model.transforms):
            model.transforms = transforms
        # A model that brings transforms keeps them, with the normalisation that its weights know.
        listed, brought = (pipeline.state()[0] for pipeline in (transforms, model.transforms))
        if listed != brought[: len(listed)]:
            names = ", ".join(step["type"] for step in brought) or "none"
            raise RecipeError(f"data.transforms: model.init has other transforms ({names}); leave this key out")
    if stated.target_delay is not None:
        model.target_delay = stated.target_delay
    return model


def _axis(reader: Reader, slot: str) -> str:
    return "sequence" if slot in reader.per_utterance else "tokens" if slot in reader.token_slots else "time"


def _width(reader: Reader, slot: str) -> int | None:
    """That of the first readable utterance with any frames. Ids count as one column."""
    for index in range(len(reader)):
        with contextlib.suppress(UtteranceError):
            try:
                values = reader.features(index, slot)
            except KeyError:
                return None
            if len(values):
                return values.shape[1] if values.ndim == 2 else 1
    return None


def _with_sparse_values(recipe: Recipe, reader: Reader, usual: str) -> list[Table]:
    """The recipe's layers. An affine one that starts a stack takes the values of a sparse slot along with its ids."""
    model = recipe.model
    values = f"{(model.inputs or [usual])[0]}_values"
    if model.connections or not model.layers or model.layers[0].get("type") != "affine":
        return model.layers
    is_input = values in (model.inputs or [values]) and _width(reader, values) is not None
    return [{"with": values, **model.layers[0]}, *model.layers[1:]] if is_input else model.layers


def _dense_width(slot: str, *readers: Reader) -> int:
    """One more than the largest id in a sparse slot."""
    largest = 0
    for reader in readers:
        for index in range(len(reader)):
            with contextlib.suppress(UtteranceError):  # the survey reports it
                largest = int(reader.features(index, slot).max(initial=largest))
    return largest + 1


def _check_sparse(readers: Sequence[tuple[str, Layer, int]], sparse: Container[str]) -> None:
    """Refuses a layer that would take the ids of a sparse slot for real numbers."""
    for slot, layer, port in readers:
        if slot in sparse and port not in (*layer.id_ports, *layer.targets):
            raise RecipeError(
                f"model.layers: {layer} cannot take the sparse slot {slot!r} at its input {port}; "
                "make that the first input of an affine layer, outside any nested graph"
            )


def _check_widths(found: Survey, graph: GraphLayer, inputs: Sequence[str], transforms: Pipeline) -> None:
    for port, (slot, wanted) in enumerate(zip(inputs, graph.dim_in, strict=True), 1):
        if slot not in found.dims:
            raise RecipeError(f"model.inputs: the data has the slots {list(found.dims)}, and no {slot!r}")
        width = found.dims[slot] and (transforms if slot == inputs[0] else Pipeline()).output_dim(found.dims[slot])
        for layer, number in graphs.consumers(graph, port):
            takes_integers = number in layer.id_ports or (isinstance(layer, CostLayer) and number in layer.targets)
            if width != wanted and not (takes_integers and (width, wanted) == (0, 1)):
                takes = "ids" if number in layer.id_ports and wanted == 1 else f"rows of width {wanted}"
                holds = f"rows of width {width}" if width else "ids"
                raise DataError(f"{layer} takes {takes} at its input {number}, but {slot!r} gives {holds}")
