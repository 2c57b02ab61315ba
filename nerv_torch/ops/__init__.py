"""The operators, one module a family."""

from . import product, recurrent
from ._library import bare, raise_faults

__all__ = ["bare", "product", "raise_faults", "recurrent"]
