"""`mam-fsm work`: claim waiting jobs, and delegate them to this host's agents."""

import logging
import sys
import threading
from contextlib import nullcontext
from functools import partial
from typing import Any

import click

from mam_fsm.cli import agent_options, drawing
from mam_fsm.cli.agent_options import Agents
from mam_fsm.cli.job_lines import headline
from mam_fsm.cli.opening import open_registry, registry_name
from mam_fsm.cli.options import json_option
from mam_fsm.cli.output import as_json as to_json
from mam_fsm.cli.output import discard, record, say, say_json
from mam_fsm.cli.progress import show_library_progress
from mam_fsm.cli.spec_loading import name_of_spec
from mam_fsm.delegation.notifying import notifying
from mam_fsm.delegation.working import Work
from mam_fsm.registry import Job
from mam_fsm.running.runtime import Threads, drive
from mam_fsm.signals import STOPS, Interrupted, handling

log = logging.getLogger("mam_fsm")


@click.command("work")
@agent_options.agent_options
@click.option(
    "-c",
    "--concurrency",
    metavar="N",
    type=click.IntRange(1, 1000),
    help="The most jobs at once. Default: one for each pane, and one for all other workers.",
)
@click.option(
    "--shared-folder", is_flag=True, help="Let jobs edit this folder at once, without --worktree."
)
@click.option(
    "--spec",
    "specs",
    metavar="SPEC",
    multiple=True,
    help="Also take jobs of this spec: its name, its file or module:name. Repeatable.",
)
@click.option(
    "--until-idle",
    is_flag=True,
    help="Exit once only a person could give it more to do: with 1 if one of its jobs failed.",
)
@click.option(
    "--notify",
    metavar="CMD",
    type=agent_options.command,
    help="Run with the job as JSON on stdin when one ends, pauses or is blocked.",
)
@json_option
def command(
    concurrency: int | None,
    shared_folder: bool,
    specs: tuple[str, ...],
    until_idle: bool,
    notify: list[str] | None,
    as_json: bool,
    **named: Any,
) -> None:
    """Claim waiting jobs, and delegate them to this host's agents.

    It takes the jobs that have a task and a built-in spec, as create --task makes them.
    Repeat --worker for each pane. Any other worker can run several jobs at once, with --worktree.
    The first Ctrl-C or SIGTERM lets running jobs finish, and the second cancels them.

    \b
    Examples:
      mam-fsm work --worker work:0.0 --worker work:0.1 --validate "pytest -q"
      mam-fsm --registry-dir "$DATABASE_URL" work --worker-agent codex --worktree -c 4
    """
    agents = Agents(**named)
    teams = agents.teams()
    usual = min(len(agents.worker) + 1, len(teams))
    limit = concurrency or usual
    if len(agents.worker) == len(teams) < limit:
        raise click.UsageError(f"A pane runs one job at a time, so -c {limit} needs {limit} panes.")
    if limit > usual and not (agents.worktree or shared_folder):
        raise click.UsageError(
            f"With -c {limit}, jobs would overwrite each other's edits. Add --worktree, or "
            "--shared-folder if they cannot clash."
        )
    names = [name_of_spec(source) for source in specs]
    reg = open_registry()
    work = Work(
        reg,
        teams,
        specs=names,
        worktree=agents.worktree,
        shared_folder=shared_folder,
        on_end=partial(_say_end, as_json=as_json),
    )
    limit = work.room_for(limit)
    stop, caught = threading.Event(), []

    def on_signal(number: int) -> None:
        caught.append(number)
        if len(caught) == 2:
            raise Interrupted(number)
        stop.set()

    work.on_stop = lambda count: say(
        f"stopping once {count} running job(s) end; signal again to cancel", err=True
    )
    show_library_progress()
    try:
        with (
            notifying(reg, notify, lambda job: to_json(record(job)).decode())
            if notify
            else nullcontext(),
            handling(STOPS, on_signal),
        ):
            log.info("taking jobs from %s, %d at a time", registry_name(), limit)
            drive(work.serve(Threads(), limit, until_idle, stop))
    except Interrupted as interrupt:
        interrupt.leave()
    if until_idle and work.has_failure():
        sys.exit(1)


def _say_end(job: Job, as_json: bool) -> None:
    try:
        if as_json:
            say_json(record(job))
        else:
            drawing.draw([headline(job, job.entered_at)])
    except OSError:
        discard(sys.stdout)
