"""Running a user's command when a job ends, pauses or is blocked. It can affect no job."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import attrs

from mam_fsm import inside
from mam_fsm.agents import process
from mam_fsm.errors import MamError, RegistryReplaced
from mam_fsm.registry import Job, Registry, Transition, passwords
from mam_fsm.specs import PAUSES
from mam_fsm.text import describe, one_line

log = logging.getLogger("mam_fsm")

#: The seconds after which one run of the command is stopped.
TIME_LIMIT = 30
#: How long the last notifications may hold up the end of the block.
_LAST_CALL = 10
_WAITS = (*PAUSES, "agent_blocked")


@contextmanager
def notifying(reg: Registry, argv: Sequence[str], as_text: Callable[[Job], str]) -> Iterator[None]:
    """Within the block, run the command for each such step in the registry, one at a time.

    Every job counts, since one that fails for a dependency, or times out unowned, has no runner.
    """
    process.find_program(argv)
    closing, cursor = threading.Event(), reg.cursor()

    def follow(cursor: int) -> None:
        is_last = False
        while not is_last:
            is_last = closing.is_set()
            try:
                for step in reg.follow(cursor, timeout=0):
                    cursor = step.cursor
                    if step.outcome or step.reason in _WAITS:
                        _run(argv, as_text(_as_of(reg.get(step.job_id), step)), reg, step.job_id)
            except RegistryReplaced:
                return
            except MamError as error:
                log.warning("--notify: %s", describe(error))
            closing.wait(0.25)

    thread = threading.Thread(target=follow, args=(cursor,), name="mam-fsm notify", daemon=True)
    thread.start()
    try:
        yield
    finally:
        closing.set()
        thread.join(_LAST_CALL)


def _as_of(job: Job, step: Transition) -> Job:
    """The job may have moved on while an earlier command ran."""
    facts = {name: getattr(step, name) for name in ("outcome", "reason", "detail", "version")}
    return attrs.evolve(job, state=step.dst, entered_at=step.at, **facts)


def _run(argv: Sequence[str], text: str, reg: Registry, id: str) -> None:
    env = reg.core.child_variables() | {inside.JOB_ID: id}
    ran = process.run_for(TIME_LIMIT, argv, stdin=f"{text}\n", env=env)
    if ran.status:
        how = f"took over {TIME_LIMIT} s" if ran.was_cut_short else process.ending(ran.status)
        log.warning("--notify %s for job %s: %s", how, id, one_line(passwords.hidden(ran.stderr)))
