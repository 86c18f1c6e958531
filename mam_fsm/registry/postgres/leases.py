"""Owners on many hosts. Each has a lease on its job's row, which its process keeps renewing."""

import logging
import math
import os
import random
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial

from mam_fsm.locks import holding
from mam_fsm.registry.postgres.connection import Connection, rows
from mam_fsm.registry.postgres.pool import Pool
from mam_fsm.registry.postgres.schema import CLOCK, EVICT
from mam_fsm.registry.store import Statement

log = logging.getLogger("mam_fsm")

# Returns the owners that were not renewed: their lease has run out, or their row is locked.
_RENEW = f"""
    WITH ours AS (
        SELECT seq, owner FROM jobs WHERE owner = ANY (string_to_array(?, ' '))
    ), free AS (
        SELECT seq, owner FROM jobs WHERE seq = ANY (ARRAY (SELECT seq FROM ours))
        FOR UPDATE SKIP LOCKED
    ), renewed AS (
        UPDATE jobs SET lease_until = {CLOCK} + ?
        WHERE seq = ANY (ARRAY (SELECT seq FROM (TABLE free INTERSECT TABLE ours) AS still_ours))
        AND lease_until > {CLOCK} RETURNING owner
    )
    SELECT owner FROM ours EXCEPT SELECT owner FROM renewed"""


class Lease:
    def __init__(self, leases: "Leases", on_lost: Callable[[], None], good_until: float) -> None:
        self.token = f"{os.getpid()}-{os.urandom(8).hex()}"
        self.on_lost = on_lost
        #: Monotonic, and counted from before a renewal is sent, so it runs out before the lease.
        self.good_until = good_until
        self._leases = leases

    def drop(self) -> None:
        self._leases.remove(self)

    recycle = drop


class Leases:
    """One process's leases. Two threads run while there are any, so that the one that raises the
    alarm is never stuck in the network."""

    def __init__(self, name: str, connect: Callable[[], Connection], length: float) -> None:
        self._name = name
        self._length = length
        self._own_pool = Pool(connect)
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._held: weakref.WeakValueDictionary[str, Lease] = weakref.WeakValueDictionary()
        #: Set to retire the threads; None while none run.
        self._retired: threading.Event | None = None

    def connect(self) -> None:
        """Open the connection for renewals, so that no job starts whose lease cannot be kept."""
        if self._retired is None:
            self._own_pool.use(lambda connection: None)

    def add(self, on_lost: Callable[[], None]) -> Lease:
        lease = Lease(self, on_lost, time.monotonic() + self._length)

        def hold() -> None:
            if self._retired is None:
                self._start()
            self._held[lease.token] = lease

        holding(self._lock, hold)
        return lease

    def remove(self, lease: Lease) -> None:
        if self._pid == os.getpid():  # a child may have inherited the lock while it was taken
            holding(self._lock, lambda: self._held.pop(lease.token, None))

    def _start(self) -> None:
        retired = threading.Event()
        try:
            for name, run in (("leases", self._keep_renewing), ("alarm", self._keep_watch)):
                threading.Thread(None, run, f"mam-fsm {name}", (retired,), daemon=True).start()
        except BaseException:
            retired.set()
            raise
        self._retired = retired

    def retire_if_idle(self) -> None:
        def retire() -> None:
            if self._retired and not self._held:
                retired, self._retired = self._retired, None
                retired.set()

        holding(self._lock, retire)

    def _current(self) -> list[Lease]:
        with self._lock:
            return list(self._held.values())

    def _keep_renewing(self, retired: threading.Event) -> None:
        pause = self._length / 5
        while not retired.wait(pause):
            self.retire_if_idle()
            if retired.is_set():
                break
            try:
                if missed := self._own_pool.use(self._renew):
                    missed = self._own_pool.use(partial(self._insist, random.choice(missed)))
                renewed = not missed
            except Exception as error:
                log.info("cannot renew every lease in %s: %s", self._name, error)
                renewed = False
            pause = self._length / 5 if renewed else min(self._length / 20, 0.25)
        self._own_pool.close()

    def _renew(self, connection: Connection, *first: Statement) -> list[str]:
        """Return the owners that were missed."""
        leases, sent_at = self._current(), time.monotonic()
        params = (" ".join(lease.token for lease in leases), self._length)
        missed = {token for (token,) in rows(connection.run([*first, (_RENEW, params)])[-1])}
        for lease in leases:
            if lease.token not in missed:
                lease.good_until = sent_at + self._length
        return list(missed)

    def _insist(self, token: str, connection: Connection) -> list[str]:
        """Queue for one row, briefly: that of a busy job may never be found unlocked."""
        wait = math.ceil(min(self._length / 10, connection.limit / 2) * 1000)
        return self._renew(
            connection,
            (EVICT, ()),
            ("SELECT set_config('lock_timeout', ?, true)", (wait,)),
            ("SELECT seq FROM jobs WHERE owner = ? FOR UPDATE", (token,)),
        )

    def _keep_watch(self, retired: threading.Event) -> None:
        while not retired.wait(self._raise_alarms()):
            pass

    def _raise_alarms(self) -> float:
        """Give up the leases that have run out, and return the time until the next one could."""
        now, soonest = time.monotonic(), self._length
        for lease in self._current():
            if lease.good_until > now:
                soonest = min(soonest, lease.good_until - now)
                continue
            self.remove(lease)
            log.warning("an owner's lease in %s ran out before it could be renewed", self._name)
            try:
                lease.on_lost()
            except Exception:
                log.warning("a listener failed", exc_info=True)
        return soonest
