"""Parameters at rest: named matrices, and the repository that loads and saves them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..io.nerv import Chunk, read_nerv, write_nerv
from ..io.streams import PathLike


class Param:
    """A parameter: the matrix `trans`, under the name `id`.

    Args:
        trans: a tensor, NERV matrix or array. A vector becomes one row.
        info: any metadata, which is kept in a NERV chunk file's header.
        frozen: whether training leaves it alone.
        rate: a factor on its learning rate.
    """

    type: ClassVar[str] = "nerv.MatrixParam"

    def __init__(self, id: str, trans: Any, *, info: Any = None, frozen: bool = False, rate: float = 1.0) -> None:
        self.id = id
        self.trans: Tensor = torch.atleast_2d(torch.as_tensor(getattr(trans, "tensor", trans)).detach())
        self.info = info
        self.frozen, self.rate = frozen, rate
        if self.trans.dim() != 2:
            raise ValueError(f"parameter {id!r} must be a matrix, not {list(self.trans.shape)}")
        if not 0 <= rate < math.inf:
            raise ValueError(f"the rate of parameter {id!r} must be finite and not negative, not {rate}")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.id!r}, {self.trans.shape[0]} x {self.trans.shape[1]})"


class MatrixParam(Param):
    """A `Param` of any shape."""


class LinearTransParam(MatrixParam):
    """A `Param` that is a weight, `[dim_in, dim_out]`."""

    type = "nerv.LinearTransParam"


class BiasParam(MatrixParam):
    """A `Param` that is one row, and gets no weight decay."""

    type = "nerv.BiasParam"


_CLASSES = {cls.type: cls for cls in (MatrixParam, LinearTransParam, BiasParam)}
_TRAINING = "nerv_torch"  # the key, in a chunk's `info` table, of the settings that NERV has no place for


def _to_chunk(param: Param) -> Chunk:
    values = param.trans.detach().to("cpu", torch.promote_types(param.trans.dtype, torch.float32))
    info = param.info
    if param.frozen or param.rate != 1:
        settings = {"rate": float(param.rate), "frozen": bool(param.frozen)}
        if info is None or isinstance(info, Mapping):
            info = {**(info or {}), _TRAINING: settings}
        else:
            info = {_TRAINING: {**settings, "info": info}}
    return Chunk(param.id, param.type, [values.numpy()], {} if info is None else {"info": info})


def _from_chunk(chunk: Chunk, path: PathLike) -> Param:
    info, kind = chunk.metadata.get("info"), _CLASSES[chunk.type]
    if not (isinstance(info, dict) and _TRAINING in info):
        return kind(chunk.id, chunk.matrix, info=info)
    match info.pop(_TRAINING):
        case {"rate": int() | float() as rate, "frozen": bool(frozen)} as settings if 0 <= rate < math.inf:
            return kind(chunk.id, chunk.matrix, info=settings.get("info", info or None), frozen=frozen, rate=rate)
        case other:
            raise ValueError(
                f"{path}: info.{_TRAINING} of {chunk.id!r} needs a rate from 0 and frozen, not {other!r:.80}"
            )


class ParamRepo(Mapping[str, Param]):
    """A mapping from id to `Param`, which starts with `params`.

    The attribute `foreign` holds a file's chunks of other types, which `save` writes back as they were.
    """

    def __init__(self, params: Iterable[Param] | Mapping[str, Param] = ()) -> None:
        self._params: dict[str, Param] = {}
        self.foreign: dict[str, Chunk] = {}
        for param in params.values() if isinstance(params, Mapping) else params:
            self.add(param)

    def add(self, param: Param) -> None:
        """Adds `param`. An id that is already here is a ValueError."""
        if param.id in self._params or param.id in self.foreign:
            raise ValueError(f"two parameters have the id {param.id!r}")
        self._params[param.id] = param

    @classmethod
    def load(cls, *paths: PathLike, dtype: torch.dtype = torch.float32) -> ParamRepo:
        """The parameters of the NERV chunk files at `paths`, in `dtype`, which is float32 or float64."""
        repo = cls()
        for path in paths:
            for id, chunk in read_nerv(path, torch.empty(0, dtype=dtype).numpy().dtype).items():
                if id in repo or id in repo.foreign:
                    raise ValueError(f"{path}: an earlier file has a parameter {id!r} too")
                if chunk.type in _CLASSES:
                    repo.add(_from_chunk(chunk, path))
                else:
                    repo.foreign[id] = chunk
        return repo

    def save(self, path: PathLike) -> None:
        """Writes a NERV chunk file at `path`, whole or not at all."""
        write_nerv(path, [*map(_to_chunk, self.values()), *self.foreign.values()])

    def __getitem__(self, id: str) -> Param:
        return self._params[id]

    def __iter__(self) -> Iterator[str]:
        return iter(self._params)

    def __len__(self) -> int:
        return len(self._params)

    def __repr__(self) -> str:
        return f"ParamRepo({list(self.values())})"
