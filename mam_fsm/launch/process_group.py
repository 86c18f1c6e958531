"""A script's process group, which shares our terminal and cannot outlive this process.

Only a group of its own lets us stop a script's children and nobody else. But a terminal serves one
group at a time, so we pass it back and forth as a shell does.
"""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Self

#: Seconds from SIGTERM to SIGKILL.
KILL_AFTER = 2

# The guard leads the group, and reads a pipe that ends when this process does, even by SIGKILL.
# It keeps the default answer to Ctrl-Z and to terminal access, so it stops when the group does.
_GUARD = f"""
trap '' HUP INT QUIT TERM USR1 USR2
echo
read _
kill -s TERM 0; kill -s CONT 0; command -p sleep {KILL_AFTER}; kill -s KILL 0
"""


class ScriptGroup:
    def __init__(self) -> None:
        self._script: subprocess.Popen[bytes] | None = None
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        assert self._guard.stdout
        with self._guard.stdout as ready:
            ready.readline()
        self._tty: int | None = None
        with suppress(OSError):
            self._tty = os.open("/dev/tty", os.O_RDWR | os.O_NOCTTY)

    def __enter__(self) -> Self:
        return self

    def start(self, argv: Sequence[str], env: Mapping[str, str]) -> "subprocess.Popen[bytes]":
        self._offer_terminal()
        # Descriptors that our caller opened, as in `3<file`, are the script's.
        self._script = subprocess.Popen(
            argv, env=env, process_group=self._guard.pid, close_fds=False
        )
        return self._script

    def signal(self, number: int) -> bool:
        """Signal every process in the group, and say whether there was one."""
        try:
            os.killpg(self._guard.pid, number)
        except (ProcessLookupError, PermissionError):  # macOS refuses a group of zombies
            return False
        return True

    def has_terminal(self) -> bool:
        return self._foreground() == self._guard.pid

    def follow_stop(self) -> None:
        """If the group has stopped, give it the terminal that it wants, or else stop with it."""
        if self._tty is None or self._guard.returncode is not None:
            return
        pid, status = os.waitpid(self._guard.pid, os.WNOHANG | os.WUNTRACED)
        if not pid:
            return
        if not os.WIFSTOPPED(status):
            self._guard.returncode = os.waitstatus_to_exitcode(status)
            return
        number = os.WSTOPSIG(status)
        if number == signal.SIGSTOP:
            return
        if number != signal.SIGTSTP and self._foreground() == os.getpgrp():
            self._give_terminal(self._guard.pid)
        else:
            self._suspend(number)
            self._offer_terminal()
        self.signal(signal.SIGCONT)

    def __exit__(self, *_: object) -> None:
        script, guard = self._script, self._guard
        self.signal(signal.SIGTERM)
        self.signal(signal.SIGCONT)
        kill_at = time.monotonic() + KILL_AFTER
        _wait_until(lambda: script is None or script.poll() is not None, kill_at)
        if script is not None and script.poll() is None:
            self.signal(signal.SIGKILL)
            script.kill()  # it may have left the group
            _wait_until(lambda: script.poll() is not None, kill_at + KILL_AFTER)
        if self.has_terminal():
            self._give_terminal(os.getpgrp())
        guard.kill()
        guard.wait()
        if not _wait_until(lambda: not self.signal(0), kill_at):
            self.signal(signal.SIGKILL)
        assert guard.stdin
        guard.stdin.close()
        if self._tty is not None:
            os.close(self._tty)

    def _suspend(self, number: int) -> None:
        """Stop as the script did, so that our shell takes over. Returns at `fg` or `bg`."""
        passed_on = number == signal.SIGTSTP and not self.has_terminal()
        if self.has_terminal():
            self._give_terminal(os.getpgrp())
        handler = signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid() if passed_on else 0, number)
        signal.signal(number, handler)

    def _offer_terminal(self) -> None:
        # A pager or a calling script may share our group. Then the script gets the terminal only
        # once it reads from it.
        if self._foreground() == os.getpid() and os.isatty(0) and os.isatty(1):
            self._give_terminal(self._guard.pid)

    def _foreground(self) -> int | None:
        with suppress(OSError):  # the terminal has hung up
            return None if self._tty is None else os.tcgetpgrp(self._tty)
        return None

    def _give_terminal(self, group: int) -> None:
        assert self._tty is not None
        # A process in the background is stopped for this call unless it blocks SIGTTOU.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
        with suppress(OSError):
            os.tcsetpgrp(self._tty, group)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _wait_until(condition: Callable[[], bool], end: float) -> bool:
    while not (met := condition()) and time.monotonic() < end:
        time.sleep(0.01)
    return met
