"""Kaldi's nnet1 models, in text and binary, as a list of components."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from .kaldi_objects import BINARY_MARK, format_array, format_fields, is_binary, read_binary_array, read_fields
from .signatures import KALDI_MODELS, PROTOTYPE
from .source import MAX_OBJECT_BYTES, Array, FormatError, Source, format_rows, show
from .streams import PathLike, create_file, open_file

# Each component's arrays in the file's order. A letter stands for each size: see `Component.sizes`.
_LSTM = {
    "input_weight": "gi",
    "recurrent_weight": "gr",
    "bias": "g",
    "peephole_i": "c",
    "peephole_f": "c",
    "peephole_o": "c",
    "projection": "rc",
}
_ARRAYS: dict[str, dict[str, str]] = {
    "AffineTransform": {"weight": "oi", "bias": "o"},
    "LinearTransform": {"weight": "oi"},
    "Sigmoid": {},
    "Tanh": {},
    "Softmax": {},
    "HiddenSoftmax": {},
    "BlockSoftmax": {"blocks": "b"},
    "ParametricRelu": {"alpha": "o", "beta": "o"},
    "Dropout": {},
    "LengthNormComponent": {},
    "Splice": {"offsets": "k"},
    "Copy": {"columns": "o"},
    "AddShift": {"shift": "o"},
    "Rescale": {"scale": "o"},
    "RecurrentComponent": {"input_weight": "oi", "recurrent_weight": "oo", "bias": "o"},
    "LstmProjected": _LSTM,
    "BlstmProjected": _LSTM | {f"reverse_{name}": shape for name, shape in _LSTM.items()},
    "ConvolutionalComponent": {"Filters": "ft", "Bias": "f"},
    "MaxPoolingComponent": {},
    "AveragePoolingComponent": {},
    "ParallelComponent": {},
    "Rbm": {"weight": "oi", "visible_bias": "i", "bias": "o"},
}
_INTEGER_ARRAYS = {"blocks", "offsets", "columns"}
_LABELLED_ARRAYS = {"Filters", "Bias"}  # a token of that name comes first
_SAME_WIDTH = {
    "Sigmoid", "Tanh", "Softmax", "HiddenSoftmax", "BlockSoftmax", "ParametricRelu", "Dropout", "LengthNormComponent",
    "AddShift", "Rescale",
}  # fmt: skip
_PATCH, _POOL = ("PatchDim", "PatchStep", "PatchStride"), ("PoolSize", "PoolStep", "PoolStride")
_REQUIRED_OPTIONS = {
    "LstmProjected": ("CellDim",),
    "BlstmProjected": ("CellDim",),
    "ConvolutionalComponent": _PATCH,
    "MaxPoolingComponent": _POOL,
    "AveragePoolingComponent": _POOL,
}
_INTEGER_OPTIONS = {"CellDim", *_PATCH, *_POOL}
_OPTIONS = _INTEGER_OPTIONS | {
    "LearnRateCoef", "BiasLearnRateCoef", "MaxNorm", "CellClip", "DiffClip", "CellDiffClip", "GradClip", "ClipGradient",
    "AlphaLearnRateCoef", "BetaLearnRateCoef", "DropoutRate", "DropoutRetention",
}  # fmt: skip
_END = "!EndOfComponent"
_SPELLINGS = {name.lower(): name for name in (*_ARRAYS, *_OPTIONS, *_LABELLED_ARRAYS, "Nnet", "/Nnet", _END)} | {
    "lstmprojectedstreams": "LstmProjected",
    "blstmprojectedstreams": "BlstmProjected",
}
_MAX_NESTING = 16


@dataclass(eq=False)
class Component:
    """One component of a Kaldi nnet1 model.

    Attributes:
        type: Kaldi's token without its brackets, such as "AffineTransform".
        dim_in, dim_out: its widths.
        arrays: its parameters by name. Weights are `[dim_out, dim_in]`, and the `columns` of a Copy count from 1.
        options: its numbers, each by its token without the brackets.
        branches: the nested networks of a ParallelComponent.
    """

    type: str
    dim_in: int
    dim_out: int
    arrays: dict[str, Array] = field(default_factory=dict)
    options: dict[str, float] = field(default_factory=dict)
    branches: list[list[Component]] = field(default_factory=list)

    def sizes(self) -> dict[str, float]:
        """The sizes that the widths and options imply for the arrays, by their letters in `_ARRAYS`."""
        cells = self.options.get("CellDim", 0)
        sizes = {
            "i": self.dim_in,
            "o": self.dim_out,
            "c": cells,
            "g": 4 * cells,  # the four gates
            "r": self.dim_out / (2 if self.type == "BlstmProjected" else 1),  # one direction's output
            "k": self.dim_out / self.dim_in,  # spliced frames
            "b": np.size(self.arrays.get("blocks", ())),
        }
        if self.type == "ConvolutionalComponent":
            size, step, stride = (self.options[name] for name in _PATCH)
            sizes["f"] = self.dim_out / _window_count(stride, size, step)  # filters
            sizes["t"] = self.dim_in / stride * size  # the taps of one
        return sizes

    def check(self) -> None:
        """Raises a ValueError unless the widths, options and arrays agree."""
        for name in _REQUIRED_OPTIONS.get(self.type, ()):
            if self.options.get(name, 0) < 1:
                raise ValueError(f"<{self.type}> needs a positive <{name}>")
        if min(self.dim_in, self.dim_out) < 1 or not self._widths_fit():
            raise ValueError(f"<{self.type}> cannot go from width {self.dim_in} to {self.dim_out}")
        sizes = self.sizes()
        for name, letters in _ARRAYS[self.type].items():
            expected = tuple(int(size) if size % 1 == 0 else size for size in map(sizes.__getitem__, letters))
            if (shape := self.arrays[name].shape) != expected:
                raise ValueError(f"the {name} of <{self.type}> has the shape {shape}, not {expected}")
            if not np.isfinite(self.arrays[name]).all():
                raise ValueError(f"the {name} of <{self.type}> has a value that is not finite")
        if self.type == "BlockSoftmax" and ((blocks := self.arrays["blocks"]).sum() != self.dim_in or blocks.min() < 1):
            raise ValueError(f"the blocks of <BlockSoftmax> must be positive, and add up to its width {self.dim_in}")
        if self.type == "Copy" and not 1 <= self.arrays["columns"].min() <= self.arrays["columns"].max() <= self.dim_in:
            raise ValueError(f"the columns of <Copy> must lie between 1 and {self.dim_in}")

    def _widths_fit(self) -> bool:
        if self.type in ("MaxPoolingComponent", "AveragePoolingComponent"):
            size, step, stride = (self.options[name] for name in _POOL)
            return self.dim_out == stride * _window_count(self.dim_in / stride, size, step)
        if self.type == "ConvolutionalComponent":
            return self.dim_in % self.options["PatchStride"] == 0
        if self.type == "ParallelComponent":
            ends = [(branch[0].dim_in, branch[-1].dim_out) for branch in self.branches if branch]
            return len(ends) == len(self.branches) and [*map(sum, zip(*ends, strict=True))] == [
                self.dim_in,
                self.dim_out,
            ]
        return self.type not in _SAME_WIDTH or self.dim_in == self.dim_out


def _window_count(length: float, size: float, step: float) -> int:
    if size > length or (length - size) % step:
        raise ValueError(f"windows of {size} in steps of {step} do not cover a length of {length:g} exactly")
    return int((length - size) // step) + 1


class _Parser:
    def __init__(self, source: Source) -> None:
        source.skip_mark()
        self.source = source
        self.binary = is_binary(source)
        self._unread: list[str] = []  # a token that was read too early

    def next_byte(self) -> bytes:
        return self.source.peek() if self.binary else self.source.skip_space()

    def word(self) -> bytes:
        word = self.source.word()
        if self.binary and word:
            self.source.read(1)
        return word

    def token(self) -> str:
        """The next token without its brackets, in the usual spelling if it is a known one. Nothing at the end."""
        if self._unread:
            return self._unread.pop()
        start, word = self.source.offset, self.word()
        if word and not (word.startswith(b"<") and word.endswith(b">") and len(word) > 2):
            raise self.source.error(f"expected an nnet1 token, not {show(word)}", start)
        name = word[1:-1].decode(errors="replace")
        return _SPELLINGS.get(name.lower(), name)

    def expect(self, name: str) -> None:
        if (found := self.token()).lower() != name.lower():
            raise self.source.error(f"expected <{name}>, not <{found}>" if found else "the file is cut short")

    def number(self, dtype: type[np.int32 | np.float32]) -> float:
        source = self.source
        if self.binary and dtype is np.float32 and source.peek() == b"\x08":  # from a Kaldi built for double precision
            return np.frombuffer(source.read(9), "<f8", offset=1).item()
        if self.binary:
            return read_fields(source, 1).view(dtype).item()
        if not (word := source.word()):
            raise source.error("expected a number; the file is cut short")
        return source.numbers(word, dtype)[0].item()

    def read_through(self, end: bytes) -> bytes:
        """Everything up to the next `end`, and that too."""
        source, start, data = self.source, self.source.offset, bytearray()
        while not data.endswith(end):
            if not (ahead := source.head()) or len(data) > MAX_OBJECT_BYTES:
                raise source.error(f"no `{end.decode()}` follows; the file is cut short or corrupt", start)
            data += source.read(ahead.find(end[-1:]) + 1 or len(ahead))
        return bytes(data)

    def array(self, name: str, rank: int) -> Array:
        source, dtype = self.source, np.int32 if name in _INTEGER_ARRAYS else np.float32
        if name in _LABELLED_ARRAYS:
            self.expect(name)
        elif self._unread:
            raise source.error(f"expected the {name} or a known option, not <{self.token()}>")
        if self.binary and dtype is np.int32:
            return source.array(np.dtype("<i4"), int(self.number(np.int32)))
        if self.binary:
            with np.errstate(over="ignore", invalid="ignore"):
                return read_binary_array(source).astype(np.float32, copy=False)
        # Unlike an archive's, these arrays may share a line with whatever follows.
        if (first := self.next_byte()) != b"[":
            raise source.error(f"expected `[`, not {show(source.word())}" if first else "the file is cut short")
        start, text = source.offset, self.read_through(b"]")[1:-1]
        rows = [row for row in text.replace(b";", b"\n").splitlines() if row.strip()]
        return source.rows(rows, dtype, start) if rank == 2 and rows else source.numbers(text, dtype)

    def options(self) -> dict[str, float]:
        options = {}
        while self.next_byte() == b"<":
            if (name := self.token()) not in _OPTIONS:
                self._unread.append(name)
                break
            options[name] = self.number(np.int32 if name in _INTEGER_OPTIONS else np.float32)
        return options

    def component(self, name: str, depth: int) -> list[Component]:
        """One component, or for an RBM the affine transform and the sigmoid that compute its hidden units."""
        source, start = self.source, self.source.offset
        if name not in _ARRAYS or self.next_byte() == b"<":
            raise self.refusal(name)
        source.subject = f"<{name}>"
        dim_out, dim_in = int(self.number(np.int32)), int(self.number(np.int32))
        component = Component(name, dim_in, dim_out)
        units = [self.word(), self.word()] if name == "Rbm" else []  # visible, hidden
        if not set(units) <= {b"bern", b"gauss"}:
            raise source.error("the units of an RBM must be `bern` or `gauss`", start)
        if name == "ParallelComponent":
            component.branches = self.branches(depth + 1)
        component.options = self.options()
        component.arrays = {array: self.array(array, len(letters)) for array, letters in _ARRAYS[name].items()}
        try:
            component.check()
        except ValueError as error:
            raise source.error(str(error), start) from None
        source.subject = ""
        if name != "Rbm":
            return [component]
        affine = Component("AffineTransform", dim_in, dim_out, {k: component.arrays[k] for k in ("weight", "bias")})
        return [affine, Component("Sigmoid", dim_out, dim_out)] if units[1] == b"bern" else [affine]

    def branches(self, depth: int) -> list[list[Component]]:
        if depth > _MAX_NESTING:
            raise self.source.error(f"networks are nested more than {_MAX_NESTING} deep")
        self.expect("NestedNnetCount")
        branches = []
        for _ in range(int(self.number(np.int32))):
            self.expect("NestedNnet")
            self.number(np.int32)
            branches.append(self.network(depth))
        self.expect("/ParallelComponent")
        return branches

    def network(self, depth: int = 0) -> list[Component]:
        """Up to </Nnet>, where Kaldi stops too. Old files have no <Nnet> and </Nnet>, and just end."""
        components: list[Component] = []
        opened = False
        while (name := self.token()) != "/Nnet":
            if not name:
                if opened or not components:
                    raise self.source.error("expected </Nnet>; the file is cut short")
                break
            opened |= name == "Nnet"
            if name not in ("Nnet", _END):
                read = self.component(name, depth)
                if components and (width := components[-1].dim_out) != read[0].dim_in:
                    raise self.source.error(f"<{name}> takes width {read[0].dim_in}, but is given {width}")
                components += read
        return components

    def refusal(self, name: str) -> FormatError:
        """The error for a token that does not start a component that we can read. It names any other kind of file."""
        kind = PROTOTYPE if name in _ARRAYS else KALDI_MODELS.get(name)
        if name == "TransitionModel":  # the acoustic model, if there is one, follows it
            self.read_through(b"</TransitionModel> " if self.binary else b"</TransitionModel>")
            following = self.token()
            alone = "a Kaldi transition model (the network that goes with it is usually final.nnet)"
            kind = KALDI_MODELS.get("NumComponents" if following == "Nnet" else following, alone)
        if kind:
            return FormatError(f"{self.source.name}: this is {kind}, not an nnet1 model")
        return self.source.error(f"the component <{name}> is not supported; these are: {', '.join(_ARRAYS)}")


def read_nnet1(path: PathLike) -> list[Component]:
    """The components of the nnet1 model or feature transform at `path`, under the names that Kaldi writes today."""
    with open_file(path) as source:
        return _Parser(source).network()


def _format(components: Iterable[Component], binary: bool) -> Iterator[bytes]:
    end = b"" if binary else b"\n"

    def number(value: float, dtype: type[np.int32 | np.float32] = np.int32) -> bytes:
        values = np.array([[value]], dtype)
        return format_fields(values[0].view(np.int32)) if binary else format_rows(values, suffix=" ")

    yield b"<Nnet> " + end
    for component in components:
        component.check()
        if component.type == "Rbm":
            raise ValueError("write an RBM as an AffineTransform and a Sigmoid")
        yield f"<{component.type}> ".encode() + number(component.dim_out) + number(component.dim_in) + end
        if component.branches:
            yield b"<NestedNnetCount> " + number(len(component.branches)) + end
            for position, branch in enumerate(component.branches, 1):
                yield b"<NestedNnet> " + number(position) + end
                yield from _format(branch, binary)
            yield b"</ParallelComponent> "
        for option, value in component.options.items():
            yield f"<{option}> ".encode() + number(value, np.int32 if option in _INTEGER_OPTIONS else np.float32)
        for name in _ARRAYS[component.type]:
            values = component.arrays[name]
            if name in _LABELLED_ARRAYS:
                yield f"<{name}> ".encode()
            if name not in _INTEGER_ARRAYS:
                yield format_array(values.astype(np.float32), binary)
            elif binary:
                yield format_fields(len(values)) + values.astype("<i4").tobytes()
            else:
                yield format_rows(values[None], "[ ", " ]\n")
        yield f"<{_END}> ".encode() + end
    yield b"</Nnet> " + end


def write_nnet1(path: PathLike, components: Sequence[Component], *, binary: bool = True) -> None:
    """Writes `components` to `path` as an nnet1 model, whole or not at all: in Kaldi's `binary` form, or as text."""
    with create_file(path) as file:
        file.write(BINARY_MARK if binary else b"")
        file.writelines(_format(components, binary))
