"""`mam-fsm govern replay`: what another policy would have decided."""

from collections import Counter

import click

from mam_fsm.cli.governor_options import decisions_option, policy_option
from mam_fsm.cli.opening import registry_or_empty
from mam_fsm.cli.options import json_option
from mam_fsm.cli.output import say, say_json_list
from mam_fsm.errors import BadInput
from mam_fsm.governor import Decision, Governor, Policy, journal
from mam_fsm.governor.replay import replay
from mam_fsm.text import one_line


@click.command("replay")
@click.argument("file", metavar="[POLICY]", type=click.Path(), required=False)
@policy_option
@decisions_option
@json_option
def command(file: str | None, policy_path: str | None, log_path: str | None, as_json: bool) -> None:
    """Show which recorded decisions another policy would have changed.

    \b
    Examples:
      mam-fsm govern replay proposed.toml
      mam-fsm govern replay proposed.toml --decisions state/spawn_decisions.jsonl
    """
    if not (path := file or policy_path):
        raise BadInput("name the policy to try, as in: mam-fsm govern replay proposed.toml")
    policy = Policy.load(path)
    if log_path:
        pairs = replay(journal.read(log_path), policy)
    else:
        pairs = Governor(registry_or_empty()).iter_replay(policy)
    counts: Counter[str] = Counter()

    def is_changed(was: Decision, would: Decision) -> bool:
        differs = was.reason != would.reason
        counts.update(all=1, changed=differs, before=bool(was), after=bool(would))
        return differs

    changed = (pair for pair in pairs if is_changed(*pair))
    if as_json:
        say_json_list({"was": was.to_dict(), "would": would.to_dict()} for was, would in changed)
        return

    for was, would in changed:
        change = f"{was.decision} {was.reason} -> {would.decision} {would.reason}"
        cause = f": {would.detail}" if would.detail else ""
        say(one_line(f"{was.ts} {was.task_id} {was.key}: {change}{cause}", 2000))
    say(f"{counts['changed']:,} of {counts['all']:,} decisions would change.")
    say(f"There would have been {counts['after']:,} spawned, against {counts['before']:,}.")
    for warning in policy.warnings():
        say(f"Note: {warning}.")
