"""`mam-fsm sweep`: record passed deadlines and lost owners."""

import logging
import time

import click

from mam_fsm.cli import options
from mam_fsm.cli.opening import find_registry, find_registry_or_complain
from mam_fsm.cli.options import json_option
from mam_fsm.cli.output import record, say, say_json
from mam_fsm.errors import RegistryError, RegistryReplaced
from mam_fsm.registry import Job

log = logging.getLogger("mam_fsm")
_DAY = 86400


@click.command("sweep")
@click.option("--every", metavar="TIME", type=options.seconds, help="Go on until interrupted.")
@json_option
def command(every: float | None, as_json: bool) -> None:
    """Record passed deadlines and lost owners, and print those jobs.

    Every command does this for the jobs that it reads. Reading a mirror's file settles nothing,
    so a loop that polls those files needs a sweep running beside it.

    \b
    Examples:
      mam-fsm sweep
      mam-fsm --mirror sweep --every 5 &
    """
    if every is not None and not 0 < every <= _DAY:
        raise click.UsageError("--every must be above 0, and at most a day.")
    reg = find_registry_or_complain()
    if every is None:
        _say_moved(reg.sweep() if reg else [], as_json)
        return
    while True:
        try:
            reg = reg or find_registry()
            if moved := reg and reg.sweep():
                _say_moved(moved, as_json)
        except RegistryReplaced:
            raise
        except RegistryError as error:
            log.warning("%s", error)
        time.sleep(every)


def _say_moved(jobs: list[Job], as_json: bool) -> None:
    if as_json:
        say_json([record(job) for job in jobs])
        return
    for job in jobs:
        say(f"{job.id} {job.state} ({job.reason})")
