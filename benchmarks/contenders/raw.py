"""The floor: the same commits and wake-ups, by hand, with no checks."""

import fcntl
import os
import sqlite3
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

import psycopg

from benchmarks.contenders.roles import STEPS, Waitable, Writer
from mam_fsm.registry.sqlite.database import LOG_PAGES, PAGE_SIZE

_TABLES = (
    "CREATE TABLE IF NOT EXISTS jobs (id TEXT PRIMARY KEY, state TEXT, at DOUBLE PRECISION)",
    """CREATE TABLE IF NOT EXISTS history (
        job TEXT, version INTEGER, event TEXT, src TEXT, dst TEXT, at DOUBLE PRECISION,
        PRIMARY KEY (job, version)
    )""",
)


class Sqlite(Writer):
    """Four commits. With `history`, each step also adds a row in the same transaction."""

    def __init__(self, path, history):
        self.db, self.history = sqlite3.connect(path, isolation_level=None, timeout=60), history
        self.db.execute(f"PRAGMA page_size = {PAGE_SIZE}")
        self.db.execute(f"PRAGMA wal_autocheckpoint = {LOG_PAGES}")
        for pragma in ("journal_mode = WAL", "synchronous = FULL", "fullfsync = ON"):
            self.db.execute(f"PRAGMA {pragma}")
        for table in _TABLES:
            self.db.execute(table)

    def turn(self):
        return nullcontext()

    def commits(self):
        db, id = self.db, os.urandom(6).hex()
        with self.turn():
            db.execute("INSERT INTO jobs VALUES (?, 'pending', ?)", (id, time.time()))
        yield
        for version, (event, src, dst) in enumerate(STEPS, 1):
            with self.turn():
                if self.history:
                    db.execute("BEGIN IMMEDIATE")
                db.execute("UPDATE jobs SET state = ?, at = ? WHERE id = ?", (dst, time.time(), id))
                if self.history:
                    row = (id, version, event, src, dst, time.time())
                    db.execute("INSERT INTO history VALUES (?, ?, ?, ?, ?, ?)", row)
                    db.execute("COMMIT")
            yield


class QueuedSqlite(Sqlite):
    def __init__(self, path, history):
        super().__init__(path, history)
        self.lock = os.open(f"{path}.lock", os.O_RDWR | os.O_CREAT)

    @contextmanager
    def turn(self):
        fcntl.flock(self.lock, fcntl.LOCK_EX)
        yield
        fcntl.flock(self.lock, fcntl.LOCK_UN)


class Postgres(Writer):
    """The same, with each commit in one statement and so in one round trip."""

    def __init__(self, url, history):
        self.db = psycopg.connect(url, autocommit=True)
        self.step = "UPDATE jobs SET state = %(dst)s, at = %(at)s WHERE id = %(id)s"
        if history:
            self.step = f"""WITH moved AS ({self.step}) INSERT INTO history
                VALUES (%(id)s, %(version)s, %(event)s, %(src)s, %(dst)s, %(at)s)"""
        for table in _TABLES:
            self.db.execute(table)

    def commits(self):
        id = os.urandom(6).hex()
        self.db.execute("INSERT INTO jobs VALUES (%s, 'pending', %s)", (id, time.time()))
        yield
        for version, (event, src, dst) in enumerate(STEPS, 1):
            step = {"id": id, "version": version, "event": event, "src": src, "dst": dst}
            self.db.execute(self.step, step | {"at": time.time()})
            yield


class Fifo(Waitable):
    def __init__(self, path):
        if not Path(path).exists():
            os.mkfifo(path)
        self.fd = os.open(path, os.O_RDWR)

    def begin(self):
        """There is no job."""

    def end(self):
        os.write(self.fd, b".")

    def wait(self, _):
        os.read(self.fd, 1)


class Notify(Waitable):
    def __init__(self, url):
        self.db = psycopg.connect(url, autocommit=True)
        self.db.execute("LISTEN ended")

    def begin(self):
        self.db.execute("UNLISTEN ended")

    def end(self):
        self.db.execute("NOTIFY ended")

    def wait(self, _):
        list(self.db.notifies(stop_after=1))


class FileLock(Waitable):
    def __init__(self, path):
        self.fd = os.open(path, os.O_RDWR | os.O_CREAT)

    def begin(self):
        fcntl.flock(self.fd, fcntl.LOCK_EX)

    def wait(self, _):
        fcntl.flock(self.fd, fcntl.LOCK_EX)
        fcntl.flock(self.fd, fcntl.LOCK_UN)
