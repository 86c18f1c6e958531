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
from mam_fsm.registry.postgres import address, schema, shortcut
from mam_fsm.registry.postgres.bell import ListeningBell
from mam_fsm.registry.postgres.connection import Connection
from mam_fsm.registry.postgres.faults import Fault, Patience, Refused
from mam_fsm.registry.postgres.leases import Lease, Leases
from mam_fsm.registry.postgres.pool import Pool
from mam_fsm.registry.postgres.transaction import FORGET_SESSIONS, MEMORY, PostgresTx
from mam_fsm.registry.rules import Message, Row
from mam_fsm.registry.store import Tx
from mam_fsm.registry.table import NewJob

log = logging.getLogger("mam_fsm")
T = TypeVar("T")


class PostgresStore:
    def __init__(self, url: str, clock: Callable[[], float] | None, lease: float) -> None:
        where = address.parse(url)
        self.name, self._schema = where.name, where.schema
        self.clock = clock
        self.lease = lease
        #: How long either end may be silent. A lease leaves time to notice it and to try again.
        self._limit = min(max(lease / 3, 1), 10)
        self._connect = partial(Connection, where, self._limit)
        self._start_afresh()
        _stores.add(self)
        try:
            self._open()
        except BaseException:
            self.close()
            raise

    def _start_afresh(self) -> None:
        self._pool = Pool(self._connect)
        self._leases = Leases(self.name, self._connect, self.lease)
        self._thread = threading.local()

    def _open(self) -> None:
        def prepare(connection: Connection) -> None:
            if not schema.exists(self._tx(connection), self._schema, self.name):
                tx = self._tx(connection)
                tx.execute("BEGIN")
                schema.create(tx, self._schema, self.name)
                tx.commit(counted=False)

        self._persist(prepare, opening=True)

    def _tx(self, connection: Connection) -> PostgresTx:
        return PostgresTx(connection, self._schema, self.clock, self.lease)

    def read(self, work: Callable[[Tx], T]) -> T:
        return self._persist(lambda connection: work(self._tx(connection)))

    def write(self, work: Callable[[Tx], T]) -> T:
        return self.transact(work)[1]

    def create_by_shortcut(self, new: NewJob, owner: str, before: Callable[[], None]) -> Row | None:
        return shortcut.create(self, new, owner, before)

    def send_by_shortcut(self, row: Row, message: Message) -> Row | None:
        return shortcut.send(self, row, message)

    def transact(self, work: Callable[[PostgresTx], T]) -> tuple[PostgresTx, T]:
        """Write, and also return the transaction that was committed."""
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
            return self._persist(attempt)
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
        patience: Patience | None = None

        def in_time(connection: Connection) -> T:
            connection.limit = self._limit * (patience.stretch if patience else 1)
            return attempt(connection)

        while True:
            try:
                self._thread.inside = True
                return self._pool.use(in_time)
            except Fault as fault:
                log.debug("a statement failed in %s: %s", self.name, fault)
                patience = patience or Patience(self.name, self.lease, opening)
                patience.bear(fault)
                if isinstance(fault, Refused):
                    with suppress(Fault):
                        self._pool.use(lambda connection: connection.query(schema.EVICT))
            finally:
                self._thread.inside = False

    def new_owner(self, on_lost: Callable[[], None]) -> Lease:
        return self._leases.add(on_lost)

    def listen(self) -> ListeningBell:
        return ListeningBell(self._connect, self._schema)

    def horizon(self) -> int:
        found = self._persist(lambda connection: connection.query(schema.HORIZON))
        return int(found[0][0]) if found else 0

    def tidy(self) -> None:
        self._persist(lambda connection: connection.query(FORGET_SESSIONS))

    def close(self) -> None:
        self._leases.retire_if_idle()
        if not getattr(self._thread, "inside", False):
            self._pool.close()


_stores: "weakref.WeakSet[PostgresStore]" = weakref.WeakSet()


def _in_child() -> None:
    for store in _stores:
        store._start_afresh()


os.register_at_fork(after_in_child=_in_child)
