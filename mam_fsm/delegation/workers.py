"""The workers of `work`: whether each could start a turn, and how many jobs they run at once."""

import logging
import resource
import time
from collections.abc import Sequence

from mam_fsm.delegation.team import Team
from mam_fsm.errors import BadInput
from mam_fsm.numbers import check_count
from mam_fsm.registry import limits, turns
from mam_fsm.registry.core import Core
from mam_fsm.text import one_line

logger = logging.getLogger("mam_fsm")

#: The seconds before a worker that could not take a job is looked at again.
_RECHECK = 1.0


class Worker:
    def __init__(self, team: Team) -> None:
        self.team = team
        #: A pane runs one job at a time, and has an address. Other agents run any number.
        self.address = team.worker_base.address()
        self.jobs = 0
        #: Why it could not start a turn when it was last looked at.
        self.obstacle: str | None = None
        self._obstructed_since = self._looked_at = 0.0

    @property
    def is_free(self) -> bool:
        return self.address is None or not self.jobs

    @property
    def is_due_a_look(self) -> bool:
        return not self.obstacle or time.monotonic() >= self._looked_at + _RECHECK

    @property
    def is_stuck(self) -> bool:
        """Whether it is still not ready, after as long as a delivery would have waited."""
        given_until = self._obstructed_since + self.team.worker_base.delivery_limit / 2
        is_fresh = self._looked_at > time.monotonic() - 2 * _RECHECK
        return bool(self.obstacle) and is_fresh and self._looked_at > given_until

    def look(self, core: Core, job_id: str) -> None:
        """Find the `obstacle` to a job's turn. Raises `BadInput` if the agent has gone for good."""
        at_address = core.read(turns.jobs_at, self.address) if self.address else []
        if others := [id for id in at_address if id != job_id]:
            self._obstructed_since = time.monotonic()  # that turn will end, so it is waited for
            self.note(f"{self.address} is in the middle of a turn of job {others[0]}")
        else:
            uncounted = self.team.why_uncounted(core.read(limits.load))
            self.note(uncounted or self.team.worker_base.obstacle())

    def note(self, obstacle: str | None) -> None:
        if obstacle and not self.obstacle:
            self._obstructed_since = time.monotonic()
        if obstacle and one_line(obstacle, 60) != one_line(self.obstacle or "", 60):
            logger.warning("%s, so it claims nothing", one_line(obstacle, 500))
        self.obstacle, self._looked_at = obstacle, time.monotonic()


def jobs_at_once(workers: Sequence[Worker], concurrency: int | None, may_share: bool) -> int:
    """Check the `concurrency` that was asked for, or choose one, and return how many jobs fit."""
    panes = sum(worker.address is not None for worker in workers)
    usual = min(panes + 1, len(workers))
    most = usual if concurrency is None else check_count("concurrency", concurrency, least=1)
    if panes == len(workers) < most:
        raise BadInput(f"a pane runs one job at a time, so {most} at once needs {most} panes")
    if most > usual and not may_share:
        raise BadInput(
            f"{most} jobs at once would overwrite each other's edits; add --worktree, or "
            "--shared-folder if they cannot clash (in Python, worktree= or shared_folder=)"
        )
    return _room_for(most, len(workers[0].team.reviewers))


def _room_for(concurrency: int, reviewers: int) -> int:
    """Return how many jobs this process has descriptors for, so that none fails for want."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    # Starting a program takes about a dozen for a moment, and the registry takes as many.
    each = 4 + 12 * max(1, reviewers)
    room = concurrency if most == resource.RLIM_INFINITY else (most - 24) // each
    if room < 1:
        raise BadInput(f"{most} open files are too few to run a job; raise it with `ulimit -n`")
    if room < concurrency:
        logger.warning("%d open files allow only %d jobs at once; see `ulimit -n`", most, room)
    return min(room, concurrency)
