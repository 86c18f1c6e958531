"""A transaction in few round trips, and a commit that can be asked about afterwards."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from psycopg.pq.abc import PGresult

from mam_fsm.registry.postgres.connection import Connection, rows
from mam_fsm.registry.postgres.faults import Fault, Refused
from mam_fsm.registry.postgres.schema import CLOCK
from mam_fsm.registry.store import Statement

#: How long a session's row outlives its last commit, in seconds.
MEMORY = 7 * 86400

# A transaction id could not stand in for this count: after a crash it may be given out again.
_COUNT_COMMIT = """
    INSERT INTO sessions (id, commits) VALUES (?, ?)
    ON CONFLICT (id) DO UPDATE SET commits = excluded.commits, at = excluded.at"""

# The table's number tells a registry from another that has been made in its place.
_TIME_AND_ID = f"SELECT {CLOCK}, to_regclass('jobs')::oid"

# This waits for a commit that is under way. One that is still in the network will break the fence.
_FENCE = """
    INSERT INTO sessions (id, commits, fence) VALUES (?, 0, 0)
    ON CONFLICT (id) DO UPDATE SET fence = sessions.commits, at = excluded.at RETURNING commits"""

FORGET_SESSIONS = f"""
    DELETE FROM sessions WHERE id IN (
        SELECT id FROM sessions WHERE at < now() - interval '{MEMORY} s' FOR UPDATE SKIP LOCKED
    )"""


class PostgresTx:
    for_update = " FOR UPDATE"
    skip_locked = " FOR UPDATE SKIP LOCKED"
    no_wait = " FOR UPDATE NOWAIT"

    def __init__(
        self,
        connection: Connection,
        schema: str,
        clock: Callable[[], float] | None,
        lease: float,
        check_id: Callable[[int | None], None],
    ) -> None:
        self._check_id = check_id
        self._connection = connection
        self._schema = schema
        self._clock = clock
        self._lease = lease
        self._deferred: list[Statement] = []
        self._changed = False
        self._database_time: float | None = None
        self._now: float | None = None
        #: Whether a commit was sent, and may have happened.
        self.in_doubt = False

    @property
    def now(self) -> float:
        if self._now is None:
            if self._clock is None:
                self._now = self._database_now()
            else:
                if self._database_time is None and self._deferred:
                    self._flush()  # they may hold a lock
                self._now = self._clock()
        return self._now

    def _database_now(self) -> float:
        while self._database_time is None:
            self._flush()
        return self._database_time

    def query(self, sql: str, params: Sequence[object] = ()) -> list[Any]:
        if sql.endswith(self.for_update):
            self._forget_time()
        self._deferred.append((sql, params))
        return rows(self._flush()[-1])

    def execute(self, sql: str, params: Sequence[object] = ()) -> None:
        self._deferred.append((sql, params))

    def insert(self, sql: str, params: Sequence[object]) -> int | None:
        found = self.query(f"{sql} RETURNING seq", params)
        return int(found[0][0]) if found else None

    def lock(self, name: str) -> None:
        self._forget_time()
        sql = "SELECT pg_advisory_xact_lock(hashtextextended(?, 0))"
        self.execute(sql, (f"mam-fsm {self._schema} {name}",))

    def _forget_time(self) -> None:
        """Waiting for a lock takes time, in which a deadline can pass or a lease run out."""
        self._now = self._database_time = None

    def lease_until(self) -> float | None:
        return self._database_now() + self._lease

    def lost_at(self, owner: str, lease_until: float | None) -> float | None:
        if lease_until is not None and lease_until > self._database_now():
            return None
        return self.now if self._clock or lease_until is None else lease_until

    def _flush(self) -> list[PGresult]:
        statements, self._deferred = self._deferred, []
        if self._database_time is None:
            *results, last = self._connection.run([*statements, (_TIME_AND_ID, ())])
            [(self._database_time, id)] = rows(last)
            self._check_id(id)
        else:
            results = self._connection.run(statements)
        self._changed = self._changed or any(map(_changed_rows, results))
        return results

    def commit(self, counted: bool) -> None:
        """Unless it is `counted`, nobody can ask about it later, so it must be safe to repeat."""
        connection, statements = self._connection, self._deferred
        if not counted or not (self._changed or statements):
            connection.run([*statements, ("COMMIT", ())])
            return
        connection.commits += 1
        statements += [(_COUNT_COMMIT, (connection.session, connection.commits)), ("COMMIT", ())]
        try:
            self.in_doubt = True
            # A transaction that notifies holds a server-wide lock through its fsync, so the bell
            # is rung just after ours.
            connection.run([*statements, (f'NOTIFY "{self._schema}"', ())])
        except Refused as fault:
            if len(fault.done) < len(statements):
                self.in_doubt = False
                raise
        except BaseException:
            connection.close()  # asking about this commit will fence its session for good
            raise
        self.in_doubt = False

    def roll_back(self) -> None:
        with suppress(Fault):  # a connection that is closed has rolled back too
            if not self._connection.idle:
                self._connection.query("ROLLBACK")

    def was_committed(self, other: Connection) -> bool:
        """Ask on another connection. After a no, it can never be."""
        [(commits,)] = other.query(_FENCE, (self._connection.session,))
        return bool(commits == self._connection.commits)


def _changed_rows(result: PGresult) -> bool:
    verb, *rest = (result.command_status or b"").split()
    return verb not in (b"BEGIN", b"SELECT") and rest[-1:] != [b"0"]
