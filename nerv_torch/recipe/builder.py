"""Making objects from a recipe's tables, with errors that name the key."""

from __future__ import annotations

import contextlib
import difflib
import inspect
import typing
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import msgspec

from .user_code import IMPORTED, import_inherited

T = TypeVar("T")


class RecipeError(ValueError):
    """A mistake in a recipe. The message starts with its key."""


class UnknownType(RecipeError):
    """A `type` that is neither built in nor imported."""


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


@dataclass(frozen=True)
class Builder(Generic[T]):
    """Makes one kind of object, such as layers, from tables that hold a `type` and its constructor's keywords.

    A `type` is a name in `types`, or else one from `import_file`: a subclass of `base`, or a function whose result is
    annotated as one. Nothing else is ever called, whatever a model file names.

    An imported file cannot take a `reserved` name, and by default all of `types` are reserved. It can take any other,
    so that a new built-in type never changes the meaning of a model that a user has stored.
    """

    base: type[Any]
    types: Mapping[str, Callable[..., T]]
    reserved: Container[str] | None = None

    def __call__(self, table: Mapping[str, Any], key: str) -> T:
        """The object that `table` describes. `key` is the table's place in the recipe, for errors."""
        options = dict(table)
        return _construct(self.find(options.pop("type", None), key), options, key)

    def find(self, name: object, key: str) -> Callable[..., T]:
        """The class or function that the table at `key` names as its `type`."""
        import_inherited()
        if isinstance(name, str) and name in self.types and not self._is_taken(name):
            return self.types[name]
        imported = {known: found for known in IMPORTED if (found := set(filter(self._makes, IMPORTED[known])))}
        if not isinstance(name, str) or name not in imported:
            names = sorted({*self.types, *imported})
            raise UnknownType(
                f"{key}.type: expected one of {', '.join(names)}, not {name!r}{suggest(name, names) or '.'} "
                "If it is your own, give the file that defines it with --import FILE, or to import_file in Python"
            )
        if len(imported[name]) > 1:
            raise RecipeError(f"{key}.type: several imported files define {name!r}")
        return imported[name].pop()

    def defines(self, name: str) -> bool:
        """Whether an imported file has a maker of this kind and name."""
        return any(map(self._makes, IMPORTED.get(name, ())))

    def _is_taken(self, name: str) -> bool:
        return self.reserved is not None and name not in self.reserved and self.defines(name)

    def _makes(self, maker: Callable[..., Any]) -> bool:
        return issubclass(result_class(maker), self.base)


def result_class(maker: Callable[..., Any]) -> type[Any]:
    """A class itself, or the class that a function is annotated to return, or else `object`."""
    result = maker if inspect.isclass(maker) else _hints(maker).get("return")
    return result if inspect.isclass(result) else object


def _hints(function: Callable[..., Any]) -> dict[str, Any]:
    try:
        return typing.get_type_hints(function)
    except NameError:  # a user's annotations may name what is not importable
        return {}


class _Unchecked(Exception):
    pass


def _leave_unchecked(kind: type, value: Any) -> Any:
    raise _Unchecked


def _construct(cls: Callable[..., T], options: Mapping[str, Any], key: str) -> T:
    """Calls a class or function with a recipe's options, checked against its signature."""
    parameters = inspect.signature(cls).parameters
    hints = _hints(cls.__init__ if inspect.isclass(cls) else cls)
    names, takes_any = list(parameters), False
    for name, parameter in parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD and typing.get_origin(hints.get(name)) is typing.Unpack:
            hints |= (more := _hints(*typing.get_args(hints[name])))
            names = [*(other for other in names if other != name), *more]
        elif parameter.kind is parameter.VAR_KEYWORD:
            takes_any = True
    for name, value in options.items():
        if name not in names and not takes_any:
            raise RecipeError(f"{key}.{name}: unknown key{suggest(name, names)}")
        # These two errors mean a hint that msgspec cannot check, such as an array's.
        with keyed(f"{key}.{name}"), contextlib.suppress(TypeError, _Unchecked):
            msgspec.convert(value, hints.get(name, Any), dec_hook=_leave_unchecked)
    for name, parameter in parameters.items():
        if name not in options and parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD:
            raise RecipeError(f"{key}.{name}: a value is required")
    with keyed(key):
        return cls(**options)
