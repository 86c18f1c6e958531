"""Finding the jobs that wait for an owner.

They are indexed by their spec's shape and their state, and each such queue is read from its head.
So finding one costs the same however many jobs sit in states that the caller does not want, or wait
for dependencies.
"""

import heapq
from collections.abc import Callable, Container, Iterable, Iterator
from itertools import chain, islice, repeat, takewhile
from typing import NamedTuple

from mam_fsm.machine import Spec
from mam_fsm.registry import changes, log, rows, stored_specs
from mam_fsm.registry.rows import Row, read_data
from mam_fsm.registry.schema import QUEUE, WAITING
from mam_fsm.registry.store import Tx

#: Rows are read whole, and most callers want only the first.
_PAGE = 4
_FIRST_BATCHES = (1, 1, 1, 8, 64)

_PLACES = f"SELECT {QUEUE}, priority, seq, version FROM jobs WHERE {WAITING}"
_NEXT_QUEUE = f"{_PLACES} AND {QUEUE} > ? ORDER BY {QUEUE}, priority DESC, seq LIMIT 1"
# SQLite would sort a whole queue if these two were ordered by the queue's name as well.
_SAME_PRIORITY = f"{_PLACES} AND {QUEUE} = ? AND priority = ? AND seq > ? ORDER BY seq"
_LOWER_PRIORITY = f"{_PLACES} AND {QUEUE} = ? AND priority < ? ORDER BY priority DESC, seq"

#: Says whether jobs of this spec are wanted in this state. It goes by the spec's shape alone.
Wanted = Callable[[Spec, str], bool]


class Place(NamedTuple):
    """A waiting job, as the index has it."""

    queue: str
    priority: int
    seq: int
    version: int


def waiting(
    tx: Tx, wanted: Wanted, after: Row | None = None, skipped: Container[tuple[int, int]] = ()
) -> Iterator[Row]:
    """Yield the unowned jobs that are wanted, as they are stored: by priority, then oldest first.

    With `after`, only those that come after that job. A job whose `seq` and version are in
    `skipped` is left out, and is not read.
    """
    heads: dict[str, Place] = {}
    name = ""
    while found := tx.query(_NEXT_QUEUE, (name,)):
        name = found[0][0]
        heads[name] = Place(*found[0])
    unwanted: set[str] = set()
    queues = [
        takewhile(lambda place: place.queue not in unwanted, _queue(tx, head, after))
        for head in heads.values()
    ]
    for place in heapq.merge(*queues, key=lambda place: (-place.priority, place.seq)):
        # Reading a spec is slow, so a queue is judged only once one of its jobs is next.
        if head := heads.pop(place.queue, None):
            first = next(_read(tx, _queue(tx, head)), None)
            if not (first and wanted(stored_specs.load(tx, first), first.state)):
                unwanted.add(place.queue)
        if place.queue not in unwanted and (place.seq, place.version) not in skipped:
            yield from _read(tx, [place])


def _queue(tx: Tx, head: Place, after: Row | Place | None = None) -> Iterator[Place]:
    """Yield the places in one queue, from its head or from behind a job, in growing batches."""
    if after is None:
        yield (after := head)
    for size in chain(_FIRST_BATCHES, repeat(rows.BATCH)):
        same = tx.query(f"{_SAME_PRIORITY} LIMIT {size}", (head.queue, after.priority, after.seq))
        found = same or tx.query(f"{_LOWER_PRIORITY} LIMIT {size}", (head.queue, after.priority))
        if not found:
            return
        yield from map(Place._make, found)
        after = Place(*found[-1])


def _read(tx: Tx, places: Iterable[Place]) -> Iterator[Row]:
    """Yield the jobs in these places that have not moved, and whose specs can be read."""
    for place in places:
        for row in rows.select(tx, "seq = ? AND version = ?", place.seq, place.version):
            with rows.skipping_damage():
                stored_specs.load(tx, row)
                yield row


def has_any(tx: Tx, wanted: Wanted) -> bool:
    return any(waiting(tx, wanted))


def page(
    tx: Tx, wanted: Wanted, after: Row | None, skipped: Container[tuple[int, int]] = ()
) -> list[Row]:
    """Return the first few of the jobs that `waiting` yields."""
    return list(islice(waiting(tx, wanted, after, skipped), _PAGE))


def newest(tx: Tx) -> object:
    """Return a value that changes with most new jobs and steps. Its cost is constant."""
    return tx.query("SELECT (SELECT max(seq) FROM jobs), (SELECT max(seq) FROM history)")


def checksum(tx: Tx) -> object:
    """Return a value that changes as jobs join, leave or move among the queues.

    It reads only the index. Two changes can cancel out, though seldom.
    """
    return tx.query(f"SELECT count(*), sum(seq), sum(version) FROM jobs WHERE {WAITING}")


def held_by_needs(tx: Tx) -> list[Row]:
    """Return the unowned jobs that wait for other jobs to succeed."""
    return rows.select(tx, "owner IS NULL AND deadline_at IS NOT NULL AND unmet > 0")


def take(tx: Tx, owner: str, seen: Row, note: str | None = None) -> Row | None:
    """Own a job that was seen waiting, unless it has since been moved or taken."""
    for row in rows.select(tx, f"seq = ? AND {WAITING}{tx.skip_locked}", seen.seq):
        with rows.skipping_damage():
            row = changes.settle(tx, row)
            read_data(row)  # raises for a damaged job
            if row.version == seen.version:
                if note:
                    log.add(tx, row, "note", note)
                return changes.set_owner(tx, row, owner)
    return None


def claim(tx: Tx, owner: str, wanted: Wanted) -> Row | None:
    """Own the first waiting job that is wanted."""
    return next(filter(None, (take(tx, owner, row) for row in waiting(tx, wanted))), None)


def at_its_start(name: str | None) -> Wanted:
    """Want jobs in their initial state: of any spec, or of the one with this name."""
    return lambda spec, state: state == spec.initial and name in (None, spec.name)
