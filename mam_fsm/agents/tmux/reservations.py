"""One job at a time on a pane, and one turn at a time, across processes."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

import attrs

from mam_fsm import locks
from mam_fsm.agents.tmux.pane import Pane
from mam_fsm.agents.turn import Turn
from mam_fsm.errors import AgentError

log = logging.getLogger("mam_fsm")


@attrs.define
class _HeldLock:
    file: locks.UninheritedFile
    users: int = 0


_holds: dict[tuple[Path, object], _HeldLock] = {}
_mutex = threading.RLock()
os.register_at_fork(
    before=_mutex.acquire, after_in_parent=_mutex.release, after_in_child=_mutex.release
)


@contextmanager
def reserved(pane: Pane, turn: Turn, kind: Literal["job", "use", "turn"]) -> Iterator[None]:
    """Hold one of a pane's locks. They are taken in this order:

    - "job" keeps other jobs' work away, for as long as the pane is this job's worker;
    - "use" keeps all other jobs away, reviews too, from just before a turn until its end;
    - "turn" keeps this job's other turns away.
    """
    path = _lock_path(pane, kind)
    key = (path, turn if kind == "turn" else turn.job_id)
    hold = _wait_for(key, pane, turn)
    try:
        if kind == "turn":
            with suppress(OSError):
                path.write_text(turn.job_id, encoding="utf-8")
        yield
    finally:
        with _mutex:
            hold.users -= 1
            if not hold.users:
                _holds.pop(key, None)
                _unlock(path, hold.file)


def is_reserved(pane: Pane) -> bool:
    return any(locks.is_locked(_lock_path(pane, kind)) for kind in ("job", "use"))


def is_in_turn_of(pane: Pane, job_id: str) -> bool:
    """Say whether a living owner of this job is taking a turn in the pane."""
    path = _lock_path(pane, "turn")
    with suppress(OSError):
        return locks.is_locked(path) and path.read_text(encoding="utf-8") == job_id
    return False


def _lock_path(pane: Pane, kind: str) -> Path:
    # Beside the socket is the one place that everyone who can reach the pane agrees on.
    return Path(f"{pane.socket}.mam-{pane.identity}.{kind}")


def _wait_for(key: tuple[Path, object], pane: Pane, turn: Turn) -> _HeldLock:
    # Only the holder of the queue may try the lock. Otherwise a process that runs job after job
    # would take the pane back before any waiter looked.
    path, queue_path, queue, told = key[0], Path(f"{key[0]}-queue"), None, False
    try:
        while True:
            with _mutex:
                # A forked child inherits the table, with every file in it closed.
                if key in _holds and _holds[key].file.fd < 0:
                    del _holds[key]
                if key not in _holds:
                    queue = queue or _try_lock(queue_path)
                    if queue and (file := _try_lock(path)):
                        _holds[key] = _HeldLock(file)
                if key in _holds:
                    _holds[key].users += 1
                    return _holds[key]
            if not told:
                log.info("job %s: waiting for pane %s, which is in use", turn.job_id, pane.name)
                told = True
            if turn.stop.wait(0.05):
                raise AgentError("injection_failed", f"stopped waiting for pane {pane.name}")
    finally:
        if queue:
            _unlock(queue_path, queue)


def _try_lock(path: Path) -> locks.UninheritedFile | None:
    try:
        file = locks.lock(path)
    except OSError as error:
        message = f"cannot create the pane's lock {path}: {error.strerror}"
        raise AgentError("injection_failed", message) from error
    if file is not None:
        # Each holder deletes the file, so the one that we locked may be nameless by now.
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(file.fd), path.stat()):
                return file
        file.close()
    return None


def _unlock(path: Path, file: locks.UninheritedFile) -> None:
    if file.fd >= 0:
        with suppress(OSError):
            path.unlink()
    file.close()
