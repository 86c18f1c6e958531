"""Running a script under a job: the script drives the job, and neither outlives the other."""

import errno
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import attrs

from mam_fsm import inside
from mam_fsm.agents.process import ending, environment, find_program
from mam_fsm.errors import BadInput, JobFinished
from mam_fsm.launch.process_group import ScriptGroup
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
GRACE = 5.0
#: Time for a script that has failed its own job to say why.
_GRACE_AFTER_FAILURE = 1.0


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
        # A script is no agent, even if one started it. Its job's place in the tree says so.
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
    group: ScriptGroup,
    script: "subprocess.Popen[bytes]",
    caught: list[int],
    grace: float,
) -> int | None:
    """Pass signals on until the script exits, or until its time is up."""
    ended, passed_on, stop_at = threading.Event(), 0, float("inf")
    with scope.on_end(ended.set):
        while time.monotonic() < stop_at:
            # After a quick Ctrl-Z and `fg`, nobody would wake us from a late stop. So SIGCONT goes
            # last, which is not the order that Python handles them in, and before we look.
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
