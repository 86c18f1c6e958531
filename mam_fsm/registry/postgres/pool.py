"""A few connections, opened on demand and shared by a process's threads.

psycopg's own pool connects in background threads. They do not survive `fork`, turn a wrong
password into a timeout, and back off for longer than a lease can wait.
"""

import itertools
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from mam_fsm.locks import holding
from mam_fsm.registry.postgres.connection import Connection
from mam_fsm.registry.postgres.faults import Unreachable
from mam_fsm.registry.store import used_inside_itself

T = TypeVar("T")

SIZE = 4


class _Slot:
    def __init__(self) -> None:
        # Unlike a semaphore or a queue, a lock that knows its holder cannot be leaked by Ctrl-C.
        self.lock = threading.RLock()
        self.in_use = False
        self.connection: Connection | None = None


class Pool:
    def __init__(self, connect: Callable[[], Connection]) -> None:
        self._connect = connect
        self._slots = [_Slot() for _ in range(SIZE)]
        self._turns = itertools.cycle(self._slots)
        self._failed_at, self._failure = float("-inf"), ""

    def use(self, work: Callable[[Connection], T]) -> T:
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
                _empty(slot)
                slot.connection = self._open(asked_at)
            return work(slot.connection)
        finally:
            slot.in_use = False
            if slot.connection and not slot.connection.idle:
                _empty(slot)

    def _open(self, asked_at: float) -> Connection:
        # Threads that queued behind a failed attempt share it, or the last would wait for hours.
        if self._failed_at > asked_at:
            raise Unreachable(self._failure)
        try:
            return self._connect()
        except Unreachable as fault:
            self._failed_at, self._failure = time.monotonic(), str(fault)
            raise

    def close(self) -> None:
        for slot in self._slots:
            holding(slot.lock, partial(_empty, slot))


def _empty(slot: _Slot) -> None:
    connection, slot.connection = slot.connection, None
    if connection:
        connection.close()
