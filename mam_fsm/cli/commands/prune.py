"""`mam-fsm prune`: delete old ended jobs."""

import click

from mam_fsm.cli import options
from mam_fsm.cli.opening import find_registry_or_complain
from mam_fsm.cli.options import json_option
from mam_fsm.cli.output import say, say_json
from mam_fsm.delegation import worktrees
from mam_fsm.governor import Governor
from mam_fsm.registry import pruning


@click.command("prune")
@click.option(
    "--older-than",
    metavar="TIME",
    type=options.seconds,
    default="7d",
    show_default=True,
    help="How long ago a job must have ended.",
)
@click.option("--candidates", is_flag=True, help="Also trim the governor's old candidates.")
@json_option
def command(older_than: float, candidates: bool, as_json: bool) -> None:
    """Delete old ended jobs and their histories. Live jobs stay, and so do their families.

    A pruned job's worktree is removed unless it holds uncommitted work. Its branch stays.

    \b
    Examples:
      mam-fsm prune
      mam-fsm prune --older-than 12h
    """
    reg = find_registry_or_complain()
    count = 0
    for row in pruning.prune(reg.core, older_than) if reg else ():
        count += 1
        if kept := worktrees.tidy_up(row):
            say(f"kept {kept}, which holds work that is on no branch", err=True)
    if reg and candidates:
        say(f"trimmed the candidates of {Governor(reg).prune(older_than):,} decisions", err=True)
    if as_json:
        say_json({"pruned": count})
    else:
        say(f"pruned {count:,} {'job' if count == 1 else 'jobs'}")
