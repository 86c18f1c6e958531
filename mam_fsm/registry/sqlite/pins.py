"""Keeping SQLite's log in place when the program around us reads the registry's files.

A process loses its POSIX locks on a file when it closes any descriptor of that file, as
`shutil.copytree` of a project does. The next process to leave would then believe itself the last,
and delete the log under us, with our later commits in it. So we repeat the two locks that say "in
use" as Linux's open-file locks, which only their own descriptor can drop.
"""

import fcntl
import os
import struct
import sys
from contextlib import suppress
from pathlib import Path

from mam_fsm.files import StrPath
from mam_fsm.locks import PrivateFile, without_forks

#: For each file's suffix, the start and length of the bytes that every connection locks.
_IN_USE = {"": (0x40000002, 510), "-shm": (128, 1)}


class Pin:
    """Shared by a process's connections to one database: closing it would drop their locks too."""

    def __init__(self, path: Path, inode: tuple[int, int]) -> None:
        self._path, self._inode = str(path), inode
        self.users = 0
        self._files: dict[str, PrivateFile] = {}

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
                self._files[suffix] = PrivateFile(f"{self._path}{suffix}", os.O_RDONLY)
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
