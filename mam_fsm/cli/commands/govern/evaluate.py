"""`mam-fsm govern evaluate`: decide, and record."""

from typing import Any

import click

from mam_fsm.cli import options
from mam_fsm.cli.decision_lines import exit_with_decision
from mam_fsm.cli.governor_options import load_policy, policy_option, takes_candidate
from mam_fsm.cli.opening import open_registry
from mam_fsm.cli.options import json_option
from mam_fsm.governor import Governor


@click.command("evaluate")
@takes_candidate
@policy_option
@options.spec_option
@options.deadline_option
@json_option
def command(
    candidate: dict[str, Any],
    policy_path: str | None,
    spec: str | None,
    deadlines: options.Deadlines,
    as_json: bool,
) -> None:
    """Decide and record. An ALLOW creates a pending job.

    FILE is a JSON object with task_id, head_sha and terminal_state; - is standard input.

    \b
    Examples:
      mam-fsm govern evaluate --job 7f3a
      id=$(mam-fsm govern evaluate result.json --json | jq -er .job_id) &&
        mam-fsm delegate "Go on" --worker work:0.1 --id "$id"
    """
    policy, chosen = load_policy(policy_path), options.choose_spec(spec, deadlines)
    exit_with_decision(Governor(open_registry(), policy, chosen).evaluate(candidate), as_json)
