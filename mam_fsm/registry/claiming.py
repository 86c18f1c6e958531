"""Finding the jobs that wait for an owner.

They are indexed by spec and state, and each such queue is read from its head. So finding one costs
the same however many jobs sit in states that the caller does not want, or wait for dependencies.
"""

import heapq
import logging
from collections.abc import Callable, Iterator

from mam_fsm.machine import Spec
from mam_fsm.registry import changes, queries, stored_specs
from mam_fsm.registry.rows import DamagedJob, Row, read_data
from mam_fsm.registry.schema import WAITING
from mam_fsm.registry.store import Tx

log = logging.getLogger("mam_fsm")

#: Says whether jobs of this spec are wanted in this state.
Wanted = Callable[[Spec, str], bool]


def waiting(tx: Tx, wanted: Wanted, after: int = 0) -> Iterator[Row]:
    """Yield the unowned jobs that are wanted, as they are stored: by priority, then oldest first.

    With `after`, only those with a higher `seq`.
    """
    queues, key = [], ""
    while heads := _first(tx, "spec || state > ?", key):
        key = heads[0].spec + heads[0].state
        try:
            if wanted(stored_specs.load(tx, heads[0]), heads[0].state):
                queues.append(_queue(tx, key, heads, after))
        except DamagedJob as error:
            log.warning("%s", error)
    return heapq.merge(*queues, key=lambda row: (-row.priority, row.seq))


def _queue(tx: Tx, key: str, heads: list[Row], after: int) -> Iterator[Row]:
    while heads:
        priority, seq = heads[0].priority, after
        next_in_line = "spec || state = ? AND priority = ? AND seq > ?"
        while found := _first(tx, next_in_line, key, priority, seq):
            yield found[0]
            seq = found[0].seq
        heads = _first(tx, "spec || state = ? AND priority < ?", key, priority)


def _first(tx: Tx, where: str, *params: object) -> list[Row]:
    in_index_order = "ORDER BY spec || state, priority DESC, seq LIMIT 1"
    return queries.rows(tx, f"{WAITING} AND {where} {in_index_order}", *params)


def take(tx: Tx, seen: Row, owner: str) -> Row | None:
    """Own a job that was seen waiting, unless it has since been moved or taken."""
    for row in queries.rows(tx, f"seq = ? AND {WAITING}{tx.skip_locked}", seen.seq):
        try:
            row = changes.settle(tx, row)
            read_data(row)
            if row.version == seen.version:
                return changes.set_owner(tx, row, owner)
        except DamagedJob as error:
            log.warning("%s", error)
    return None


def claim(tx: Tx, wanted: Wanted, owner: str) -> Row | None:
    """Own the oldest job that is wanted."""
    return next(filter(None, (take(tx, row, owner) for row in waiting(tx, wanted))), None)


def at_its_start(name: str | None) -> Wanted:
    """Want jobs in their initial state: of any spec, or of the one with this name."""
    return lambda spec, state: state == spec.initial and name in (None, spec.name)
