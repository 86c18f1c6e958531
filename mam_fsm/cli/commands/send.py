"""`mam-fsm send`: take one step."""

from typing import Any

import click

from mam_fsm.cli import options
from mam_fsm.cli.completion import complete_event
from mam_fsm.cli.opening import existing_registry
from mam_fsm.cli.options import json_option
from mam_fsm.cli.output import exit_with, say_state


@click.command("send")
@options.job_option
@click.argument("event", shell_complete=complete_event)
@options.reason_option
@options.detail_option
@options.data_option
@click.option("--version", type=int, metavar="N", help="Only if the job is still at this version.")
@click.option(
    "--within", metavar="TIME", type=options.seconds, help="Time the next state out by then."
)
@json_option
def command(
    id: str,
    event: str,
    reason: str | None,
    detail: str | None,
    data: dict[str, Any] | None,
    version: int | None,
    within: float | None,
    as_json: bool,
) -> None:
    """Send a job an event, and print its new state.

    The exit status is 3 if the event is refused, and 1 if it ends the job by using up a limit.

    \b
    Examples:
      mam-fsm send --job 7f3a inject
      mam-fsm send --job 7f3a complete --data '{"pr": 12}'
      mam-fsm send --job 7f3a back_off --within 5m
      mam-fsm send fail --reason no_disk --detail "$(df -h .)"
    """
    job = existing_registry().send(id, event, reason, detail, data, version, within=within)
    say_state(job, as_json)
    if job.outcome and job.reason == "limit":
        exit_with(job)
