"""`delegate` and `work`: the commands that run agents."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from typing import Any

import click

from mam_fsm.cli import layout, options
from mam_fsm.cli.agent_options import agent_options, command_words, teams_for, workers_in
from mam_fsm.cli.job_lines import headline
from mam_fsm.cli.opening import command_prefix, open_registry
from mam_fsm.cli.options import json_option, name_of_spec
from mam_fsm.cli.output import as_json as to_json
from mam_fsm.cli.output import discard, record, say, say_json
from mam_fsm.cli.progress import progress, show_library_progress
from mam_fsm.delegation.delegating import prepare_delegation
from mam_fsm.delegation.notifying import notifying
from mam_fsm.delegation.working import Crew
from mam_fsm.errors import MamError
from mam_fsm.machine import Spec
from mam_fsm.registry import Job, JobFailed, Registry
from mam_fsm.running.runtime import Threads, drive
from mam_fsm.running.turns import check_request
from mam_fsm.signals import STOPS, Interrupted, fatal, handling, interruptible
from mam_fsm.specs import ROUNDS, job_lifecycle, unattended_lifecycle

_SHOWN_LINES = 12
_LIFECYCLES: dict[str | None, Callable[[int], Spec]] = {
    None: job_lifecycle,
    "lifecycle": job_lifecycle,
    "unattended": unattended_lifecycle,
}


@click.command("delegate")
@click.argument("task")
@agent_options
@click.option(
    "--max-rounds", metavar="N", type=click.IntRange(1), help="The most tries. Default: 3."
)
@options.id_option
@options.new_job_options
@json_option
def delegate_command(
    task: str,
    max_rounds: int | None,
    id: str | None,
    data: dict[str, Any] | None,
    spec: str | None,
    deadlines: options.Deadlines,
    parent: str | None,
    needs: list[str],
    priority: int,
    as_json: bool,
    **given: Any,
) -> None:
    """Have an agent do a task until it passes review.

    A TASK of "-" is read from standard input. Progress goes to standard error; the job's end and
    the worker's last report go to standard output. Ctrl-C cancels the job. With --spec unattended,
    SIGTERM and SIGHUP leave it for the same command, with --id, to go on with.

    \b
    Examples:
      mam-fsm delegate "Fix the flaky login test" --worker work:0.1
      mam-fsm delegate "Add paging" --worker work:0.1 --reviewer work:0.2 --validate "pytest -q"
      mam-fsm delegate - --worker-cmd "codex exec -" --deadline running=20m < task.md
    """
    if len(workers := workers_in(given)) > 1:
        raise click.UsageError(
            "Give one worker: --worker PANE, --worker-agent NAME or --worker-cmd CMD."
        )
    if spec not in (None, "unattended") and max_rounds is not None:
        raise click.UsageError("Give --spec or --max-rounds, not both: a spec has its own limit.")
    [team], text = teams_for(workers, given), options.read_task(task)
    check_request(text, what="the task")  # before a registry is made for it
    if lifecycle := _LIFECYCLES.get(spec):
        # Stretched here, and not by `delegate`, so that --deadline has the last word.
        stretched = team.stretched(lifecycle(max_rounds or ROUNDS))
        chosen = options.choose_spec(None, deadlines, stretched)
    else:
        chosen = options.choose_spec(spec, deadlines)
    reg = open_registry()
    show_library_progress()
    started: list[Job] = []
    try:
        with ExitStack() as while_running, interruptible(), ExitStack() as signal_handlers:

            def on_start(job: Job) -> None:
                started.append(job)
                while_running.enter_context(progress(reg, job.id))
                stored = reg.spec(job.id)
                if stored.takeovers or any(edge.event == "owner_lost" for edge in stored.edges):
                    signal_handlers.enter_context(fatal([signal.SIGTERM, signal.SIGHUP]))

            new = (chosen, id, data, parent, needs, priority)
            job = drive(prepare_delegation(reg, text, team, *new, on_start)(Threads()))
    except Interrupted as interrupt:
        for job in started:
            with suppress(OSError):  # after SIGHUP there may be no terminal
                _say_end(reg, reg.get(job.id), as_json)
        interrupt.leave()
    _say_end(reg, job, as_json)
    sys.exit(0 if job.outcome == "success" else 1)


def _say_end(reg: Registry, job: Job, as_json: bool) -> None:
    if as_json:
        say_json(record(job))
    else:
        layout.draw([headline(job, layout.now(reg))])
    if job.outcome != "success":
        width = layout.terminal_width()
        for line in layout.quoted(job.detail or "", "  │ ", width, _SHOWN_LINES):
            say(line.plain.rstrip(), err=True)
        say(f"The whole story: {command_prefix()} show --job {job.id}", err=True)
    elif not as_json and (result := job.data.get("result")):
        say(str(result))


@click.command("work")
@agent_options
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
    type=command_words,
    help="Run with the job as JSON on stdin when one ends, pauses or is blocked.",
)
@json_option
def work_command(
    concurrency: int | None,
    shared_folder: bool,
    specs: tuple[str, ...],
    until_idle: bool,
    notify: list[str] | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Claim waiting jobs, and delegate them to this host's agents.

    It takes the jobs that have a task and a built-in spec, as create --task makes them.
    A job goes to the first worker that is free, and is not held by a limit, an outage or a login.
    Repeat --worker for each pane. Any other worker can run several jobs at once, with --worktree.
    The first Ctrl-C or SIGTERM lets running jobs finish, and the second stops them at once.

    \b
    Examples:
      mam-fsm work --worker work:0.0 --worker work:0.1 --validate "pytest -q"
      mam-fsm --registry-dir "$DATABASE_URL" work --worker-agent codex --worktree -c 4
    """
    teams = teams_for(workers_in(given), given)
    names = [name_of_spec(source) for source in specs]
    reg = open_registry()
    stop, signals, outcomes = threading.Event(), [], set()

    def on_signal(number: int) -> None:
        signals.append(number)
        if len(signals) == 2:
            raise Interrupted(number)
        stop.set()
        # A signal can interrupt a write to `sys.stderr`, which must not be entered twice.
        with suppress(OSError):
            os.write(2, b"stopping once running jobs end; signal again to stop them now\n")

    def on_end(job: Job) -> None:
        outcomes.add(job.outcome)
        _say_headline(reg, job, as_json)

    show_library_progress()
    try:
        with (
            notifying(reg, notify, lambda job: to_json(record(job)).decode())
            if notify
            else nullcontext(),
            handling(STOPS, on_signal),
        ):
            crew = Crew(reg, teams, names, concurrency, shared_folder, on_end)
            drive(crew.serve(Threads(), until_idle, stop))
    except Interrupted as interrupt:
        interrupt.leave()
    if until_idle and "failure" in outcomes:
        sys.exit(1)


def _say_headline(reg: Registry, job: Job, as_json: bool) -> None:
    """As in `report`, the job's time leaves out its wait in the queue."""
    start = None
    with suppress(MamError):  # it may have been pruned
        start = reg.history(job.id)[0].at
    try:
        if as_json:
            say_json(record(job))
        else:
            layout.draw([headline(job, job.entered_at, start)])
        if job.reason == "bad_report":  # the cause may be in the options, and fail every job
            say(str(JobFailed(job)), err=True)
    except OSError:
        discard(sys.stdout)
