"""A few connections that a process's threads share, and the retries when one fails.

psycopg's own pool connects in background threads. Those threads do not survive `fork`, turn a wrong
password into a timeout, and back off for longer than a lease can wait.
"""

import itertools
import random
import re
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from mam_fsm.errors import RegistryBusy, RegistryError
from mam_fsm.locks import holding
from mam_fsm.registry.postgres.connection import (
    Connection,
    Disconnected,
    Fault,
    Refused,
    Unreachable,
)
from mam_fsm.registry.store import BUSY_TIMEOUT, used_inside_itself
from mam_fsm.text import duration

T = TypeVar("T")

SIZE = 4

#: A lock that was not won in time (a race can report it as a cancel), a serialization failure,
#: and a deadlock.
_CONTENTION = ("55P03", "57014", "40001", "40P01")

# libpq gives no SQLSTATE for a failure to connect, only words.
_WRONG_LOGIN = re.compile("authentication failed|no password|does not exist|pg_hba|permission den")
_TEMPORARY = re.compile("the database system is|too many c|connection slots")


class _Slot:
    def __init__(self) -> None:
        # Unlike a semaphore or a queue, a lock that knows its holder cannot be leaked by Ctrl-C.
        self.lock = threading.RLock()
        self.in_use = False
        self.connection: Connection | None = None

    def close(self) -> None:
        connection, self.connection = self.connection, None
        if connection:
            connection.close()


class Pool:
    """Up to `SIZE` connections, each opened when it is first needed."""

    def __init__(self, connect: Callable[[], Connection]) -> None:
        self._connect = connect
        self._slots = [_Slot() for _ in range(SIZE)]
        self._turns = itertools.cycle(self._slots)
        self._failed_at, self._failure = float("-inf"), ""

    def use(self, work: Callable[[Connection], T]) -> T:
        """Call `work` with a connection, and close one that it leaves inside a transaction."""
        asked_at = time.monotonic()
        for slot in self._slots:
            if not slot.in_use:
                break
        else:
            slot = next(self._turns)
        return holding(slot.lock, lambda: self._use(slot, work, asked_at))

    def _use(self, slot: _Slot, work: Callable[[Connection], T], asked_at: float) -> T:
        if slot.in_use:  # by this same thread, which a signal handler has interrupted
            raise used_inside_itself()
        try:
            slot.in_use = True
            if slot.connection is None or not slot.connection.idle:
                slot.close()
                slot.connection = self._open(asked_at)
            return work(slot.connection)
        finally:
            slot.in_use = False
            if slot.connection and not slot.connection.idle:
                slot.close()

    def _open(self, asked_at: float) -> Connection:
        # Threads that queued behind a failed attempt share its error. If each tried in turn, the
        # last would wait for the sum of their timeouts.
        if self._failed_at > asked_at:
            raise Unreachable(self._failure)
        try:
            return self._connect()
        except Unreachable as fault:
            self._failed_at, self._failure = time.monotonic(), str(fault)
            raise

    def close(self) -> None:
        for slot in self._slots:
            holding(slot.lock, slot.close)


class Retries:
    """One call's retries: for a lease if the server is away, or `BUSY_TIMEOUT` for a lock.

    `opening` says that the registry called `name` has never been reached.
    """

    def __init__(self, name: str, lease: float, opening: bool = False) -> None:
        self._name = name
        self._lease = lease
        self._opening = opening
        self._faults = 0
        #: When the first fault came, by whether its cause was a lock.
        self._first_at: dict[bool, float] = {}
        #: Multiplies the time limit, so that a slow statement is not cut short every time.
        self.limit_factor = 1

    def wait_or_raise(self, fault: Fault) -> None:
        """Pause before the next try, or raise."""
        if self._is_final(fault):
            raise RegistryError(f"cannot use registry {self._name}: {fault}") from None
        busy = isinstance(fault, Refused)
        spent = time.monotonic() - self._first_at.setdefault(busy, time.monotonic())
        if busy and spent >= BUSY_TIMEOUT:
            raise RegistryBusy(
                f"registry {self._name} has been locked for {duration(BUSY_TIMEOUT)}; "
                "look for an open transaction in pg_stat_activity"
            ) from None
        if not busy and spent >= self._lease and self._faults >= 2:
            raise RegistryError(
                f"cannot reach registry {self._name} after {duration(spent)}: {fault}"
            ) from None
        if isinstance(fault, Disconnected):
            self.limit_factor = min(self.limit_factor * 2, 4)
        # The first retry is at once: mostly a connection has only gone stale while it was idle.
        time.sleep(min(0.02 * self._faults, 0.2) * random.uniform(0.5, 1.5))
        self._faults += 1

    def _is_final(self, fault: Fault) -> bool:
        if isinstance(fault, Refused):
            return fault.sqlstate not in _CONTENTION
        if isinstance(fault, Unreachable):
            # A server that we have never reached is more likely misspelled than restarting.
            if self._opening:
                return not _TEMPORARY.search(str(fault))
            return bool(_WRONG_LOGIN.search(str(fault)))
        return False
