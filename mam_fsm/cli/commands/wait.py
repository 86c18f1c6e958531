"""`mam-fsm wait`: wait for a job to end."""

import click

from mam_fsm.cli import options
from mam_fsm.cli.opening import existing_registry
from mam_fsm.cli.options import json_option
from mam_fsm.cli.output import exit_with, say_state


@click.command("wait")
@options.takes_job
@click.option("--timeout", metavar="TIME", type=options.seconds, help="Give up, with status 124.")
@json_option
def command(id: str, timeout: float | None, as_json: bool) -> None:
    """Wait for a job to end, and print its final state.

    The exit status is 0 for a success and 1 for any other end. Giving up leaves the job untouched.

    \b
    Examples:
      mam-fsm wait --job 7f3a && git push
      mam-fsm wait --job 7f3a --timeout 10m --json
    """
    job = existing_registry().wait(id, timeout)
    say_state(job, as_json)
    exit_with(job)
