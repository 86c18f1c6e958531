"""The SQLite store: one connection for a process, and writers queued on a kernel lock."""

import errno
import fcntl
import os
import shlex
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from mam_fsm import locks
from mam_fsm.errors import MamError, RegistryBusy, RegistryError
from mam_fsm.files import private_folder
from mam_fsm.registry import migrations
from mam_fsm.registry.sqlite import database, git, processes
from mam_fsm.registry.store import BUSY_TIMEOUT, Tx, replaced, used_inside_itself
from mam_fsm.text import duration

T = TypeVar("T")


class SqliteTx:
    """A connection's transactions, one after another."""

    for_update = skip_locked = no_wait = ""
    now = 0.0
    #: Whether this connection has seen the registry in today's format.
    is_current = False

    def __init__(self, db: database.Connection, owner_folder: str) -> None:
        self.db = db
        self.steps: list[tuple[str, ...]] = []
        self.run = db.cursor().execute
        self.copy = migrations.Copy.of_sqlite()
        self._owner_folder = owner_folder

    def query(self, sql: str, params: Sequence[object] = ()) -> list[Any]:
        return self.run(sql, params).fetchall()

    def execute(self, sql: str, params: Sequence[object] = ()) -> None:
        self.run(sql, params)

    def lock(self, name: str) -> None:
        """Every write runs alone already."""

    def lease_until(self) -> float | None:
        return None

    def lost_at(self, owner: str, lease_until: float | None) -> float | None:
        return None if processes.is_alive(self._owner_folder, owner) else self.now


class SqliteStore:
    _tx: SqliteTx | None = None
    _lock: locks.UninheritedFile | None = None  # the writers' queue, open between writes
    _inside: int | None = None  # the thread that is in a transaction
    _id: str | None = None  # the registry that we first opened
    _is_replaced = False

    def __init__(self, folder: Path, clock: Callable[[], float] | None) -> None:
        database.check_library()
        self.name = str(folder)
        self._clock = clock or time.time
        self._path = folder / "registry.db"
        self._write_lock = str(folder / "write.lock")
        self._owners, self._waiters = processes.Owners(f"{folder}/owners"), f"{folder}/waiters"
        self._writing = threading.RLock()  # so that a process has one place in the kernel's queue
        self._using = threading.RLock()  # the connection
        with _forking:
            _stores.add(self)
        try:
            if not self._path.exists() or os.access(folder, os.W_OK):
                private_folder(folder)
            if not self._path.exists():
                with self._queue(BUSY_TIMEOUT):
                    if not self._path.exists():
                        database.create(self._path)
            self.read(lambda tx: None)
            if self._id is None:  # only a registry in today's format has shown us its id
                migrations.on_opening(lambda: self.write(lambda tx: None))
                self.read(lambda tx: None)
            if os.access(folder, os.W_OK):
                Path(self._owners.folder).mkdir(exist_ok=True)
                database.restrict_files(folder)
                git.exclude(folder, database.FILES)
        except (OSError, sqlite3.Error) as error:
            raise self._explain(error) from error

    def read(self, work: Callable[[Tx], T]) -> T:
        return self._transact("BEGIN", work)[0]

    def write(self, work: Callable[[Tx], T]) -> T:
        self._refuse_reentry()
        start, lock = time.monotonic(), None
        # Ctrl-C can land after any call, and inside a `with`'s own methods. Wherever it does
        # here, both locks are let go.
        try:
            if not self._writing.acquire(timeout=BUSY_TIMEOUT):
                raise self._busy()
            lock = self._lock
            if not (lock and locks.relock(lock)):
                lock = self._lock = self._queue(start + BUSY_TIMEOUT - time.monotonic())
            result, changed = self._transact("BEGIN IMMEDIATE", work)
        finally:
            try:
                if lock and lock.fd >= 0:
                    fcntl.flock(lock.fd, fcntl.LOCK_UN)
            finally:
                try:  # noqa: SIM105
                    self._writing.release()
                except RuntimeError:
                    pass  # we never got it
        if changed:
            processes.ring(self._waiters)
        return result

    def _queue(self, timeout: float) -> locks.UninheritedFile:
        # SQLite's own busy handler sleeps and retries, which can starve a writer for seconds.
        try:
            lock = locks.lock(self._write_lock, timeout)
        except OSError as error:
            raise self._explain(error) from error
        if lock is None:
            raise self._busy()
        return lock

    def _transact(self, begin: str, work: Callable[[Tx], T]) -> tuple[T, bool]:
        def transact() -> tuple[T, bool]:
            self._refuse_reentry()
            try:
                try:
                    return self._run(begin, work)
                except sqlite3.Error as error:
                    if _code(error) != sqlite3.SQLITE_READONLY:
                        raise
                # A connection that was opened while the folder was read-only stays so.
                self.close()
                return self._run(begin, work)
            except MamError:
                raise
            except (OSError, sqlite3.Error) as error:
                raise self._explain(error) from error

        return locks.holding(self._using, transact)

    def _run(self, begin: str, work: Callable[[Tx], T]) -> tuple[T, bool]:
        tx = self._connected()
        before = tx.db.total_changes
        try:
            self._inside = threading.get_ident()
            tx.run(begin)
            tx.now = self._clock()
            result = work(tx if tx.is_current else self._in_todays_format(tx, begin != "BEGIN"))
            tx.run("COMMIT")
        finally:
            self._inside = None
            if tx.db.in_transaction:
                tx.run("ROLLBACK")
        return result, tx.db.total_changes != before

    def _connected(self) -> SqliteTx:
        # SQLite would go on with a file that has been deleted, where nobody else can see it.
        if self._tx and self._tx.db.pin.is_stale():
            self._is_replaced = True
            self.close()
        if self._tx is None:
            if self._is_replaced or (self._id and not self._path.exists()):
                raise replaced(self.name)
            self._tx = SqliteTx(database.connect(self._path, BUSY_TIMEOUT), self._owners.folder)
        return self._tx

    def _in_todays_format(self, tx: SqliteTx, is_write: bool) -> Tx:
        version = database.format_of(tx.db, self._path)
        if version == database.FORMAT:
            self._id = self._id or database.id_of(tx.db)
            if self._id != database.id_of(tx.db):
                raise replaced(self.name)
            tx.is_current = True
        elif is_write:
            migrations.migrate_sqlite(tx, self.name, version)
        else:
            return tx.copy.as_of(tx)
        return tx

    def _refuse_reentry(self) -> None:
        if self._inside == threading.get_ident():
            raise used_inside_itself()

    def _busy(self) -> RegistryBusy:
        return RegistryBusy(
            f"registry {self.name} has been locked for {duration(BUSY_TIMEOUT)}; "
            "is a process stopped in the middle of a commit?"
        )

    def _explain(self, error: OSError | sqlite3.Error) -> RegistryError:
        if isinstance(error, FileNotFoundError) and self._id and not self._path.exists():
            return replaced(self.name)
        if isinstance(error, OSError):
            cause = error.strerror or str(error)
            if error.errno == errno.EMFILE:
                cause = "the process is at its limit of open files, of which each owned job "
                cause += "takes one; raise it with `ulimit -n`"
            if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
                cause += self._how_to_get_access()
            return RegistryError(f"cannot use registry {self.name}: {cause}")
        code = _code(error)
        if code == sqlite3.SQLITE_CANTOPEN:
            try:
                os.close(os.open(os.devnull, os.O_RDONLY))
            except OSError as cause_of_it:  # SQLite does not say that the files ran out
                return self._explain(cause_of_it)
        if code == sqlite3.SQLITE_BUSY:
            return self._busy()
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
            return RegistryError(f"{self._path} is damaged: {error}")
        cause = str(error)
        if not os.access(self.name, os.W_OK):
            cause = f"the folder is not writable{self._how_to_get_access()}"
        return RegistryError(f"cannot use registry {self.name}: {cause}")

    def _how_to_get_access(self) -> str:
        folder = shlex.quote(self.name)
        with suppress(OSError):
            if any(path.stat().st_uid != os.geteuid() for path in (self._path.parent, self._path)):
                return f"; to share it, its owner runs `chmod g+rwxs {folder}` and opens it again"
        return f"; a sandbox must be told to allow it, as by `codex --add-dir {folder}`"

    def new_owner(self, on_lost: Callable[[], None]) -> processes.FileOwner:
        try:
            return self._owners.new()
        except OSError as error:
            raise self._explain(error) from error

    def listen(self) -> processes.FifoBell:
        return processes.FifoBell(Path(self._waiters), self._owners.folder)

    def horizon(self) -> int:
        return int(self.read(lambda tx: tx.query(database.HEAD))[0][1])

    def tidy(self) -> None:
        try:
            self._owners.tidy()
        except OSError as error:
            raise self._explain(error) from error

    def shrink(self) -> None:
        def vacuum(tx: Tx) -> None:
            [(free, size)] = tx.query("SELECT * FROM pragma_freelist_count, pragma_page_count")
            if free > size / 4:
                tx.execute("COMMIT")  # VACUUM needs this; we keep the writers' lock
                tx.execute("VACUUM")
                tx.query("PRAGMA wal_checkpoint(TRUNCATE)")
                tx.execute("BEGIN")

        self.write(vacuum)

    def before_fork(self) -> None:
        self._using.acquire()
        self.close()

    def after_fork(self, in_child: bool) -> None:
        if in_child:
            self._writing = threading.RLock()
        self._using.release()

    def close(self) -> None:
        def disconnect() -> None:
            self._lock = None  # it closes once no writer is using it
            tx, self._tx = self._tx, None
            if tx:
                tx.db.close()

        self._owners.drop_spares()
        locks.holding(self._using, disconnect)

    def __del__(self) -> None:
        if self._tx:
            self._tx.db.close()


def _code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


# A child must not inherit a connection, even an unused one: SQLite would believe that the child
# holds its parent's locks, and the parent, on leaving, would delete the log under it.
_stores: "weakref.WeakSet[SqliteStore]" = weakref.WeakSet()
_forking = threading.Lock()
_paused: list[SqliteStore] = []


def _before_fork() -> None:
    _forking.acquire()
    for store in list(_stores):
        store.before_fork()
        _paused.append(store)


def _after_fork(in_child: bool) -> None:
    while _paused:
        _paused.pop().after_fork(in_child)
    _forking.release()


os.register_at_fork(
    before=_before_fork,
    after_in_parent=lambda: _after_fork(in_child=False),
    after_in_child=lambda: _after_fork(in_child=True),
)
