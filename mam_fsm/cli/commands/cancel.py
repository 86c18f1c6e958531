"""`mam-fsm cancel`: end a job now."""

import click

from mam_fsm.cli import options
from mam_fsm.cli.opening import existing_registry
from mam_fsm.cli.options import json_option
from mam_fsm.cli.output import say_state


@click.command("cancel")
@options.job_option
@options.reason_option
@options.detail_option
@json_option
def command(id: str, reason: str | None, detail: str | None, as_json: bool) -> None:
    """End a job now. Its owner stops its agent or script.

    \b
    Examples:
      mam-fsm cancel --job 7f3a
      mam-fsm cancel --job 7f3a --reason superseded
    """
    say_state(existing_registry().cancel(id, reason, detail), as_json)
