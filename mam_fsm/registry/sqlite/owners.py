"""Owners on one host. Each holds the kernel's lock on a file of its own."""

import os
import weakref
from contextlib import suppress
from pathlib import Path

from mam_fsm import locks

#: This process's locks, by path. Most steps are an owner's own, and it need not ask the kernel.
_ours: weakref.WeakValueDictionary[str, locks.PrivateFile] = weakref.WeakValueDictionary()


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
