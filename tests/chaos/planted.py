"""Bugs to plant in the running library, to show that the checker can fail.

Each is put in place before the clients are forked, so they run a library that really has it.
"""

from unittest.mock import patch

from mam_fsm.governor.tables import GovernorState
from mam_fsm.registry import changes, rules
from mam_fsm.registry.sqlite import owners

_send, _is_overdue = changes.send, rules.is_overdue


def _late_overdue(row, now, lost_at):
    return _is_overdue(row, now - 1, lost_at)


def _send_without_storing(tx, row, message):
    tx.execute("SAVEPOINT planted")
    new = _send(tx, row, message)
    if message.event == "complete":
        tx.execute("ROLLBACK TO planted")
    return new


def _send_over_the_end(tx, row, message):
    if row.outcome is not None:
        tx.execute("UPDATE jobs SET reason = 'too late' WHERE seq = ?", (row.seq,))
    return _send(tx, row, message)


def _own_without_asking(tx, row, owner):
    rules.check_live(row, "own it")
    return changes.set_owner(tx, row, owner)


#: Each bug, the check that must catch it, and how to plant it.
BUGS = {
    "deadlines are applied a second late": (
        "live_past_its_bound",
        patch.object(rules, "is_overdue", _late_overdue),
    ),
    "a dead owner looks alive": (
        "live_past_its_bound",
        patch.object(owners, "is_alive", lambda *_: True),
    ),
    "a completion is acknowledged and rolled back": (
        "transition_lost",
        patch.object(changes, "send", _send_without_storing),
    ),
    "a late message rewrites why a job ended": (
        "terminal_state_changed",
        patch.object(changes, "send", _send_over_the_end),
    ),
    "owning does not look for an owner": (
        "two_owners",
        patch.object(changes, "own", _own_without_asking),
    ),
    "the governor forgets what tasks and families have spent": (
        "budget_overspent",
        patch.object(GovernorState, "_count", lambda *_: 0),
    ),
    "a living owner looks dead": (
        "living_owner_lost",
        patch.object(owners, "is_alive", lambda *_: False),
    ),
}


def is_caught(stage, bug, most_rounds=40):
    """Run rounds of kills with a bug in place, until its check fires."""
    check, planting = BUGS[bug]
    with planting:
        for _ in range(most_rounds):
            with stage.round() as round:
                for _ in range(8):
                    round.kill_one()
            if any(name == check for name, _ in stage.findings.violations):
                return True
    return False
