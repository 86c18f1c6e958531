"""`delegate` and `work`, and the options that name their agents."""

import os
import re
import shlex
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from typing import Any, TypeVar, cast

import attrs
import click
from click.core import ParameterSource

from mam_fsm.agents.subprocess_agents import CommandAgent, HeadlessAgent
from mam_fsm.agents.turn import Agent
from mam_fsm.cli import layout, options
from mam_fsm.cli.job_lines import headline, progress, show_library_progress
from mam_fsm.cli.opening import command_prefix, open_registry
from mam_fsm.cli.options import json_option, name_of_spec, seconds
from mam_fsm.cli.output import as_json as to_json
from mam_fsm.cli.output import discard, record, say, say_json
from mam_fsm.delegation import delegate, work
from mam_fsm.delegation.notifying import notifying
from mam_fsm.delegation.team import Team
from mam_fsm.errors import MamError
from mam_fsm.machine import Spec
from mam_fsm.registry import Job, JobFailed, Registry
from mam_fsm.running.turns import check_request
from mam_fsm.signals import STOPS, Interrupted, fatal, handling, interruptible
from mam_fsm.specs import ROUNDS, job_lifecycle, unattended_lifecycle
from mam_fsm.worktrees import WorktreeOptions

F = TypeVar("F", bound=Callable[..., Any])

_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)
_OPERATOR = re.compile(r"[|&;<>]+|\$\(|[`\r\n]")


def command_words(text: str) -> list[str]:
    """Split a command into words as a shell would. No shell runs it."""
    # A backslash at the end of a line joins it to the next.
    text = _QUOTED.sub(lambda quoted: "" if quoted[0] == "\\\n" else quoted[0], text.strip())
    words = shlex.split(text)
    if not words:
        raise ValueError("the command is empty")
    # Passed on as an argument, "&& make lint" would let work pass that was never linted.
    if operator := _OPERATOR.search(_QUOTED.sub("", text)):
        what = "a second line" if operator[0].isspace() else f'"{operator[0]}"'
        raise ValueError(f"{what} needs a shell; write sh -ec '…'")
    return words


def agent_options(function: F) -> F:
    """Add the options whose values make an `Agents`."""
    pane: dict[str, Any] = {"metavar": "PANE", "multiple": True}
    cmd: dict[str, Any] = {"metavar": "CMD", "multiple": True, "type": command_words}
    cli: dict[str, Any] = cmd | {"metavar": '"NAME ARGS…"'}
    time: dict[str, Any] = {"metavar": "TIME", "type": seconds}
    added = [
        click.option("--worker", **pane, help="A worker in a tmux pane, such as work:0.1."),
        click.option(
            "--worker-agent", **cli, help="A headless worker: codex, claude, opencode or gemini."
        ),
        click.option(
            "--worker-cmd",
            **cmd,
            help="A worker that reads its prompt on stdin, and prints done or failed.",
        ),
        click.option(
            "--trust-exit-status",
            is_flag=True,
            help="A --worker-cmd that exits 0 with no verdict is done.",
        ),
        click.option("--reviewer", **pane, help="A reviewer in a pane. Repeatable."),
        click.option("--reviewer-agent", **cli, help="A headless reviewer. Repeatable."),
        click.option("--reviewer-cmd", **cmd, help="A reviewer that is a command. Repeatable."),
        click.option("--validate", **cmd, help="Must pass before reviewers are asked. Repeatable."),
        click.option("--worktree", is_flag=True, help="Give each job a git folder and a branch."),
        click.option("--setup", **cmd, help="Prepares each job's folder. Repeatable."),
        click.option("--setup-timeout", **time, help="For all of set-up. Default: 30m."),
        click.option("--base", metavar="REF", help="What jobs start from. Default: this branch."),
        click.option(
            "--protect",
            metavar="GLOB",
            multiple=True,
            help="Paths that no job may change. Default: the validators' programs. Repeatable.",
        ),
        click.option("--commit-message", metavar="TEXT", help="A template with {task} and {id}."),
        click.option("--allow-no-change", is_flag=True, help="A job may succeed with no change."),
        click.option("--socket", metavar="PATH|NAME", help="The panes' tmux server."),
        click.option(
            "--profile", metavar="NAME|FILE", help="How to read the panes. Default: detect each."
        ),
        click.option("--settle", **time, help="For each of two tries at a pane. Default: 20s."),
        click.option(
            "--idle-timeout",
            **time,
            default="2m",
            help="How long a pane may sit idle with no report. Default: 2m.",
        ),
    ]
    for option in reversed(added):
        function = option(function)
    return function


@attrs.frozen
class Agents:
    worker: tuple[str, ...]
    worker_agent: tuple[list[str], ...]
    worker_cmd: tuple[list[str], ...]
    trust_exit_status: bool
    reviewer: tuple[str, ...]
    reviewer_agent: tuple[list[str], ...]
    reviewer_cmd: tuple[list[str], ...]
    validate: tuple[list[str], ...]
    worktree: bool
    setup: tuple[list[str], ...]
    setup_timeout: float | None
    base: str | None
    protect: tuple[str, ...]
    commit_message: str | None
    allow_no_change: bool
    socket: str | None
    profile: str | None
    settle: float | None
    idle_timeout: float

    def workers(self) -> list[Agent]:
        """Return the workers in the order of their flags, or else of their keys in the file."""
        ctx = click.get_current_context()
        by_option = {
            "worker": self._agents(self.worker, (), ()),
            "worker_agent": self._agents((), self.worker_agent, ()),
            "worker_cmd": self._agents((), (), self.worker_cmd),
        }
        if not any(by_option.values()):
            raise click.UsageError("Give --worker PANE, --worker-agent NAME or --worker-cmd CMD.")
        # Click keeps the order within one option only. Any worker's flag replaces all the file's.
        if flags := [name for name in ctx.meta["given"] if name in by_option]:
            return [by_option[name].pop(0) for name in flags]
        return [agent for name in ctx.default_map or () for agent in by_option.get(name, ())]

    def reviewers(self) -> list[Agent]:
        return self._agents(self.reviewer, self.reviewer_agent, self.reviewer_cmd)

    def _agents(
        self, panes: Sequence[str], headless: Sequence[list[str]], commands: Sequence[list[str]]
    ) -> list[Agent]:
        return [
            *map(self._in_pane, panes),
            *(HeadlessAgent(name, args) for name, *args in headless),
            *(CommandAgent(argv, require_report=not self.trust_exit_status) for argv in commands),
        ]

    def teams(self) -> list[Team]:
        """One for each worker. Raises `BadInput` if an agent cannot be reached."""
        # A worktree's validators may be in the job's folder alone, so `Worktrees` checks those.
        validate = None if self.worktree else self.validate or None
        return Team.for_each(self.workers(), self.reviewers(), validate)

    def worktree_options(self) -> WorktreeOptions:
        """Return the options of `Worktrees` that the user has given."""
        source = click.get_current_context().get_parameter_source
        given = [n for n in WorktreeOptions.__annotations__ if source(n) != ParameterSource.DEFAULT]
        if given and not self.worktree:
            raise click.UsageError(f"--{given[0].replace('_', '-')} goes with --worktree.")
        return cast(WorktreeOptions, {name: getattr(self, name) for name in given})

    def _in_pane(self, target: str) -> Agent:
        from mam_fsm.agents.tmux import TmuxAgent

        return TmuxAgent(
            target,
            self.profile,
            socket=self.socket,
            settle=self.settle,
            idle_timeout=self.idle_timeout,
        )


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
@options.data_option
@options.spec_option
@options.deadline_option
@options.parent_option
@options.needs_option
@options.priority_option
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
    worktree_options = agents.worktree_options()
    if len(agents.workers()) > 1:
        raise click.UsageError(
            "Give one worker: --worker PANE, --worker-agent NAME or --worker-cmd CMD."
        )
    if spec not in (None, "unattended") and max_rounds is not None:
        raise click.UsageError("Give --spec or --max-rounds, not both: a spec has its own limit.")
    text, [team] = options.read_task(task), agents.teams()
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

            job = delegate(
                reg,
                text,
                worker=team.worker,
                reviewers=team.reviewers,
                validate=agents.validate or None,
                spec=chosen,
                id=id,
                data=data,
                parent=parent,
                needs=needs,
                priority=priority,
                worktree=agents.worktree,
                on_start=on_start,
                **worktree_options,
            )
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
    **named: Any,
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
    agents = Agents(**named)
    worktree_options = agents.worktree_options()
    teams = agents.teams()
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
            work(
                reg,
                workers=[team.worker for team in teams],
                reviewers=teams[0].reviewers,
                validate=agents.validate or None,
                specs=names,
                concurrency=concurrency,
                worktree=agents.worktree,
                shared_folder=shared_folder,
                until_idle=until_idle,
                stop=stop,
                on_end=on_end,
                **worktree_options,
            )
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
