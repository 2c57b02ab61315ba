"""Atomic writing: the data goes to a draft, which takes the file's place only when it is complete."""

from __future__ import annotations

import contextlib
import os
import secrets
import signal
import stat
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import IO, NamedTuple


class _Draft(NamedTuple):
    path: Path
    target: Path


class _Group(NamedTuple):
    drafts: list[_Draft]
    cleanup: contextlib.ExitStack  # removes those that are never moved into place


_group: ContextVar[_Group | None] = ContextVar("group", default=None)


@contextlib.contextmanager
def _exit_on_signals() -> Iterator[None]:
    """SIGTERM and SIGHUP raise SystemExit, so that cleanup runs. A program's own handlers are left in place."""

    def stop(number: int, _: object) -> None:
        raise SystemExit(128 + number)

    numbers = (signal.SIGTERM, signal.SIGHUP) if threading.current_thread() is threading.main_thread() else ()
    try:
        for number in numbers:
            if signal.getsignal(number) is signal.SIG_DFL:
                signal.signal(number, stop)
        yield
    finally:
        for number in numbers:
            if signal.getsignal(number) is stop and threading.current_thread() is threading.main_thread():
                signal.signal(number, signal.SIG_DFL)


@contextlib.contextmanager
def _hidden_name(target: Path) -> Iterator[Path]:
    """An unused name beside `target`. Whatever still has it at the end is removed."""
    path = target.with_name(f".{target.name[:60]}.{secrets.token_hex(4)}")  # 60 characters are at most 240 bytes
    with _exit_on_signals():
        try:
            yield path
        finally:
            with contextlib.suppress(OSError):
                path.unlink()


@contextlib.contextmanager
def _naming(path: str | os.PathLike[str]) -> Iterator[None]:
    """An OSError names the user's file, not its draft."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def _open_unnamed(folder: Path) -> IO[bytes] | None:
    """A file that vanishes with the process, even on SIGKILL. Some file systems, such as NFS, have none."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            return open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    return None


def _replace_all(drafts: list[_Draft]) -> None:
    """Moves each draft over its target. If one cannot be moved, the targets before it are put back."""
    with contextlib.ExitStack() as backups, contextlib.ExitStack() as undo:
        for draft in drafts:
            if len(drafts) > 1 and draft.target.exists():
                backup = backups.enter_context(_hidden_name(draft.target))
                with contextlib.suppress(OSError):  # a file system with no hard links
                    os.link(draft.target, backup)
                    undo.callback(os.replace, backup, draft.target)
            elif len(drafts) > 1:
                undo.callback(draft.target.unlink, missing_ok=True)
            with _naming(draft.target):
                os.replace(draft.path, draft.target)
        undo.pop_all()


@contextlib.contextmanager
def replace_together() -> Iterator[_Group]:
    """The files that are completed in this block appear at its end, all or none. An inner block joins the outer."""
    if (group := _group.get()) is not None:
        yield group
        return
    with contextlib.ExitStack() as cleanup:
        token = _group.set(group := _Group([], cleanup))
        try:
            yield group
        finally:
            _group.reset(token)
        _replace_all(group.drafts)


@contextlib.contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """A file to write, which replaces `path` (or what it links to), with its permissions, if the block ends well."""
    target = Path(os.path.realpath(path))
    with contextlib.ExitStack() as cleanup:
        name = None
        with _naming(path):
            if (file := _open_unnamed(target.parent)) is None:
                name = cleanup.enter_context(_hidden_name(target))
                file = open(name, "xb")  # noqa: SIM115 (closed below)
        try:
            if target.exists():
                os.fchmod(file.fileno(), stat.S_IMODE(target.stat().st_mode))
            yield file
            with _naming(path):
                file.flush()
                os.fsync(file.fileno())
                if name is None:
                    name = cleanup.enter_context(_hidden_name(target))
                    # With a `src_dir_fd`, which an absolute path ignores, Python calls linkat and follows the link.
                    os.link(f"/proc/self/fd/{file.fileno()}", name, src_dir_fd=file.fileno())
        finally:
            with contextlib.suppress(OSError):  # the data is on disk, or is being given up
                file.close()
        with replace_together() as group:
            if any(draft.target == target for draft in group.drafts):
                raise ValueError(f"{os.fspath(path)} is named for two outputs")
            group.drafts.append(_Draft(name, target))
            group.cleanup.push(cleanup.pop_all())
