"""`mam-fsm govern log`: the recorded decisions."""

from collections import deque
from collections.abc import Iterable

import click

from mam_fsm.cli.decision_lines import decision_line
from mam_fsm.cli.governor_options import decisions_option
from mam_fsm.cli.opening import registry_or_empty
from mam_fsm.cli.options import json_option
from mam_fsm.cli.output import say, say_json_list
from mam_fsm.governor import Decision, Governor, journal
from mam_fsm.text import one_line


@click.command("log")
@click.option("-n", "--limit", type=click.IntRange(0), help="Only the last so many.")
@decisions_option
@json_option
def command(limit: int | None, log_path: str | None, as_json: bool) -> None:
    """Print the recorded decisions, oldest first.

    \b
    Examples:
      mam-fsm govern log -n 20
      mam-fsm govern log --json | jq '.[] | select(.decision != "ALLOW")'
    """
    decisions: Iterable[Decision]
    if log_path:
        records = journal.read(log_path)
        decisions = map(Decision.from_dict, records if limit is None else deque(records, limit))
    else:
        decisions = Governor(registry_or_empty()).iter_decisions(limit)
    if as_json:
        say_json_list(decision.to_dict() for decision in decisions)
        return
    for decision in decisions:
        say(f"{one_line(decision.ts)}  {decision_line(decision)}")
