"""`mam-fsm cancel`: end a job now."""

import sys

import click

from mam_fsm.cli import options, orphans
from mam_fsm.cli.opening import existing_registry
from mam_fsm.cli.options import json_option
from mam_fsm.cli.output import say, say_state
from mam_fsm.errors import JobFinished
from mam_fsm.registry import Registry, families


@click.command("cancel")
@options.takes_job
@options.reason_option
@options.detail_option
@click.option("--tree", is_flag=True, help="Also all that was made from it, now and later.")
@json_option
def command(id: str, reason: str | None, detail: str | None, tree: bool, as_json: bool) -> None:
    """End a job now. Its owner stops its agent or script.

    A pane that works on with no owner is interrupted, even if the job has ended.

    \b
    Examples:
      mam-fsm cancel --job 7f3a --reason superseded
      mam-fsm cancel 7f3a --tree
    """
    reg = existing_registry()
    try:
        cancelled = reg.cancel(id, reason, detail, tree=tree)
    except JobFinished:
        if not orphans.at_work(reg, [id]):
            raise
        cancelled = reg.get(id)
    say_state(cancelled, as_json)
    row = reg.core.current(id)
    below = reg.core.read(lambda tx: families.descendants(tx, row))
    if live := sum(job.outcome is None for job in below):
        count = "1 descendant lives" if live == 1 else f"{live:,} descendants live"
        say(f"{count} on; to end them too: mam-fsm cancel --tree {id}", err=True)
    if not _interrupt_panes(reg, {id, *(job.id for job in below if tree)}):
        sys.exit(1)


def _interrupt_panes(reg: Registry, ids: set[str]) -> bool:
    """Interrupt the panes that no owner will. Say whether all have stopped."""
    have_stopped = True
    for orphan in orphans.find(reg, ids):
        if orphan.interrupt():
            reg.note(orphan.job_id, f"Pane {orphan.pane.name} had no owner, and was interrupted")
            say(f"interrupted pane {orphan.pane.name}", err=True)
        elif words := orphan.work():
            say(f"{words}, and could not be interrupted from here; stop it in tmux", err=True)
            have_stopped = False
    return have_stopped
