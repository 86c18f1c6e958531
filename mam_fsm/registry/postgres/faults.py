"""What can go wrong with a statement, and for how long each kind is tried again."""

import random
import re
import time
from collections.abc import Sequence

from psycopg.pq.abc import PGresult

from mam_fsm.errors import RegistryBusy, RegistryError
from mam_fsm.registry.store import BUSY_TIMEOUT
from mam_fsm.text import duration

#: A lock that was not won in time (a race can report it as a cancel), a serialization failure,
#: and a deadlock.
_CONTENTION = ("55P03", "57014", "40001", "40P01")

# libpq gives no SQLSTATE for a failure to connect, only words.
_WRONG_LOGIN = re.compile("authentication failed|no password|does not exist|pg_hba|permission den")
_SOON_OVER = re.compile("the database system is|too many c|connection slots")


class Fault(Exception):
    """Becomes a `RegistryError` once it is not worth another try."""


class Unreachable(Fault):
    """No connection could be made."""


class Disconnected(Fault):
    """The connection broke or fell silent. What was sent may have run, or may yet."""


class Refused(Fault):
    """The server answered a statement with an error, after the results in `done`."""

    def __init__(self, cause: str, sqlstate: str, done: Sequence[PGresult] = ()) -> None:
        super().__init__(cause)
        self.sqlstate = sqlstate
        self.done = list(done)


class Retries:
    """One call's retries: for a lease if the server is away, and longer if a lock is taken."""

    def __init__(self, name: str, lease: float, opening: bool = False) -> None:
        self._name = name
        self._lease = lease
        self._opening = opening
        self._faults = 0
        self._first_at: dict[bool, float] = {}
        #: Multiplies the time limit, so that a slow statement is not cut short every time.
        self.stretch = 1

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
            self.stretch = min(self.stretch * 2, 4)
        # The first retry is at once: mostly a connection has only gone stale while it was idle.
        time.sleep(min(0.02 * self._faults, 0.2) * random.uniform(0.5, 1.5))
        self._faults += 1

    def _is_final(self, fault: Fault) -> bool:
        if isinstance(fault, Refused):
            return fault.sqlstate not in _CONTENTION
        if isinstance(fault, Unreachable):
            # A server that we have never reached is more likely misspelled than restarting.
            if self._opening:
                return not _SOON_OVER.search(str(fault))
            return bool(_WRONG_LOGIN.search(str(fault)))
        return False
