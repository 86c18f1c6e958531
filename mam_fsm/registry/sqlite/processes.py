"""What the processes on one host learn of each other through the registry's folder.

An owner shows that it is alive by holding the kernel's lock on a file of its own, in `owners`.
A waiter listens on a FIFO in `waiters`, and every commit writes to all of those. That folder is
there only while it is needed, so that other commits need not list it.
"""

import errno
import os
import selectors
import time
import weakref
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from mam_fsm import locks
from mam_fsm.files import restrict

#: This process's locks, by path. Most steps are an owner's own, and it need not ask the kernel.
_ours: weakref.WeakValueDictionary[str, locks.UninheritedFile] = weakref.WeakValueDictionary()


class FileOwner:
    def __init__(self, folder: str, spares: list["FileOwner"]) -> None:
        # Until it is locked the file looks like a dead owner's, and someone may tidy it away.
        while True:
            self.token = f"{os.getpid()}-{os.urandom(8).hex()}"
            self._path = f"{folder}/{self.token}"
            if (lock := locks.lock(self._path)) and (info := os.fstat(lock.fd)).st_nlink:
                self._lock = _ours[self._path] = lock
                self._info, self._spares = info, spares
                return

    def drop(self) -> None:
        if self._lock.fd >= 0:  # in a forked child, the file is the parent's
            with suppress(OSError), self._lock:
                os.unlink(self._path)  # noqa: PTH108

    def recycle(self) -> None:
        if self._spares:
            self.drop()
        else:
            self._spares.append(self)

    def is_held(self) -> bool:
        """Whether others who look for this token would still find it locked."""
        try:
            return self._lock.fd >= 0 and os.path.samestat(os.stat(self._path), self._info)  # noqa: PTH116
        except OSError:
            return False


class Owners:
    """One store's owners. A new file slows the next fsync, so the last is kept for the next job."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._spares: list[FileOwner] = []
        self._tidied = False
        weakref.finalize(self, _drop_all, self._spares)

    def new(self) -> FileOwner:
        if not self._tidied:
            self.tidy()
        try:
            spare = self._spares.pop()
        except IndexError:
            return FileOwner(self.folder, self._spares)
        if spare.is_held():
            return spare
        spare.drop()
        return self.new()

    def tidy(self) -> None:
        """Remove the files of processes that were killed while they had no job."""
        self._tidied = True
        self.drop_spares()
        for path in Path(self.folder).iterdir():
            is_alive(self.folder, path.name)

    def drop_spares(self) -> None:
        _drop_all(self._spares)


def _drop_all(spares: list[FileOwner]) -> None:
    with suppress(IndexError):
        while True:
            spares.pop().drop()


def pid_hint(token: str) -> int:
    """The owner's pid in its own namespace: good for waking early, never for a verdict."""
    pid = str(token).partition("-")[0]
    return int(pid) if pid.isdecimal() else 0


def is_alive(folder: str, token: str) -> bool:
    path = f"{folder}/{token}"
    if (lock := _ours.get(path)) and lock.fd >= 0:
        return True
    is_a_name = str(token).replace("-", "").isalnum()  # a damaged row must not name another file
    return is_a_name and locks.is_locked(path, else_remove=True)


#: Descriptors that one bell spends on owners' processes. The slow poll covers the rest.
_MOST_OWNERS = 64
#: Seconds between looks at an owner's lock, where the system cannot report a process's exit.
_LOCK_POLL = 0.04


def ring(folder: str) -> None:
    """Never blocks or raises: the commit has happened, and a slow poll stands behind the bell."""
    if os.access(folder, os.F_OK):
        with suppress(OSError):
            names = os.listdir(folder)  # noqa: PTH208
            if not names:
                Path(folder).rmdir()
            for name in names:
                if not name.startswith("."):
                    _ring(Path(folder, name))


def _ring(fifo: Path) -> None:
    try:
        os.close(os.open(fifo, os.O_WRONLY | os.O_NONBLOCK))
        # Being a reader too rules out SIGPIPE, which some programs let kill them.
        with locks.UninheritedFile(fifo, os.O_RDWR | os.O_NONBLOCK) as file:
            os.write(file.fd, b".")
    except OSError as error:
        if error.errno == errno.ENXIO:  # nobody reads it: its listener was killed
            fifo.unlink(missing_ok=True)


def _make_fifo(path: Path) -> None:
    for _ in range(100):  # a commit may remove the empty folder between these two calls
        with suppress(FileExistsError):
            path.parent.mkdir()
            restrict(path.parent)
        with suppress(FileNotFoundError):
            return os.mkfifo(path)
    return None


class FifoBell:
    def __init__(self, folder: Path, owner_folder: str) -> None:
        self._owner_folder = owner_folder
        self._path = folder / os.urandom(8).hex()
        self._fifo: locks.UninheritedFile | None = None
        # A descriptor that becomes readable when the process exits; None if there is none.
        self._exits: dict[int, int | None] = {}
        # A folder that is read-only, or shared with a VM, has no FIFOs. We poll there.
        with suppress(OSError):
            unseen = folder / f".{self._path.name}"
            _make_fifo(unseen)
            fifo = locks.UninheritedFile(unseen, os.O_RDWR | os.O_NONBLOCK)
            unseen.rename(self._path)
            self._fifo = fifo

    def wait(self, seconds: float, owners: Collection[str], fd: int) -> None:
        if self._watch_exits(owners):
            return  # one may have died between the look and now
        with selectors.PollSelector() as selector:
            for source in (fd, self._fifo.fd if self._fifo else None, *self._exits.values()):
                if source is not None:
                    selector.register(source, selectors.EVENT_READ)
            unreported = {
                pid: token for token in owners if self._exits.get(pid := pid_hint(token), 0) is None
            }
            unreported.pop(os.getpid(), None)
            end = time.monotonic() + seconds
            while True:
                left = end - time.monotonic()
                pause = min(left, _LOCK_POLL) if unreported else left
                ready = {key.fd for key, _ in selector.select(pause)}
                alive = (is_alive(self._owner_folder, token) for token in unreported.values())
                if ready or pause == left or not all(alive):
                    break
        if self._fifo and self._fifo.fd in ready:
            os.read(self._fifo.fd, 65536)
        for pid, exit in self._exits.items():
            if exit is not None and exit in ready:
                self._exits[pid] = None
                os.close(exit)

    def _watch_exits(self, owners: Collection[str]) -> bool:
        """Watch just these owners' processes, and say whether any is new."""
        pids = set(sorted({*map(pid_hint, owners)})[:_MOST_OWNERS])
        for pid in self._exits.keys() - pids:
            if (exit := self._exits.pop(pid)) is not None:
                os.close(exit)
        new = pids - self._exits.keys()
        for pid in new:
            self._exits[pid] = None
            if hasattr(os, "pidfd_open"):
                with suppress(OSError):
                    self._exits[pid] = os.pidfd_open(pid)
        return bool(new)

    def close(self) -> None:
        self._watch_exits(())
        if self._fifo:
            with suppress(OSError), self._fifo:
                self._path.unlink()
