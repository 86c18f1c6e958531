"""What a live job waits for, in words for people."""

import math
import time
from typing import NamedTuple

from mam_fsm.machine import clocks
from mam_fsm.registry import held, limits, rows, ties, turns
from mam_fsm.registry import log as job_log
from mam_fsm.registry.core import Core
from mam_fsm.registry.rows import DamagedJob, Row, read_clocks
from mam_fsm.specs import PAUSES
from mam_fsm.text import abridged

_NOT_A_WAY_ON = ("timeout", "fail", "cancel", "owner_lost", "fault", *PAUSES)


class Waiting(NamedTuple):
    #: What follows "it waits for".
    words: str
    for_a_person: bool = False
    #: The events that a person could send.
    events: tuple[str, ...] = ()
    #: The daily limit that holds it back.
    limit: str | None = None
    for_an_owner: bool = False


def waiting(core: Core, row: Row) -> Waiting | None:
    """Say what a live job waits for, or None if it is being worked on."""
    if row.outcome is not None:
        return None
    if row.unmet:
        needed = core.read(ties.unmet_needs, row)
        return Waiting(f"{abridged([job.id for job in needed])} to succeed")
    panes = list(core.read(turns.open_addresses, row))
    # A takeover in the blocked state is a step too, so the job's own `reason` does not tell.
    if row.reason and core.read(job_log.reason_for_state, row) == "agent_blocked":
        where = f" in {panes[0]}" if panes else ""
        return Waiting(f"a person to answer a dialog{where}", True)
    if row.owner is not None:
        return None
    spec = core.spec(row)
    edges, clock = spec.table.edges[row.state], clocks.first_due(read_clocks(row))
    events = tuple(event for event in edges if event not in _NOT_A_WAY_ON)
    # Only an agent's turn meets a limit, so a state with an edge for one has a handler that asks.
    was_cut_short = row.reason in ("timeout", "owner_lost") and bool(edges.keys() & PAUSES)
    needs_a_turn = was_cut_short or bool({"continue", "inject"} & {*events})
    if (needs_a_turn or row.reason == "daily_limit") and (spent := _held_by_a_limit(core, row)):
        return spent
    if row.reason in PAUSES:
        return _paused(core, row, ("timeout",) if "timeout" in edges else ())
    if not events:
        return Waiting(f"the clock of {clock.name}")
    owner = f"an owner that has {abridged(panes)}" if panes else "an owner"
    if row.reason == "owner_lost":
        return Waiting(f"{owner} to take it over", for_an_owner=True)
    if row.state == spec.initial or needs_a_turn or row.state in rows.read_map(row, row.resumable):
        return Waiting(owner, for_an_owner=True)
    return Waiting(f"someone to send {abridged(list(events), ' or ')}", True, events)


def _paused(core: Core, row: Row, ways_on: tuple[str, ...]) -> Waiting:
    if row.reason == "needs_login":
        return Waiting("a person to log its agent in", True, ways_on)
    if row.reason == "provider_error":
        return Waiting("its agent's provider to recover")
    words = f"the {str(row.reason).replace('_', ' ')} to reset"
    turn = core.read(held.cause, row)
    deadline = min((c.due for c in read_clocks(row) if c.kind == "job"), default=math.inf)
    if turn and turn.resets_at and turn.resets_at >= deadline:
        words += f" on {day_and_time(turn.resets_at)}, which comes after its deadline"
        return Waiting(words, True, ways_on)
    return Waiting(words)


def day_and_time(at: float) -> str:
    return time.strftime("%a %d %b at %H:%M", time.localtime(at))


def _held_by_a_limit(core: Core, row: Row) -> Waiting | None:
    """A daily limit that frees only after the job's own clock has run out needs a person."""
    budgets = core.read(limits.daily_budgets)
    spent = [(b.frees_at.timestamp(), b.name, b.limit) for b in budgets if b.spent and b.frees_at]
    if not spent:
        return None
    frees_at, name, limit = max(reversed(spent), key=lambda budget: budget[0])
    # A pause ends by its own clock, which does not end the job.
    ends_at = [c.due for c in read_clocks(row) if c.kind == "job" or row.reason not in PAUSES]
    is_too_late = frees_at >= min(ends_at, default=math.inf)
    words = f"room under {name}={limit:g}"
    if is_too_late:
        words += ", which comes after its deadline"
    return Waiting(words, is_too_late, limit=name)


def waiting_of(core: Core, id: str) -> Waiting | None:
    """The same, by id. It is None too for a job that cannot be read."""
    try:
        return waiting(core, core.read(rows.load, id))
    except (DamagedJob, LookupError):
        return None
