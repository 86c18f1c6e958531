"""Reading jobs as they are stored."""

from collections.abc import Collection
from typing import NamedTuple

from mam_fsm.errors import JobNotFound
from mam_fsm.registry.rows import Row
from mam_fsm.registry.schema import placeholders
from mam_fsm.registry.store import Tx

#: How many rows one statement takes on, so that no lock is held for long.
BATCH = 500

SELECT = f"SELECT {', '.join(Row._fields)} FROM jobs"

_LIVENESS = {
    None: "1 = 1",
    # Put this way, it reads the live jobs alone, however many have ended.
    True: """seq IN (
        SELECT seq FROM jobs WHERE owner IS NULL AND deadline_at IS NOT NULL
        UNION ALL SELECT seq FROM jobs WHERE owner IS NOT NULL
    )""",
    False: "outcome IS NOT NULL",
}


def rows(tx: Tx, where: str, *params: object) -> list[Row]:
    return [Row._make(row) for row in tx.query(f"{SELECT} WHERE {where}", params)]


def load(tx: Tx, id: str, lock: str = "") -> Row:
    if found := rows(tx, f"id = ?{lock}", id):
        return found[0]
    raise JobNotFound(f"no job has the id {id}")


def linked_to(source: int, kind: str) -> tuple[str, int, str]:
    """The condition, and its parameters, for the jobs that have one kind of link to a job."""
    return "seq IN (SELECT job FROM links WHERE source = ? AND kind = ?)", source, kind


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
    sql = "SELECT id, version, owner, unmet, lease_until, deadline_at, parent FROM jobs WHERE "
    found = []
    for id, version, owner, unmet, lease_until, deadline_at, parent in tx.query(
        sql + where, params
    ):
        lost = owner is not None and tx.lost_at(owner, lease_until) is not None
        due_in = deadline_at - tx.now if isinstance(deadline_at, float) and not lost else 0
        found.append(Watched(id, Progress(version, owner, unmet), due_in, bool(parent or unmet)))
    return found


class Selection(NamedTuple):
    """Which jobs to list. Times are epoch seconds, and jobs are named by `seq`."""

    state: str | None = None
    live: bool | None = None
    created_by: float | None = None
    created_after: float | None = None
    entered_after: float | None = None
    parent: int | None = None
    after: int | None = None
    before: int | None = None
    newest_first: bool = False

    def past(self, seq: int | None) -> "Selection":
        """The rest of the list, beyond one job."""
        return self._replace(before=seq) if self.newest_first else self._replace(after=seq)

    def sql(self, limit: int | None = None) -> tuple[str, list[object]]:
        """Return what follows WHERE, and its parameters."""
        conditions = {
            "state = ?": self.state,
            "created_at <= ?": self.created_by,
            "created_at > ?": self.created_after,
            "entered_at > ?": self.entered_after,
            "seq IN (SELECT job FROM links WHERE source = ? AND kind = 'parent')": self.parent,
            "seq > ?": self.after,
            "seq < ?": self.before,
        }
        given = {sql: value for sql, value in conditions.items() if value is not None}
        sql = f"{' AND '.join([_LIVENESS[self.live], *given])} ORDER BY seq"
        sql += " DESC" * self.newest_first + ("" if limit is None else f" LIMIT {limit:d}")
        return sql, list(given.values())
