"""`mam-fsm watch`: a live table on a terminal, and a line for each transition in a pipe."""

import sys
import time
from collections.abc import Iterator
from datetime import datetime
from itertools import islice
from pathlib import Path

import attrs
import click
from rich.console import Console
from rich.live import Live
from rich.text import Text

from mam_fsm.cli import drawing
from mam_fsm.cli.drawing import cell
from mam_fsm.cli.job_lines import job_table, step_line, task_of, waiting_notes
from mam_fsm.cli.opening import find_registry, registry_name
from mam_fsm.cli.options import json_option
from mam_fsm.cli.output import record, say, say_json
from mam_fsm.errors import RegistryError, RegistryReplaced
from mam_fsm.governor import Governor
from mam_fsm.registry import Job, Registry
from mam_fsm.signals import Interrupted, interruptible
from mam_fsm.text import one_line

_REFRESH = 0.5
_BAR = 10
_RECENT = 10


def frame(reg: Registry | None, width: int | None, height: int | None) -> list[Text]:
    """Live jobs, nearest deadline first; then the newest ended ones; then the governor."""
    if reg is None:
        return [cell(f"There is no registry in {registry_name()} yet.")]
    now = drawing.now(reg)
    live = sorted(map(_slim, reg.iter_jobs(live=True)), key=lambda job: job.deadline_at or now)
    budgets = [drawing.cut(line, width) for line in _governor(reg, now)]
    # The title, a blank line, the table's heading and the count of what is left out.
    room = len(live) + _RECENT if height is None else max(height - len(budgets) - 4, 1)
    ended = islice(reg.iter_jobs(live=False, newest_first=True), max(room - len(live), 0))
    jobs = [*live[:room], *map(_slim, ended)]
    where = registry_name().removeprefix(f"{Path.cwd()}/")
    title = Text.assemble(
        drawing.clock(now), (f"  {len(live):,} live  ", "bold"), cell(where, "dim")
    )
    lines = [drawing.cut(title, width), Text()]
    table = job_table(jobs, now, width, waiting_notes(reg, jobs))
    lines += drawing.as_texts(table) or [Text("No jobs yet.", "dim")]
    if len(live) > room:
        lines.append(Text(f"… and {len(live) - room:,} more live", "dim"))
    return lines + budgets


def _slim(job: Job) -> Job:
    """Drop what the table does not show, which can be a megabyte for each job."""
    return attrs.evolve(job, data={"task": one_line(task_of(job) or "")}, detail=None)


def _governor(reg: Registry, now: datetime) -> Iterator[Text]:
    status = Governor(reg).status()
    if not status.spawns and not status.queued:
        return
    yield Text()
    title = Text.assemble(("GOVERNOR", "bold"), f"  {status.spawns:,} spawned")
    title.append(f", {status.queued:,} queued")
    if status.tripped_at:
        until = status.tripped_until
        ends = f"for {drawing.roughly(now, until)} more" if until else "until govern reset"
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
            line.append(f", frees in {drawing.roughly(now, budget.frees_at)}", "dim")
        yield line


def _watch_table(console: Console) -> None:
    if reg := find_registry():
        frame(reg, None, console.height)  # its warnings would be lost on the other screen
    with interruptible(), Live(console=console, screen=True, auto_refresh=False) as screen:
        while True:
            try:
                reg = reg or find_registry()
                lines = frame(reg, console.width, console.height)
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
            say_json(record(row))
        else:
            drawing.draw([step_line(row, with_id=True)])


@click.command("watch")
@click.option("--once", is_flag=True, help="Print the table once, and exit.")
@click.option(
    "--after",
    metavar="CURSOR",
    type=click.IntRange(0),
    help="Print transitions from this cursor on; 0 is the start.",
)
@json_option
def command(once: bool, after: int | None, as_json: bool) -> None:
    """Watch jobs, their deadlines and the governor's budgets.

    In a pipe, or with --json, it prints a line for each transition as it happens.

    \b
    Examples:
      mam-fsm watch
      mam-fsm watch --json | jq 'select(.outcome == "failure")'
    """
    console = drawing.console_on(sys.stdout)
    if once and (as_json or after is not None):
        raise click.UsageError("--once prints the table; for records, use list --json.")
    if once:
        drawing.draw(frame(find_registry(), drawing.terminal_width(), None))
    elif as_json or after is not None or not drawing.terminal_width() or console.is_dumb_terminal:
        _watch_steps(after, as_json)
    else:
        try:
            _watch_table(console)
        except Interrupted as interrupt:
            interrupt.leave()
