"""The container of models and checkpoints: safetensors, with a versioned JSON header in its metadata."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from ..io import FormatError
from ..io.streams import PathLike, claim, create_file

VERSION = 1
_KEY = "nerv_torch"


def write(path: PathLike, kind: str, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """Writes the file whole or not at all."""
    packed = {
        name: t.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for name, t in tensors.items()
    }
    content = safetensors.torch.save(packed, {_KEY: json.dumps({"kind": kind, "version": VERSION, **header})})
    try:
        with create_file(path) as file:
            file.write(content)
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


def is_container(path: PathLike) -> bool:
    """Whether a file starts as safetensors do: a 64-bit size, then JSON."""
    claim(path, writing=False)
    with open(path, "rb") as file:
        return file.read(10)[5:] == b'\0\0\0{"'


def read_header(path: PathLike) -> dict[str, Any]:
    if not is_container(path):
        raise FormatError(f"{path}: not a nerv_torch model or checkpoint")
    try:
        with safetensors.safe_open(str(path), "pt") as file:
            header = json.loads((file.metadata() or {})[_KEY])
        version = int(header["version"])
    except safetensors.SafetensorError as error:
        raise FormatError(f"{path}: cut short or corrupt ({error})") from None
    except (KeyError, TypeError, ValueError, RecursionError):
        raise FormatError(f"{path}: a safetensors file, but not a nerv_torch model or checkpoint") from None
    if version > VERSION:
        raise FormatError(f"{path}: format version {version} needs a later nerv_torch; this one reads up to {VERSION}")
    return header


def read(path: PathLike, kind: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    header = read_header(path)
    if header.get("kind") != kind:
        raise FormatError(f"{path}: expected a {kind}, found a {header.get('kind')}")
    return header, {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The inverse of `prefixed`."""
    return {name[len(prefix) + 1 :]: tensor for name, tensor in tensors.items() if name.startswith(f"{prefix}/")}
