"""NERV's matrix classes: its methods and argument order, over a tensor's memory and with no autograd."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from .io.nerv import format_text_matrix, read_text_matrix
from .io.streams import PathLike, create_file
from .ops import ACTIVATIONS, bare, raise_faults
from .ops._modes import detached, in_forward_ad, refuse_tangents
from .ops._op import mark_written
from .ops._torch_private import eager

_SIGMOID, _TANH, _RELU = (ACTIVATIONS[name].code for name in ("sigmoid", "tanh", "relu"))
_EAGER = SimpleNamespace(**{name: eager(kernel) for name, kernel in vars(bare).items()})
_is_traced = torch.compiler.is_dynamo_compiling


class Matrix:
    """A matrix that shares the memory of `tensor`. A method such as `y.add(a, b, 1, 1)` writes into `y`.

    Make one with a subclass, such as `MMatrixFloat(nrow, ncol)`, which is filled with zeros, or with `Matrix.wrap`.

    In the methods' docstrings, this matrix is `R x C`. So are their matrix arguments, unless they say otherwise, and
    those may also be tensors. A method that "sets" this matrix returns nothing. Indices start at 0.
    """

    __slots__ = ("_dim", "tensor")
    _kind: ClassVar[tuple[str, torch.dtype] | None] = None

    tensor: Tensor
    _dim: int

    def __init__(self, nrow: int, ncol: int) -> None:
        device, dtype = self._required_kind()
        self.tensor, self._dim = torch.zeros(nrow, ncol, dtype=dtype, device=device), 2

    @classmethod
    def _required_kind(cls) -> tuple[str, torch.dtype]:
        if cls._kind is None:
            raise TypeError("use MMatrixFloat, CuMatrixFloat or another of the five classes, or Matrix.wrap(tensor)")
        if cls._kind[0] == "cuda" and not torch.cuda.is_available():
            host = _CLASSES["cpu", cls._kind[1]].__name__
            raise RuntimeError(f"{cls.__name__} needs a CUDA GPU, and torch {torch.__version__} sees none; use {host}")
        return cls._kind

    @classmethod
    def wrap(cls, values: Tensor | np.ndarray | Matrix) -> Matrix:
        """A matrix over the memory of `values`, in the class that fits their device and dtype. A vector is one row."""
        tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else _tensor(values)
        if tensor.dim() not in (1, 2):
            raise ValueError(f"a matrix has one or two dimensions, not the shape {list(tensor.shape)}")
        fitting = _CLASSES.get((tensor.device.type, tensor.dtype), Matrix)
        if not issubclass(fitting, cls):
            raise TypeError(f"{cls.__name__} cannot share the memory of {tensor.dtype} on {tensor.device}")
        return _over(fitting, tensor if tensor.dim() == 2 else tensor[None], tensor.dim())

    # Shape and elements

    def nrow(self) -> int:
        """The number of rows."""
        return self.tensor.shape[0]

    def ncol(self) -> int:
        """The number of columns."""
        return self.tensor.shape[1]

    def dim(self) -> int:
        """2, or 1 for a row taken with `m[i]`."""
        return self._dim

    def get_elem(self, index: int) -> float:
        """Element `index` of the matrix taken as one vector."""
        value = self.tensor[self._position(index)].item()
        raise_faults()
        return value

    def set_elem(self, index: int, value: float) -> None:
        """Sets element `index` of the matrix, taken as one vector, to `value`."""
        self._target("set_elem")[self._position(index)] = value

    def _position(self, index: int) -> tuple[int, int]:
        return divmod(_within(index, self.tensor.numel()), self.ncol())

    def __len__(self) -> int:
        return self.nrow() if self._dim == 2 else self.ncol()

    def __getitem__(self, index: int) -> Any:
        """A view of a row or, of such a row, an element."""
        if self._dim == 1:
            return self.get_elem(index)
        return _over(type(self), self.tensor.narrow(0, _within(index, self.nrow()), 1), 1)

    def __setitem__(self, index: int, value: Any) -> None:
        if self._dim == 1:
            self.set_elem(index, value)
        else:
            self[index].copy_from(value)

    def numpy(self) -> np.ndarray:
        """The values: this matrix's own memory on the host, and a copy from the GPU."""
        values = self.tensor.detach().cpu()
        raise_faults()
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        values = self.numpy() if self._dim == 2 else self.numpy()[0]
        return values.astype(dtype or values.dtype, copy=bool(copy))

    def __repr__(self) -> str:
        values = np.array2string(
            self.numpy(), max_line_width=1 << 20, precision=8, floatmode="fixed", suppress_small=True
        )
        lines = [line.strip("[] ") for line in values.splitlines()]
        return "\n".join([*lines, f"[nerv.{type(self).__name__} {self.nrow()} x {self.ncol()}]"])

    # New matrices

    def create(self) -> Self:
        """An uninitialised matrix of the same class and shape."""
        return _over(type(self), self.tensor.new_empty(self.tensor.shape))

    def trans(self) -> Self:
        """A transposed copy, `C x R`."""
        return _over(type(self), detached("trans", self.tensor).t().clone(memory_format=torch.contiguous_format))

    def __add__(self, other: Matrix) -> Self:
        result = self.create()
        result.add(self, other, 1, 1)
        return result

    def __sub__(self, other: Matrix) -> Self:
        result = self.create()
        result.add(self, other, 1, -1)
        return result

    def __mul__(self, other: Matrix) -> Self:
        """The matrix product."""
        result = self._new(self.nrow(), _tensor(other).shape[-1])
        result.mul(self, other, 1, 0)
        return result

    __matmul__ = __mul__

    def rowsum(self) -> Self:
        """The sum of each row, as a new `R x 1` matrix."""
        result = self._new(self.tensor.shape[0], 1)
        _kernels().rowsum(self.tensor, result.tensor)
        return result

    def colsum(self) -> Self:
        """The sum of each column, as a new `1 x C` matrix."""
        result = self._new(1, self.tensor.shape[1])
        _kernels().colsum(self.tensor, result.tensor)
        return result

    def rowmax(self) -> Self:
        """The maximum of each row, as a new `R x 1` matrix."""
        result = self._new(self.tensor.shape[0], 1)
        _kernels().rowmax(self.tensor, result.tensor)
        return result

    def rowmax_idx(self) -> tuple[Self, Matrix]:
        """Each row's maximum, and the first column that holds it, as two new `R x 1` matrices."""
        rows = self.tensor.shape[0]
        values, positions = self._new(rows, 1), self._new_counts(rows, 1)
        _kernels().rowmax_idx(self.tensor, values.tensor, positions.tensor)
        return values, positions

    def colsame(self, other: Matrix) -> Matrix:
        """For each column, the number of rows in which this matrix equals `other`, as a new `1 x C` matrix."""
        result = self._new_counts(1, self.tensor.shape[1])
        _kernels().colsame(self.tensor, _tensor(other), result.tensor)
        return result

    def decompress(self, ncol: int) -> Self:
        """The one-hot matrix, `R x ncol`, of this column of class ids."""
        result = self._new(self.tensor.numel(), ncol)
        _kernels().decompress(self.tensor, None, result.tensor)
        return result

    def _new(self, nrow: int, ncol: int) -> Self:
        return _over(type(self), self.tensor.new_empty(nrow, ncol))

    def _new_counts(self, nrow: int, ncol: int) -> Matrix:
        """A matrix of this class, unless its elements are too short to count with."""
        if self._kind is None:
            return Matrix.wrap(self.tensor.new_empty(nrow, ncol, dtype=torch.float32))
        return self._new(nrow, ncol)

    # Writing into this matrix

    def _target(self, method: str) -> Tensor:
        mark_written(method, self.tensor)
        return self.tensor

    def fill(self, value: float) -> None:
        """Sets every element to `value`."""
        self._target("fill").fill_(value)

    def generate(self, function: Callable[[int, int], float]) -> None:
        """Sets `self[i][j] = function(i, j)`."""
        values = [function(i, j) for i in range(self.nrow()) for j in range(self.ncol())]
        self._target("generate").copy_(torch.tensor(values, dtype=self.tensor.dtype).view(self.tensor.shape))

    def rand_uniform(self) -> None:
        """Sets each element to a draw from [0, 1), with torch's generator."""
        self._target("rand_uniform").uniform_()

    def clip(self, low: float, high: float) -> None:
        """Clamps every element to `[low, high]`."""
        if low > high:
            raise ValueError(f"clip: the lower bound {low} is above the upper bound {high}")
        self._target("clip").clamp_(low, high)

    def diagonalize(self) -> None:
        """Sets everything off the diagonal to zero."""
        self._target("diagonalize").triu_().tril_()

    def add(self, a: Matrix, b: Matrix, alpha: float, beta: float) -> None:
        """Sets this matrix to `alpha a + beta b`. A term whose factor is 0 is not read."""
        _kernels().add(_tensor(a), _tensor(b), alpha, beta, self._target("add"))

    def mul(self, a: Matrix, b: Matrix, alpha: float, beta: float, ta: str = "N", tb: str = "N") -> None:
        """Sets this matrix to `alpha a @ b + beta self`, for `a` of `R x K` and `b` of `K x C`.

        "T" for `ta` or `tb` means that that factor is given transposed.
        """
        left, right = self._factor(a, ta), self._factor(b, tb)
        if left.shape[1] != right.shape[0] or self.tensor.shape != (left.shape[0], right.shape[1]):
            raise RuntimeError(f"mul: {_show(left)} @ {_show(right)} does not give {_show(self.tensor)}")
        self._target("mul").addmm_(left, right, alpha=alpha, beta=beta)

    def _factor(self, matrix: Matrix, transpose: str) -> Tensor:
        if transpose not in ("N", "T"):
            raise ValueError(f'mul: expected "N" or "T", got {transpose!r}')
        tensor = self._alike("mul", matrix)
        return tensor.t() if transpose == "T" else tensor

    def add_row(self, row: Matrix, beta: float) -> None:
        """Adds `beta` times `row`, which is `1 x C`, to every row."""
        _kernels().add_row(self.tensor, _tensor(row), beta, self._target("add_row"))

    def mul_elem(self, a: Matrix, b: Matrix) -> None:
        """Sets this matrix to `a * b`, element by element."""
        _kernels().mul_elem(_tensor(a), _tensor(b), self._target("mul_elem"))

    def log_elem(self, a: Matrix) -> None:
        """Sets this matrix to the logarithm of `a`, whose values are first raised to the smallest normal float32."""
        _kernels().log_elem(_tensor(a), self._target("log_elem"))

    def sigmoid(self, a: Matrix) -> None:
        """Sets this matrix to the sigmoid of `a`."""
        _kernels().bias_act(_tensor(a), None, _SIGMOID, self._target("sigmoid"))

    def sigmoid_grad(self, err: Matrix, output: Matrix) -> None:
        """Sets this matrix to the gradient of a sigmoid's input, from its `output` and that output's gradient `err`."""
        _kernels().act_grad(_tensor(err), _tensor(output), _SIGMOID, self._target("sigmoid_grad"))

    def tanh(self, a: Matrix) -> None:
        """Sets this matrix to the tanh of `a`."""
        _kernels().bias_act(_tensor(a), None, _TANH, self._target("tanh"))

    def tanh_grad(self, err: Matrix, output: Matrix) -> None:
        """Sets this matrix to the gradient of a tanh's input, from its `output` and that output's gradient `err`."""
        _kernels().act_grad(_tensor(err), _tensor(output), _TANH, self._target("tanh_grad"))

    def relu(self, a: Matrix) -> None:
        """Sets this matrix to `max(a, 0)`."""
        _kernels().bias_act(_tensor(a), None, _RELU, self._target("relu"))

    def relu_grad(self, err: Matrix, output: Matrix) -> None:
        """Sets this matrix to the gradient of a ReLU's input, from its `output` and that output's gradient `err`."""
        _kernels().act_grad(_tensor(err), _tensor(output), _RELU, self._target("relu_grad"))

    def softmax(self, a: Matrix) -> Matrix:
        """Sets this matrix to the softmax of each row of `a`, and returns each row's argmax, `R x 1`."""
        argmax = self._new_counts(self.tensor.shape[0], 1)
        _kernels().softmax(_tensor(a), self._target("softmax"), argmax.tensor)
        return argmax

    def thres_mask(self, a: Matrix, threshold: float, low: float, high: float) -> None:
        """Sets this matrix to `low` where `a < threshold`, and to `high` elsewhere."""
        _kernels().thres_mask(_tensor(a), threshold, low, high, self._target("thres_mask"))

    def prefixsum_row(self, a: Matrix) -> None:
        """Sets `self[i][j] = a[i][0] + ... + a[i][j]`."""
        source = self._alike("prefixsum_row", a)
        if source.shape != self.tensor.shape:
            raise RuntimeError(f"prefixsum_row: the sums of {_show(source)} do not fit {_show(self.tensor)}")
        torch.cumsum(source, 1, out=self._target("prefixsum_row"))

    def scale_rows_by_row(self, row: Matrix) -> None:
        """`self[i][j] *= row[j]`, where `row` is `1 x C`."""
        _kernels().scale_rows_by_row(self.tensor, _tensor(row), self._target("scale_rows_by_row"))

    def scale_row(self, row: Matrix) -> None:
        """NERV's earlier name for `scale_rows_by_row(row)`."""
        self.scale_rows_by_row(row)

    def scale_rows_by_col(self, col: Matrix) -> None:
        """`self[i][j] *= col[i]`, where `col` is `R x 1`."""
        _kernels().scale_rows_by_col(self.tensor, _tensor(col), self._target("scale_rows_by_col"))

    def set_values_by_mask(self, mask: Matrix, value: float) -> None:
        """Fills with `value` the rows for which `mask`, a vector of R, is 0."""
        _kernels().mask_rows(self.tensor, _tensor(mask).bool(), value, self._target("set_values_by_mask"))

    def expand_frm(self, a: Matrix, context: int, offsets: Tensor | None = None) -> None:
        """Sets row `i` to rows `i - context` to `i + context` of `a` side by side, with the edge rows repeated.

        `a` is `R x C / (2 context + 1)`. With `offsets`, int64 `[B + 1]` from 0 to R, each utterance has its own edges.
        """
        _kernels().expand_frm(_tensor(a), context, offsets, self._target("expand_frm"))

    def rearrange_frm(self, a: Matrix, step: int) -> None:
        """Sets `self[i][j] = a[i][j // step + j % step * (C // step)]`."""
        _kernels().rearrange_frm(_tensor(a), step, self._target("rearrange_frm"))

    def update_select_rows(self, err: Matrix, idx: Matrix, alpha: float, beta: float) -> None:
        """For each listed `r`, sets `self[r] = (1 - alpha beta) self[r] + alpha (sum of the rows of err with idx r)`.

        `err` is `N x C`, and `idx` is a vector of N.
        """
        ids = _tensor(idx).to(self.tensor.device)
        _kernels().update_select_rows(_tensor(err), ids, alpha, beta, self._target("update_select_rows"))

    def _alike(self, method: str, matrix: Matrix) -> Tensor:
        """An argument for one of ATen's ops, which must have this matrix's dtype and device."""
        tensor = _tensor(matrix)
        if tensor.dim() != 2 or tensor.dtype != self.tensor.dtype or tensor.device != self.tensor.device:
            raise RuntimeError(f"{method}: {_show(tensor)} does not go with {_show(self.tensor)}")
        return self._apart(tensor)

    def _apart(self, tensor: Tensor) -> Tensor:
        """`tensor`, outside autograd, and copied if writing into this matrix might change it."""
        tensor = detached("Matrix", tensor) if tensor.requires_grad else tensor
        (begin, end), (own_begin, own_end) = _addresses(tensor), _addresses(self.tensor)
        return tensor.clone() if begin < own_end and own_begin < end else tensor

    # Copies

    def copy_from(self, b: Matrix, b_begin: int = 0, b_end: int | None = None, a_begin: int = 0) -> None:
        """Copies rows `[b_begin, b_end)` of `b`, from any device, to the rows from `a_begin` on. They may overlap."""
        source, target = Matrix.wrap(b).tensor, self.tensor
        b_end = len(source) if b_end is None else b_end
        a_end = a_begin + b_end - b_begin
        if not (0 <= b_begin < b_end <= len(source) and a_begin >= 0 and a_end <= len(target)):
            raise ValueError(
                f"invalid copy interval: rows [{b_begin}, {b_end}) of {len(source)} "
                f"to rows [{a_begin}, {a_end}) of {len(target)}"
            )
        if source.shape[1] != target.shape[1] or not torch.can_cast(source.dtype, target.dtype):
            raise RuntimeError(f"copy_from: the rows of {_show(source)} do not fit {_show(target)}")
        rows = self._target("copy_from")[a_begin:a_end]
        rows.copy_(_over(Matrix, rows)._apart(source[b_begin:b_end]))
        raise_faults()

    copy_fromh = copy_fromd = copy_from

    def copy_to(self, b: Matrix, a_begin: int = 0, a_end: int | None = None, b_begin: int = 0) -> None:
        """Copies rows `[a_begin, a_end)` to the rows of `b` from `b_begin` on. `b` has C columns, on any device."""
        Matrix.wrap(b).copy_from(self, a_begin, a_end, b_begin)

    copy_toh = copy_tod = copy_to

    @classmethod
    def new_from_host(cls, matrix: Matrix | np.ndarray) -> Self:
        """A copy of `matrix` in this class."""
        result = cls(*Matrix.wrap(matrix).tensor.shape)
        if result.nrow():
            result.copy_from(Matrix.wrap(matrix))
        return result

    def new_to_host(self) -> Matrix:
        """A copy in the host's memory, with the same dtype."""
        copy = detached("new_to_host", self.tensor).to("cpu", copy=True)
        raise_faults()
        return Matrix.wrap(copy)

    def copy_rows_by_idx(self, b: Matrix, idx: Matrix, begin: int = 0) -> None:
        """Sets `self[i] = b[idx[begin + i]]`, where `b` has C columns and `idx` is a vector.

        Rows on another device are gathered there, and come in one transfer.
        """
        source, ids, target = _tensor(b), _tensor(idx), self._target("copy_rows_by_idx")
        rows, listed = target.shape[0], ids.numel()
        if begin or rows != listed:
            if begin < 0 or begin + rows > listed or listed not in ids.shape:
                raise ValueError(f"invalid copy interval: entries [{begin}, {begin + rows}) of the vector {_show(ids)}")
            ids = ids.narrow(ids.shape.index(listed), begin, rows)
        device = source.device
        ids = ids if ids.device == device else ids.to(device)
        if device == target.device:
            return _kernels().copy_rows_by_idx(source, ids, target)
        gathered = torch.empty(target.shape, dtype=target.dtype, device=device, pin_memory=source.is_cpu)
        _kernels().copy_rows_by_idx(source, ids, gathered)
        target.copy_(gathered, non_blocking=source.is_cpu)
        raise_faults()

    copy_rows_fromh_by_idx = copy_rows_fromd_by_idx = copy_rows_by_idx

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """The matrix that `save` wrote to `path`, in this class."""
        device, dtype = cls._required_kind()
        values = torch.from_numpy(read_text_matrix(path, np.float64))
        if not dtype.is_floating_point and not _are_exact_integers(values):
            raise ValueError(f"{path}: {cls.__name__} reads only whole numbers below 2^53")
        return _over(cls, values.to(device, dtype))

    def save(self, path: PathLike) -> None:
        """Writes `nrow ncol` and the values to `path` as text, with the digits that read back to the same bits."""
        with create_file(path) as file:
            file.write(format_text_matrix(self.numpy()))


class CuMatrixFloat(Matrix):
    """`CuMatrixFloat(nrow, ncol)` is a `Matrix` of float32 zeros on the current GPU."""

    __slots__ = ()
    _kind = ("cuda", torch.float32)


class CuMatrixDouble(Matrix):
    """`CuMatrixDouble(nrow, ncol)` is a `Matrix` of float64 zeros on the current GPU."""

    __slots__ = ()
    _kind = ("cuda", torch.float64)


class MMatrixFloat(Matrix):
    """`MMatrixFloat(nrow, ncol)` is a `Matrix` of float32 zeros on the host."""

    __slots__ = ()
    _kind = ("cpu", torch.float32)


class MMatrixDouble(Matrix):
    """`MMatrixDouble(nrow, ncol)` is a `Matrix` of float64 zeros on the host."""

    __slots__ = ()
    _kind = ("cpu", torch.float64)


class MMatrixInt(Matrix):
    """`MMatrixInt(nrow, ncol)` is a `Matrix` of int64 zeros on the host.

    Its arithmetic runs in float64, and raises unless every value is a whole number below 2^53.
    """

    __slots__ = ()
    _kind = ("cpu", torch.int64)

    def create(self) -> Self:
        return self._new(*self.tensor.shape)

    def _new(self, nrow: int, ncol: int) -> Self:
        return type(self)(nrow, ncol)  # zeros: uninitialised values could be refused as too large

    @classmethod
    def perm_gen(cls, n: int) -> Self:
        """A random permutation of 0 to `n - 1` as one row, from torch's generator."""
        return _over(cls, torch.randperm(n, device="cpu")[None])


def _through_double(method: Callable[..., Any], writes: bool) -> Callable[..., Any]:
    """A method of MMatrixInt, from that of MMatrixDouble."""

    def exactly(matrix: Matrix, dtype: torch.dtype) -> Matrix:
        if not _are_exact_integers(matrix.tensor):
            raise ValueError(f"{method.__name__}: an MMatrixInt computes only with whole numbers below 2^53")
        return Matrix.wrap(matrix.tensor.to(dtype))

    def widened(value: Any) -> Any:
        return exactly(value, torch.float64) if isinstance(value, MMatrixInt) else value

    @functools.wraps(method)
    def run(self: MMatrixInt, *args: Any, **options: Any) -> Any:
        double = widened(self)
        result = method(double, *map(widened, args), **{name: widened(value) for name, value in options.items()})
        if writes:
            self._target(method.__name__).copy_(exactly(double, torch.int64).tensor)
            return None
        if isinstance(result, tuple):
            return tuple(exactly(part, torch.int64) for part in result)
        return exactly(result, torch.int64)

    return run


_REDUCTIONS = "rowsum colsum rowmax rowmax_idx"
_ARITHMETIC = (
    "add mul add_row mul_elem clip relu relu_grad thres_mask scale_rows_by_row scale_rows_by_col set_values_by_mask "
    "expand_frm rearrange_frm update_select_rows"
)
for _name in f"{_REDUCTIONS} {_ARITHMETIC}".split():
    setattr(MMatrixInt, _name, _through_double(getattr(Matrix, _name), _name in _ARITHMETIC.split()))

_CLASSES = {cls._kind: cls for cls in Matrix.__subclasses__()}


def _kernels() -> SimpleNamespace:
    return _CHECKED if in_forward_ad() else bare if _is_traced() else _EAGER


def _run_without_tangents(name: str, *args: Any) -> None:
    refuse_tangents(name, *args)
    getattr(bare, name)(*args)


_CHECKED = SimpleNamespace(**{name: functools.partial(_run_without_tangents, name) for name in vars(bare)})


def _over(cls: type[Any], tensor: Tensor, dim: int = 2) -> Any:
    matrix = object.__new__(cls)
    matrix.tensor, matrix._dim = tensor, dim
    return matrix


def _tensor(matrix: Matrix | Tensor) -> Tensor:
    if isinstance(matrix, Matrix):
        return matrix.tensor
    if isinstance(matrix, Tensor):
        return matrix
    raise TypeError(f"expected a matrix or a tensor, got {type(matrix).__name__}")


def _within(index: int, count: int) -> int:
    if not 0 <= operator.index(index) < count:
        raise IndexError(f"index {index} is outside [0, {count})")
    return index


def _addresses(matrix: Tensor) -> tuple[int, int]:
    """From the first byte of a matrix to the one past its last."""
    (rows, cols), (row_stride, col_stride), begin = matrix.shape, matrix.stride(), matrix.data_ptr()
    return begin, begin + ((rows - 1) * row_stride + (cols - 1) * col_stride + 1) * matrix.itemsize


def _are_exact_integers(values: Tensor) -> bool:
    return bool(((values > -(2**53)) & (values < 2**53) & (values == values.round())).all())


def _show(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)} on {tensor.device}"
