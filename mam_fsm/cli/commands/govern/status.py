"""`mam-fsm govern status`: each budget's use."""

import click

from mam_fsm.cli import drawing
from mam_fsm.cli.decision_lines import decision_line
from mam_fsm.cli.governor_options import last_policy_option, load_policy
from mam_fsm.cli.opening import registry_or_empty
from mam_fsm.cli.options import json_option
from mam_fsm.cli.output import say, say_json
from mam_fsm.governor import Governor, Policy
from mam_fsm.governor.decisions import stamp


@click.command("status")
@click.option("--task-id", metavar="ID", help="Whose loop budgets. Default: the latest spawn's.")
@last_policy_option
@json_option
def command(task_id: str | None, policy_path: str | None, as_json: bool) -> None:
    """Show each budget's use, and what the policy allows at most.

    \b
    Examples:
      mam-fsm govern status
      mam-fsm govern status --task-id task-7 --policy proposed.toml
    """
    given = load_policy(policy_path)
    found = Governor(registry_or_empty(), given).status(task_id)
    policy = found.policy
    if as_json:
        most = {"most_per_hour": policy.most_per_hour, "most_per_day": policy.most_per_day}
        say_json(found.to_dict() | most | {"warnings": policy.warnings()})
        return

    rows = [
        [
            (budget.name, ""),
            (f"{round(budget.used, 2) or 0}/{budget.limit}", "bold red" if budget.spent else ""),
            (budget.what + (": spent" if budget.spent else ""), ""),
        ]
        for budget in found.budgets
    ]
    drawing.print_lines(drawing.table(("LIMIT", "USED", "NOW"), rows, drawing.terminal_width()))
    say("")
    if found.tripped_at:
        until = stamp(found.tripped_until.timestamp()) if found.tripped_until else "govern reset"
        say(f"The circuit tripped at {stamp(found.tripped_at.timestamp())}, until {until}.")
    if found.next is not None:
        say(f"Next in the queue: {decision_line(found.next)}")
    source = "This policy" if given or policy == Policy() else "The policy last used here"
    say(
        f"{found.spawns:,} spawned so far. {source} allows at most "
        f"{policy.most_per_hour:,} an hour and {policy.most_per_day:,} a day."
    )
    for warning in policy.warnings():
        say(f"Note: {warning}.")
