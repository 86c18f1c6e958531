"""The database file: its tables, creating it, and connecting to it safely on any kind of disk."""

import fcntl
import os
import re
import sqlite3
import struct
import sys
from contextlib import closing, suppress
from itertools import chain
from pathlib import Path
from urllib.parse import quote

from mam_fsm.errors import RegistryError
from mam_fsm.files import StrPath, restrict, sync_folder
from mam_fsm.locks import UninheritedFile, without_forks
from mam_fsm.registry import schema
from mam_fsm.text import MIB

APPLICATION_ID = int.from_bytes(b"mfsm")
LOG_LIMIT = 8 * MIB
#: Against the default, jobs with up to 1 KB of data run 5% quicker, and with 100 KB 10% slower.
PAGE_SIZE = 2048
#: With that page size, the log is folded in at 4 MB, as by default.
LOG_PAGES = 2000

FORMAT = 4

#: What a registry keeps in its folder, besides the mirror.
FILES = (
    *("registry.db", "registry.db-wal", "registry.db-shm", "registry.db-journal"),
    *("write.lock", "owners", "waiters"),
)

# An owner's step is the commonest write, so owned jobs are left out of this index.
_JOBS_LIVE = """CREATE INDEX jobs_live ON jobs (deadline_at)
    WHERE owner IS NULL AND deadline_at IS NOT NULL"""
_TERMINAL_IS_FINAL = """CREATE TRIGGER terminal_is_final BEFORE UPDATE OF state, outcome ON jobs
    WHEN OLD.outcome IS NOT NULL BEGIN SELECT RAISE(ABORT, 'an ended job never changes'); END"""
# A pruned cursor would be given out again, so one empty row, of no job, keeps its place.
_KEEP_LAST_CURSOR = """CREATE TRIGGER keep_last_cursor AFTER DELETE ON history
    WHEN NOT EXISTS (SELECT 1 FROM history WHERE seq > OLD.seq) BEGIN
        REPLACE INTO history (seq, job, version, event, src, dst, at)
        VALUES (OLD.seq, 0, 0, '', '', '', 0);
    END"""
TABLES = schema.tables(
    job_key="INTEGER PRIMARY KEY AUTOINCREMENT",
    log_key="INTEGER PRIMARY KEY",
    own={"jobs": [_JOBS_LIVE, _TERMINAL_IS_FINAL], "history": [_KEEP_LAST_CURSOR]},
)
#: Gives finished tables their version, and the registry an identity.
STAMP = (
    f"PRAGMA user_version = {FORMAT}",
    "INSERT OR IGNORE INTO settings (name, body) VALUES ('id', lower(hex(randomblob(16))))",
)

#: The last `seq` that the jobs, and the history, have given out.
HEAD = """SELECT
    coalesce((SELECT seq FROM sqlite_sequence WHERE name = 'jobs'), 0),
    coalesce((SELECT max(seq) FROM history), 0)"""


def check_library() -> None:
    if sqlite3.sqlite_version_info < (3, 35):  # the first with RETURNING
        raise RegistryError(
            "a registry in a folder needs SQLite 3.35 or newer, and this Python has "
            f"{sqlite3.sqlite_version}; use another build of Python, or PostgreSQL"
        )


def create(path: Path) -> None:
    """Make the file whole under another name, so that nobody races its switch to WAL."""
    draft = path.with_name(f".{path.name}.tmp")
    for suffix in ("", "-journal", "-wal", "-shm"):
        Path(f"{draft}{suffix}").unlink(missing_ok=True)
    # The log of a database that was deleted would be replayed into the new one.
    for suffix in ("-journal", "-wal", "-shm"):
        Path(f"{path}{suffix}").unlink(missing_ok=True)
    draft.touch(0o600)  # SQLite gives the log the mode of the database
    with closing(sqlite3.connect(draft, isolation_level=None)) as db:
        db.execute(f"PRAGMA page_size = {PAGE_SIZE}")
        db.execute("BEGIN")
        db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        for statement in chain(*TABLES.values(), STAMP):
            db.execute(statement)
        db.execute("COMMIT")
        if not is_on_shared_disk(path.parent):
            db.execute("PRAGMA journal_mode = WAL")
    draft.rename(path)
    sync_folder(path.parent)


def format_of(db: sqlite3.Connection, path: Path) -> int:
    """Return the version of the tables, and refuse a newer one."""
    found: int = db.execute("PRAGMA user_version").fetchone()[0]
    schema.check_format(f"registry {path}", found, FORMAT)
    return found


def id_of(db: sqlite3.Connection) -> str:
    """What tells a registry from another that has been made in its place."""
    return str(db.execute("SELECT max(body) FROM settings WHERE name = 'id'").fetchone()[0])


def restrict_files(folder: Path) -> None:
    """Make our files private, or writable by the group that shares the folder.

    Whoever opens the database first makes its log, and the others must be able to write to that.
    """
    for name in FILES:
        restrict(folder / name)


class Connection(sqlite3.Connection):
    pin: "Pin"

    def close(self) -> None:
        self.pin.loosen()
        try:
            super().close()
        finally:
            self.pin.leave()


def connect(path: Path, timeout: float) -> Connection:
    # From Python 3.14, `Path.as_uri` imports all of `urllib.request`, which slows every command.
    uri, pin = f"file://{quote(bytes(path))}?mode=rw", Pin.join(path)
    try:
        db = Connection(
            uri, timeout=timeout, isolation_level=None, check_same_thread=False, uri=True
        )
    except BaseException:
        pin.leave()
        raise
    db.pin = pin
    try:
        if db.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
            raise RegistryError(f"{path} is damaged, or is not a mam-fsm registry")
        format_of(db, path)
        if is_on_shared_disk(path.parent):  # it may have been moved here
            db.execute("PRAGMA journal_mode = DELETE")
        elif db.execute("PRAGMA journal_mode").fetchone()[0] == "wal":
            pin.hold()
        restrict_files(path.parent)
        # EXTRA is FULL with WAL, and also syncs the folder with a rollback journal. On macOS
        # only a full fsync reaches the disk.
        db.execute("PRAGMA synchronous = EXTRA")
        db.execute("PRAGMA fullfsync = ON")
        db.execute(f"PRAGMA wal_autocheckpoint = {LOG_PAGES}")
        # The log grows for as long as a reader is stopped, and by default never shrinks.
        db.execute(f"PRAGMA journal_size_limit = {LOG_LIMIT}")
    except BaseException:
        db.close()
        raise
    return db


_SHARED_DISKS = re.compile(
    r"nfs\d?|cifs|smb\w*|9p|virtiofs|vboxsf|vmhgfs|prl_fs|drvfs|afpfs|webdav|afs|ceph|lustre|gpfs"
    r"|fakeowner|fuse(\..*)?|(mac|osx)fuse"
)


def is_on_shared_disk(folder: Path) -> bool:
    """Whether it is on a network or a VM's share, where the write-ahead log fails or corrupts."""
    kinds = {}  # by mount point
    for line in mount_table().splitlines():
        if mac := re.fullmatch(r".+? on (/.*) \((\w+).*\)", line):
            kinds[mac[1]] = mac[2]
        elif linux := re.match(r"\S+ (\S+) (\S+)", line):
            point = re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), linux[1])
            kinds[point] = linux[2]
    places = map(str, (folder, *folder.parents))
    nearest = next((kinds[place] for place in places if place in kinds), "")
    return bool(_SHARED_DISKS.fullmatch(nearest))


def mount_table() -> str:
    if sys.platform == "darwin":
        import subprocess

        return subprocess.check_output(["/sbin/mount"], errors="surrogateescape", timeout=10)
    table = Path("/proc/self/mounts")
    return table.read_text(errors="surrogateescape") if table.exists() else ""


#: For each file's suffix, the start and length of the bytes that every connection locks.
_IN_USE = {"": (0x40000002, 510), "-shm": (128, 1)}


class Pin:
    """Keeps SQLite's log in place when the program around us reads the registry's files.

    A process loses its POSIX locks on a file when it closes any descriptor of that file, as
    `shutil.copytree` of a project does. The next process to leave would then believe itself the
    last, and delete the log with our later commits in it. So a pin repeats the two locks that say
    "in use" as Linux's open-file locks, which only their own descriptor can drop. A process's
    connections to one database share a pin, since closing one would drop their locks too.
    """

    def __init__(self, path: Path, inode: tuple[int, int]) -> None:
        self._path, self._inode = str(path), inode
        self.users = 0
        self._files: dict[str, UninheritedFile] = {}

    @classmethod
    @without_forks
    def join(cls, path: Path) -> "Pin":
        """Call this before connecting."""
        inode = _inode(path)
        pin = _pins.setdefault(inode, cls(path, inode))
        pin.users += 1
        return pin

    @without_forks
    def hold(self) -> None:
        """Call this once the connection has read the database in WAL mode."""
        # macOS has these locks too, but lays the request out in another order.
        if sys.platform == "linux":
            for suffix in _IN_USE.keys() - self._files.keys():
                self._files[suffix] = UninheritedFile(f"{self._path}{suffix}", os.O_RDONLY)
            self._set(fcntl.F_RDLCK)

    def is_stale(self) -> bool:
        """Whether the name has come to mean another file. SQLite would go on with the old one."""
        try:
            return _inode(self._path) != self._inode
        except FileNotFoundError:
            return True

    @without_forks
    def loosen(self) -> None:
        """Call this before closing a connection, so that the last one can fold the log in."""
        if self.users == 1:
            self._set(fcntl.F_UNLCK)

    @without_forks
    def leave(self) -> None:
        """Call this after closing a connection."""
        self.users -= 1
        if not self.users:
            while self._files:
                self._files.popitem()[1].close()
            _pins.pop(self._inode, None)

    def _set(self, kind: int) -> None:
        for suffix, file in self._files.items():
            request = struct.pack("hhqqi0q", kind, os.SEEK_SET, *_IN_USE[suffix], 0)
            with suppress(OSError):  # some sandboxes' kernels lack these locks
                fcntl.fcntl(file.fd, fcntl.F_OFD_SETLK, request)


def _inode(path: StrPath) -> tuple[int, int]:
    info = os.stat(path)  # noqa: PTH116
    return info.st_dev, info.st_ino


_pins: dict[tuple[int, int], Pin] = {}
os.register_at_fork(after_in_child=_pins.clear)
