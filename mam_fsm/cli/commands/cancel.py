"""`mam-fsm cancel`: end a job now."""

import click

from mam_fsm.cli import options
from mam_fsm.cli.opening import existing_registry
from mam_fsm.cli.options import json_option
from mam_fsm.cli.output import say, say_state
from mam_fsm.registry import families


@click.command("cancel")
@options.takes_job
@options.reason_option
@options.detail_option
@click.option("--tree", is_flag=True, help="Also all that was made from it, now and later.")
@json_option
def command(id: str, reason: str | None, detail: str | None, tree: bool, as_json: bool) -> None:
    """End a job now. Its owner stops its agent or script.

    \b
    Examples:
      mam-fsm cancel --job 7f3a --reason superseded
      mam-fsm cancel 7f3a --tree
    """
    reg = existing_registry()
    say_state(reg.cancel(id, reason, detail, tree=tree), as_json)
    row = reg.core.current(id)
    below = reg.core.read(lambda tx: families.descendants(tx, row))
    if live := sum(job.outcome is None for job in below):
        count = "1 descendant lives" if live == 1 else f"{live:,} descendants live"
        say(f"{count} on; to end them too: mam-fsm cancel --tree {id}", err=True)
