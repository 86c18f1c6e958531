"""Kernel file locks. They end with their process, and no child process inherits one."""

import fcntl
import os
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from pathlib import Path
from typing import ParamSpec, Self, TypeVar

from mam_fsm.files import StrPath

P = ParamSpec("P")
T = TypeVar("T")

_open: "weakref.WeakSet[UninheritedFile]" = weakref.WeakSet()
#: A `fork` waits until nobody holds this.
_no_fork = threading.RLock()


def holding(lock: "threading.RLock", work: Callable[[], T]) -> T:
    """Call `work` with a lock held. From Python 3.14, Ctrl-C can leave a `with lock:` held."""
    try:
        lock.acquire()
        return work()
    finally:
        try:  # noqa: SIM105
            lock.release()
        except RuntimeError:
            pass  # the interrupt came before the lock was acquired


def without_forks(function: Callable[P, T]) -> Callable[P, T]:
    """Make a `fork` in another thread wait until this function has returned."""

    @wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
        return holding(_no_fork, partial(function, *args, **kwargs))

    return guarded


class UninheritedFile:
    """An open file that is closed in a forked child, and when nothing refers to it."""

    fd = -1

    @without_forks
    def __init__(self, path: StrPath, flags: int) -> None:
        self.fd = os.open(path, flags, 0o666)
        _open.add(self)

    @without_forks
    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        # No `_no_fork` here, since the collector runs anywhere. A child must not close it again.
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)


def _close_inherited() -> None:
    # A flock belongs to the open file, so a child's copy would keep a dead parent's lock.
    for file in list(_open):
        with suppress(OSError):
            file.close()
    _no_fork.release()


os.register_at_fork(
    before=_no_fork.acquire, after_in_parent=_no_fork.release, after_in_child=_close_inherited
)


def lock(path: StrPath, timeout: float = 0) -> UninheritedFile | None:
    """Lock a file, creating it if need be. Close the result to unlock; None means out of time."""
    file = UninheritedFile(path, os.O_RDWR | os.O_CREAT)
    try:
        fcntl.flock(file.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        if timeout > 0:
            return _queue(file, timeout)
        file.close()
        return None
    except BaseException:
        file.close()
        raise
    return file


def relock(file: UninheritedFile) -> bool:
    """Lock a file that is still open from an earlier `lock`, if that takes no waiting."""
    if file.fd < 0:
        return False
    try:
        fcntl.flock(file.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _queue(file: UninheritedFile, timeout: float) -> UninheritedFile | None:
    """Wait in the kernel's queue, since with polling one waiter could lose every time."""
    # flock has no time limit, so a thread waits. If the caller gives up, whichever of the two
    # finishes last closes the file.
    done, first = threading.Event(), threading.Lock()
    failures: list[OSError] = []

    def wait() -> None:
        try:
            fcntl.flock(file.fd, fcntl.LOCK_EX)
        except OSError as error:
            failures.append(error)
        if not first.acquire(blocking=False):
            file.close()
        done.set()

    locked = False
    try:
        threading.Thread(target=wait, name="mam-fsm lock", daemon=True).start()
        locked = done.wait(timeout) and not failures
    finally:
        if not locked and not first.acquire(blocking=False):
            file.close()
    if failures:
        raise failures[0]
    return file if locked else None


def is_locked(path: StrPath, *, else_remove: bool = False) -> bool:
    """Say whether any process, this one too, has locked a file. `else_remove` deletes it if not."""
    try:
        with UninheritedFile(path, os.O_RDONLY) as file:
            # A shared lock, so that two processes that check at once do not see each other.
            fcntl.flock(file.fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
            if else_remove:
                with suppress(OSError):
                    Path(path).unlink()
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
