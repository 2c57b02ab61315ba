"""The `info` command."""

from __future__ import annotations

from pathlib import Path

import click

from .. import extension, io
from ..model import Model, storage


@click.command()
@click.argument("file", type=click.Path(exists=True), required=False)
def info(file: str | None) -> None:
    """Show the build and the devices, or what FILE holds."""
    if file is None:
        facts = extension.describe()
        click.echo("\n".join(f"{name:{max(map(len, facts))}}  {value}" for name, value in facts.items()))
    elif Path(file).is_file() and not storage.is_container(file):
        click.echo(io.describe(file))
    elif Path(file).is_file() and (header := storage.read_header(file)).get("kind") == "checkpoint":
        click.echo(f"nerv_torch checkpoint, {len(header['history'])} epoch(s) and {header['batch']} batches done")
    else:
        click.echo(f"nerv_torch model\n{Model.load(file)}")
