"""`mam-fsm govern submit`: queue a candidate."""

import sys
from typing import Any

import click

from mam_fsm.cli.governor_options import load_policy, policy_option, takes_candidate
from mam_fsm.cli.opening import open_registry
from mam_fsm.cli.options import json_option
from mam_fsm.cli.output import REFUSED, complain, say, say_json
from mam_fsm.governor import Governor, waiting
from mam_fsm.text import one_line


@click.command("submit")
@takes_candidate
@policy_option
@json_option
def command(candidate: dict[str, Any], policy_path: str | None, as_json: bool) -> None:
    """Add a candidate, once, to the queue that run drains.

    \b
    Examples:
      mam-fsm govern submit result.json
      mam-fsm govern submit --task-id task-7 --head-sha "$(git rev-parse HEAD)" --state completed
    """
    policy, task_id = load_policy(policy_path), candidate["task_id"]
    try:
        added = Governor(open_registry(), policy).submit(candidate)
    except waiting.QueueFull as error:
        complain(str(error))
        sys.exit(REFUSED)
    if as_json:
        say_json({"task_id": task_id, "added": added})
    else:
        say(f"{'queued' if added else 'already queued'} {one_line(task_id)}")
