"""The options that several commands share."""

import click

from ..layers import PRECISIONS

FILE = click.Path(exists=True, dir_okay=False)
device = click.option("--device", help="auto, cpu, cuda or cuda:N.  [default: a GPU if there is one]")
recipe = click.option("--recipe", type=FILE, help="The wiring of a .nerv file.")
transform = click.option("--feature-transform", type=FILE, help="A Kaldi nnet1 transform to apply first.")
counts = click.option("--class-frame-counts", type=FILE, help="A Kaldi vector of class counts, for the priors.")
commands = click.option("--allow-scp-commands", is_flag=True, help="Run the commands that an scp file holds.")
precision = click.option("--precision", type=click.Choice(list(PRECISIONS)), default="fp32", show_default=True)
