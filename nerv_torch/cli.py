"""The `nerv-torch` command."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from . import __version__, extension, io
from .check.command import check
from .extension.toolchain import BuildError
from .io.source import Array
from .io.streams import protect_inputs
from .layers import PRECISIONS
from .train import Model, Predictor, Recipe, RunError, Trainer, storage, synthetic
from .train import convert as conversion
from .train.forward import forward as write_outputs
from .train.inference import OUTPUTS, Output
from .train.memory import is_out_of_memory, memory_note

_FILE = click.Path(exists=True, dir_okay=False)
_device = click.option("--device", help="auto, cpu, cuda or cuda:N.  [default: a GPU if there is one]")
_recipe = click.option("--recipe", type=_FILE, help="The wiring of a .nerv file.")
_transform = click.option("--feature-transform", type=_FILE, help="A Kaldi nnet1 transform to apply first.")
_counts = click.option("--class-frame-counts", type=_FILE, help="A Kaldi vector of class counts, for the priors.")


class _Commands(click.Group):
    """Reports bad input and failures of the system as one message, with no traceback."""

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
            elif isinstance(error, OSError) and error.filename and error.strerror:
                message = f"{error.filename}: {error.strerror}"
            elif isinstance(error, ValueError | OSError | RunError | BuildError):
                message = str(error)
            else:
                raise
            raise click.ClickException("\n".join([message, *getattr(error, "__notes__", ())])) from None


class _Predictor(Predictor):
    """Names the utterance for which memory ran out."""

    def map(self, utterances: Iterable[Sequence[Any]]) -> Iterator[tuple[str, Array]]:
        pending: deque[tuple[int, str]] = deque()  # the frames and key of each that has been read, but not written
        reading: str | None = None

        def read() -> Iterator[Sequence[Any]]:
            nonlocal reading
            reading = "the first utterance"
            for utterance in utterances:
                pending.append((len(utterance[1]), utterance[0]))
                reading = None
                yield utterance
                reading = f"the utterance after {utterance[0]}"
            reading = None

        def note() -> str:
            if reading or not pending:
                return f"It was reading {reading or 'the input'}."
            frames, key = max(pending)
            return (
                f"The longest utterance at hand was {key}, with {frames:,} frames. Split it, or try another --device."
            )

        with memory_note(note):
            for result in super().map(read()):
                pending.popleft()
                yield result


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(__version__)
def main() -> None:
    """Train acoustic models, and compute a decoder's log-likelihoods."""


main.add_command(check)


@main.command()
@click.option("--out", type=click.Path(file_okay=False), help="Keep the corpus and the model in this folder.")
@_device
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


@main.command()
@click.argument("recipe", type=_FILE)
@click.option("--data", type=click.Path(exists=True, file_okay=False), default=".", help="Where relative paths start.")
@click.option("--out", type=click.Path(file_okay=False), required=True, help="The run's folder.")
@click.option("--set", "overrides", metavar="KEY=VALUE", multiple=True, help="Change a value, as in train.lrate=0.4.")
@_device
@click.option("--plan", is_flag=True, help="First print the plan of a step, with its fusions.")
@click.option("--profile", is_flag=True, help="First print the plan, and the time that each layer takes.")
def train(
    recipe: str, data: str, out: str, overrides: tuple[str, ...], device: str | None, plan: bool, profile: bool
) -> None:
    """Train the model of a TOML recipe, or resume the run in --out."""
    loaded = Recipe.load(recipe, [*overrides, *([f"device={device}"] if device else [])])
    Trainer(loaded, out, data=data, plan=plan, profile=profile).run()


@main.command()
@click.argument("model", type=click.Path(exists=True))
@click.argument("input")
@click.argument("wspecifier")
@click.option("--output", type=click.Choice(OUTPUTS), default="loglikes", show_default=True)
@_transform
@_counts
@_recipe
@click.option("--prepared", is_flag=True, help="INPUT has been through the CMVN and deltas of a Kaldi model.")
@click.option("--utt2spk", type=_FILE, help="The speakers, for a model with speaker CMVN.")
@click.option("--cmvn", metavar="RSPECIFIER", help="Their statistics.  [default: computed from INPUT]")
@click.option("--other-input", "others", metavar="RSPECIFIER", multiple=True, help="The graph's next input.")
@click.option("--allow-scp-commands", is_flag=True, help="Run the commands that an scp file holds.")
@click.option("--precision", type=click.Choice(list(PRECISIONS)), default="fp32", show_default=True)
@_device
@protect_inputs()
def forward(
    model: str,
    input: str,
    wspecifier: str,
    output: Output,
    feature_transform: str | None,
    class_frame_counts: str | None,
    recipe: str | None,
    prepared: bool,
    allow_scp_commands: bool,
    precision: str,
    device: str | None,
    **tables: Any,
) -> None:
    """Write a model's output for each utterance.

    MODEL is a run's folder, a model file, a .nerv file or a Kaldi nnet1 model. INPUT is a Kaldi data folder, an
    rspecifier or htk:SCRIPT.
    """
    if recipe and (Path(model).is_dir() or storage.is_container(model)):
        raise ValueError(f"{model} holds its own wiring and transforms, so it takes no --recipe")
    loaded = conversion.load_model(model, recipe, feature_transform, class_frame_counts, prepared=prepared)
    predictor = _Predictor(loaded, output, device=device or "auto", precision=precision)
    commands: Any = "all" if allow_scp_commands else "specifier"
    utterances, frames = write_outputs(predictor, input, wspecifier, commands=commands, **tables)
    click.echo(f"wrote {output} for {utterances:,} utterances, {frames:,} frames", err=True)


@main.command()
@click.argument("source", metavar="IN", type=click.Path(exists=True))
@click.argument("target", metavar="OUT")
@_transform
@_counts
@_recipe
@click.option("--format", type=click.Choice(conversion.FORMATS), help="[default: by the ending of OUT]")
def convert(source: str, target: str, **options: Any) -> None:
    """Convert between our models (.safetensors), NERV's (.nerv) and Kaldi's nnet1 (.nnet, .txt.nnet)."""
    for note in [f"wrote {target}", *conversion.convert(source, target, **options)]:
        click.echo(note, err=True)


@main.command()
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
