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
from mam_fsm.registry import process_locks
from mam_fsm.registry.postgres.connection import Connection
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
    """One owner's lease. It is renewed until it is dropped, or nothing refers to it."""

    def __init__(self, leases: "Leases", on_lost: Callable[[], None], expires_at: float) -> None:
        self.token = process_locks.new_token()
        self.on_lost = on_lost
        #: Monotonic. It counts from before a renewal is sent, so it is earlier than the row's.
        self.expires_at = expires_at
        self._leases = leases

    def drop(self) -> None:
        self._leases.remove(self)

    recycle = drop


class Leases:
    """One process's leases, each of `length` seconds, in the registry called `name`.

    While there are any, one thread renews them and another reports those that have expired. The
    first can be stuck in the network just when a lease expires.
    """

    def __init__(self, name: str, connect: Callable[[], Connection], length: float) -> None:
        self._name = name
        self._length = length
        self._pool = Pool(connect)
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._held: weakref.WeakValueDictionary[str, Lease] = weakref.WeakValueDictionary()
        #: Set to stop the threads; None while none run.
        self._stop: threading.Event | None = None

    def connect(self) -> None:
        """Open the connection for renewals, so that no job starts whose lease cannot be kept."""
        if self._stop is None:
            self._pool.use(lambda connection: None)

    def add(self, on_lost: Callable[[], None]) -> Lease:
        lease = Lease(self, on_lost, time.monotonic() + self._length)

        def hold() -> None:
            if self._stop is None:
                self._start()
            self._held[lease.token] = lease

        holding(self._lock, hold)
        return lease

    def remove(self, lease: Lease) -> None:
        if self._pid == os.getpid():  # a child may have inherited the lock while it was taken
            holding(self._lock, lambda: self._held.pop(lease.token, None))

    def _start(self) -> None:
        stop = threading.Event()
        try:
            for name, run in (("leases", self._keep_renewing), ("alarm", self._keep_expiring)):
                threading.Thread(None, run, f"mam-fsm {name}", (stop,), daemon=True).start()
        except BaseException:
            stop.set()
            raise
        self._stop = stop

    def stop_if_idle(self) -> None:
        def stop_threads() -> None:
            if self._stop and not self._held:
                stop, self._stop = self._stop, None
                stop.set()

        holding(self._lock, stop_threads)

    def _current(self) -> list[Lease]:
        with self._lock:
            return list(self._held.values())

    def _keep_renewing(self, stop: threading.Event) -> None:
        pause = self._length / 5
        while not stop.wait(pause):
            self.stop_if_idle()
            if stop.is_set():
                break
            try:
                if missed := self._pool.use(self._renew):
                    missed = self._pool.use(partial(self._lock_and_renew, random.choice(missed)))
                renewed = not missed
            except Exception as error:
                log.info("cannot renew every lease in %s: %s", self._name, error)
                renewed = False
            pause = self._length / 5 if renewed else min(self._length / 20, 0.25)
        self._pool.close()

    def _renew(self, connection: Connection, *first: Statement) -> list[str]:
        """Run `first`, renew every lease, and return the owners that were missed."""
        leases, sent_at = self._current(), time.monotonic()
        params = (" ".join(lease.token for lease in leases), self._length)
        *_, result = connection.run([*first, (_RENEW, params)])
        missed = {token for (token,) in connection.rows(result)}
        for lease in leases:
            if lease.token not in missed:
                lease.expires_at = sent_at + self._length
        return list(missed)

    def _lock_and_renew(self, token: str, connection: Connection) -> list[str]:
        """Wait briefly for one owner's row, since a busy job's may never be found unlocked."""
        wait = math.ceil(min(self._length / 10, connection.limit / 2) * 1000)
        return self._renew(
            connection,
            (EVICT, ()),
            ("SELECT set_config('lock_timeout', ?, true)", (wait,)),
            ("SELECT seq FROM jobs WHERE owner = ? FOR UPDATE", (token,)),
        )

    def _keep_expiring(self, stop: threading.Event) -> None:
        while not stop.wait(self._expire()):
            pass

    def _expire(self) -> float:
        """Give up the leases that have run out, and return the time until the next one could."""
        now, soonest = time.monotonic(), self._length
        for lease in self._current():
            if lease.expires_at > now:
                soonest = min(soonest, lease.expires_at - now)
                continue
            self.remove(lease)
            log.warning("an owner's lease in %s ran out before it could be renewed", self._name)
            try:
                lease.on_lost()
            except Exception:
                log.warning("a listener failed", exc_info=True)
        return soonest
