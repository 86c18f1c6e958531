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
    help="The most jobs at once. Default: one for each worker.",
)
@click.option(
    "--until-idle", is_flag=True, help="Exit once only a person could give it more to do."
)
@click.option(
    "--notify",
    metavar="CMD",
    type=agent_options.command,
    help="Run with the job as JSON on stdin when one ends, pauses or is blocked.",
)
@json_option
def command(
    concurrency: int | None, until_idle: bool, notify: list[str] | None, as_json: bool, **named: Any
) -> None:
    """Claim waiting jobs, and delegate them to this host's agents.

    A job's task is its data's "task", which create --task sets. Repeat --worker for each pane; a
    --worker-cmd can run several jobs at once. The first Ctrl-C or SIGTERM lets running jobs
    finish, and the second cancels them.

    \b
    Examples:
      mam-fsm work --worker work:0.0 --worker work:0.1 --validate "pytest -q"
      mam-fsm --registry-dir "$DATABASE_URL" work --worker-cmd "codex exec -" -c 4
    """
    agents = Agents(**named)
    teams = agents.teams()
    limit = concurrency or len(teams)
    if len(agents.worker) == len(teams) < limit:
        raise click.UsageError(f"A pane runs one job at a time, so -c {limit} needs {limit} panes.")
    reg = open_registry()
    work = Work(reg, teams, worktree=agents.worktree, on_end=partial(_say_end, as_json=as_json))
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


def _say_end(job: Job, as_json: bool) -> None:
    try:
        if as_json:
            say_json(record(job))
        else:
            drawing.draw([headline(job, job.entered_at)])
    except OSError:
        discard(sys.stdout)
