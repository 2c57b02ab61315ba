"""The `nerv-torch check` command."""

from __future__ import annotations

import platform

import click
import torch

from .. import __version__, extension
from ..check.measure import Timer
from ..check.recurrent import Case, Shape, gpu_has

GPU_SHAPES = (
    Shape("LSTM", 256, 200, 32),
    Shape("LSTM", 512, 200, 32),
    Shape("LSTM", 1024, 100, 32, projection=512),
    Shape("LSTM", 650, 35, 20, layers=2),
    Shape("LSTM", 128, 50, 500, bidirectional=True),
    Shape("LSTM", 2048, 20, 64),
    Shape("GRU", 512, 200, 32),
    Shape("RNN", 300, 100, 7),
)
CPU_SHAPES = (
    Shape("LSTM", 256, 50, 16),
    Shape("LSTM", 512, 50, 16, projection=128),
    Shape("LSTM", 100, 35, 20, layers=2, bidirectional=True),
    Shape("GRU", 300, 50, 8),
    Shape("RNN", 256, 50, 32),
)


@click.command()
@click.option("--device", help="cpu, cuda or cuda:N.  [default: a GPU if there is one]")
def check(device: str | None) -> None:
    """Check the recurrent modules against float64, and time them beside torch's.

    The exit status is 1 if a result is wrong.
    """
    timer = Timer(_select(device))
    extension.load(timer.device, "recurrent")
    torch.manual_seed(timer.seed)
    if timer.cuda:
        peer, modes = "cuDNN", ["eager", "CUDA graph"]
        cases = [(shape, name) for shape in GPU_SHAPES for name in ("tf32", "bf16", "fp16") if gpu_has(name)]
    else:
        peer, modes, cases = "torch", ["eager"], [(shape, "fp32") for shape in CPU_SHAPES]

    click.echo(f"nerv_torch {__version__}, Python {platform.python_version()}\n{timer.machine()}")
    if timer.cuda and extension.emulated_card():
        click.echo("These times are not those of the emulated card. cuDNN has the whole real one.")
    click.echo("Forward and backward, in microseconds. The error is relative to a float64 result.\n")
    click.echo(f"{'':44}" + "".join(f"{mode:>26}" for mode in modes))
    click.echo(f"{'case':36}{'error':>8}" + f"{'ours':>9}{peer:>9}{'speed':>8}" * len(modes))
    failures = 0
    for shape, precision in cases:
        click.echo(f"{f'{shape}, {precision}':36}", nl=False)
        try:
            click.echo(_measure(Case(shape, precision, timer.device), timer))
        except torch.OutOfMemoryError:
            click.echo("  skipped: out of memory")
        except (AssertionError, RuntimeError) as error:
            failures += 1
            click.echo(f"  FAILED: {error}")
    if failures:
        raise click.ClickException(f"{failures} of {len(cases)} cases failed")
    click.echo("\nNo result was wrong.")


def _select(name: str | None) -> str:
    """Makes the named device the current one, and gives its type."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name == "cpu" or (name in (None, "auto") and not gpus):
        return "cpu"
    if name in gpus:
        torch.cuda.set_device(name)
    elif name not in (None, "auto", "cuda") or not gpus:
        raise click.BadParameter(f"this machine has {', '.join(['cpu', *gpus])}, not {name}", param_hint="--device")
    return "cuda"


def _measure(case: Case, timer: Timer) -> str:
    """The cells of a row that follow the case's name."""
    error = case.verify()
    ours, peer = case.training(case.ours), case.training(case.peer)
    times = [timer.race(ours, peer, seconds=0.2)]
    if timer.cuda:
        times.append([timer.time_graph(work, seconds=0.1) for work in (ours, peer)])
    cells = "".join(f"{our_time:9,.0f}{peer_time:9,.0f}{peer_time / our_time:7.2f}x" for our_time, peer_time in times)
    return f"{error:8.0e}{cells}" + "  handed over to cuDNN" * case.handed_to_cudnn()
