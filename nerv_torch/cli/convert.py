"""The `convert` command."""

from __future__ import annotations

from typing import Any

import click

from ..model import convert as conversion
from . import options


@click.command()
@click.argument("source", metavar="IN", type=click.Path(exists=True))
@click.argument("target", metavar="OUT")
@options.transform
@options.counts
@options.recipe
@click.option("--format", type=click.Choice(conversion.FORMATS), help="[default: by the ending of OUT]")
@click.option(
    "--output",
    type=click.Choice(["loglikes", "posteriors", "network"]),
    help="What an ONNX graph gives.  [default: loglikes if the model has class counts, else network]",
)
def convert(source: str, target: str, **choices: Any) -> None:
    """Convert between our models (.safetensors), NERV's (.nerv) and Kaldi's nnet1 (.nnet, .txt.nnet), or to .onnx."""
    for note in [f"wrote {target}", *conversion.convert(source, target, **choices)]:
        click.echo(note, err=True)
