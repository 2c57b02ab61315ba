"""What every command does alike."""

from __future__ import annotations

import os
import signal
import sys
from typing import Any

import click

from ..devices import is_out_of_memory
from ..extension.toolchain import BuildError
from ..io.source import reason
from ..recipe import import_file
from ..train import RunError
from . import options


def _import_files(ctx: click.Context, option: click.Parameter, paths: tuple[str, ...]) -> None:
    for path in paths:
        try:
            import_file(path)
        except ImportError as error:
            raise click.ClickException(str(error)) from None


class Commands(click.Group):
    """Gives each command `--import`, and reports bad input and failures of the system with no traceback."""

    def add_command(self, cmd: click.Command, name: str | None = None) -> None:
        option = click.option(
            "--import",
            type=options.FILE,
            multiple=True,
            callback=_import_files,
            expose_value=False,
            help="Run a Python file first, so that recipes and models can name its classes and functions.",
        )
        super().add_command(option(cmd), name)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            resume = "; run the same command again to resume" if ctx.invoked_subcommand == "train" else ""
            click.echo(f"Interrupted{resume}.", err=True)
            ctx.exit(130)
        except BrokenPipeError:  # the reader, such as `head`, has had enough
            for stream in sys.stdout, sys.stderr:
                try:
                    stream.flush()
                except BrokenPipeError:  # Python would try again as it exits, and complain
                    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
            ctx.exit(128 + signal.SIGPIPE)
        except (ValueError, OSError, RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                cause = str(error).strip().partition("\n")[0]
                message = f"out of memory ({cause})" if cause else "out of memory"
            elif isinstance(error, ValueError | OSError | RunError | BuildError):
                message = reason(error)
            else:
                raise
            raise click.ClickException("\n".join([message, *getattr(error, "__notes__", ())])) from None
