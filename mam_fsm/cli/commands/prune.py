"""`mam-fsm prune`: delete old ended jobs."""

import click

from mam_fsm.cli import options
from mam_fsm.cli.opening import find_registry_or_complain
from mam_fsm.cli.options import json_option
from mam_fsm.cli.output import say, say_json


@click.command("prune")
@click.option(
    "--older-than",
    metavar="TIME",
    type=options.seconds,
    default="7d",
    show_default=True,
    help="How long ago a job must have ended.",
)
@json_option
def command(older_than: float, as_json: bool) -> None:
    """Delete old ended jobs and their histories. Live jobs stay.

    \b
    Examples:
      mam-fsm prune
      mam-fsm prune --older-than 12h
    """
    reg = find_registry_or_complain()
    count = reg.prune(older_than) if reg else 0
    if as_json:
        say_json({"pruned": count})
    else:
        say(f"pruned {count:,} {'job' if count == 1 else 'jobs'}")
