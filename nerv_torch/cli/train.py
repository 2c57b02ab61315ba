"""The `train` and `demo` commands."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
from pathlib import Path

import click

from ..decode import error_rates
from ..infer import Recognizer
from ..io.corpus import read_corpus
from ..recipe import Recipe
from ..train import Trainer, default_recipe
from ..train.synthetic_audio import write_recordings
from . import options

# The default recipe, with one residual block and a short run.
_DEMO_SETTINGS = ("model.layers.11.repeat=1", "data.train.weight=2", "schedule.max_iter=4", "train.batch_frames=1500")


@click.command()
@click.option("--out", type=click.Path(file_okay=False), help="Keep the corpus and the model in this folder.")
@options.device
def demo(out: str | None, device: str | None) -> None:
    """Train a recogniser on generated audio, and transcribe with it."""
    device = device or "auto"
    with contextlib.nullcontext(out) if out else tempfile.TemporaryDirectory(prefix="nerv-demo-") as folder:
        corpus = Path(folder, "synthetic-audio")
        click.echo(f"Writing synthetic recordings to {corpus}. They are not speech: each letter is a made-up vowel.")
        write_recordings(corpus / "train", range(20))
        write_recordings(corpus / "test", range(20, 24), utterances=10)
        recipe = default_recipe(corpus, [*_DEMO_SETTINGS, f"device={device}"])
        model = Trainer(recipe, Path(folder, "model"), data=corpus, write_recipe=True).run()
        recognizer, test = Recognizer(model, device=device), read_corpus(corpus / "test")
        heard = {utterance.key: recognizer.transcribe(utterance.audio).text for utterance in test}
    click.echo("Transcripts of new synthetic speakers:")
    for utterance in test[::8]:
        click.echo(f"  {utterance.key}.wav: {heard[utterance.key]:<28} (said: {utterance.text})")
    rate = error_rates({utterance.key: utterance.text or "" for utterance in test}, heard).words.rate
    click.echo(f"Word error rate on {len(test)} synthetic recordings: {rate:.1f}%")


@click.command()
@click.argument("recipe", type=options.FILE, required=False)
@click.option("--data", type=click.Path(exists=True), help="The recordings, or where a recipe's relative paths start.")
@click.option("--out", type=click.Path(file_okay=False), required=True, help="The run's folder.")
@click.option("--lexicon", type=options.FILE, help="Recognise this lexicon's phones.  [default: characters]")
@click.option("--streaming", is_flag=True, help="With no RECIPE: a model that transcribes audio as it arrives.")
@click.option("--init", type=click.Path(exists=True), metavar="MODEL", help="Tune a trained model.")
@click.option("--set", "overrides", metavar="KEY=VALUE", multiple=True, help="Change a value, as in train.lrate=0.4.")
@options.device
@click.option("--plan", is_flag=True, help="First print the plan of a step, with its fusions.")
@click.option("--profile", is_flag=True, help="First print the plan, and the time that each layer takes.")
def train(
    recipe: str | None,
    data: str | None,
    out: str,
    lexicon: str | None,
    streaming: bool,
    init: str | None,
    overrides: tuple[str, ...],
    device: str | None,
    plan: bool,
    profile: bool,
) -> None:
    """Train a model, or resume the run in --out.

    With no RECIPE, it is a recogniser for the recordings and transcripts at --data: a corpus, or a folder that holds
    one named train, and perhaps dev or valid.
    """
    paths = {"data.lexicon": lexicon, "model.init": init}
    changes = [f"{key}={json.dumps(os.path.abspath(path), ensure_ascii=False)}" for key, path in paths.items() if path]
    changes += [*overrides, *([f"device={device}"] if device else [])]
    if recipe and streaming:
        raise click.UsageError("--streaming changes the default recipe; a RECIPE's layers decide whether it streams")
    if recipe:
        loaded = Recipe.load(recipe, changes)
    elif data:
        loaded = default_recipe(data, changes, streaming=streaming)
    else:
        raise click.UsageError("give the recordings as --data, or a RECIPE")
    Trainer(loaded, out, data=data or ".", plan=plan, profile=profile, write_recipe=not recipe).run()
