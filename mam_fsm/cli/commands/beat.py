"""`mam-fsm beat`: show that work on a job goes on."""

import click

from mam_fsm.cli import options
from mam_fsm.cli.opening import existing_registry
from mam_fsm.cli.options import json_option
from mam_fsm.cli.output import say_state


@click.command("beat")
@options.takes_job
@json_option
def command(id: str, as_json: bool) -> None:
    """Restart the heartbeat of a job's state, and print the state.

    It is not a step, and extends no other clock. The exit status is 3 if the job has ended.

    \b
    Examples:
      mam-fsm beat 7f3a
      while mam-fsm beat >/dev/null; do sleep 60; done &
    """
    say_state(existing_registry().beat(id), as_json)
