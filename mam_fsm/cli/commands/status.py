"""`mam-fsm status`: print a job's state, or move it to one. Loops call it often: import little."""

import click

from mam_fsm.cli import options
from mam_fsm.cli.completion import complete_state
from mam_fsm.cli.opening import existing_registry
from mam_fsm.cli.options import json_option
from mam_fsm.cli.output import say_state
from mam_fsm.registry.moving import move_to


@click.command("status")
@options.takes_job
@click.option(
    "--set",
    "goal",
    metavar="STATE",
    shell_complete=complete_state,
    help="First take the shortest legal way there, never by timeout.",
)
@options.reason_option
@options.detail_option
@json_option
def command(
    id: str, goal: str | None, reason: str | None, detail: str | None, as_json: bool
) -> None:
    """Print a job's state, or move it to one.

    The exit status is 0 whatever the state, and 3 if there is no way to the one asked for.

    \b
    Examples:
      mam-fsm status --job 7f3a
      mam-fsm status --job 7f3a --set running
      mam-fsm status --set error --reason no_disk
    """
    if goal is None and (reason or detail):
        raise click.UsageError("--reason and --detail go with --set.")
    reg = existing_registry()
    say_state(reg.get(id) if goal is None else move_to(reg, id, goal, reason, detail), as_json)
