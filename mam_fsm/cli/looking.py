"""`list` and `watch`: many jobs as a table, once or as they change."""

import sys
import time
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import chain, islice
from pathlib import Path

import attrs
import click
from rich.console import Console
from rich.live import Live
from rich.text import Text

from mam_fsm.cli import layout, options
from mam_fsm.cli.job_lines import job_table, step_line, task_of, waiting_notes
from mam_fsm.cli.layout import cell
from mam_fsm.cli.opening import find_registry, registry_name
from mam_fsm.cli.output import say, say_json, say_json_list
from mam_fsm.errors import RegistryError, RegistryReplaced
from mam_fsm.registry import Job, Registry, listing
from mam_fsm.signals import Interrupted, interruptible
from mam_fsm.specs import BUILT_IN
from mam_fsm.text import one_line, suggest

_REFRESH = 0.5
#: The width of a budget's bar.
_BAR = 10
#: How many ended jobs `watch --once` shows.
_RECENT = 10


@click.command("list")
@click.option("--state", metavar="STATE", help="Only jobs in this state.")
@click.option("--live/--ended", default=None, help="Only jobs that are live, or that have ended.")
@options.time_option("--newer-than", help="Created since then.")
@options.time_option("--older-than", help="Created before then.")
@click.option("-n", "--limit", metavar="N", type=click.IntRange(1), help="Only the newest N.")
@options.option_naming_job("--before", help="Only jobs created before this one: the next page.")
@options.option_naming_job("--parent", help="Only this job's children.")
@click.option("--tree", is_flag=True, help="Set each job under the one that it was made from.")
@options.json_option
def list_command(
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
        say_json_list(jobs)
    else:
        now, width = layout.now(reg), layout.terminal_width()
        layout.print_lines(job_table(jobs, now, width, indents=indents))
    if first is None and (_hint(state) or not as_json):
        say(f"no jobs to list in {registry_name()}{_hint(state)}", err=True)


def _hint(state: str | None) -> str:
    """Return the end of a message about a state that may be misspelled."""
    known = [*BUILT_IN["unattended"].table.states]
    if state is None or state in known:
        return ""
    return f'; the lifecycle has no "{state}": {suggest(state, known)}'


def _as_tree(jobs: Iterable[Job], indents: dict[str, str]) -> Iterator[Job]:
    """Order jobs so that each follows its origin, and fill `indents` with its prefix, by id."""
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


@click.command("watch")
@click.option("--once", is_flag=True, help="Print the table once, and exit.")
@click.option(
    "--after",
    metavar="CURSOR",
    type=click.IntRange(0),
    help="Print transitions from this cursor on; 0 is the start.",
)
@options.json_option
def watch_command(once: bool, after: int | None, as_json: bool) -> None:
    """Watch jobs, their deadlines and the governor's budgets.

    In a pipe, or with --json, it prints a line for each transition as it happens.

    \b
    Examples:
      mam-fsm watch
      mam-fsm watch --json | jq 'select(.outcome == "failure")'
    """
    console = layout.console_on(sys.stdout)
    if once and (as_json or after is not None):
        raise click.UsageError("--once prints the table; for records, use list --json.")
    if once:
        layout.draw(_screen(find_registry(), layout.terminal_width(), None))
    elif as_json or after is not None or not layout.terminal_width() or console.is_dumb_terminal:
        _watch_steps(after, as_json)
    else:
        try:
            _watch_table(console)
        except Interrupted as interrupt:
            interrupt.leave()


def _screen(reg: Registry | None, width: int | None, height: int | None) -> list[Text]:
    """Live jobs, nearest deadline first; then the newest ended ones; then the governor."""
    if reg is None:
        return [cell(f"There is no registry in {registry_name()} yet.")]
    now = layout.now(reg)
    live = sorted(map(_slim, reg.iter_jobs(live=True)), key=lambda job: job.deadline_at or now)
    budgets = [layout.cut(line, width) for line in _governor_lines(reg, now)]
    # The title, a blank line, the table's heading and the count of what is left out.
    room = len(live) + _RECENT if height is None else max(height - len(budgets) - 4, 1)
    ended = islice(reg.iter_jobs(live=False, newest_first=True), max(room - len(live), 0))
    jobs = [*live[:room], *map(_slim, ended)]
    where = registry_name().removeprefix(f"{Path.cwd()}/")
    title = Text.assemble(
        layout.clock(now), (f"  {len(live):,} live  ", "bold"), cell(where, "dim")
    )
    lines = [layout.cut(title, width), Text()]
    table = job_table(jobs, now, width, waiting_notes(reg, jobs))
    lines += layout.as_texts(table) or [Text("No jobs yet.", "dim")]
    if len(live) > room:
        lines.append(Text(f"… and {len(live) - room:,} more live", "dim"))
    return lines + budgets


def _slim(job: Job) -> Job:
    """Drop what the table does not show, which can be a megabyte for each job."""
    return attrs.evolve(job, data={"task": one_line(task_of(job) or "")}, detail=None)


def _governor_lines(reg: Registry, now: datetime) -> Iterator[Text]:
    from mam_fsm.governor import Governor

    status = Governor(reg).status()
    if not status.spawns and not status.queued:
        return
    yield Text()
    title = Text.assemble(("GOVERNOR", "bold"), f"  {status.spawns:,} spawned")
    title.append(f", {status.queued:,} queued")
    if status.tripped_at:
        until = status.tripped_until
        ends = f"for {layout.roughly(now, until)} more" if until else "until govern reset"
        title.append(f"  tripped {ends}", "bold red")
    yield title
    budgets = [budget for budget in status.budgets if budget.used or budget.spent]
    shares = [f"{round(budget.used, 2):g}/{round(budget.limit, 2):g}" for budget in budgets]
    for budget, share in zip(budgets, shares, strict=True):
        full = _BAR if budget.spent else min(int(_BAR * budget.used / (budget.limit or 1)), _BAR)
        line = Text.assemble(
            ("━" * full, "red" if budget.spent else "green"),
            ("─" * (_BAR - full), "dim"),
            f" {share:>{max(map(len, shares))}}  ",
            cell(budget.what),
        )
        if budget.spent and budget.frees_at:
            line.append(f", frees in {layout.roughly(now, budget.frees_at)}", "dim")
        yield line


def _watch_table(console: Console) -> None:
    if reg := find_registry():
        _screen(reg, None, console.height)  # prints warnings, which the live screen would hide
    with interruptible(), Live(console=console, screen=True, auto_refresh=False) as screen:
        while True:
            try:
                reg = reg or find_registry()
                lines = _screen(reg, console.width, console.height)
            except RegistryError as error:
                reg = None if isinstance(error, RegistryReplaced) else reg
                lines = [cell(str(error), "red")]
            screen.update(Text("\n").join(lines), refresh=True)
            time.sleep(_REFRESH)


def _watch_steps(after: int | None, as_json: bool) -> None:
    reg = find_registry()
    if reg and after is None:
        after = reg.cursor()
    say(f"watching {registry_name()}{'' if reg else ', which does not exist yet'}", err=True)
    while reg is None:
        time.sleep(_REFRESH)
        reg = find_registry()
    for row in reg.follow(after):
        if as_json:
            say_json(row)
        else:
            layout.draw([step_line(row, with_id=True)])
