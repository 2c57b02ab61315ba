"""Making objects from a recipe's tables, with errors that name the key."""

from __future__ import annotations

import contextlib
import difflib
import inspect
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")


class RecipeError(ValueError):
    """A mistake in a recipe. The message starts with its key."""


@contextlib.contextmanager
def keyed(key: str) -> Iterator[None]:
    """Reports a bad value inside the block under `key`."""
    try:
        yield
    except (TypeError, ValueError, RecursionError) as error:
        raise RecipeError(f"{key}: {error}") from None


def suggest(word: object, choices: Iterable[str]) -> str:
    """The end of a message about a misspelt word."""
    by_tail = {choice.rpartition(".")[2]: choice for choice in choices}
    close = difflib.get_close_matches(str(word), by_tail, 1)
    return f"; did you mean {by_tail[close[0]]}?" if close else ""


def choose(types: Mapping[str, T], name: object, key: str) -> T:
    """The entry of a registry that a recipe names."""
    if not isinstance(name, str) or name not in types:
        raise RecipeError(f"{key}: expected one of {', '.join(sorted(types))}, not {name!r}{suggest(name, types)}")
    return types[name]


def construct(cls: Callable[..., T], options: Mapping[str, Any], key: str) -> T:
    """Calls a class with a recipe's options, checked against its signature."""
    parameters = inspect.signature(cls).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    hints: dict[str, Any] = {}
    with contextlib.suppress(NameError):  # a user's annotations may name what is not importable
        hints = typing.get_type_hints(cls.__init__)
    for name, value in options.items():
        if name not in parameters and not takes_any:
            raise RecipeError(f"{key}.{name}: unknown key{suggest(name, parameters)}")
        with keyed(f"{key}.{name}"), contextlib.suppress(TypeError):  # a TypeError is a hint that msgspec cannot check
            msgspec.convert(value, hints.get(name, Any))
    for name, parameter in parameters.items():
        if name not in options and parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD:
            raise RecipeError(f"{key}.{name}: a value is required")
    with keyed(key):
        return cls(**options)
