"""How an op joins test_rules.py: as one `Case` in the `CASES` of a module `*_cases.py` in this folder."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

import nerv_torch as nt


@dataclass
class Case:
    name: str
    """The function in nerv_torch.ops."""
    arguments: Callable
    """(rows, cols) -> positional arguments on the CPU. Floating tensors are float64; the suite converts them."""
    reference: Callable
    """The same function in plain PyTorch. Its gradients are the expected ones."""
    variant: str = ""
    differentiable: bool = True
    in_place: bool = False
    """Whether the last output may be the first argument."""
    needs_columns: bool = False
    """Whether rows with no columns are an error."""
    spoil: Callable | None = None
    """arguments -> arguments with a bad label, index or offset."""
    functional: Callable | None = None
    """arguments -> those of torch.ops.nerv.<name>, where they differ."""
    shapes: tuple = ()
    """In place of the suite's (rows, cols)."""
    any_rank: bool = False
    """Whether the first argument may have more axes."""
    repeated_axis: int = 0
    """The axis along which an error of stride 0 repeats. A softmax's gradient is all rounding along its own."""

    @property
    def id(self):
        return f"{self.name}-{self.variant}" if self.variant else self.name

    def __call__(self, *args, **options):
        return getattr(nt.ops, self.name)(*args, **options)


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def all_cases():
    modules = sorted(path.stem for path in Path(__file__).parent.glob("*_cases.py"))
    return [case for module in modules for case in importlib.import_module(f"tests.ops.{module}").CASES]
