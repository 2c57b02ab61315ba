"""One Kaldi object, in binary or text: a matrix, a vector, a list of integers or a posterior."""

from __future__ import annotations

import re
import struct
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

from . import kaldi_compressed
from .posterior import Posterior
from .source import ALL_ROWS, MAX_OBJECT_BYTES, Array, FormatError, Source, format_rows, show

Value = Array | Posterior
Kind = Literal["auto", "array", "posterior"]
BINARY_MARK = b"\0B"

_PLAIN: dict[bytes, tuple[np.dtype[Any], struct.Struct]] = {  # token: element type, and the layout of the sizes
    b"FM": (np.dtype("<f4"), struct.Struct("<bibi")),
    b"DM": (np.dtype("<f8"), struct.Struct("<bibi")),
    b"FV": (np.dtype("<f4"), struct.Struct("<bi")),
    b"DV": (np.dtype("<f8"), struct.Struct("<bi")),
}
_FIELD = np.dtype([("width", "u1"), ("value", "<i4")])  # Kaldi puts each number's width before it
# Kaldi writes a vector as ` [ 1 2 ]`, and a posterior of one frame as `[ 1 2 ] `.
_ONE_FRAME = re.compile(rb"\[ (?:\d+ \S+ )*+\] \r?\n?")
_NEXT_HAS_FRAMES = re.compile(rb"\s*+\S++[ \t]++\[[^\[\]\n]*+\][ \t]*+\[")
_POSTERIOR_LINE = re.compile(rb"(?:\s*+\[[^\[\]]*+\])*+\s*+")


def read_fields(source: Source, count: int) -> Array:
    """`count` binary numbers of four bytes each, as int32."""
    start = source.offset
    fields = source.array(_FIELD, count)
    if (wrong := fields["width"] != 4).any():
        raise source.error("expected a four-byte number", start + _FIELD.itemsize * int(wrong.argmax()))
    return fields["value"].copy()


def format_fields(values: npt.ArrayLike) -> bytes:
    fields = np.empty(np.size(values), _FIELD)
    fields["width"], fields["value"] = 4, values
    return fields.tobytes()


def read_binary_array(source: Source, rows: slice = ALL_ROWS) -> Array:
    """Some `rows` of a matrix or vector that starts with its token."""
    start = source.offset
    token = source.read(3)
    if token in kaldi_compressed.TOKENS:  # those of three letters
        source.read(1)
    token = token.removesuffix(b" ")
    if token in kaldi_compressed.TOKENS:
        return kaldi_compressed.read_compressed(source, token, rows)
    if token not in _PLAIN:
        raise source.error(f"expected a matrix or vector (FM, DM, CM, CM2, CM3, FV or DV), not {show(token)}", start)
    dtype, sizes = _PLAIN[token]
    fields = sizes.unpack(source.read(sizes.size))
    shape = fields[1::2]
    if fields[0] != 4 or fields[-2] != 4 or (any(shape) and min(shape) <= 0):
        raise source.error("the sizes are corrupt", start)
    return source.array_rows(dtype, shape, rows)


def _read_binary_posterior(source: Source, frames: int, first: Array) -> Posterior:
    """Each frame is a count and that many pairs, so the size is learnt on the way. `first` is already read."""
    fields, heads, at = first.tolist(), [], 0
    for left in range(frames, 0, -1):
        if at >= len(fields):
            fields += read_fields(source, at + left - len(fields)).tolist()
        if fields[at] < 0:
            raise source.error("a posterior has a negative size")
        heads.append(at)
        at += 1 + 2 * fields[at]
    values = np.concatenate([np.array(fields, np.int32), read_fields(source, at - len(fields))])
    pairs = np.delete(values, heads)
    return Posterior.from_counts(values[heads], pairs[::2], pairs.view(np.float32)[1::2])


def _starts_posterior(values: Array) -> bool:
    """Whether integers are the start of a posterior: small counts and classes, with weights in their places."""
    large = (values < 0) | (values >= 1 << 24)  # as are the bits of any weight but 0
    if not large.any():
        return False
    is_weight, at = np.zeros(len(values), bool), 0
    while at < len(values) and not large[at]:
        end = at + 1 + 2 * int(values[at])
        is_weight[at + 2 : end : 2] = True
        at = end
    sizes = np.abs(values.view(np.float32)[large])
    return bool(is_weight[large].all() and 1e-10 < sizes.max() < 1e4)


def could_be_posterior(value: Value) -> bool:
    """Whether only the rest of its table can tell this vector from a posterior.

    Integers could be a posterior with no pairs, or one that is cut short. Real numbers could be one frame of text.
    """
    if isinstance(value, Posterior) or value.ndim != 1:
        return False
    if value.dtype.kind == "i":
        return not value[:-2].any()
    ids = value[::2]
    return len(value) % 2 == 0 and bool(((ids == np.trunc(ids)) & (np.abs(ids) < 2**31)).all())


def _read_binary_list(source: Source, kind: Kind) -> Value:
    count = int(read_fields(source, 1)[0])
    values = read_fields(source, count)
    # The two forms start alike. A posterior has more numbers than frames, and no key starts with a width.
    # At the end of the file, a posterior may have been cut just here.
    ahead = source.peek()
    if kind == "posterior" or (kind == "auto" and (ahead == b"\4" or (not ahead and _starts_posterior(values)))):
        return _read_binary_posterior(source, count, values)
    return values


def read_text_array(source: Source, dtype: npt.DTypeLike, line: bytes) -> Array:
    """From `[`, which starts `line`, to `]`: a vector if that is all on one line, or else a matrix."""
    start = source.offset - len(line)
    if not line.lstrip().startswith(b"["):
        raise source.error(f"expected `[`, not {show(line)}", start)
    lines = [line.lstrip()[1:]]
    while b"]" not in lines[-1]:
        lines.append(source.line())
        if not lines[-1] or b"[" in lines[-1]:
            raise source.error("this `[` has no `]`; the file is cut short or corrupt", start)
        if source.offset - start > MAX_OBJECT_BYTES:
            raise source.error(f"an object is over the limit of {MAX_OBJECT_BYTES} bytes", start)
    lines[-1], _, rest = lines[-1].partition(b"]")
    if rest.strip():
        raise source.error(f"expected the line to end after `]`, not {show(rest)}", source.offset - len(rest))
    rows = [row for text in lines for row in text.split(b";") if row.strip()]
    if not rows:
        return np.empty((0, 0), dtype)
    if len(lines) == 1 and b";" not in lines[0]:
        return source.numbers(rows[0], dtype)
    return source.rows(rows, dtype, start)


def _read_text_posterior(source: Source, line: bytes) -> Posterior:
    start = source.offset - len(line)
    if not _POSTERIOR_LINE.fullmatch(line):
        raise source.error("expected a posterior, such as `[ 3 0.9 7 0.1 ] [ 3 1 ]`", start)
    frames = [frame.partition(b"[")[2] for frame in line.split(b"]")[:-1]]
    counts = np.array([len(frame.split()) for frame in frames], np.int64)
    values = source.numbers(b" ".join(frames))
    ids = values[::2]
    if (counts % 2).any() or not (np.abs(ids) < 2**31).all() or (ids != ids.round()).any():
        raise source.error("each frame of a posterior needs pairs of a class and a weight", start)
    with np.errstate(over="ignore"):
        return Posterior.from_counts(counts // 2, ids, values[1::2])


def _is_text_posterior(source: Source, line: bytes) -> bool:
    """One frame is told from a vector by Kaldi's spacing or, since editors change that, by the entry after it."""
    if line.count(b"[") > 1 or _ONE_FRAME.fullmatch(line):
        return True
    return line.startswith(b"[") and b"]" in line and bool(_NEXT_HAS_FRAMES.match(source.head()))


def _read_text(source: Source, kind: Kind, dtype: npt.DTypeLike) -> Value:
    line = source.line()
    if not line.strip():
        if not line.endswith(b"\n"):
            raise source.error("expected an object; the file is cut short")
        if kind != "posterior" and source.skip_space() == b"[" and not source.head()[1:2].strip():
            return read_text_array(source, dtype, source.line())  # it starts on the line after its key
    if kind == "posterior" or (kind == "auto" and _is_text_posterior(source, line)):
        return _read_text_posterior(source, line)
    if line.lstrip().startswith(b"["):
        return read_text_array(source, dtype, line)
    try:
        return source.numbers(line, np.int32)
    except FormatError:
        word = next((word for word in line.split() if not re.fullmatch(rb"[-+]?\d{1,9}", word)), line)
        message = f"expected 32-bit integers, or real numbers between `[` and `]`, not {show(word)}"
        raise source.error(message, source.offset - len(line)) from None


def is_binary(source: Source) -> bool:
    """Steps over the mark that starts a binary object, if it is next."""
    if source.peek() != b"\0":
        return False
    if source.read(2) != BINARY_MARK:
        raise source.error("expected Kaldi's mark of a binary object", source.offset - 2)
    return True


def read_object(
    source: Source, kind: Kind = "auto", dtype: npt.DTypeLike = np.float32, rows: slice = ALL_ROWS
) -> Value:
    """Some `rows` of the next object. `dtype` is for text, which stores none."""
    if not is_binary(source):
        value = _read_text(source, kind, dtype)
    elif source.peek() == b"\4":
        value = _read_binary_list(source, kind)
    else:
        return read_binary_array(source, rows)
    return value if rows is ALL_ROWS else value[rows]


def format_array(values: Array, binary: bool) -> bytes:
    """A matrix or vector of real numbers, without the binary mark. Float64 stays so; the rest becomes float32."""
    token = (b"D" if values.dtype == np.float64 else b"F") + (b"M" if values.ndim == 2 else b"V")
    values = np.asarray(values, _PLAIN[token][0])
    if binary:
        shape = values.shape if values.size else (0,) * values.ndim  # Kaldi refuses 0 x n
        return token + b" " + format_fields(shape) + values.tobytes()
    if values.ndim == 1 or not values.size:
        return b" [ " + format_rows(values.reshape(1, -1), suffix=" ") + b"]\n"
    return b" [" + format_rows(values, prefix="\n  ", suffix=" ") + b"]\n"


def _format_posterior(value: Posterior, binary: bool) -> bytes:
    if not binary:
        frames = ("".join(f"{label} {weight:.9g} " for label, weight in frame) for frame in value)
        return "".join(f"[ {frame}] " for frame in frames).encode() + b"\n"
    pairs = np.stack([value.ids.astype(np.int32), value.weights.astype(np.float32).view(np.int32)], 1).ravel()
    return format_fields(len(value)) + format_fields(np.insert(pairs, 2 * value.offsets[:-1], np.diff(value.offsets)))


def format_object(value: npt.ArrayLike | Posterior, binary: bool) -> bytes:
    mark = BINARY_MARK if binary else b""
    if isinstance(value, Posterior):
        return mark + _format_posterior(value, binary)
    values = np.asarray(value)
    if values.ndim not in (1, 2) or values.dtype.kind not in "fiub":
        raise ValueError(f"Kaldi stores vectors and matrices of real numbers, not {values.dtype} {values.shape}")
    if values.ndim == 2 or values.dtype.kind == "f":
        return mark + format_array(values, binary)
    if (values.astype(np.int32) != values).any():
        raise ValueError("Kaldi's integers have 32 bits, and these do not fit")
    return mark + (format_fields(len(values)) + format_fields(values) if binary else format_rows(values[None]))
