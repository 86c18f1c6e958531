"""The PostgreSQL store: transactions in few round trips, which commit exactly once.

If the answer to a commit is lost, the commit may or may not have happened. So each connection
counts its commits in the table `sessions`, inside the transaction. The store reads that count on
another connection, and repeats the transaction only if it was not stored.
"""

import logging
import select
import threading
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from psycopg.pq.abc import PGresult

from mam_fsm.errors import MamError, RegistryError
from mam_fsm.registry import migrations
from mam_fsm.registry.postgres import schema
from mam_fsm.registry.postgres.connection import Connection, Fault, Refused, parse_url
from mam_fsm.registry.postgres.leases import Lease, Leases
from mam_fsm.registry.postgres.pool import Pool, Retries
from mam_fsm.registry.store import Statement, Tx, replaced, reset_after_fork, used_inside_itself

log = logging.getLogger("mam_fsm")
T = TypeVar("T")

#: Seconds between attempts to listen. The watcher's poll covers the gap.
_LISTEN_RETRY = 1.0
#: How long a session's row outlives its last commit, in seconds.
_SESSION_LIFETIME = 7 * 86400

# A transaction id could not stand in for this count: after a crash it may be given out again.
_COUNT_COMMIT = """
    INSERT INTO sessions (id, commits) VALUES (?, ?)
    ON CONFLICT (id) DO UPDATE SET commits = excluded.commits, at = excluded.at"""

# The table's oid changes if the registry is dropped and made again.
_TIME_AND_ID = f"SELECT {schema.CLOCK}, to_regclass('jobs')::oid"

# Reads a session's count and freezes it. It waits for a commit that is under way, and a commit that
# arrives later fails the table's check against `fence`.
_FENCE = """
    INSERT INTO sessions (id, commits, fence) VALUES (?, 0, 0)
    ON CONFLICT (id) DO UPDATE SET fence = sessions.commits, at = excluded.at RETURNING commits"""

_FORGET_SESSIONS = f"""
    DELETE FROM sessions WHERE id IN (
        SELECT id FROM sessions WHERE at < now() - interval '{_SESSION_LIFETIME} s'
        FOR UPDATE SKIP LOCKED
    )"""


class PostgresTx:
    """A `Tx` that holds statements back, and sends them with the next query or the commit."""

    for_update = " FOR UPDATE"
    skip_locked = " FOR UPDATE SKIP LOCKED"
    no_wait = " FOR UPDATE NOWAIT"

    def __init__(self, store: "PostgresStore", connection: Connection) -> None:
        self.steps: list[tuple[str, ...]] = []
        self._store = store
        self._connection = connection
        self._deferred: list[Statement] = []
        self._changed = False
        self._database_time: float | None = None
        self._now: float | None = None
        #: Whether a commit was sent, and may have happened.
        self.in_doubt = False

    @property
    def now(self) -> float:
        if self._store.clock is None:
            return self._database_now()
        if self._now is None:
            if self._database_time is None and self._deferred:
                self._flush()  # a statement may wait for a lock, and the time is read after it
            self._now = self._store.clock()
        return self._now

    def _database_now(self) -> float:
        while self._database_time is None:
            self._flush()
        return self._database_time

    def query(self, sql: str, params: Sequence[object] = ()) -> list[Any]:
        if sql.endswith(self.for_update):
            self._forget_time()
        self._deferred.append((sql, params))
        return self._connection.rows(self._flush()[-1])

    def execute(self, sql: str, params: Sequence[object] = ()) -> None:
        self._deferred.append((sql, params))

    def lock(self, name: str) -> None:
        self._forget_time()
        sql = "SELECT pg_advisory_xact_lock(hashtextextended(?, 0))"
        self.execute(sql, (f"mam-fsm {self._store.schema_name} {name}",))

    def _forget_time(self) -> None:
        """Waiting for a lock takes time, in which a deadline can pass or a lease run out."""
        self._now = self._database_time = None

    def lease_until(self) -> float | None:
        return self._database_now() + self._store.lease

    def lost_at(self, owner: str, lease_until: float | None) -> float | None:
        if lease_until is not None and lease_until > self._database_now():
            return None
        return self.now if self._store.clock or lease_until is None else lease_until

    def _flush(self) -> list[PGresult]:
        statements, self._deferred = self._deferred, []
        if self._database_time is None:
            *results, last = self._connection.run([*statements, (_TIME_AND_ID, ())])
            [(self._database_time, id)] = self._connection.rows(last)
            self._store.check_id(id)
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
            # A transaction that notifies holds a server-wide lock through its fsync, so NOTIFY
            # comes after COMMIT.
            connection.run([*statements, (f'NOTIFY "{self._store.schema_name}"', ())])
        except Refused as fault:
            if fault.done < len(statements):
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
        """Ask on another connection. If the answer is no, the commit can never happen."""
        [(commits,)] = other.query(_FENCE, (self._connection.session,))
        return bool(commits == self._connection.commits)


def _changed_rows(result: PGresult) -> bool:
    verb, *rest = (result.command_status or b"").split()
    return verb not in (b"BEGIN", b"SELECT") and rest[-1:] != [b"0"]


class ListeningBell:
    """A `Bell` that hears the NOTIFY which follows each commit, from any host."""

    def __init__(self, connect: Callable[[], Connection], channel: str) -> None:
        self._connect = connect
        self._channel = channel
        self._connection: Connection | None = None
        self._next_try = 0.0

    def wait(self, seconds: float, owners: Collection[str], fd: int) -> None:
        try:
            if self._connection is None and time.monotonic() >= self._next_try:
                self._connection = self._connect()
                self._connection.query(f'LISTEN "{self._channel}"')
                return  # the caller must look for the commits that came before LISTEN
            poll = select.poll()
            poll.register(fd, select.POLLIN)
            if self._connection:
                if self._connection.notified():
                    return
                poll.register(self._connection.fd, select.POLLIN)
            else:
                seconds = min(seconds, _LISTEN_RETRY)
            if poll.poll(seconds * 1000) and self._connection:
                self._connection.notified()
        except Fault as fault:
            log.info("cannot listen for commits: %s", fault)
            self._next_try = time.monotonic() + _LISTEN_RETRY
            self.close()

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()


class PostgresStore:
    """The `Store` at `url`, whose owners hold leases of `lease` seconds.

    `clock` replaces the database's time. Without `create`, opening makes and migrates no tables.
    """

    def __init__(
        self, url: str, clock: Callable[[], float] | None, lease: float, create: bool = True
    ) -> None:
        where = parse_url(url)
        self.name, self.schema_name = where.name, where.schema
        self.clock = clock
        self.lease = lease
        #: How long either end may be silent. A lease leaves time to notice it and to try again.
        self._limit = min(max(lease / 3, 1), 10)
        self._connect = partial(Connection, where, self._limit)
        #: The format as of the last look. It is looked at again while it is an old one.
        self._format = 0
        self._copy = migrations.Copy.of_postgres()
        self._id: int | None = None
        self.start_afresh()
        _stores.add(self)
        try:
            self._retrying(partial(self._open, create), opening=True)
            if create and self._format < schema.FORMAT:
                migrations.on_opening(lambda: self._retrying(self._migrate))
        except BaseException:
            self.close()
            raise

    def start_afresh(self) -> None:
        """Hold no connection and no lease, as a new store or a forked child must."""
        self._pool = Pool(self._connect)
        self._leases = Leases(self.name, self._connect, self.lease)
        self._thread = threading.local()

    def _open(self, create: bool, connection: Connection) -> None:
        self._format = schema.format_of(PostgresTx(self, connection), self.schema_name, self.name)
        if create and not self._format:
            self._migrate(connection)

    @property
    def exists(self) -> bool:
        return bool(self._format)

    def _migrate(self, connection: Connection) -> None:
        if self._format:
            connection.limit = schema.MIGRATION_LIMIT
        tx = PostgresTx(self, connection)
        tx.execute("BEGIN")
        schema.bring_up_to_date(tx, self.schema_name, self.name)
        tx.commit(counted=False)
        self._format = schema.FORMAT

    def check_id(self, id: int | None) -> None:
        if self._format == schema.FORMAT:  # a migration makes the table again
            self._id = self._id or id
            if id != self._id:
                raise replaced(self.name)

    def read(self, work: Callable[[Tx], T]) -> T:
        def attempt(connection: Connection) -> T:
            tx = PostgresTx(self, connection)
            if self._format < schema.FORMAT:
                self._format = schema.format_of(tx, self.schema_name, self.name)
            return work(self._copy.as_of(tx) if self._format < schema.FORMAT else tx)

        return self._retrying(attempt)

    def write(self, work: Callable[[Tx], T]) -> T:
        if self._format < schema.FORMAT:
            self._retrying(self._migrate)
        last: tuple[PostgresTx, T] | None = None
        sent_at = 0.0

        def attempt(connection: Connection) -> tuple[PostgresTx, T]:
            nonlocal last, sent_at
            if last and last[0].in_doubt:
                if last[0].was_committed(connection):
                    return last
                if time.time() - sent_at > _SESSION_LIFETIME:
                    raise RegistryError(f"registry {self.name} no longer remembers this process")
            last = None
            tx = PostgresTx(self, connection)
            tx.execute("BEGIN")
            try:
                last, sent_at = (tx, work(tx)), time.time()
            except MamError:
                tx.roll_back()
                raise
            tx.commit(counted=True)
            return last

        try:
            return self._retrying(attempt)[1]
        except BaseException as error:
            if not (last and last[0].in_doubt):
                raise
            if isinstance(error, RegistryError):
                raise RegistryError(
                    f"{error}. The last change may or may not be stored: read before repeating it"
                ) from None
            # After Ctrl-C a scope cancels its job, so the commit must land before that, or never.
            with suppress(Fault):
                self._pool.use(last[0].was_committed)
            raise

    def _retrying(self, attempt: Callable[[Connection], T], opening: bool = False) -> T:
        """Call `attempt` with a connection, and again after each fault that may pass."""
        if getattr(self._thread, "inside", False):
            raise used_inside_itself()
        retries: Retries | None = None

        def with_limit(connection: Connection) -> T:
            connection.limit = self._limit * (retries.limit_factor if retries else 1)
            return attempt(connection)

        while True:
            try:
                self._thread.inside = True
                return self._pool.use(with_limit)
            except Fault as fault:
                log.debug("a statement failed in %s: %s", self.name, fault)
                retries = retries or Retries(self.name, self.lease, opening)
                retries.wait_or_raise(fault)
                if isinstance(fault, Refused):
                    with suppress(Fault):
                        self._pool.use(lambda connection: connection.query(schema.EVICT))
            finally:
                self._thread.inside = False

    def new_owner(self, on_lost: Callable[[], None]) -> Lease:
        retries = Retries(self.name, self.lease)
        while True:
            try:
                self._leases.connect()
                return self._leases.add(on_lost)
            except Fault as fault:
                retries.wait_or_raise(fault)

    def listen(self) -> ListeningBell:
        return ListeningBell(self._connect, self.schema_name)

    def horizon(self) -> int:
        found = self._retrying(lambda connection: connection.query(schema.HORIZON))
        return int(found[0][0]) if found else 0

    def tidy(self) -> None:
        self._retrying(lambda connection: connection.query(_FORGET_SESSIONS))

    def shrink(self) -> None:
        """The server's own vacuum makes the space free for new rows."""

    def close(self) -> None:
        self._leases.stop_if_idle()
        if not getattr(self._thread, "inside", False):
            self._pool.close()


_stores = reset_after_fork(PostgresStore.start_afresh)
