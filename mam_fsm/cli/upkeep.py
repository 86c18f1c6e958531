"""`limits`, `sweep` and `prune`: the commands that act on the whole registry."""

import logging
import time
from typing import Any

import attrs
import click

from mam_fsm.cli import options
from mam_fsm.cli.opening import (
    find_registry,
    open_registry,
    registry_name,
    registry_or_empty,
)
from mam_fsm.cli.output import complain, say, say_json, say_result
from mam_fsm.errors import RegistryError, RegistryReplaced
from mam_fsm.registry import Job, Limits, limits, pruning
from mam_fsm.registry.job import reason_in_words
from mam_fsm.text import counted

log = logging.getLogger("mam_fsm")
_HELP = {
    "turns_per_day": "Agents' turns in any 24 hours.",
    "tokens_per_day": "Input and output tokens in any 24 hours.",
    "usd_per_day": "Dollars in any 24 hours.",
    "usd_per_job": "Dollars for a job and all that was made from it.",
    "spawned_turns": "Turns of the jobs that agents make, under one root. Default: 100.",
    "max_depth": "Generations of the jobs that agents make.",
    "tree_turns": "Turns of a job, its retries and all that was made from it. Default: 1000.",
}
_limit_options = options.together(
    *(click.option(f"--{n.replace('_', '-')}", metavar="N|none", help=_HELP[n]) for n in _HELP)
)


def _number(name: str, text: str) -> float | None:
    if text.strip().lower() == "none":
        return None
    try:
        return float(text) if name.startswith("usd") else int(text)
    except ValueError:
        kind = "a number" if name.startswith("usd") else "a whole number"
        hint = f"--{name.replace('_', '-')}"
        raise click.BadParameter(
            f'{text!r:.40} is not {kind}, or "none"', param_hint=hint
        ) from None


@click.command("limits")
@_limit_options
@options.json_option
def limits_command(as_json: bool, **given: str | None) -> None:
    """Show or change the limits that every agent's turn must pass.

    They are stored in the registry. Those that you leave out stay as they are.

    \b
    Examples:
      mam-fsm limits
      mam-fsm limits --turns-per-day 200 --usd-per-job 5
      mam-fsm limits --turns-per-day none
    """
    changes: dict[str, Any] = {n: _number(n, text) for n, text in given.items() if text is not None}
    Limits(**changes)  # refuses a bad limit before a registry is created for it
    reg = open_registry() if changes else registry_or_empty()
    if changes:
        reg.core.write(limits.change, changes)
    stored = attrs.asdict(reg.limits())
    if as_json:
        say_json(stored)
        return
    budgets = {budget.name: budget for budget in reg.core.read(limits.daily_budgets)}
    for name, value in stored.items():
        use = ""
        if budget := budgets.get(name):
            frees_at = budget.frees_at if value else None  # a limit of 0 never has room
            until = frees_at and f"; spent until {frees_at.astimezone():%a %H:%M}"
            use = budget.what + (until or "")
        say(f"{name:15} {'none' if value is None else f'{value:,.10g}':>10}  {use}".rstrip())


@click.command("sweep")
@options.time_option("--every", help="Go on until interrupted.")
@options.json_option
def sweep_command(every: float | None, as_json: bool) -> None:
    """Record passed deadlines and lost owners, and print those jobs.

    Every command does this for the jobs that it reads. Reading a mirror's file settles nothing,
    so a loop that polls those files needs a sweep running beside it.

    \b
    Examples:
      mam-fsm sweep
      mam-fsm --mirror sweep --every 5 &
    """
    if every is not None and not 0 < every <= limits.DAY:
        raise click.UsageError("--every must be above 0, and at most a day.")
    if every is None:
        _say_moved(registry_or_empty().sweep(), as_json)
        return
    if (reg := find_registry()) is None:
        complain(f"there is no registry in {registry_name()} yet")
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
        say_json(jobs)
        return
    for job in jobs:
        say(f"{job.id} {job.state} ({reason_in_words(job)})")


@click.command("prune")
@options.time_option(
    "--older-than",
    default="7d",
    show_default=True,
    help="How long ago a job must have ended.",
)
@click.option("--force", is_flag=True, help="Also remove folders that hold a last copy.")
@click.option("--candidates", is_flag=True, help="Also trim the governor's old candidates.")
@options.json_option
def prune_command(older_than: float, force: bool, candidates: bool, as_json: bool) -> None:
    """Delete old ended jobs and their histories. Live jobs stay, and so do their trees.

    A job's folder goes with it, and its branch stays. If the folder holds the last copy of
    anything, the job and the folder are kept, and named.

    \b
    Examples:
      mam-fsm prune
      mam-fsm prune --older-than 12h
    """
    from mam_fsm.governor import Governor
    from mam_fsm.worktrees import pruning as folders

    reg = registry_or_empty()
    why_keep = (lambda _: None) if force else folders.why_keep
    count = pruning.prune(reg.core, older_than, why_keep, folders.remove)
    if candidates:
        say(f"trimmed the candidates of {Governor(reg).prune(older_than):,} decisions", err=True)
    say_result(f"pruned {counted(count, 'job')}", {"pruned": count}, as_json)
