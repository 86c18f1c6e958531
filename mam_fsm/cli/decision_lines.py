"""Printing the governor's decisions."""

import sys

from mam_fsm.cli.output import (
    REFUSED,
    say,
    say_json,
)
from mam_fsm.governor import Decision
from mam_fsm.text import one_line


def decision_line(decision: Decision) -> str:
    return one_line(str(decision), 2000)


def say_decision(decision: Decision, as_json: bool) -> None:
    if as_json:
        say_json(decision.to_dict())
    else:
        say(decision_line(decision))


def exit_with_decision(decision: Decision, as_json: bool) -> None:
    say_decision(decision, as_json)
    sys.exit(0 if decision.decision == "ALLOW" else REFUSED)
