"""`mam-fsm delegate`: the whole loop of worker and reviewers."""

import signal
import sys
from contextlib import ExitStack, suppress
from typing import Any

import click

from mam_fsm.cli import drawing, options
from mam_fsm.cli.agent_options import Agents, agent_options
from mam_fsm.cli.job_lines import headline
from mam_fsm.cli.opening import command_prefix, open_registry
from mam_fsm.cli.options import json_option
from mam_fsm.cli.output import record, say, say_json
from mam_fsm.cli.progress import progress, show_library_progress
from mam_fsm.delegation.delegating import Order
from mam_fsm.registry import Job, Registry
from mam_fsm.registry.rows import Row
from mam_fsm.running.runtime import Threads, drive
from mam_fsm.running.turns import check_request
from mam_fsm.signals import Interrupted, fatal, interruptible
from mam_fsm.specs import ROUNDS, job_lifecycle, unattended_lifecycle

_SHOWN_LINES = 12
_LIFECYCLES = {None: job_lifecycle, "lifecycle": job_lifecycle, "unattended": unattended_lifecycle}


@click.command("delegate")
@click.argument("task")
@agent_options
@click.option(
    "--max-rounds", metavar="N", type=click.IntRange(1), help="The most tries. Default: 3."
)
@options.id_option
@options.data_option
@options.spec_option
@options.deadline_option
@options.parent_option
@options.needs_option
@json_option
def command(
    task: str,
    max_rounds: int | None,
    id: str | None,
    data: dict[str, Any] | None,
    spec: str | None,
    deadlines: options.Deadlines,
    parent: str | None,
    needs: list[str],
    as_json: bool,
    **named: Any,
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
    agents = Agents(**named)
    if len(agents.workers()) > 1:
        raise click.UsageError(
            "Give one worker: --worker PANE, --worker-agent NAME or --worker-cmd CMD."
        )
    if spec not in (None, "unattended") and max_rounds is not None:
        raise click.UsageError("Give --spec or --max-rounds, not both: a spec has its own limit.")
    text, [team] = options.read_task(task), agents.teams()
    check_request(text, what="the task")  # before a registry is made for it
    if lifecycle := _LIFECYCLES.get(spec):
        # Stretched here, and not by `Order`, so that --deadline has the last word.
        stretched = team.stretched(lifecycle(max_rounds or ROUNDS))
        chosen = options.choose_spec(None, deadlines, stretched)
    else:
        chosen = options.choose_spec(spec, deadlines)
    reg = open_registry()
    order = Order(text, chosen, id, data, parent=parent, needs=needs, worktree=agents.worktree)
    plan = order.for_registry(reg, team)
    show_library_progress()
    try:
        with ExitStack() as while_running, interruptible(), ExitStack() as signal_handlers:

            def on_start(row: Row) -> None:
                while_running.enter_context(progress(reg, row.id))
                if "owner_lost" in (edge.event for edge in plan.program.spec.edges):
                    signal_handlers.enter_context(fatal([signal.SIGTERM, signal.SIGHUP]))

            plan.on_start = on_start
            job = drive(plan.see_through(Threads()))
    except Interrupted as interrupt:
        if plan.has_job:
            with suppress(OSError):  # after SIGHUP there may be no terminal
                _say_end(reg, reg.get(plan.new.id), as_json)
        interrupt.leave()
    _say_end(reg, job, as_json)
    sys.exit(0 if job.outcome == "success" else 1)


def _say_end(reg: Registry, job: Job, as_json: bool) -> None:
    if as_json:
        say_json(record(job))
    else:
        drawing.draw([headline(job, drawing.now(reg))])
    if job.outcome != "success":
        width = drawing.terminal_width()
        for line in drawing.quoted(job.detail or "", "  │ ", width, _SHOWN_LINES):
            say(line.plain.rstrip(), err=True)
        say(f"The whole story: {command_prefix()} show --job {job.id}", err=True)
    elif not as_json and (result := job.data.get("result")):
        say(str(result))
