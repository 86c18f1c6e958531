"""Reading jobs and their histories, as they are stored."""

from collections.abc import Collection
from typing import NamedTuple

from mam_fsm.errors import JobNotFound
from mam_fsm.registry.job import Note, Transition
from mam_fsm.registry.rules import Row, damaged, moment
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


def load(tx: Tx, id: str, lock: str = "") -> Row:
    if found := tx.query(f"{SELECT} WHERE id = ?{lock}", (id,)):
        return Row._make(found[0])
    raise JobNotFound(f"no job has the id {id}")


def any_claimable(tx: Tx) -> bool:
    return bool(tx.query("SELECT seq FROM jobs WHERE claimable = 1 ORDER BY seq LIMIT 1"))


class Glance(NamedTuple):
    """What a watcher needs of a live job."""

    id: str
    owner: str | None
    #: Seconds until it needs settling; 0 or less means now.
    due_in: float


def glance(tx: Tx, ids: Collection[str]) -> list[Glance]:
    """Look at those of these jobs that are live."""
    listed, found = list(ids), []
    for start in range(0, len(listed), BATCH):
        batch = listed[start : start + BATCH]
        found += _glance(tx, f"id IN ({', '.join('?' * len(batch))})", batch)
    return found


def glance_at_all(tx: Tx, within: float = 0) -> list[Glance]:
    """Look at every job that could need settling within some seconds."""
    due = _glance(tx, "owner IS NULL AND deadline_at <= ?", [tx.now + within])
    return due + _glance(tx, "owner IS NOT NULL", [])


def _glance(tx: Tx, where: str, params: list[str] | list[float]) -> list[Glance]:
    sql = f"SELECT id, owner, lease_until, deadline_at FROM jobs WHERE outcome IS NULL AND {where}"
    found = []
    for id, owner, lease_until, deadline_at in tx.query(sql, params):
        lost = owner is not None and tx.lost_at(owner, lease_until) is not None
        sound = isinstance(deadline_at, float)
        found.append(Glance(id, owner, deadline_at - tx.now if sound and not lost else 0))
    return found


def select(
    tx: Tx,
    *,
    state: str | None,
    live: bool | None,
    older_than: float | None,
    newer_than: float | None,
    after: str | None,
    limit: int | None,
    newest_first: bool,
) -> list[Row]:
    conditions = {
        "state = ?": state,
        "created_at <= ?": None if older_than is None else tx.now - older_than,
        "created_at > ?": None if newer_than is None else tx.now - newer_than,
        "seq < ?" if newest_first else "seq > ?": after and load(tx, after).seq,
    }
    given = {sql: value for sql, value in conditions.items() if value is not None}
    liveness = _LIVENESS[live]
    sql = f"{SELECT} WHERE {' AND '.join([liveness, *given])} ORDER BY seq"
    sql += " DESC" * newest_first + ("" if limit is None else f" LIMIT {limit:d}")
    return [Row._make(row) for row in tx.query(sql, list(given.values()))]


def history(tx: Tx, row: Row) -> list[Transition]:
    return _transitions(tx, "job = ? ORDER BY history.version", (row.seq,))


def transitions(tx: Tx, after: int, upto: int, id: str | None = None) -> list[Transition]:
    """The next batch of transitions with cursors after one and up to another."""
    where, params = ("1 = 1", ()) if id is None else ("jobs.id = ?", (id,))
    where += f" AND history.seq > ? AND history.seq <= ? ORDER BY history.seq LIMIT {BATCH}"
    return _transitions(tx, where, (*params, after, upto))


def _transitions(tx: Tx, where: str, params: tuple[object, ...]) -> list[Transition]:
    sql = (
        "SELECT jobs.id, history.version, event, src, dst, history.outcome, history.reason, "
        "history.detail, at, history.seq FROM history JOIN jobs ON jobs.seq = history.job WHERE "
    )
    found = []
    for id, version, event, src, dst, outcome, reason, detail, at, seq in tx.query(
        sql + where, params
    ):
        try:
            when = moment(at)
        except (TypeError, ValueError, OverflowError, OSError) as error:
            raise damaged(id, f"transition {version} has no time") from error
        found.append(Transition(id, version, event, src, dst, outcome, reason, detail, when, seq))
    return found


def notes(tx: Tx, row: Row) -> list[Note]:
    found = tx.query("SELECT note, at FROM notes WHERE job = ? ORDER BY seq", (row.seq,))
    return [Note(text, moment(at)) for text, at in found]
