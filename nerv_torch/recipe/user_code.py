"""Running the user's own Python files, so that recipes and model files can name what they define."""

from __future__ import annotations

import functools
import hashlib
import inspect
import json
import os
import sys
import traceback
import types
from pathlib import Path
from typing import Any

from ..io.streams import PathLike

IMPORTED: dict[str, list[Any]] = {}
"""The public classes and functions of the imported files, by name. Several files may use one name."""

_VARIABLE = "NERV_TORCH_IMPORTS"  # the imported files, as JSON, for child processes


def import_file(path: PathLike) -> types.ModuleType:
    """Runs the Python file at `path` once, as `--import` does, and returns it as a module.

    Each class or function that the file defines can then be a `type` in a recipe or model file, here and in the
    processes that this one starts. Its name is its own, or a class's `type` attribute if it sets one. The file can
    import the modules beside it.
    """
    path = Path(path).resolve()
    name = f"{__package__}.imported.file_{hashlib.sha1(bytes(path)).hexdigest()[:12]}"
    if name in sys.modules:
        return sys.modules[name]
    source = path.read_bytes()
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # last, so that the files there hide no installed module
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = str(path)
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        _register(module)
    except Exception as error:
        del sys.modules[name]
        lines = [f", line {at.lineno}" for at in traceback.extract_tb(error.__traceback__) if at.filename == str(path)]
        raise ImportError(f"{path}{''.join(lines[-1:])}: {type(error).__name__}: {error}") from error
    os.environ[_VARIABLE] = json.dumps(list(dict.fromkeys([*_listed(), str(path)])))
    return module


@functools.cache
def import_inherited() -> None:
    """In a spawned process, imports the files that its parent had imported."""
    for path in _listed():
        import_file(path)


def _listed() -> list[str]:
    return json.loads(os.environ.get(_VARIABLE, "[]"))


def _register(module: types.ModuleType) -> None:
    for name, value in vars(module).items():
        is_own = (inspect.isclass(value) or inspect.isfunction(value)) and value.__module__ == module.__name__
        if is_own and not name.startswith("_"):
            stated = vars(value).get("type")
            IMPORTED.setdefault(stated if isinstance(stated, str) else name, []).append(value)
