"""Daemon threads that wait a moment for more work, since starting one costs as much as a commit.

The standard library's pool has no daemon threads, so a handler that hangs would hold up the exit.
"""

import os
import queue
import threading
from collections.abc import Callable
from contextlib import suppress

_LINGER = 0.1
_Inbox = queue.SimpleQueue[Callable[[], object]]
_idle: list[_Inbox] = []
os.register_at_fork(after_in_child=_idle.clear)


def start(work: Callable[[], object]) -> None:
    """Run work at once, in a thread that has nothing else to do."""
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = _Inbox()
        threading.Thread(target=_serve, args=(inbox,), name="mam-fsm task", daemon=True).start()
    inbox.put(work)


def _serve(inbox: _Inbox) -> None:
    while True:
        try:
            work = inbox.get(timeout=_LINGER)
        except queue.Empty:
            with suppress(ValueError):  # someone has just taken the inbox, so work is on its way
                _idle.remove(inbox)
                return
        else:
            work()
            del work  # it holds the job's data
            _idle.append(inbox)
