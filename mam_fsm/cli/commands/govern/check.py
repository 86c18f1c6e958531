"""`mam-fsm govern check`: a decision that is not recorded."""

from typing import Any

import click

from mam_fsm.cli.decision_lines import exit_with_decision
from mam_fsm.cli.governor_options import load_policy, policy_option, takes_candidate
from mam_fsm.cli.opening import registry_or_empty
from mam_fsm.cli.options import json_option
from mam_fsm.governor import Governor


@click.command("check")
@takes_candidate
@policy_option
@json_option
def command(candidate: dict[str, Any], policy_path: str | None, as_json: bool) -> None:
    """Say what evaluate would decide, and record nothing.

    \b
    Examples:
      mam-fsm govern check result.json
      mam-fsm govern check --task-id task-7 --head-sha cafe --state completed
    """
    policy = load_policy(policy_path)
    exit_with_decision(Governor(registry_or_empty(), policy).check(candidate), as_json)
