"""`mam-fsm delegate`: the whole loop of worker and reviewers."""

import shlex
import sys
from contextlib import ExitStack, suppress
from typing import Any

import click

from mam_fsm.cli import drawing, options
from mam_fsm.cli.agent_options import Agents, agent_options
from mam_fsm.cli.job_lines import headline
from mam_fsm.cli.opening import open_registry, registry_name
from mam_fsm.cli.options import json_option
from mam_fsm.cli.output import record, say, say_json
from mam_fsm.cli.progress import progress, show_library_progress
from mam_fsm.registry import Job, JobFailed, Registry
from mam_fsm.signals import Interrupted, interruptible

_SHOWN_LINES = 12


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
@json_option
def command(
    task: str,
    max_rounds: int | None,
    id: str | None,
    data: dict[str, Any] | None,
    spec: str | None,
    deadlines: options.Deadlines,
    as_json: bool,
    **named: Any,
) -> None:
    """Have an agent do a task until it passes review.

    A TASK of "-" is read from standard input. Progress goes to standard error; the job's end and
    the worker's last report go to standard output. Ctrl-C cancels the job.

    \b
    Examples:
      mam-fsm delegate "Fix the flaky login test" --worker work:0.1
      mam-fsm delegate "Add paging" --worker work:0.1 --reviewer work:0.2 --validate "pytest -q"
      mam-fsm delegate - --worker-cmd "codex exec -" --deadline running=20m < task.md
    """
    agents = Agents(**named)
    worker, *others = agents.workers()
    if others:
        raise click.UsageError("Give one worker: --worker PANE or --worker-cmd CMD.")
    if spec is not None and max_rounds is not None:
        raise click.UsageError("Give --spec or --max-rounds, not both: a spec has its own limit.")
    team = agents.team(options.read_task(task), worker, agents.reviewers())
    chosen = options.choose_spec(spec, deadlines, team.lifecycle(max_rounds))
    reg = open_registry()
    scope = team.scope(reg, chosen, id, data, None)
    show_library_progress()
    started = False
    try:
        with ExitStack() as reporting, interruptible(), suppress(JobFailed), scope:
            started = True
            reporting.enter_context(progress(reg, scope.id))
            team.run(scope)
    except Interrupted as interrupt:
        if started:
            with suppress(OSError):  # after SIGHUP there may be no terminal
                _say_end(reg, scope.get(), as_json)
        interrupt.leave()
    job = scope.get()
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
        named = click.get_current_context().find_root().params["registry_dir"]
        where = f" --registry-dir {shlex.quote(registry_name())}" if named else ""
        say(f"The whole story: mam-fsm{where} show --job {job.id}", err=True)
    elif not as_json and (result := job.data.get("result")):
        say(str(result))
