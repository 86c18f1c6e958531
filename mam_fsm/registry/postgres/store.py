"""The PostgreSQL store: transactions that are tried again until their fate is known."""

import logging
import os
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from mam_fsm.errors import MamError, RegistryBusy, RegistryError
from mam_fsm.registry import migrations
from mam_fsm.registry.postgres import address, schema
from mam_fsm.registry.postgres.bell import ListeningBell
from mam_fsm.registry.postgres.connection import Connection
from mam_fsm.registry.postgres.faults import Fault, Refused, Retries
from mam_fsm.registry.postgres.leases import Lease, Leases
from mam_fsm.registry.postgres.pool import Pool
from mam_fsm.registry.postgres.transaction import FORGET_SESSIONS, MEMORY, PostgresTx
from mam_fsm.registry.store import Tx, replaced

log = logging.getLogger("mam_fsm")
T = TypeVar("T")


class PostgresStore:
    def __init__(
        self, url: str, clock: Callable[[], float] | None, lease: float, create: bool = True
    ) -> None:
        where = address.parse(url)
        self.name, self._schema = where.name, where.schema
        self._clock = clock
        self._lease = lease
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
            self._persist(partial(self._open, create), opening=True)
            if create and self._format < schema.FORMAT:
                migrations.on_opening(lambda: self._persist(self._migrate))
        except BaseException:
            self.close()
            raise

    def start_afresh(self) -> None:
        self._pool = Pool(self._connect)
        self._leases = Leases(self.name, self._connect, self._lease)
        self._thread = threading.local()

    def _open(self, create: bool, connection: Connection) -> None:
        self._format = schema.format_of(self._tx(connection), self._schema, self.name)
        if create and not self._format:
            self._migrate(connection)

    @property
    def exists(self) -> bool:
        return bool(self._format)

    def _migrate(self, connection: Connection) -> None:
        if self._format:
            connection.limit = schema.MIGRATION_LIMIT
        tx = self._tx(connection)
        tx.execute("BEGIN")
        schema.bring_up_to_date(tx, self._schema, self.name)
        tx.commit(counted=False)
        self._format = schema.FORMAT

    def _tx(self, connection: Connection) -> PostgresTx:
        return PostgresTx(connection, self._schema, self._clock, self._lease, self._check_id)

    def _check_id(self, id: int | None) -> None:
        if self._format == schema.FORMAT:  # a migration makes the table again
            self._id = self._id or id
            if id != self._id:
                raise replaced(self.name)

    def read(self, work: Callable[[Tx], T]) -> T:
        def attempt(connection: Connection) -> T:
            tx = self._tx(connection)
            if self._format < schema.FORMAT:
                self._format = schema.format_of(tx, self._schema, self.name)
            return work(self._copy.as_of(tx) if self._format < schema.FORMAT else tx)

        return self._persist(attempt)

    def write(self, work: Callable[[Tx], T]) -> T:
        if self._format < schema.FORMAT:
            self._persist(self._migrate)
        last: tuple[PostgresTx, T] | None = None
        sent_at = 0.0

        def attempt(connection: Connection) -> tuple[PostgresTx, T]:
            nonlocal last, sent_at
            if last and last[0].in_doubt:
                if last[0].was_committed(connection):
                    return last
                if time.time() - sent_at > MEMORY:
                    raise RegistryError(f"registry {self.name} no longer remembers this process")
            last = None
            tx = self._tx(connection)
            tx.execute("BEGIN")
            try:
                last, sent_at = (tx, work(tx)), time.time()
            except MamError:
                tx.roll_back()
                raise
            tx.commit(counted=True)
            return last

        try:
            return self._persist(attempt)[1]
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

    def _persist(self, attempt: Callable[[Connection], T], opening: bool = False) -> T:
        if getattr(self._thread, "inside", False):
            raise RegistryBusy(
                f"registry {self.name} was used in the middle of its own transaction, as a signal "
                "handler can; let the handler raise or set a flag instead"
            )
        retries: Retries | None = None

        def in_time(connection: Connection) -> T:
            connection.limit = self._limit * (retries.stretch if retries else 1)
            return attempt(connection)

        while True:
            try:
                self._thread.inside = True
                return self._pool.use(in_time)
            except Fault as fault:
                log.debug("a statement failed in %s: %s", self.name, fault)
                retries = retries or Retries(self.name, self._lease, opening)
                retries.wait_or_raise(fault)
                if isinstance(fault, Refused):
                    with suppress(Fault):
                        self._pool.use(lambda connection: connection.query(schema.EVICT))
            finally:
                self._thread.inside = False

    def new_owner(self, on_lost: Callable[[], None]) -> Lease:
        retries = Retries(self.name, self._lease)
        while True:
            try:
                self._leases.connect()
                return self._leases.add(on_lost)
            except Fault as fault:
                retries.wait_or_raise(fault)

    def listen(self) -> ListeningBell:
        return ListeningBell(self._connect, self._schema)

    def horizon(self) -> int:
        found = self._persist(lambda connection: connection.query(schema.HORIZON))
        return int(found[0][0]) if found else 0

    def tidy(self) -> None:
        self._persist(lambda connection: connection.query(FORGET_SESSIONS))

    def shrink(self) -> None:
        """The server's own vacuum makes the space free for new rows."""

    def close(self) -> None:
        self._leases.retire_if_idle()
        if not getattr(self._thread, "inside", False):
            self._pool.close()


_stores: "weakref.WeakSet[PostgresStore]" = weakref.WeakSet()


def _in_child() -> None:
    for store in _stores:
        store.start_afresh()


os.register_at_fork(after_in_child=_in_child)
