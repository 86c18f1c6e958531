"""What people ask of a registry: what a job waits for, and how a night's work went."""

import logging
import math
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import attrs

from mam_fsm.machine.wording import abridged
from mam_fsm.registry import clocks, families, limits, listing, queries, stored_specs
from mam_fsm.registry.core import Core
from mam_fsm.registry.job import Job
from mam_fsm.registry.rows import DamagedJob, Row, as_job
from mam_fsm.registry.store import Tx
from mam_fsm.specs import PAUSES
from mam_fsm.usage import Usage

log = logging.getLogger("mam_fsm")

_NOT_A_WAY_ON = ("timeout", "fail", "cancel", "owner_lost")


class Waiting(NamedTuple):
    #: What follows "it waits for".
    words: str
    for_a_person: bool = False
    #: The events that a person could send.
    events: tuple[str, ...] = ()
    #: The daily limit that holds it back.
    limit: str | None = None


def waiting(tx: Tx, row: Row) -> Waiting | None:
    """Say what a live job waits for, or None if it is being worked on."""
    if row.outcome is not None:
        return None
    if row.unmet:
        return Waiting(f"{abridged([job.id for job in families.unmet_needs(tx, row)])} to succeed")
    panes = [
        found for (found,) in tx.query("SELECT address FROM open_turns WHERE job = ?", (row.seq,))
    ]
    if _was_blocked(tx, row):
        return Waiting(f"a person to answer a dialog{''.join(f' in {p}' for p in panes[:1])}", True)
    if row.owner is not None:
        return None
    spec = stored_specs.load(tx, row)
    edges, clock = spec.table.edges[row.state], clocks.first_due(clocks.of(row))
    events = tuple(event for event in edges if event not in _NOT_A_WAY_ON)
    needs_a_turn = bool({"continue", "inject"} & {*events})
    if (needs_a_turn or row.reason == "daily_limit") and (held := _held_by_a_limit(tx, row)):
        return held
    if row.reason in PAUSES:
        return Waiting(f"the {row.reason.replace('_', ' ')} to reset")
    if not events:
        return Waiting(f"the clock of {clock.name}")
    if row.state == spec.initial or row.reason == "owner_lost" or needs_a_turn:
        return Waiting(f"an owner that has {abridged(panes)}" if panes else "an owner")
    return Waiting(f"someone to send {abridged(list(events), ' or ')}", True, events)


def _held_by_a_limit(tx: Tx, row: Row) -> Waiting | None:
    """A daily limit that frees only after the job's own clock has run out needs a person."""
    spent = [budget for budget in limits.daily_budgets(tx) if budget.spent and budget.frees_at]
    if not spent:
        return None
    frees_at, budget = max((b.frees_at.timestamp(), n) for n, b in enumerate(spent) if b.frees_at)
    name, limit = spent[budget].name, spent[budget].limit
    # A pause ends by its own clock, which does not end the job.
    ends_at = [c.due for c in clocks.of(row) if c.kind == "job" or row.reason not in PAUSES]
    is_too_late = frees_at >= min(ends_at, default=math.inf)
    words = f"room under {name}={limit:g}{', which comes after its deadline' * is_too_late}"
    return Waiting(words, is_too_late, limit=name)


def _was_blocked(tx: Tx, row: Row) -> bool:
    """Say whether a dialog brought the job here. A takeover since then has changed nothing."""
    sql = "SELECT reason FROM history WHERE job = ? AND src <> dst ORDER BY version DESC LIMIT 1"
    return bool(row.reason) and [*map(tuple, tx.query(sql, (row.seq,)))] == [("agent_blocked",)]


def waiting_of(core: Core, id: str) -> Waiting | None:
    """The same, by id. It is None too for a job that cannot be read."""
    try:
        return core.read(lambda tx: waiting(tx, queries.load(tx, id)))
    except (DamagedJob, LookupError):
        return None


@attrs.frozen
class Line:
    """One job in a report."""

    job: Job
    #: How often its worker was given the task. A pause or a takeover does not begin a round.
    rounds: int
    #: From its first step until its end, or until now.
    seconds: float
    waiting: Waiting | None
    #: The panes that work on for it with no owner, in words. Only tmux can tell.
    panes_at_work: Sequence[str] = ()

    @property
    def needs_a_person(self) -> bool:
        return self.is_stuck or bool(self.panes_at_work)

    @property
    def is_stuck(self) -> bool:
        """Whether it failed and has no retry, or waits for a person."""
        if self.job.outcome == "failure":
            return self.job.retried_as is None
        return self.waiting is not None and self.waiting.for_a_person


def report(core: Core, since: float) -> list[Line]:
    """Return every live job, and each that ended in the last so many seconds, oldest first."""
    live = listing.select(core, live=True)
    ended = live._replace(live=False, entered_after=core.read(lambda tx: tx.now) - since)
    lines = {}
    # Ended jobs are read last, so one that ends meanwhile is still there.
    for row in chain(listing.rows(core, live), listing.rows(core, ended)):
        try:
            lines[row.seq] = core.read(lambda tx: _line(tx, row))  # noqa: B023
        except DamagedJob as error:
            log.warning("%s", error)
    return [lines[seq] for seq in sorted(lines)]


def total_usage(lines: list[Line]) -> Usage:
    return sum((line.job.usage for line in lines), Usage())


def _line(tx: Tx, row: Row) -> Line:
    [(started, has_worked, revisions)] = tx.query(
        "SELECT min(at), count(CASE WHEN event IN ('inject', 'delivered') THEN 1 END), "
        "count(CASE WHEN event = 'revise' AND outcome IS NULL THEN 1 END) "
        "FROM history WHERE job = ?",
        (row.seq,),
    )
    end = row.entered_at if row.outcome else tx.now
    seconds = 0 if started is None else end - started
    return Line(as_job(row), bool(has_worked) + revisions, seconds, waiting(tx, row))
