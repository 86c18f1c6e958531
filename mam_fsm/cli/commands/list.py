"""`mam-fsm list`: a table of jobs."""

from collections.abc import Iterable, Iterator
from itertools import chain

import click

from mam_fsm.cli import drawing, options
from mam_fsm.cli.completion import complete_job
from mam_fsm.cli.job_lines import job_table
from mam_fsm.cli.opening import find_registry, registry_name
from mam_fsm.cli.options import json_option
from mam_fsm.cli.output import record, say, say_json, say_json_list
from mam_fsm.registry import Job, listing
from mam_fsm.specs import BUILT_IN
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
@click.option("--parent", metavar="ID", type=options.job_id, help="Only this job's children.")
@click.option("--tree", is_flag=True, help="Set each job under the one that it was made from.")
@json_option
def command(
    state: str | None,
    live: bool | None,
    newer_than: float | None,
    older_than: float | None,
    limit: int | None,
    before: str | None,
    parent: str | None,
    tree: bool,
    as_json: bool,
) -> None:
    """List jobs, oldest first.

    LEFT is the time to a live job's deadline.

    \b
    Examples:
      mam-fsm list --live
      mam-fsm list --state error --newer-than 1d
      mam-fsm list --tree
      mam-fsm list -n 20 --json | jq -r '.[].id'
    """
    if (reg := find_registry()) is None:
        say(f"no jobs: there is no registry in {registry_name()}", err=True)
        if as_json:
            say_json([])
        return
    newest = listing.select(reg.core, state, live, older_than, newer_than, before, True, parent)
    jobs = listing.jobs(reg.core, listing.oldest_first(reg.core, newest, limit))
    first = next(jobs, None)
    jobs = chain([first] if first else [], jobs)
    indents: dict[str, str] = {}
    if tree:
        jobs = _as_tree(jobs, indents)
    if as_json:
        say_json_list(map(record, jobs))
    else:
        now, width = drawing.now(reg), drawing.terminal_width()
        drawing.print_lines(job_table(jobs, now, width, indents=indents))
    if first is None and (_hint(state) or not as_json):
        say(f"no jobs to list in {registry_name()}{_hint(state)}", err=True)


def _hint(state: str | None) -> str:
    known = [*BUILT_IN["unattended"].table.states]
    if state is None or state in known:
        return ""
    return f'; the lifecycle has no "{state}": {suggest(state, known)}'


def _as_tree(jobs: Iterable[Job], indents: dict[str, str]) -> Iterator[Job]:
    """Order jobs so that each follows its origin, and fill in how far each is set in."""
    made_from: dict[str | None, list[Job]] = {None: []}
    for job in jobs:
        made_from[job.origin if job.origin in made_from else None].append(job)
        made_from[job.id] = []
    stack = [(job, 0) for job in reversed(made_from[None])]
    ordered = []
    while stack:
        job, depth = stack.pop()
        ordered.append(job)
        indents[job.id] = "  " * (min(depth, 12) - 1) + "└ " if depth else ""
        stack += [(below, depth + 1) for below in reversed(made_from[job.id])]
    return iter(ordered)
