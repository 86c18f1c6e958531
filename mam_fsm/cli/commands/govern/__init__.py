"""`mam-fsm govern`: asking the governor, and looking at what it has decided."""

import click

from mam_fsm.cli.lazy_group import LazyGroup

SECTIONS = {
    "Ask for a spawn": ["evaluate", "check", "submit", "run"],
    "Look": ["status", "log", "replay"],
    "Upkeep": ["reset"],
}


@click.group("govern", cls=LazyGroup, package=__name__, sections=SECTIONS)
def command() -> None:
    """Decide what may spawn, and see the budgets.

    A candidate is a result that asks for a spawn: a task id, a commit and a terminal state.
    The exit status is 3 when a spawn is refused.

    \b
    Examples:
      mam-fsm govern evaluate result.json
      mam-fsm govern submit --task-id task-7 --head-sha cafe --state completed
      mam-fsm govern run -- ./follow-up.sh
      mam-fsm govern status
    """
