"""`mam-fsm retry`: new jobs from those that did not succeed."""

import sys

import click

from mam_fsm.cli import options
from mam_fsm.cli.completion import complete_job
from mam_fsm.cli.opening import existing_registry
from mam_fsm.cli.options import json_option
from mam_fsm.cli.output import REFUSED, complain, record, say, say_json
from mam_fsm.errors import InvalidTransition, JobExists
from mam_fsm.registry import listing
from mam_fsm.registry.limits import DAY
from mam_fsm.text import duration


@click.command("retry")
@click.argument(
    "ids", metavar="[ID]...", nargs=-1, type=options.job_id, shell_complete=complete_job
)
@click.option("--failed", is_flag=True, help="Each recent failure that has not been retried.")
@click.option(
    "--since", metavar="TIME", type=options.seconds, help="How recent a failure is. Default: 1d."
)
@json_option
def command(ids: tuple[str, ...], failed: bool, since: float | None, as_json: bool) -> None:
    """Queue new jobs in place of ones that did not succeed, and print their ids.

    Each has the old one's spec, task, branch and last objections, and needs the retries of the jobs
    that it needed. The exit status is 3 if one was refused.

    \b
    Examples:
      mam-fsm retry parser use-parser
      mam-fsm retry --failed --since 7d
    """
    if bool(ids) == failed or (since is not None and not failed):
        raise click.UsageError("Give the jobs' ids, or --failed with or without --since.")
    reg = existing_registry()
    if failed:
        since = DAY if since is None else since
        ended = listing.select(reg.core, live=False)._replace(entered_after=reg.now() - since)
        rows = (
            r for r in listing.rows(reg.core, ended) if r.outcome == "failure" and not r.retried_as
        )
        chosen = [row.id for row in rows]
    else:
        # A job is younger than those that it needs, so their retries are there before its own.
        chosen = sorted(set(ids), key=lambda id: reg.core.current(id).seq)
    made = []
    for id in chosen:
        try:
            made.append(reg.retry(id))
        except (InvalidTransition, JobExists) as refusal:
            complain(str(refusal))
        else:
            if not as_json:
                say(made[-1].id)
    if as_json:
        say_json([record(job) for job in made])
    if made and sys.stderr.isatty():
        say("queued for `mam-fsm work`; start it if it is not running", err=True)
    if not chosen:
        say(f"no failure of the last {duration(since or 0)} awaits a retry; see --since", err=True)
    sys.exit(REFUSED if len(made) < len(chosen) else 0)
