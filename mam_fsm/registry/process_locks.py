"""Telling that a lease's holder has died, from the same host, before the lease has run out.

Each holder locks a temporary file for as long as it lives. Only a file that is here, and is not
locked, proves a death. A process id could not, since hosts and containers share those.
"""

import atexit
import os
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from mam_fsm import locks


def new_token() -> str:
    """Return an owner's token, which names this process's file."""
    return f"{_lock_file()}-{os.urandom(8).hex()}"


def has_died(token: str) -> bool:
    """Say whether an owner's process is known to be dead. One on another host never is."""
    with suppress(OSError):
        path = _path(token.rpartition("-")[0])
        # A holder that exits may remove its file at any moment, so the lock is tried first.
        return not locks.is_locked(path) and path.lstat().st_uid == os.geteuid()
    return False


@cache
def _lock_file() -> str:
    pid = os.getpid()
    name = f"{pid}-{os.urandom(8).hex()}"
    try:
        lock = locks.lock(_path(name))
    except OSError:
        return str(pid)  # no file has this name, so the lease alone will tell
    # The registration also keeps the lock open.
    atexit.register(_remove, pid, _path(name), lock)
    return name


os.register_at_fork(after_in_child=_lock_file.cache_clear)


def _remove(pid: int, path: Path, _lock: object) -> None:
    if pid == os.getpid():  # a forked child runs its parent's exit functions too
        with suppress(OSError):
            path.unlink()


def _path(name: str) -> Path:
    return Path(tempfile.gettempdir(), f"mam-fsm-owner-{name}")
