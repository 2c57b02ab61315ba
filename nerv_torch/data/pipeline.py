"""A slot's transforms in order: applying, fitting and storing them, and splitting off what the device does."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from ..io.source import Array, FormatError
from ..recipe.builder import Builder, RecipeError, keyed
from .reader import DataError, Reader, UtteranceError, cmvn_statistics
from .transforms import TRANSFORM_TYPES, Cmvn, Normalize, Rearrange, Splice, Transform

TRANSFORMS = Builder(Transform, TRANSFORM_TYPES)


class Tail(NamedTuple):
    """The last transforms of a pipeline, as the arguments of the kernel `splice_batch`."""

    context: int = 0
    rearrange: bool = False
    normalize: Normalize | None = None


def _build(entry: Mapping[str, Any], key: str) -> Transform:
    name = entry.get("type")
    kind = TRANSFORMS.find(name, key)
    if not (dataclasses.is_dataclass(kind) and getattr(kind, "type", None) == name):
        raise RecipeError(f'{key}: to be saved with a model, {name} must be a dataclass that sets type = "{name}"')
    return TRANSFORMS(entry, key)


class Pipeline:
    """Applies `transforms` in order. Features are float32 throughout, unless they come as float64."""

    def __init__(self, transforms: Iterable[Transform] = ()) -> None:
        self.transforms = list(transforms)
        if Pipeline._by_speaker(self.transforms[1:]):
            raise ValueError("speaker CMVN must be the first transform: its statistics are of the stored features")
        if len(self._unfitted()) > 1:
            raise ValueError("only one normalisation can be fitted")

    @classmethod
    def from_recipe(cls, entries: Iterable[Mapping[str, Any]] | None) -> Self:
        """Builds one from `entries` such as `{"type": "splice", "context": 5}`. A type may be an imported class."""
        transforms = [_build(entry, f"data.transforms[{position}]") for position, entry in enumerate(entries or ())]
        with keyed("data.transforms"):
            return cls(transforms)

    def state(self) -> tuple[list[dict[str, Any]], dict[str, Array]]:
        """Tables that JSON can hold, and the arrays under names such as `3.shift`."""
        entries, arrays = [], {}
        for position, transform in enumerate(self.transforms):
            entry: dict[str, Any] = {"type": transform.type}
            for name, value in dataclasses.asdict(transform).items():  # type: ignore[call-overload]
                if isinstance(value, np.ndarray):
                    arrays[f"{position}.{name}"] = value
                elif value is not None:
                    entry[name] = list(value) if isinstance(value, tuple) else value
            entries.append(entry)
        return entries, arrays

    @classmethod
    def from_state(cls, entries: Iterable[Mapping[str, Any]] | None, arrays: Mapping[str, Array]) -> Self:
        """Builds one from the `entries` and `arrays` that `state` gave."""
        return cls.from_recipe(
            {
                **entry,
                **{key.partition(".")[2]: value for key, value in arrays.items() if key.startswith(f"{position}.")},
            }
            for position, entry in enumerate(entries or ())
        )

    def __iter__(self) -> Iterator[Transform]:
        return iter(self.transforms)

    def __len__(self) -> int:
        return len(self.transforms)

    def output_dim(self, dim: int) -> int:
        """The width of the result, for features of width `dim`."""
        return functools.reduce(lambda dim, transform: transform.output_dim(dim), self.transforms, dim)

    @property
    def context(self) -> tuple[float, float]:
        """How many frames before and after it an output frame depends on; infinite for the whole utterance."""
        return sum(transform.reach[0] for transform in self), sum(transform.reach[1] for transform in self)

    @staticmethod
    def _by_speaker(transforms: list[Transform]) -> bool:
        return any(isinstance(transform, Cmvn) and transform.per == "speaker" for transform in transforms)

    @property
    def needs_speaker(self) -> bool:
        """Whether it starts with a speaker's CMVN, and so needs those statistics."""
        return self._by_speaker(self.transforms[:1])

    def __call__(self, x: Array, cmvn: Array | None = None) -> Array:
        """`cmvn` holds the statistics of the utterance's speaker, where `needs_speaker`."""
        x = np.asarray(x)
        if x.ndim != 2:
            raise ValueError(f"features must be a matrix of frames x width, not of shape {x.shape}")
        x = np.ascontiguousarray(x, np.float64 if x.dtype == np.float64 else np.float32)
        for transform in self.transforms:
            x = transform(x, cmvn)
        return x

    def read(self, reader: Reader, index: int, slot: str, features: Array | None = None) -> Array:
        """The `slot` of utterance `index` of `reader`, transformed. Give its `features` if they are already read."""
        try:
            cmvn = reader.cmvn(index, slot) if self.needs_speaker else None
            return self(reader[index][slot] if features is None else features, cmvn)
        except (DataError, FormatError):
            raise
        except ValueError as error:
            raise UtteranceError(reader.keys[index], f"in {slot!r}, {error}") from None

    def split(self) -> tuple[Pipeline, Tail]:
        """The transforms that the host applies to utterances, and those that the device applies to batches."""
        rest, tail = self.transforms[:], Tail()
        match rest:
            case [*before, Normalize() as normalize]:
                rest, tail = before, Tail(normalize=normalize)
        match rest:
            case [*before, Splice(context=int(context)), Rearrange(step=step)] if step == 2 * context + 1:
                rest, tail = before, Tail(context, True, tail.normalize)
            case [*before, Splice(context=int(context))]:
                rest, tail = before, Tail(context, False, tail.normalize)
        return Pipeline(rest), tail

    @property
    def fitted(self) -> bool:
        """Whether every `Normalize` in it has its shift and scale."""
        return not self._unfitted()

    def _unfitted(self) -> list[int]:
        return [at for at, step in enumerate(self.transforms) if isinstance(step, Normalize) and step.shift is None]


class Fitter:
    """Fits a pipeline's normalisation, if it has an unfitted one, from one utterance at a time.

    It does not splice whole utterances. A frame that is `context` or more from both ends falls once into every
    block; the others fall as they would if the two ends were joined, and that is linear in them.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        end = next(iter(pipeline._unfitted()), None)
        self._normalize = None if end is None else pipeline.transforms[end]
        self.host, tail = Pipeline(pipeline.transforms[: None if end is None else end + 1]).split()
        self._context, self._rearrange = tail.context, tail.rearrange
        self._frames = 0.0
        self._middles: Array | float = 0.0  # [2, width]: sums, and sums of squares
        self._ends: dict[int, Array] = {}  # [2, frames, width], by frames: up to twice the context

    def add(self, x: Array, weight: float) -> None:
        """`x` has been through `host`."""
        if self._normalize is None:
            return
        side = self._context
        middle = x[side : max(side, len(x) - side)]
        ends = np.concatenate([x[:side], x[side + len(middle) :]], dtype=np.float64)
        self._ends[len(ends)] = self._ends.get(len(ends), 0) + weight * np.array([ends, ends * ends])
        self._middles += weight * cmvn_statistics(middle)[:, :-1]
        self._frames += weight * len(x)

    def finish(self) -> None:
        if isinstance(self._normalize, Normalize):
            splice, blocks = Splice(self._context), 2 * self._context + 1
            sums = np.tile(self._middles, blocks)
            for ends in self._ends.values():
                sums += [splice(power).sum(0) for power in ends]
            self._normalize.fit(*Rearrange(blocks if self._rearrange else 1)(sums / self._frames))
