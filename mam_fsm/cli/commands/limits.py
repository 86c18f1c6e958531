"""`mam-fsm limits`: show or change what agents' turns may use."""

from collections.abc import Callable
from typing import Any

import attrs
import click

from mam_fsm.cli.opening import open_registry, registry_or_empty
from mam_fsm.cli.options import json_option
from mam_fsm.cli.output import say, say_json
from mam_fsm.registry import Limits, limits

_HELP = {
    "turns_per_day": "Agents' turns in any 24 hours.",
    "tokens_per_day": "Input and output tokens in any 24 hours.",
    "usd_per_day": "Dollars in any 24 hours.",
    "usd_per_job": "Dollars for a job and all that was made from it.",
    "spawned_turns": "Turns of the jobs that agents make, under one root. Default: 100.",
    "max_depth": "Generations of the jobs that agents make.",
}


def _limit_options(function: Callable[..., None]) -> Callable[..., None]:
    for name, words in reversed(_HELP.items()):
        option = click.option(f"--{name.replace('_', '-')}", metavar="N|none", help=words)
        function = option(function)
    return function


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
@json_option
def command(as_json: bool, **given: str | None) -> None:
    """Show or change the limits that every agent's turn must pass.

    They are stored in the registry. Those that you leave out stay as they are.

    \b
    Examples:
      mam-fsm limits
      mam-fsm limits --turns-per-day 200 --usd-per-job 5
      mam-fsm limits --turns-per-day none
    """
    changes: dict[str, Any] = {n: _number(n, text) for n, text in given.items() if text is not None}
    Limits(**changes)  # a bad one must not create a registry
    reg = open_registry() if changes else registry_or_empty()
    if changes:
        reg.core.write(lambda tx: limits.change(tx, changes))
    stored = attrs.asdict(reg.limits())
    if as_json:
        say_json(stored)
        return
    budgets = {budget.name: budget for budget in reg.core.read(limits.daily_budgets)}
    for name, value in stored.items():
        use = ""
        if budget := budgets.get(name):
            until = budget.frees_at and f"; spent until {budget.frees_at.astimezone():%a %H:%M}"
            use = budget.what + (until or "")
        say(f"{name:15} {'none' if value is None else f'{value:,.10g}':>10}  {use}".rstrip())
