"""Remembering the jobs that are not for this `work`, so that it does not read them at each look."""

import time
from collections.abc import Iterator

from mam_fsm.registry import claiming
from mam_fsm.registry.rows import Row
from mam_fsm.running.serve import Queue
from mam_fsm.worktrees import repository

#: A job can become ours with no step, as after `git fetch`. So all are judged again in time: after
#: one of git's periods for every this many jobs, which keeps the cost the same however many wait.
_JOBS_A_PERIOD = 200
#: The seconds in which a job is noticed that joins a queue with no step, as by `release`.
_CHECKSUM_LIFETIME = 2


class LeftAlone:
    def __init__(self, queue: Queue, wanted: claiming.Wanted) -> None:
        self._queue, self._wanted = queue, wanted
        #: The `seq` and version of each job, and the period in which the first was added.
        self._jobs: set[tuple[int, int]] = set()
        self._since = repository.period()
        #: The period, and the queues' checksum, when the queues last held no other job. Two changes
        #: can cancel out in a checksum, so it is trusted only within that period.
        self._last_seen: object = None
        #: When the checksum was last read, and its value.
        self._summed: tuple[object, object] = (None, None)

    def add(self, row: Row) -> None:
        """Pass over a job until it takes a step, or until all are judged again."""
        self._jobs.add((row.seq, row.version))

    def others(self) -> Iterator[Row]:
        """Yield the waiting jobs that are wanted, except those that are passed over."""
        period = repository.period()
        if period - self._since > len(self._jobs) // _JOBS_A_PERIOD:
            self._jobs, self._since = set(), period
        seen = (period, self._checksum()) if self._jobs else None
        if seen and seen == self._last_seen:
            return
        for row in self._queue.rows(self._wanted, self._jobs):
            seen = None
            yield row
        self._last_seen = seen

    def _checksum(self) -> object:
        """Return the queues' checksum. It reads a whole index, so a quiet registry's is reused."""
        core = self._queue.core
        moment = (time.monotonic() // _CHECKSUM_LIFETIME, core.read(claiming.newest))
        if moment != self._summed[0]:
            self._summed = (moment, core.read(claiming.checksum))
        return self._summed[1]
