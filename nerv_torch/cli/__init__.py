"""The `nerv-torch` command. Each subcommand has its module."""

import click

from .. import __version__
from . import check, convert, forward, info, score, train, transcribe
from .group import Commands


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(__version__)
def main() -> None:
    """Train speech recognisers and acoustic models, and transcribe, align or compute log-likelihoods with them."""


main.add_command(train.demo)
main.add_command(train.train)
main.add_command(forward.forward)
main.add_command(transcribe.transcribe)
main.add_command(transcribe.align)
main.add_command(score.score)
main.add_command(convert.convert)
main.add_command(info.info)
main.add_command(check.check)
