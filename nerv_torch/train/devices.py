"""Choosing the device that a command runs on."""

from __future__ import annotations

import os

import torch


def pick_device(name: str | torch.device = "auto") -> torch.device:
    """`auto` is a GPU if there is one. Under torchrun, `cuda` is the GPU of the process's local rank."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, colon, index = str(name).partition(":")
    if kind not in ("cpu", "cuda") or (colon and not index.isdecimal()):
        raise ValueError(f"device: expected auto, cpu, cuda or cuda:N, not {name!r}")
    if kind == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count()
    if int(index or 0) >= count:
        raise ValueError(f"device: there is no {name}; torch {torch.__version__} sees {count} GPU(s)")
    if not index and "LOCAL_RANK" in os.environ:
        return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % count)
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())
