"""HTK's parameter files, and the script files that list them."""

from __future__ import annotations

import os
import posixpath
import re
import struct
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
import numpy.typing as npt

from .source import Array, EntryError, Source
from .streams import PathLike, create_file, line_error, open_file, resolve, split_fields, text_lines

ByteOrder = Literal["big", "little"]

_HEADER_BYTES = 12
_BASES = (
    "WAVEFORM",
    "LPC",
    "LPREFC",
    "LPCEPSTRA",
    "LPDELCEP",
    "IREFC",
    "MFCC",
    "FBANK",
    "MELSPEC",
    "USER",
    "DISCRETE",
    "PLP",
)
_QUALIFIERS = "ENDACZK0VT"  # one bit each, from 0o100 up
_COMPRESSED, _CHECKSUM = 0o2000, 0o10000
_SHORT_BASES = {"WAVEFORM", "IREFC", "DISCRETE"}  # stored as int16
_MODULUS = 36897
_SCRIPT_LINE = re.compile(r"(?:([^=]+)=)?(.+?)(?:\[\s*([0-9]{1,10})\s*,\s*([0-9]{1,10})\s*\])?")
_SCRIPT_WORD = re.compile(r"""'([^']+)'|"([^"]+)"|(\S+)""", re.ASCII)


class Header(NamedTuple):
    frames: int  # without the four rows that hold a compressed file's scales
    period: int  # in units of 100 ns
    frame_bytes: int
    code: int
    order: str  # "<" or ">"

    @property
    def base(self) -> str:
        return _BASES[self.code & 0o77]

    @property
    def kind(self) -> str:
        """HTK's name, such as `MFCC_E_D_A`."""
        return self.base + "".join(f"_{name}" for bit, name in enumerate(_QUALIFIERS) if self.code & 0o100 << bit)

    @property
    def element(self) -> np.dtype[np.generic]:
        return np.dtype(self.order + ("i2" if self.code & _COMPRESSED or self.base in _SHORT_BASES else "f4"))

    @property
    def scale_rows(self) -> int:
        return 4 if self.code & _COMPRESSED else 0

    @property
    def file_bytes(self) -> int:
        return _HEADER_BYTES + (self.frames + self.scale_rows) * self.frame_bytes + (2 if self.code & _CHECKSUM else 0)


def _candidate(data: bytes, order: str) -> Header | None:
    rows, period, frame_bytes, code = struct.unpack(order + "iihH", data)
    header = Header(rows - (4 if code & _COMPRESSED else 0), period, frame_bytes, code, order)
    known = code & 0o77 < len(_BASES) and min(header.frames, period) >= 0 and frame_bytes > 0
    return header if known and frame_bytes % header.element.itemsize == 0 else None


def read_header(source: Source, byte_order: ByteOrder | None = None) -> Header:
    """The header, in the byte order in which it accounts for the file's size."""
    data = source.read(_HEADER_BYTES)
    orders = {None: "><", "big": ">", "little": "<"}[byte_order]
    headers = [header for order in orders if (header := _candidate(data, order))]
    if not headers:
        raise source.error("this is not the header of an HTK parameter file", 0)
    if source.size is None:
        raise source.error("an HTK parameter file must be a plain file, not a gzipped one or a pipe", 0)
    header = min(headers, key=lambda header: abs(header.file_bytes - (source.size or 0)))
    if not 0 <= source.size - header.file_bytes < header.frame_bytes:  # HTK ignores padding; a frame more is damage
        raise source.error(
            f"the header's {header.frames} frames of {header.kind} need {header.file_bytes} bytes, "
            f"but the file has {source.size}; it is cut short or corrupt",
            min(header.file_bytes, source.size),
        )
    return header


def _checksums(parts: list[Array], order: str) -> Iterator[int]:
    """`c = (c * 65536 + word) % 36897` over 16-bit words, which is the remainder of the number that they spell.

    A little-endian file has the sum of its own words or, if it was swapped afterwards, that of the big-endian file.
    """
    yield int.from_bytes(b"".join(part.astype(part.dtype.newbyteorder(">")).tobytes() for part in parts)) % _MODULUS
    if order == "<":
        yield int.from_bytes(b"".join(part.view("<u2").byteswap().tobytes() for part in parts)) % _MODULUS


def read_htk(path: PathLike, frames: tuple[int, int] | None = None, *, byte_order: ByteOrder | None = None) -> Array:
    """The HTK parameter file at `path`, as float32 `[frames, width]`.

    Args:
        frames: `(first, last)`, ends included, reads only those. A checksum is verified when all are read.
        byte_order: "big" or "little". By default the file's size settles it.
    """
    with open_file(path, "htk") as source:
        header = read_header(source, byte_order)
        first, last = frames or (0, header.frames - 1)
        if frames and not 0 <= first <= last < header.frames:
            raise EntryError(source.error(f"frames {first} to {last} are outside the file's {header.frames}", 0))
        width = header.frame_bytes // header.element.itemsize
        scales = source.array(np.dtype(header.order + "f4"), header.scale_rows // 2, width)
        stored = source.array_rows(header.element, (header.frames, width), slice(first, last + 1))
        if header.code & _CHECKSUM and len(stored) == header.frames:
            (claimed,) = struct.unpack(header.order + "H", source.read(2))
            if claimed not in _checksums([scales, stored], header.order):
                raise source.error("the checksum is wrong; the file is corrupt", source.offset - 2)
        values = stored.astype(np.float32)
        if header.scale_rows:
            if not (np.isfinite(scales).all() and scales[0].all()):
                raise source.error("the compression scales are corrupt", _HEADER_BYTES)
            with np.errstate(over="ignore"):
                return (values + scales[1]) / scales[0]
        return values / np.float32(32767) if header.base == "IREFC" else values


def write_htk(path: PathLike, values: npt.ArrayLike, *, period: int = 100_000, byte_order: ByteOrder = "big") -> None:
    """Writes `values [frames, width]` to `path`, as a plain HTK parameter file of kind USER.

    Args:
        period: the time between frames, in units of 100 ns.
        byte_order: "big", as HTK writes by default, or "little".
    """
    order = {"big": ">", "little": "<"}[byte_order]
    matrix = np.asarray(values, order + "f4")
    if matrix.ndim != 2 or not 0 < matrix.shape[1] < 8192:
        raise ValueError(f"{path}: HTK stores matrices of 1 to 8191 columns, not {matrix.shape}")
    with create_file(path) as file:
        file.write(struct.pack(order + "iihH", len(matrix), period, 4 * matrix.shape[1], _BASES.index("USER")))
        file.write(matrix.tobytes())


class ScriptEntry(NamedTuple):
    name: str  # the logical name, without its extension; labels are found by it
    path: str
    frames: tuple[int, int] | None


def logical_name(text: str) -> str:
    return posixpath.splitext(text.replace("\\", "/"))[0]


def _script_entries(
    source: Source, number: int, line: str, base: PathLike | None
) -> Iterator[tuple[bool, ScriptEntry]]:
    """A line's entries, and whether each is given a name.

    HTK reads white space as a separator unless it is quoted, and CNTK as part of the path. The files that exist decide.
    """

    def parse(text: str) -> tuple[bool, ScriptEntry]:
        match = _SCRIPT_LINE.fullmatch(text)
        if match is None or match[2].endswith("]") or (match[3] and int(match[3]) > int(match[4])):
            raise line_error(source, number, f"expected `path` or `name=path[first,last]`, not {line[:80]!r}")
        path = match[2].strip().replace("\\", "/")
        name = logical_name((match[1] or path.removeprefix(".../")).strip())
        if not path.startswith(".../"):
            path = resolve(path, base)
        elif source.path is None:
            raise line_error(source, number, "`...` stands for the script's folder, but a pipe has none")
        else:
            path = os.path.join(os.path.dirname(source.path), path[4:].lstrip("/"))
        return bool(match[1]), ScriptEntry(name, path, (int(match[3]), int(match[4])) if match[3] else None)

    if line[0] in "\"'":
        yield from map(parse, map("".join, _SCRIPT_WORD.findall(line)))
    elif len(split_fields(line)) == 1 or (line.count("=") == 1 and not re.search(r"\]\s", line)):
        yield parse(line)
    elif os.path.exists((whole := parse(line))[1].path):
        yield whole
    else:
        for groups in _SCRIPT_WORD.findall(line):
            if not os.path.exists((entry := parse("".join(groups)))[1].path):
                raise line_error(source, number, f"{line[:80]!r} is neither a file nor a list of files")
            yield entry


def read_script(source: Source, base: PathLike | None = None) -> dict[str, ScriptEntry]:
    """Entries of `path` or `name=path[first,last]`, by key. A path may start at `...`, the script's folder.

    A key is the name without its extension. A bare path loses its folders too, unless two would then clash.
    """
    entries: dict[str, ScriptEntry] = {}
    keys = []
    for number, line in text_lines(source):
        if line == "#!MLF!#":
            raise line_error(source, number, "expected a path")
        for named, entry in _script_entries(source, number, line, base):
            if entries.setdefault(entry.name, entry) is not entry:
                raise line_error(source, number, f"{entry.name!r} is listed twice")
            keys.append(entry.name if named else posixpath.basename(entry.name))
            if source.start and os.path.exists(entry.path):
                source.start = b""
    return dict(zip(keys, entries.values(), strict=True)) if len(set(keys)) == len(keys) else entries
