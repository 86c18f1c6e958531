"""Which job the running code is inside of, found without any help from that code.

A handler's thread or task is told by a context variable, and a command by its environment. A pane
was started before its job, so the job leaves a file beside the tmux socket while the turn lasts.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import orjson

from mam_fsm import locks
from mam_fsm.files import StrPath

JOB_ID = "MAM_JOB_ID"
REGISTRY = "MAM_REGISTRY_DIR"
#: "worker" or "reviewer", during an agent's turn.
ROLE = "MAM_ROLE"
ROUND = "MAM_ROUND"
#: The ids, with spaces between, of the jobs whose turns this code is inside of, outermost first.
CHECKED_JOB = "MAM_CHECKED_JOB"
#: The token of the job's owner, for a script that the owner runs and that may act for it.
OWNER = "MAM_OWNER"
REPORT = "MAM_REPORT"
#: The user's checkout, for the set-up of a job's own folder.
CHECKOUT = "MAM_CHECKOUT"
#: Every variable that describes one job, the governor's included.
ALL = (
    *(JOB_ID, REGISTRY, ROLE, ROUND, CHECKED_JOB, OWNER, REPORT),
    *("MAM_TASK_ID", "MAM_HEAD_SHA", "MAM_TERMINAL_STATE", "MAM_POLICY", "MAM_PROCESS_TAG"),
)

_PANE_FILE_FORMAT = 1
_in_context: ContextVar[Mapping[str, str | None] | None] = ContextVar("mam_fsm_job", default=None)


def variables() -> Mapping[str, str | None]:
    """The variables of the job that this code is inside of. Use `get`: any may be missing."""
    if (found := _in_context.get()) is not None:
        return found
    if JOB_ID not in os.environ and (found := _read_pane_file()):
        return found
    return os.environ


def jobs_in_turn() -> list[str]:
    """The jobs whose turns this code is inside of. It cannot make them succeed, or raise limits."""
    return (variables().get(CHECKED_JOB) or "").split()


@contextmanager
def entered(job_variables: Mapping[str, str | None]) -> Iterator[None]:
    """Within the block, this thread or task is inside the job."""
    token = _in_context.set(job_variables)
    try:
        yield
    finally:
        _in_context.reset(token)


@contextmanager
def publish_for_pane(
    socket: StrPath, server_pid: int | str, pane_id: str, job_variables: Mapping[str, str | None]
) -> Iterator[None]:
    """Within the block, programs in this tmux pane are inside the job."""
    path = _pane_file(socket, server_pid, pane_id)
    draft = path.with_name(f"{path.name}.{os.urandom(4).hex()}")
    with ExitStack() as stack:
        draft.touch(0o600, exist_ok=False)
        stack.callback(draft.unlink, missing_ok=True)
        draft.write_bytes(orjson.dumps({"format": _PANE_FILE_FORMAT, "env": dict(job_variables)}))
        # The file counts only while it is locked, so one that a killed owner left means nothing.
        if lock := locks.lock(draft):
            stack.enter_context(lock)
        draft.replace(path)
        stack.callback(path.unlink, missing_ok=True)
        yield


def _pane_file(socket: StrPath, server_pid: int | str, pane_id: str) -> Path:
    # Pane ids start again with each server, so the name holds the server's pid too.
    return Path(f"{os.fspath(socket)}.mam-fsm-{server_pid}-{pane_id.removeprefix('%')}")


def _read_pane_file() -> Mapping[str, str | None] | None:
    if not (pane_id := os.environ.get("TMUX_PANE")):
        return None
    with suppress(OSError, ValueError, KeyError):
        socket, server_pid, _session = os.environ["TMUX"].rsplit(",", 2)
        path = _pane_file(socket, server_pid, pane_id)
        if locks.is_locked(path):
            found: Mapping[str, str | None] = orjson.loads(path.read_bytes())["env"]
            return found
    return None


def place(folder: os.PathLike[str]) -> dict[str, str]:
    """Return a folder of this host, in a form that JSON can hold."""
    import socket

    return {"host": socket.gethostname(), "folder": os.fsencode(folder).decode(errors="replace")}
