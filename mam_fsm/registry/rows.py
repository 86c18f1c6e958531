"""A job as it is stored: its `Row`, reading and updating rows, and turning one into a `Job`."""

import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any, NamedTuple

import orjson

from mam_fsm.errors import JobNotFound, RegistryError
from mam_fsm.machine.clocks import Running, first_due
from mam_fsm.machine.parts import Outcome
from mam_fsm.registry.job import Job
from mam_fsm.registry.schema import placeholders
from mam_fsm.registry.store import Tx
from mam_fsm.usage import Usage


class Row(NamedTuple):
    """Times are epoch seconds. Text with a structure, such as `data` or `needs`, is JSON."""

    seq: int
    id: str
    #: The digest that its spec is stored under.
    spec: str
    state: str
    #: How often it has taken each edge that has a limit.
    edges_used: str
    outcome: Outcome | None
    version: int
    created_at: float
    entered_at: float
    #: When its earliest clock falls due.
    deadline_at: float | None
    owner: str | None
    lease_until: float | None
    reason: str | None
    detail: str | None
    data: str
    #: Every running clock. None once it has ended.
    clocks: str | None = None
    usage: str | None = None
    #: These three hold ids, for people. An id can be used again after `prune`, so the rules follow
    #: the table `links`.
    parent: str | None = None
    needs: str | None = None
    origin: str | None = None
    #: The `seq` at the top of its chain of origins, if it has an origin.
    root: int | None = None
    #: Its generation, from 1, if it or a job above it was made inside an agent's turn. Else 0.
    depth: int = 0
    #: How many of the jobs that it needs have yet to succeed.
    unmet: int = 0
    #: 1 from when it gets a child, or a job that needs it, until they have been told of its end.
    has_dependents: int = 0
    #: 1 once its tree has been cancelled. Nothing more can be made from it.
    closed: int = 0
    #: 1 while it is kept for an owner that its maker is starting.
    reserved: int = 0
    #: The id of the job that retries it.
    retried_as: str | None = None
    #: The id of the job that it retries.
    retry_of: str | None = None
    #: A JSON object that whatever runs the job keeps beside the user's data. A retry inherits it.
    memo: str | None = None
    #: Among waiting jobs, the higher goes first.
    priority: int = 0
    #: How many steps have entered each state.
    visits: str | None = None
    #: The job's version when it entered its state. A takeover does not change this.
    visit_version: int = 0
    #: The turns admitted since then, or since its last takeover.
    visit_turns: int = 0
    #: The children that `each` has made since it entered its state.
    visit_children: int = 0
    #: How many deaths of its owner it has survived by its spec's `takeovers`.
    takeovers: int = 0
    #: For each state whose handler was cut short, the version from which its answers are reused.
    resumable: str | None = None
    #: What its owner has made a success depend on: an object of values that its data must have, or
    #: a string that says why it cannot succeed yet.
    condition: str | None = None
    #: The events that are kept for a later state.
    deferred: str | None = None


class DamagedJob(RegistryError):
    """One job's row or spec cannot be read. The other jobs can."""


def damaged(id: object, cause: object) -> DamagedJob:
    return DamagedJob(f"job {id} is damaged in the registry: {cause}")


@contextmanager
def skipping_damage() -> Iterator[None]:
    """Log a damaged job and leave the block, so that one job cannot stop work on the others."""
    try:
        yield
    except DamagedJob as error:
        logging.getLogger("mam_fsm").warning("%s", error)


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def read_data(row: Row) -> dict[str, Any]:
    try:
        data = orjson.loads(row.data)
    except ValueError as error:
        raise damaged(row.id, f"its data is not JSON ({error})") from error
    if not isinstance(data, dict):
        raise damaged(row.id, "its data is not a JSON object")
    return data


def read_clocks(row: Row) -> list[Running]:
    """Return a live job's clocks, outermost first."""
    if not isinstance(row.deadline_at, float) or not isinstance(row.entered_at, float):
        raise damaged(row.id, "it is live and has no deadline")
    try:
        stored = orjson.loads(row.clocks or "")
        return [Running(kind, name, float(due)) for kind, name, due in stored]
    except (TypeError, ValueError) as error:
        raise damaged(row.id, f"its clocks cannot be read ({error})") from error


def clock_columns(clocks: Sequence[Running]) -> dict[str, Any]:
    """Return the two columns of a row that has these clocks."""
    if not clocks:
        return {"deadline_at": None, "clocks": None}
    stored = orjson.dumps([tuple(clock) for clock in clocks]).decode()
    return {"deadline_at": first_due(clocks).due, "clocks": stored}


def visits_to(row: Row, state: str) -> int:
    """Count the steps that have entered a state."""
    return int(read_map(row, row.visits).get(state, 0))


def reusable_since(row: Row) -> int:
    """Return the version from which the handler of the job's state reuses stored answers."""
    return int(read_map(row, row.resumable).get(row.state, row.visit_version))


def read_map(row: Row, column: str | None) -> dict[str, Any]:
    """Return the JSON object in one of the row's columns. None is an empty one."""
    return read_data(row._replace(data=column)) if column else {}


def read_memo(row: Row) -> dict[str, Any]:
    return read_map(row, row.memo)


def read_usage(row: Row) -> Usage:
    """Return a job's total. It is a lower bound while any of its turns has reported no usage."""
    if not row.usage:
        return _NO_USAGE
    fields = orjson.loads(row.usage)
    unreported = fields.pop("unreported_turns", 0)
    return Usage(**fields | {"is_lower_bound": True} if unreported else fields)


_NO_USAGE = Usage()


def as_job(row: Row) -> Job:
    try:
        created_at, entered_at = moment(row.created_at), moment(row.entered_at)
        deadline_at = None if row.deadline_at is None else moment(row.deadline_at)
    except (TypeError, ValueError, OverflowError, OSError) as error:
        raise damaged(row.id, f"one of its times is not a time ({error})") from error
    try:
        needs = tuple(orjson.loads(row.needs)) if row.needs else ()
        usage = read_usage(row)
    except (TypeError, ValueError) as error:
        raise damaged(row.id, error) from error
    return Job(
        row.id,
        row.state,
        row.outcome,
        row.reason,
        row.detail,
        read_data(row),
        row.version,
        created_at,
        entered_at,
        deadline_at,
        row.owner is not None,
        row.parent,
        needs,
        row.origin,
        usage,
        row.retried_as,
        row.retry_of,
        row.priority,
    )


#: How many rows one statement takes on, so that no lock is held for long.
BATCH = 500
LIVE = "outcome IS NULL"

SELECT = f"SELECT {', '.join(Row._fields)} FROM jobs"


def select(tx: Tx, where: str, *params: object) -> list[Row]:
    return [Row._make(row) for row in tx.query(f"{SELECT} WHERE {where}", params)]


def load(tx: Tx, id: str, lock: str = "") -> Row:
    if found := select(tx, f"id = ?{lock}", id):
        return found[0]
    raise JobNotFound(f"no job has the id {id}")


def update(tx: Tx, old: Row, new: Row) -> Row:
    """Store the columns that differ."""
    # Naming a column rewrites its indexes, whether or not its value has changed.
    changed = {name: b for name, a, b in zip(Row._fields, old, new, strict=True) if a != b}
    if changed:
        sql = f"UPDATE jobs SET {' = ?, '.join(changed)} = ? WHERE seq = ?"
        tx.execute(sql, (*changed.values(), old.seq))
    return new


def linked_to(tx: Tx, source: int, kind: str, lock: str = "", where: str = "1 = 1") -> list[Row]:
    """Return the jobs that have this kind of link to the job with this `seq`, oldest first."""
    linked = "seq IN (SELECT job FROM links WHERE source = ? AND kind = ?)"
    return select(tx, f"{linked} AND {where} ORDER BY seq{lock}", source, kind)


def sources(tx: Tx, row: Row, kind: str, where: str = "1 = 1") -> list[Row]:
    """Return the jobs that a job has this kind of link to, oldest first."""
    linked = "seq IN (SELECT source FROM links WHERE job = ? AND kind = ?)"
    return select(tx, f"{linked} AND {where} ORDER BY seq", row.seq, kind)


class Progress(NamedTuple):
    """What changes when a job is moved, changes hands, or is let go by a dependency."""

    version: int
    owner: str | None
    unmet: int

    @classmethod
    def of(cls, row: Row) -> "Progress":
        return cls(row.version, row.owner, row.unmet)


class Watched(NamedTuple):
    """What a watcher needs to know of a job."""

    id: str
    progress: Progress
    #: Seconds until it needs settling; 0 or less means now.
    due_in: float
    #: Whether another job's end could end it.
    is_dependent: bool


def watch_named(tx: Tx, ids: Collection[str]) -> list[Watched]:
    """Look at those of these jobs that are live."""
    listed, found = list(ids), []
    for start in range(0, len(listed), BATCH):
        batch = listed[start : start + BATCH]
        found += _watch(tx, f"outcome IS NULL AND id IN {placeholders(batch)}", *batch)
    return found


def watch_all(tx: Tx, within: float = 0) -> list[Watched]:
    """Look at every job that could need settling within some seconds."""
    due = _watch(tx, "outcome IS NULL AND owner IS NULL AND deadline_at <= ?", tx.now + within)
    return due + _watch(tx, "outcome IS NULL AND owner IS NOT NULL") + _watch(tx, _ENDED_UNTOLD)


def watch_depended_on(tx: Tx, within: float = 0) -> list[Watched]:
    """The same, for the jobs that have children, or that others need."""
    due = _watch(tx, f"{_DEPENDED_ON} IS NULL AND deadline_at <= ?", tx.now + within)
    return due + _watch(tx, f"{_DEPENDED_ON} IS NOT NULL") + _watch(tx, _ENDED_UNTOLD)


_DEPENDED_ON = "has_dependents = 1 AND owner"
# A job that has just ended has yet to tell its dependents.
_ENDED_UNTOLD = f"{_DEPENDED_ON} IS NULL AND deadline_at IS NULL"


def _watch(tx: Tx, where: str, *params: object) -> list[Watched]:
    sql = "SELECT id, version, owner, unmet, lease_until, deadline_at, parent FROM jobs"
    sql += f" WHERE {where}"
    found = []
    for id, version, owner, unmet, lease_until, deadline_at, parent in tx.query(sql, params):
        lost = owner is not None and tx.lost_at(owner, lease_until) is not None
        due_in = deadline_at - tx.now if isinstance(deadline_at, float) and not lost else 0
        found.append(Watched(id, Progress(version, owner, unmet), due_in, bool(parent or unmet)))
    return found
