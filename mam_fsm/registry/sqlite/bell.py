"""Waking waiters in other processes. Each listens on a FIFO, and every commit writes to all.

The FIFOs' folder is there only while it is needed, so that other commits need not list it.
"""

import errno
import os
import selectors
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from mam_fsm.files import restrict
from mam_fsm.locks import PrivateFile
from mam_fsm.registry.sqlite.owners import is_alive, pid_hint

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
        with PrivateFile(fifo, os.O_RDWR | os.O_NONBLOCK) as file:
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
        self._fifo: PrivateFile | None = None
        # A descriptor that becomes readable when the process exits; None if there is none.
        self._exits: dict[int, int | None] = {}
        # A folder that is read-only, or shared with a VM, has no FIFOs. We poll there.
        with suppress(OSError):
            unseen = folder / f".{self._path.name}"
            _make_fifo(unseen)
            fifo = PrivateFile(unseen, os.O_RDWR | os.O_NONBLOCK)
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
                if ready or pause == left or not self._are_alive(unreported.values()):
                    break
        if self._fifo and self._fifo.fd in ready:
            os.read(self._fifo.fd, 65536)
        for pid, exit in self._exits.items():
            if exit is not None and exit in ready:
                self._exits[pid] = None
                os.close(exit)

    def _are_alive(self, owners: Iterable[str]) -> bool:
        return all(is_alive(self._owner_folder, token) for token in owners)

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
