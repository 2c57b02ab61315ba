"""The `train` and `demo` commands."""

from __future__ import annotations

import contextlib
import tempfile
from pathlib import Path

import click

from ..recipe import Recipe
from ..train import Trainer, synthetic
from . import options


@click.command()
@click.option("--out", type=click.Path(file_okay=False), help="Keep the corpus and the model in this folder.")
@options.device
def demo(out: str | None, device: str | None) -> None:
    """Train a small model on a generated corpus."""
    with contextlib.nullcontext(out) if out else tempfile.TemporaryDirectory(prefix="nerv-demo-") as folder:
        corpus = Path(folder, "synthetic-corpus")
        click.echo(f"Writing a synthetic corpus in Kaldi's format to {corpus}. It is not real speech.")
        synthetic.write_corpus(corpus)
        recipe = Recipe.load(synthetic.DEMO_RECIPE, [f"device={device or 'auto'}"])
        trainer = Trainer(recipe, Path(folder, "model"), data=corpus)
        trainer.run()
    accuracy = max(record["valid_accuracy"] for record in trainer.history)
    click.echo(f"Frame accuracy on held-out synthetic speakers: {accuracy:.1f}%")


@click.command()
@click.argument("recipe", type=options.FILE)
@click.option("--data", type=click.Path(exists=True, file_okay=False), default=".", help="Where relative paths start.")
@click.option("--out", type=click.Path(file_okay=False), required=True, help="The run's folder.")
@click.option("--set", "overrides", metavar="KEY=VALUE", multiple=True, help="Change a value, as in train.lrate=0.4.")
@options.device
@click.option("--plan", is_flag=True, help="First print the plan of a step, with its fusions.")
@click.option("--profile", is_flag=True, help="First print the plan, and the time that each layer takes.")
def train(
    recipe: str, data: str, out: str, overrides: tuple[str, ...], device: str | None, plan: bool, profile: bool
) -> None:
    """Train the model of a TOML recipe, or resume the run in --out."""
    loaded = Recipe.load(recipe, [*overrides, *([f"device={device}"] if device else [])])
    Trainer(loaded, out, data=data, plan=plan, profile=profile).run()
