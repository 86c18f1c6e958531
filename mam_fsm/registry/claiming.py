"""Finding the jobs that wait for an owner.

They are indexed by spec and state, and each such queue is read from its head. So finding one costs
the same however many jobs sit in states that the caller does not want, or wait for dependencies.
"""

import heapq
import logging
from collections.abc import Callable, Iterator
from itertools import islice

from mam_fsm.machine import Spec
from mam_fsm.registry import changes, rows, stored_specs
from mam_fsm.registry import log as job_log
from mam_fsm.registry.rows import DamagedJob, Row, read_data
from mam_fsm.registry.schema import WAITING
from mam_fsm.registry.store import Tx

log = logging.getLogger("mam_fsm")

#: Rows are read whole, and most callers want only the first.
_PAGE = 4

_NEXT_QUEUE = "spec || state > ? ORDER BY spec || state, priority DESC, seq"
# SQLite would sort a whole queue if these two were ordered by `spec || state` as well.
_SAME_PRIORITY = "spec || state = ? AND priority = ? AND seq > ? ORDER BY seq"
_LOWER_PRIORITY = "spec || state = ? AND priority < ? ORDER BY priority DESC, seq"

#: Says whether jobs of this spec are wanted in this state.
Wanted = Callable[[Spec, str], bool]


def waiting(tx: Tx, wanted: Wanted, after: Row | None = None) -> Iterator[Row]:
    """Yield the unowned jobs that are wanted, as they are stored: by priority, then oldest first.

    With `after`, only those that come after that job.
    """
    queues, key = [], ""
    while heads := _first(tx, _NEXT_QUEUE, key):
        key = heads[0].spec + heads[0].state
        try:
            if wanted(stored_specs.load(tx, heads[0]), heads[0].state):
                queues.append(_queue(tx, key, heads[0], after))
        except DamagedJob as error:
            log.warning("%s", error)
    return heapq.merge(*queues, key=lambda row: (-row.priority, row.seq))


def has_any(tx: Tx, wanted: Wanted) -> bool:
    return any(waiting(tx, wanted))


def page(tx: Tx, wanted: Wanted, after: Row | None) -> list[Row]:
    """Return the first few of the jobs that `waiting` yields."""
    return list(islice(waiting(tx, wanted, after), _PAGE))


def held_by_needs(tx: Tx) -> list[Row]:
    """Return the unowned jobs that wait for other jobs to succeed."""
    return rows.select(tx, "owner IS NULL AND deadline_at IS NOT NULL AND unmet > 0")


def _queue(tx: Tx, key: str, head: Row, after: Row | None) -> Iterator[Row]:
    """Yield the jobs of one spec and state, from the queue's head or from behind a job."""
    if after is None:
        yield (after := head)
    while found := (
        _first(tx, _SAME_PRIORITY, key, after.priority, after.seq)
        or _first(tx, _LOWER_PRIORITY, key, after.priority)
    ):
        yield (after := found[0])


def _first(tx: Tx, where: str, *params: object) -> list[Row]:
    return rows.select(tx, f"{WAITING} AND {where} LIMIT 1", *params)


def take(tx: Tx, owner: str, seen: Row, note: str | None = None) -> Row | None:
    """Own a job that was seen waiting, unless it has since been moved or taken."""
    for row in rows.select(tx, f"seq = ? AND {WAITING}{tx.skip_locked}", seen.seq):
        try:
            row = changes.settle(tx, row)
            read_data(row)
            if row.version == seen.version:
                if note:
                    job_log.add(tx, row, "note", note)
                return changes.set_owner(tx, row, owner)
        except DamagedJob as error:
            log.warning("%s", error)
    return None


def claim(tx: Tx, owner: str, wanted: Wanted) -> Row | None:
    """Own the oldest job that is wanted."""
    return next(filter(None, (take(tx, owner, row) for row in waiting(tx, wanted))), None)


def at_its_start(name: str | None) -> Wanted:
    """Want jobs in their initial state: of any spec, or of the one with this name."""
    return lambda spec, state: state == spec.initial and name in (None, spec.name)
