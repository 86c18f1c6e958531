"""One thread that watches jobs for every waiter in a process, and only while someone waits."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Generic, TypeVar

import attrs

from mam_fsm.errors import WaitTimeout
from mam_fsm.locks import holding
from mam_fsm.numbers import check_seconds
from mam_fsm.registry import rows
from mam_fsm.registry.rows import Progress, Row
from mam_fsm.registry.store import Store, reset_after_fork
from mam_fsm.text import duration

log = logging.getLogger("mam_fsm")
T = TypeVar("T")

#: The slow poll behind the bell, for a ring that was lost and for a clock that jumps.
POLL = 0.5


@attrs.frozen
class Wait(Generic[T]):
    """A wait as data, so that threads and asyncio run the same one."""

    #: Returns None while there is nothing yet.
    attempt: Callable[[], T | None]
    #: Try again when one of these jobs ends; None means at every commit.
    jobs: Collection[str] | None
    timeout: float | None
    #: What to say when time runs out.
    still: str

    def end(self) -> float:
        """The monotonic time at which a wait that starts now runs out."""
        if self.timeout is None:
            return math.inf
        return time.monotonic() + check_seconds("timeout", self.timeout)

    def time_left(self, end: float) -> float:
        if (left := end - time.monotonic()) <= 0:
            raise WaitTimeout(f"{self.still} after {duration(self.timeout or 0)}")
        return min(left, 3600)


@attrs.define(eq=False)
class _Subscriber:
    jobs: set[str] | None
    wake: Callable[[], object]
    #: If set, it is woken as soon as its job differs from this, and not only at the job's end.
    since: Progress | None = None


class Watcher:
    def __init__(self, store: Store, settle: Callable[[str], Row]) -> None:
        self._store = store
        self._settle = settle
        self.forget_thread()
        _watchers.add(self)

    def forget_thread(self) -> None:
        self._lock = threading.RLock()
        self._subscribers: set[_Subscriber] = set()
        # The write end of a pipe that interrupts the thread's sleep; None while no thread runs.
        self._poke: int | None = None

    def wait(self, wait: Wait[T]) -> T:
        end = wait.end()
        if (result := wait.attempt()) is not None:
            return result
        wait.time_left(end)
        woken = threading.Event()
        with self.watch(wait.jobs, woken.set):
            while True:
                woken.wait(wait.time_left(end))
                woken.clear()
                if (result := wait.attempt()) is not None:
                    return result

    @contextmanager
    def watch(
        self,
        jobs: Collection[str] | None,
        wake: Callable[[], object],
        since: Progress | None = None,
    ) -> Iterator[None]:
        """Call `wake` as each job ends or cannot be read; for None, soon and after any commit.

        With `since`, also call it while the job's progress is any other.
        """
        subscriber = _Subscriber(None if jobs is None else set(jobs), wake, since)
        try:
            holding(self._lock, lambda: self._subscribe(subscriber))
            yield
        finally:
            holding(self._lock, lambda: self._subscribers.discard(subscriber))

    def _subscribe(self, subscriber: _Subscriber) -> None:
        self._subscribers.add(subscriber)
        if self._poke is None:
            self._start()
        else:
            with suppress(BlockingIOError):
                os.write(self._poke, b".")

    def _start(self) -> None:
        poked, poke = os.pipe()
        os.set_blocking(poked, False)
        os.set_blocking(poke, False)
        args = (poked, poke)
        threading.Thread(target=self._run, args=args, name="mam-fsm watcher", daemon=True).start()
        self._poke = poke

    def _run(self, poked: int, poke: int) -> None:
        while self._current(poke):
            try:
                with closing(self._store.listen()) as bell:
                    while subscribers := self._current(poke):
                        pause, owners = self._look(subscribers)
                        bell.wait(pause, owners, poked)
                        with suppress(BlockingIOError):
                            os.read(poked, 65536)
            except Exception:
                # Each waiter meets the fault itself when it looks, or finds that it has passed.
                if subscribers := self._current(poke):
                    log.warning("cannot watch %s", self._store.name, exc_info=True)
                for subscriber in subscribers:
                    _wake(subscriber)
                time.sleep(POLL)
        os.close(poked)
        os.close(poke)

    def _current(self, poke: int) -> list[_Subscriber]:
        """Who is waiting. Once nobody is, this thread is retired for good."""
        with self._lock:
            if self._poke != poke:
                return []
            if not self._subscribers:
                self._poke = None
            return list(self._subscribers)

    def _look(self, subscribers: list[_Subscriber]) -> tuple[float, set[str]]:
        """Settle what is due and wake who should know. Return the next pause, and the owners."""
        started = time.thread_time()
        named = {id for subscriber in subscribers for id in subscriber.jobs or ()}
        live = self._store.read(lambda tx: rows.watch_named(tx, named)) if named else []
        progress = {job.id: job.progress for job in live}
        if any(subscriber.jobs is None for subscriber in subscribers):
            live += self._store.read(lambda tx: rows.watch_all(tx, POLL))
        elif any(job.is_dependent for job in live):
            live += self._store.read(lambda tx: rows.watch_depended_on(tx, POLL))

        ended, stuck = named - progress.keys(), set()
        pause = min([POLL, *(job.due_in for job in live if job.due_in > 0)])
        for id in {job.id for job in live if job.due_in <= 0}:
            try:
                if self._settle(id).outcome:
                    ended.add(id)
                pause = 0
            except Exception as error:
                log.debug("cannot settle job %s: %s", id, error)
                stuck.add(id)

        for subscriber in subscribers:
            if subscriber.jobs is None:
                _wake(subscriber)
            elif subscriber.jobs & ended or subscriber.jobs & stuck:
                subscriber.jobs -= ended
                _wake(subscriber)
            elif subscriber.since and any(
                progress[id] != subscriber.since for id in subscriber.jobs
            ):
                _wake(subscriber)

        # Thousands of waits on a busy registry must leave the process time for its own work.
        if (spent := time.thread_time() - started) > 0.005:
            time.sleep(spent)
        return pause, {job.progress.owner for job in live if job.progress.owner}


def _wake(subscriber: _Subscriber) -> None:
    try:
        subscriber.wake()
    except Exception:
        log.warning("a listener failed", exc_info=True)


_watchers = reset_after_fork(Watcher.forget_thread)
