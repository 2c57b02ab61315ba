"""The files beside an nnet1 model that Kaldi's steps/nnet/decode.sh applies with it."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..data import Cmvn, Deltas
from ..io import FormatError, write_kaldi_object
from ..io.source import Array
from ..io.streams import PathLike, claim, create_file

MODEL, TRANSFORM, COUNTS = "final.nnet", "final.feature_transform", "ali_train_pdf.counts"
PREPARED_FEATURES = "For features that are already prepared, give --prepared, or data.transforms = [] in a recipe."

_UNSUPPORTED = {
    "online_cmvn_opts": "online CMVN (apply-cmvn-online)",
    "ivector_dim": "appending i-vectors",
    "pytel_transform.py": "running a Python transform",
}
_FEATURE_FILES = ("cmvn_opts", "norm_vars", "delta_opts", "delta_order", *_UNSUPPORTED)
_BOOLEANS = {"true": True, "t": True, "1": True, "": True, "false": False, "f": False, "0": False}
_LOGGING = {"print-args": True, "verbose": 0}  # options of every Kaldi program


def _text(path: Path) -> str:
    """A file's content without the line ends around it, or nothing if it is not there."""
    if not path.exists():
        return ""
    claim(path, writing=False)
    try:
        return path.read_text("utf-8-sig").strip("\n")
    except UnicodeError:
        raise FormatError(f"{path}: expected UTF-8 text") from None


def _options(text: str, free: Mapping[str, Any], fixed: Mapping[str, Any]) -> list[Any]:
    """The values of the `free` options in `text`, as Kaldi parses them. Both mappings give the defaults."""
    values = {**free, **fixed, **_LOGGING}
    for word in shlex.split(text):
        name, _, given = word.removeprefix("--").partition("=")
        name = name.lower().replace("_", "-")
        if not word.startswith("--") or name not in values:
            raise ValueError(f"{word!r} is not supported; the options are {', '.join(f'--{key}=' for key in free)}")
        if isinstance(values[name], bool):
            if given.lower() not in _BOOLEANS:
                raise ValueError(f"--{name} must be true or false, not {given!r}")
            values[name] = _BOOLEANS[given.lower()]
        elif isinstance(values[name], int):
            if not re.fullmatch(r"[-+]?[0-9]{1,9}", given):
                raise ValueError(f"--{name} must be a whole number, not {given!r}")
            values[name] = int(given)
        else:
            values[name] = given
    if changed := [name for name, default in fixed.items() if values[name] != default]:
        raise ValueError(f"--{changed[0]} is not supported. {PREPARED_FEATURES}")
    return [values[name] for name in free]


def _cmvn(text: str) -> Cmvn | None:
    means, variance = _options(text, {"norm-means": True, "norm-vars": False}, {"skip-dims": "", "reverse": False})
    if variance and not means:
        raise ValueError("--norm-vars=true needs --norm-means=true")
    return Cmvn(variance) if means else None


def _deltas(text: str) -> Deltas:
    return Deltas(*_options(text, {"delta-order": 2, "delta-window": 2}, {"truncate": 0}))


def has_feature_options(folder: Path) -> bool:
    """Whether `folder` says anything about the features, even that they are used as they are."""
    return any((folder / name).exists() for name in _FEATURE_FILES)


def read_feature_options(folder: Path) -> list[Cmvn | Deltas]:
    """The transforms that come before the feature transform. An empty file asks for none."""
    for name, step in _UNSUPPORTED.items():
        if _text(folder / name):
            raise FormatError(f"{folder / name}: {step} is not supported. {PREPARED_FEATURES}")
    transforms = []
    # Older scripts wrote a file with one value.
    for name, old_name, old_option, parse in (
        ("cmvn_opts", "norm_vars", "--norm-vars=", _cmvn),
        ("delta_opts", "delta_order", "--delta-order=", _deltas),
    ):
        if (path := folder / name).exists() or not (folder / old_name).exists():
            text = _text(path)
        else:
            text = old_option + _text(path := folder / old_name).strip()
        try:
            if text and (transform := parse(text)):
                transforms.append(transform)
        except ValueError as error:
            raise FormatError(f"{path}: {error}") from None
    return transforms


def find_model(folder: PathLike) -> Path | None:
    """The nnet1 model of an experiment's folder, or else its other model, which the reader refuses by name."""
    return next(filter(Path.exists, (Path(folder, MODEL), Path(folder, "final.mdl"))), None)


def find_counts(model: PathLike) -> Path | None:
    """The class counts that `convert` wrote for this model, or else those that Kaldi would decode with."""
    folder = Path(model).parent
    return next(filter(Path.exists, (Path(f"{model}.counts"), folder / "prior_counts", folder / COUNTS)), None)


def _arguments(transform: Cmvn | Deltas) -> str:
    if isinstance(transform, Deltas):
        return f"--delta-order={transform.order} --delta-window={transform.window}"
    return f"--norm-vars={str(transform.variance).lower()}"


def _programs(transforms: Sequence[Cmvn | Deltas]) -> str:
    return " and ".join(
        f"apply-cmvn {_arguments(step)} (by {step.per})" if isinstance(step, Cmvn) else f"add-deltas {_arguments(step)}"
        for step in transforms
    )


def write_beside(model: PathLike, transforms: Sequence[Cmvn | Deltas], counts: Array | None) -> list[str]:
    """Writes the class counts, and for a final.nnet its option files. Gives what the user needs to know."""
    folder, is_final = Path(model).parent, Path(model).name == MODEL
    notes = [f"its input must first pass through {_programs(transforms)}"] if transforms else []
    files = {"cmvn_opts" if isinstance(step, Cmvn) else "delta_opts": step for step in transforms}
    in_order = [files[name] for name in sorted(files)] == list(transforms)
    by_speaker = all(step.per == "speaker" for step in transforms if isinstance(step, Cmvn))
    if is_final and files and in_order and by_speaker and not has_feature_options(folder):
        for name, step in files.items():
            with create_file(folder / name) as file:
                file.write(f"{_arguments(step)}\n".encode())
        notes.append(f"wrote those options to {' and '.join(str(folder / name) for name in files)}")
    if counts is not None:
        write_kaldi_object(f"{model}.counts", counts, binary=False)
        notes.append(f"wrote the class counts to {model}.counts, for --class-frame-counts")
    elif found := find_counts(model):
        notes.append(f"the model has no class counts, so `forward` will take those in {found}")
    return notes
