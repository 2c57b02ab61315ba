"""Kaldi's nnet1 models, in text and binary, as a list of components."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from .kaldi_objects import (
    BINARY_MARK,
    format_array,
    format_fields,
    is_binary,
    read_binary_array,
    read_fields,
    read_text_array,
)
from .source import Array, Source, format_rows, show
from .streams import PathLike, create_file, open_file

# Each component's arrays in the file's order. A shape is spelled with i and o, the input and output widths,
# c, the cell's width, g, the four gates', and k, the number of spliced frames.
_ARRAYS: dict[str, dict[str, str]] = {
    "AffineTransform": {"weight": "oi", "bias": "o"},
    "LinearTransform": {"weight": "oi"},
    "Sigmoid": {},
    "Tanh": {},
    "Softmax": {},
    "ParametricRelu": {"alpha": "o", "beta": "o"},
    "Splice": {"offsets": "k"},
    "AddShift": {"shift": "o"},
    "Rescale": {"scale": "o"},
    "LstmProjected": {
        "input_weight": "gi",
        "recurrent_weight": "go",
        "bias": "g",
        "peephole_i": "c",
        "peephole_f": "c",
        "peephole_o": "c",
        "projection": "oc",
    },
}
_SAME_WIDTH = {"Sigmoid", "Tanh", "Softmax", "ParametricRelu", "AddShift", "Rescale"}
_OPTIONS = {
    "CellDim", "LearnRateCoef", "BiasLearnRateCoef", "MaxNorm", "CellClip", "DiffClip", "CellDiffClip", "GradClip",
    "ClipGradient", "AlphaLearnRateCoef", "BetaLearnRateCoef",
}  # fmt: skip


@dataclass(eq=False)
class Component:
    """`type` and the keys of `options` are Kaldi's tokens without their brackets. Weights are `dim_out x dim_in`."""

    type: str
    dim_in: int
    dim_out: int
    arrays: dict[str, Array] = field(default_factory=dict)
    options: dict[str, float] = field(default_factory=dict)

    def check(self) -> None:
        if min(self.dim_in, self.dim_out) < 1 or (self.type in _SAME_WIDTH and self.dim_in != self.dim_out):
            raise ValueError(f"<{self.type}> cannot go from width {self.dim_in} to {self.dim_out}")
        cell = int(self.options.get("CellDim", 0))
        sizes = {"i": self.dim_in, "o": self.dim_out, "c": cell, "g": 4 * cell, "k": self.dim_out / self.dim_in}
        for name, letters in _ARRAYS[self.type].items():
            if (shape := self.arrays[name].shape) != (expected := tuple(sizes[letter] for letter in letters)):
                raise ValueError(f"the {name} of <{self.type}> has the shape {shape}, not {expected}")


class _Parser:
    def __init__(self, source: Source) -> None:
        source.skip_mark()
        self.source = source
        self.binary = is_binary(source)

    def next_byte(self) -> bytes:
        return self.source.peek() if self.binary else self.source.skip_space()

    def token(self) -> str:
        """The next token without its brackets, or nothing at the end."""
        word = self.source.word()
        if word and not (word.startswith(b"<") and word.endswith(b">") and len(word) > 2):
            raise self.source.error(f"expected an nnet1 token, not {show(word)}", self.source.offset - len(word))
        if self.binary and word:
            self.source.read(1)
        return word[1:-1].decode(errors="replace")

    def number(self, dtype: type[np.int32 | np.float32]) -> float:
        if self.binary:
            return read_fields(self.source, 1).view(dtype).item()
        if not (word := self.source.word()):
            raise self.source.error("expected a number; the file is cut short")
        return self.source.numbers(word, dtype)[0].item()

    def array(self, letters: str) -> Array:
        source = self.source
        if not self.binary:
            source.skip_space()
            values = read_text_array(source, np.int32 if letters == "k" else np.float32, source.line())
            return np.atleast_2d(values) if len(letters) == 2 else values
        if letters == "k":
            return source.array(np.dtype("<i4"), int(self.number(np.int32)))
        with np.errstate(over="ignore", invalid="ignore"):
            return read_binary_array(source).astype(np.float32, copy=False)

    def component(self, name: str) -> Component:
        source, start = self.source, self.source.offset
        if name not in _ARRAYS:
            raise source.error(f"the component <{name}> is not supported; these are: {', '.join(_ARRAYS)}")
        source.subject = f"<{name}>"
        dim_out, dim_in = int(self.number(np.int32)), int(self.number(np.int32))
        component = Component(name, dim_in, dim_out)
        while _ARRAYS[name] and self.next_byte() == b"<":
            if (option := self.token()) not in _OPTIONS:
                raise source.error(f"the option <{option}> is not supported")
            component.options[option] = self.number(np.int32 if option == "CellDim" else np.float32)
        component.arrays = {array: self.array(letters) for array, letters in _ARRAYS[name].items()}
        try:
            component.check()
        except ValueError as error:
            raise source.error(str(error), start) from None
        source.subject = ""
        return component

    def components(self) -> Iterator[Component]:
        width, closed = None, None  # `closed` stays None in old files, which have no <Nnet> around them
        while name := self.token():
            if name in ("Nnet", "/Nnet"):
                closed = name == "/Nnet"
            elif name != "!EndOfComponent":
                component = self.component(name)
                if width not in (None, component.dim_in):
                    raise self.source.error(f"<{name}> takes width {component.dim_in}, but is given {width}")
                width = component.dim_out
                yield component
        if closed is False or (closed is None and width is None):
            raise self.source.error("expected </Nnet>; the file is cut short")


def read_nnet1(path: PathLike) -> list[Component]:
    with open_file(path) as source:
        return list(_Parser(source).components())


def _format(components: Iterable[Component], binary: bool) -> Iterator[bytes]:
    end = b"" if binary else b"\n"

    def number(value: float, dtype: type[np.int32 | np.float32]) -> bytes:
        values = np.array([[value]], dtype)
        return format_fields(values[0].view(np.int32)) if binary else format_rows(values, suffix=" ")

    yield (BINARY_MARK if binary else b"") + b"<Nnet> " + end
    for component in components:
        component.check()
        yield f"<{component.type}> ".encode()
        yield number(component.dim_out, np.int32) + number(component.dim_in, np.int32) + end
        for option, value in component.options.items():
            yield f"<{option}> ".encode() + number(value, np.int32 if option == "CellDim" else np.float32)
        for name, letters in _ARRAYS[component.type].items():
            values = component.arrays[name]
            if letters != "k":
                yield format_array(values.astype(np.float32), binary)
            elif binary:
                yield format_fields(len(values)) + values.astype("<i4").tobytes()
            else:
                yield format_rows(values[None], "[ ", " ]\n")
        yield b"<!EndOfComponent> " + end
    yield b"</Nnet> " + end


def write_nnet1(path: PathLike, components: Sequence[Component], *, binary: bool = True) -> None:
    with create_file(path) as file:
        file.writelines(_format(components, binary))
