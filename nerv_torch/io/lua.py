"""Lua table literals, parsed as data. Nothing is evaluated."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

MAX_DEPTH = 32

_TOKEN = re.compile(
    rb"""\s*(?:(?P<string>"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')
    |(?P<number>-?(?:0[xX][0-9a-fA-F]{1,16}|(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?))
    |(?P<name>[A-Za-z_]\w*)|(?P<mark>\S))""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPE = re.compile(rb"\\(\d{1,3}|x[0-9a-fA-F]{2}|.)", re.DOTALL)
_ESCAPED = dict(zip(b"abfnrtv", b"\a\b\f\n\r\t\v", strict=True))
_CONSTANTS = {b"true": True, b"false": False, b"nil": None}
_KEYWORDS = re.compile(
    "and|break|do|else|elseif|end|false|for|function|goto|if|in|local|nil|not|or|repeat|return|then|true|until|while"
)


def _unescape(match: re.Match[bytes]) -> bytes:
    code = match[1]
    if code.isdigit():
        return bytes([int(code)])
    return bytes([int(code[1:], 16) if len(code) == 3 else _ESCAPED.get(code[0], code[0])])


class _Parser:
    def __init__(self, text: bytes) -> None:
        tokens = []
        for match in _TOKEN.finditer(text.strip()):
            tokens.append((match.lastgroup, match[0].strip()))
            if match["mark"] in (b'"', b"'"):
                raise ValueError("a string is not closed")
        self.stack = [(None, b"")] * 2 + tokens[::-1]

    def accept(self, mark: bytes) -> bool:
        return self.stack[-1][1] == mark and bool(self.stack.pop())

    def expect(self, mark: bytes) -> None:
        if not self.accept(mark):
            raise self.unexpected()

    def unexpected(self) -> ValueError:
        found = self.stack[-1][1][:40].decode(errors="replace")
        return ValueError(
            f"unexpected {found!r}; a table may hold only literals" if found else "the table is not closed"
        )

    def scalar(self) -> Any:
        kind, text = self.stack[-1]
        if kind not in ("string", "number") and text not in _CONSTANTS:
            raise self.unexpected()
        self.stack.pop()
        if kind == "string":
            return _ESCAPE.sub(_unescape, text[1:-1]).decode(errors="surrogateescape")
        if kind == "number":
            return int(text, 16) if b"x" in text.lower() else int(text) if text.lstrip(b"-").isdigit() else float(text)
        return _CONSTANTS[text]

    def value(self, depth: int) -> Any:
        if not self.accept(b"{"):
            return self.scalar()
        if depth == MAX_DEPTH:
            raise ValueError(f"tables are nested over the limit of {MAX_DEPTH} deep")
        table: dict[Any, Any] = {}
        position = 0
        while not self.accept(b"}"):
            if self.accept(b"["):
                key = self.scalar()
                self.expect(b"]")
                self.expect(b"=")
            elif self.stack[-1][0] == "name" and self.stack[-2][1] == b"=":
                key = self.stack.pop()[1].decode()
                self.stack.pop()
            else:
                key = position = position + 1
            table[key] = self.value(depth + 1)
            if not (self.accept(b",") or self.accept(b";")) and self.stack[-1][1] != b"}":
                raise self.unexpected()
        return list(table.values()) if table and list(table) == list(range(1, len(table) + 1)) else table


def loads(text: bytes) -> Any:
    """A literal's value. A table is a dict, or a list if its keys are 1 to n. Raises ValueError."""
    parser = _Parser(text)
    value = parser.value(0)
    if len(parser.stack) > 2:
        raise parser.unexpected()
    return value


def dumps(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{_key(key)}={dumps(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "{" + ",".join(map(dumps, value)) + "}"
    if isinstance(value, str):
        data = value.encode(errors="surrogateescape")
        return '"' + re.sub(rb'[^ -~]|["\\]', lambda match: b"\\%03d" % match[0][0], data).decode() + '"'
    if value is None or isinstance(value, bool):
        return "nil" if value is None else str(value).lower()
    if isinstance(value, int | float) and math.isfinite(value):
        return str(value)
    raise ValueError(f"{value!r} cannot be stored in a Lua table")


def _key(key: Any) -> str:
    plain = isinstance(key, str) and key.isascii() and key.isidentifier() and not _KEYWORDS.fullmatch(key)
    return key if plain else f"[{dumps(key)}]"
