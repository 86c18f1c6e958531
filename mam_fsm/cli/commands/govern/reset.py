"""`mam-fsm govern reset`: close a tripped circuit."""

import click

from mam_fsm.cli.opening import registry_or_empty
from mam_fsm.cli.options import json_option
from mam_fsm.cli.output import say, say_json
from mam_fsm.governor import Governor


@click.command("reset")
@json_option
def command(as_json: bool) -> None:
    """Close a tripped circuit. No budget is refilled.

    \b
    Example:
      mam-fsm govern reset
    """
    was_tripped = Governor(registry_or_empty()).reset()
    if as_json:
        say_json({"was_tripped": was_tripped})
    else:
        say("The circuit is closed again." if was_tripped else "The circuit was not tripped.")
