"""`mam-fsm list`: a table of jobs."""

import click

from mam_fsm.cli import drawing, options
from mam_fsm.cli.completion import complete_job
from mam_fsm.cli.job_lines import job_table
from mam_fsm.cli.opening import find_registry, registry_name
from mam_fsm.cli.options import json_option
from mam_fsm.cli.output import record, say, say_json
from mam_fsm.specs import JobState
from mam_fsm.text import suggest


@click.command("list")
@click.option("--state", metavar="STATE", help="Only jobs in this state.")
@click.option("--live/--ended", default=None, help="Only jobs that are live, or that have ended.")
@click.option("--newer-than", metavar="TIME", type=options.seconds, help="Created since then.")
@click.option("--older-than", metavar="TIME", type=options.seconds, help="Created before then.")
@click.option("-n", "--limit", metavar="N", type=click.IntRange(1), help="Only the newest N.")
@click.option(
    "--before",
    metavar="ID",
    type=options.job_id,
    shell_complete=complete_job,
    help="Only jobs created before this one: the next page.",
)
@json_option
def command(
    state: str | None,
    live: bool | None,
    newer_than: float | None,
    older_than: float | None,
    limit: int | None,
    before: str | None,
    as_json: bool,
) -> None:
    """List jobs, oldest first.

    LEFT is the time to a live job's deadline.

    \b
    Examples:
      mam-fsm list --live
      mam-fsm list --state error --newer-than 1d
      mam-fsm list -n 20 --json | jq -r '.[].id'
    """
    if (reg := find_registry()) is None:
        say(f"no jobs: there is no registry in {registry_name()}", err=True)
        if as_json:
            say_json([])
        return
    jobs = reg.jobs(
        state,
        live=live,
        older_than=older_than,
        newer_than=newer_than,
        limit=limit,
        after=before,
        newest_first=True,
    )
    jobs.reverse()
    if as_json:
        say_json([record(job) for job in jobs])
    elif jobs:
        drawing.draw(job_table(jobs, drawing.now(reg), drawing.terminal_width()))
    else:
        unusual = state is not None and state not in list(JobState)
        hint = f'; the lifecycle has no "{state}": {suggest(state, list(JobState))}' * unusual
        say(f"no jobs to list in {registry_name()}{hint}", err=True)
