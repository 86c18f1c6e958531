"""Bugs to plant in the running library, to show that the checker can fail.

Each is put in place before the clients are forked, so they run a library that really has it.
"""

from contextlib import contextmanager
from unittest.mock import patch

from mam_fsm.governor.tables import Tables
from mam_fsm.machine import clocks, verifier
from mam_fsm.registry import changes, creating, limits, log, migrations, rules, turns
from mam_fsm.registry.ownership import Ownership
from mam_fsm.registry.sqlite import processes
from mam_fsm.running import children
from mam_fsm.worktrees import job, recipe
from tests.chaos import nights, scenarios

_send, _is_overdue = changes.send, rules.is_overdue
_owners_send = Ownership.send
_on_entering, _tell = clocks.on_entering, changes._tell
_plan, _checked_move = children._plan, rules._checked_move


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


def _send_whatever_the_visit(ownership, message):
    return _owners_send(ownership, message._replace(version=None))


def _send_and_keep(ownership, message):
    return _owners_send(ownership, message._replace(unowned_in=()))


def _leave_without_releasing(ownership, version=None):
    """To the registry, this is a death just after the step."""
    ownership.walk_away()


def _restart_the_jobs_clock(spec, name, now, before=(), within=None, number=1):
    return _on_entering(spec, name, now, (), within, number)


def _tell_no_child(tx, row, kind, source):
    return row if kind == "parent" else _tell(tx, row, kind, source)


def _plan_as_if_first(visit, items):
    visit.children_asked = 0
    return _plan(visit, items)


@contextmanager
def _children_are_not_counted(create=creating.create_child):
    def create_as_if_first(tx, *args, **options):
        child = create(tx, *args, **options)
        tx.execute("UPDATE jobs SET visit_children = 0 WHERE id = ?", (options["new"].parent,))
        return child

    with (
        patch.object(children, "_plan", _plan_as_if_first),
        patch.object(creating, "create_child", create_as_if_first),
    ):
        yield


def _move_whoever_sends(row, spec, message):
    return _checked_move(row, spec, message._replace(from_its_agent=False))


def _use_the_workers_folder(self, user, path, commit):
    own = self.checkout.root / path.name
    return own if own.exists() else self.checkout.top


#: Each bug, the check that must catch it, how to plant it, and the scenario if it is not `kills`.
BUGS = {
    "deadlines are applied a second late": (
        "live_past_its_bound",
        patch.object(rules, "is_overdue", _late_overdue),
    ),
    "a dead owner looks alive": (
        "live_past_its_bound",
        patch.object(processes, "is_alive", lambda *_: True),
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
        patch.object(Tables, "count", lambda *_: 0),
    ),
    "a living owner looks dead": (
        "living_owner_lost",
        patch.object(processes, "is_alive", lambda *_: False),
    ),
    "a step restarts the job's own clock": (
        "outlasted_its_worst_case",
        patch.object(clocks, "on_entering", _restart_the_jobs_clock),
        nights.runner_kills,
    ),
    "a handler's answer is taken in any visit": (
        "step_outside_its_visit",
        patch.object(Ownership, "send", _send_whatever_the_visit),
        nights.runner_kills,
    ),
    "a step into a wait keeps its owner": (
        "wait_had_an_owner",
        patch.multiple(Ownership, send=_send_and_keep, release=_leave_without_releasing),
        nights.runner_kills,
    ),
    "a takeover forgets the turn in the pane": (
        "prompt_sent_twice",
        patch.object(turns, "earlier", lambda *_: turns.Earlier({})),
        nights.pane_kills,
    ),
    "a parent's end does not reach its children": (
        "family_broken",
        patch.object(changes, "_tell", _tell_no_child),
        nights.runner_kills,
    ),
    "a turn is not counted": (
        "limit_overspent",
        patch.object(limits, "_add_to_totals", lambda *_: None),
        nights.runner_kills,
    ),
    "a resumed handler finds no stored answer": (
        "turn_paid_twice",
        patch.object(log, "stored_since", lambda *_: {}),
        nights.pipeline_kills,
    ),
    "a state's turns are not enforced": (
        "too_many_turns",
        patch.object(limits, "_of_the_visit", lambda *_: {}),
        nights.pipeline_kills,
    ),
    "a visit's children are not counted": (
        "too_many_turns",
        _children_are_not_counted(),
        nights.pipeline_kills,
    ),
    "the registry takes a table with a way round its review": (
        "required_event_skipped",
        patch.object(verifier, "is_safe", lambda _: True),
        nights.pipeline_kills,
    ),
    "an agent can send its own job's required event": (
        "required_event_skipped",
        patch.object(rules, "_checked_move", _move_whoever_sends),
        nights.pipeline_kills,
    ),
    "validators run in the worker's folder": (
        "invariant_broken",
        patch.object(recipe.Recipe, "fresh_folder", _use_the_workers_folder),
        nights.worktree_kills,
    ),
    "a job starts without the commits that it needs": (
        "invariant_broken",
        patch.object(job, "needed_commits", lambda *_: {}),
        nights.worktree_kills,
    ),
    "the migration drops first steps": (
        "transition_lost",
        patch.object(
            migrations,
            "_fill_in_clocks",
            lambda tx, fill_in=migrations._fill_in_clocks: (
                fill_in(tx),
                tx.execute("DELETE FROM history WHERE version = 1"),
            ),
        ),
        nights.migrations,
    ),
}


def is_caught(stage, bug, most_rounds=40):
    """Run rounds of kills with a bug in place, until its check fires."""
    check, planting, scenario = (*BUGS[bug], scenarios.kills)[:3]
    with planting:
        for _ in range(most_rounds):
            scenario(stage, 20 if scenario is nights.pane_kills else 8)
            if any(name == check for name, _ in stage.findings.violations):
                return True
    return False
