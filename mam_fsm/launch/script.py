"""Running a script under a job: the script drives the job, and neither outlives the other."""

import errno
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Self

import attrs

from mam_fsm import inside
from mam_fsm.agents.process import ending, environment, find_program
from mam_fsm.errors import BadInput, JobFinished
from mam_fsm.registry import Job, JobFailed, Scope
from mam_fsm.signals import STOPS, handling
from mam_fsm.text import one_line

_PASSED_ON = (
    *STOPS,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGTSTP,
    signal.SIGCONT,
    signal.SIGWINCH,
)
_POLL = 0.05
#: The default seconds that a script may go on once its job has succeeded.
GRACE = 5.0
#: Time for a script that has failed its own job to say why.
_GRACE_AFTER_FAILURE = 1.0
#: Seconds from SIGTERM to SIGKILL.
_KILL_AFTER = 2

# The guard leads the group, and reads a pipe that ends when this process does, even by SIGKILL.
# It keeps the default answer to Ctrl-Z and to terminal access, so it stops when the group does.
_GUARD = f"""
trap '' HUP INT QUIT TERM USR1 USR2
echo
read _
kill -s TERM 0; kill -s CONT 0; command -p sleep {_KILL_AFTER}; kill -s KILL 0
"""


@attrs.frozen
class ScriptResult:
    """How a script and its job ended."""

    job: Job
    #: The exit status, or minus the signal that killed it. None if we had to stop it.
    status: int | None
    #: The stop signal that it was given, through us or by Ctrl-C.
    interrupt: int | None


def run_script(
    scope: Scope,
    argv: Sequence[str],
    env: Mapping[str, str] | None = None,
    grace: float = GRACE,
    on_success: Callable[[Scope], object] | None = None,
) -> ScriptResult:
    """Enter a scope, run a script in it, and end both. It handles signals: main thread only.

    `env` is added to the script's environment. After a success it has `grace` seconds to exit.
    If it exits 0 uninterrupted, `on_success` has a chance to end the job before it is abandoned.
    """
    find_program(argv)
    caught: list[int] = []
    status: int | None = 0
    with handling(_PASSED_ON, caught.append), suppress(JobFailed), scope, ScriptGroup() as group:
        _wait_for_needs(scope, caught)
        ours = scope.registry.core.child_variables()
        ours |= {inside.JOB_ID: scope.id, inside.OWNER: scope.ownership.token}
        # A script has no role, even if an agent started it: the job's origin records that.
        variables = environment({inside.ROLE: None, **(env or {}), **ours})
        try:
            script = group.start(argv, variables)
        except OSError as error:
            # The file is there, so what is missing is its interpreter.
            hint = error.errno in (errno.ENOENT, errno.ENOEXEC)
            cause = "its #! line is missing, wrong, or ends in CRLF" if hint else error.strerror
            raise BadInput(f'cannot run "{one_line(argv[0])}": {cause}') from error
        status = _supervise(scope, group, script, caught, grace)
        # Ctrl-C goes only to the group that has the terminal, and our caller should hear it too.
        by_ctrl_c = status in (-signal.SIGINT, 128 + signal.SIGINT) and group.has_terminal()
        if by_ctrl_c and signal.SIGINT not in caught:
            os.killpg(0, signal.SIGINT)
        if status == 0 and on_success and not _interrupt(caught, status):
            on_success(scope)
        if status is not None:
            _end(scope, one_line(argv[0]), status, _interrupt(caught, status))
    return ScriptResult(scope.get(), status, _interrupt(caught, status))


def _wait_for_needs(scope: Scope, caught: list[int]) -> None:
    """Wait until the jobs that this one needs have succeeded, or else raise `JobFailed`."""
    if not scope.ownership.row.needs:
        return
    while (row := scope.ownership.refresh()).unmet and not row.outcome:
        if _interrupt(caught, None):
            scope.send("cancel", "interrupted", "it was still waiting for the jobs that it needs")
        time.sleep(2 * _POLL)
    if row.outcome:
        scope.check()


def _supervise(
    scope: Scope,
    group: "ScriptGroup",
    script: "subprocess.Popen[bytes]",
    caught: list[int],
    grace: float,
) -> int | None:
    """Pass signals on until the script exits, or until its time is up."""
    ended, passed_on, stop_at = threading.Event(), 0, float("inf")
    with scope.on_end(ended.set):
        while time.monotonic() < stop_at:
            # After a quick Ctrl-Z and `fg`, Python handles SIGCONT first. In that order the group
            # would stay stopped, and `follow_stop` would stop this process too.
            for number in sorted(caught[passed_on:], key=lambda n: n == signal.SIGCONT):
                group.signal(number)
                passed_on += 1
            group.follow_stop()
            with suppress(subprocess.TimeoutExpired):
                return script.wait(_POLL)
            if ended.is_set() and stop_at == float("inf"):
                stop_at = time.monotonic() + _time_to_exit(scope.get(), grace)
    return None


def _time_to_exit(job: Job, grace: float) -> float:
    """A script usually ends its own job, and then has a few lines left to run."""
    if job.outcome is None or job.reason in ("timeout", "owner_lost"):
        return 0
    return grace if job.outcome == "success" else min(grace, _GRACE_AFTER_FAILURE)


def _interrupt(caught: list[int], status: int | None) -> int | None:
    by_ctrl_c = signal.SIGINT if status == -signal.SIGINT else None
    return next((number for number in caught if number in STOPS), by_ctrl_c)


def _end(scope: Scope, name: str, status: int, interrupt: int | None) -> None:
    detail = f"{name} {ending(status)} while the job was still {scope.state}"
    with suppress(JobFinished):
        if interrupt:
            scope.send("cancel", "interrupted", f"after {signal.Signals(interrupt).name}, {detail}")
        else:
            scope.send("fail", "exception" if status else "abandoned", detail)


class ScriptGroup:
    """A script's process group, which shares our terminal and cannot outlive this process.

    A group of its own lets us stop the script's children and no other process. But a terminal
    serves one group at a time, so this class passes the terminal back and forth as a shell does.
    """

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
        kill_at = time.monotonic() + _KILL_AFTER
        _wait_until(lambda: script is None or script.poll() is not None, kill_at)
        if script is not None and script.poll() is None:
            self.signal(signal.SIGKILL)
            script.kill()  # it may have left the group
            _wait_until(lambda: script.poll() is not None, kill_at + _KILL_AFTER)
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
