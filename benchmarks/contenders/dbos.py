"""DBOS. A workflow of two empty steps makes four commits, as a lifecycle does."""

import queue
import sqlite3
import threading
import time
from collections import deque
from contextlib import closing

from dbos import DBOS

from benchmarks.contenders.roles import Runner, Waitable

_running, _may_end = threading.Semaphore(0), threading.Semaphore(0)
_resumed = queue.Queue()


@DBOS.step()
def _step():
    pass


@DBOS.workflow()
def _two_steps():
    _step()
    _step()


@DBOS.workflow()
def _child(number):
    return number


@DBOS.workflow()
def _parent(count, at_once):
    if at_once == 1:
        return [_child(number) for number in range(count)]
    handles, results = deque(), []
    for number in range(count):
        if len(handles) == at_once:
            results.append(handles.popleft().get_result())
        handles.append(DBOS.start_workflow(_child, number))
    return results + [handle.get_result() for handle in handles]


@DBOS.workflow()
def _until_told(announce):
    _resumed.put(time.monotonic())
    _running.release()
    _may_end.acquire()
    ending = time.monotonic()
    if announce:
        DBOS.set_event("ended", True)
    return ending


class Workflows(Runner, Waitable):
    """`wait` is `get_result`, which polls."""

    announce = False

    def __init__(self, location, wal=False, poll=1.0):
        self.poll = poll
        if wal:
            with closing(sqlite3.connect(location)) as db:
                db.execute("PRAGMA page_size = 2048")  # as the others have
                db.execute("PRAGMA journal_mode = WAL")
        url = location if "://" in location else f"sqlite:///{location}"
        DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR"})
        DBOS.launch()

    def lifecycle(self):
        _two_steps()

    def begin(self):
        self.handle = DBOS.start_workflow(_until_told, self.announce)
        _running.acquire()
        return self.handle.workflow_id

    def timed_end(self):
        _may_end.release()
        return self.handle.get_result()

    def wait(self, id):
        DBOS.retrieve_workflow(id).get_result(polling_interval_sec=self.poll)


class Events(Workflows):
    """`wait` is `get_event`, which on PostgreSQL is woken by NOTIFY."""

    announce = True

    def wait(self, id):
        assert DBOS.get_event(id, "ended", timeout_seconds=300)


class FanOut(Workflows):
    """A child workflow has no step: it is stored at its start and its end, as our child is."""

    def __init__(self, location, wal, at_once):
        super().__init__(location, wal)
        self.at_once = at_once

    def seconds_for(self, count):
        start = time.perf_counter()
        assert _parent(count, self.at_once) == list(range(count))
        return time.perf_counter() - start


class Recovery(Workflows):
    """At its launch DBOS recovers the workflows that an earlier process left."""

    def stand_by(self):
        pass

    def resumed(self):
        return _resumed.get()
