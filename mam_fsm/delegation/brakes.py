"""What keeps `work` from spending its queue when its agents, or its host, are at fault."""

import logging
import threading
import time
from collections import deque

from mam_fsm.errors import BadInput
from mam_fsm.machine.clocks import doubled
from mam_fsm.registry.job import OUT_OF_ROUNDS, reason_in_words
from mam_fsm.registry.rows import Row
from mam_fsm.running.runtime import Runtime
from mam_fsm.running.serve import STOP_POLL, Stoppable
from mam_fsm.specs import HOLDS
from mam_fsm.text import duration, fit, printable
from mam_fsm.worktrees.job import memo_of
from mam_fsm.worktrees.recipe import Recipe

logger = logging.getLogger("mam_fsm")

#: The reasons that say more about the agents than about the job. They may pass, so `work` slows.
_FAULTS = (
    *("injection_failed", "agent_failed", "agent_exited", "agent_idle", "agent_blocked"),
    *("bad_report", "exception", "worktree_failed", *HOLDS),
)
_FAULTS_ALLOWED = 3
_LONGEST_PAUSE = 900
#: The reasons that a person must mend on this host, so `work` stops.
_HOST_FAULTS = ("commit_failed", "setup_failed")
_HOST_FAULTS_ALLOWED = 2
_QUOTED = 2000


class Brakes:
    def __init__(self) -> None:
        #: The jobs that have been let go, and have yet to be counted.
        self.done: deque[Row] = deque()
        self._base_objection: str | None = None
        self._faults = 0
        self._resume_at = 0.0
        #: The latest jobs, if they have all failed for what seems to be the host's fault.
        self._spent: list[str] = []

    async def check_base(self, recipe: Recipe, runtime: Runtime, stop: Stoppable | None) -> None:
        """Run set-up and the validators on the base. Raises `BadInput` if no job could pass."""
        halt = threading.Event()

        async def check(_: Runtime) -> str | None:
            return recipe.check_base(halt)

        task = runtime.start(check, blocks=True)
        try:
            while not await runtime.wait([task.finished], STOP_POLL):
                if stop is not None and stop.is_set():
                    return
        finally:
            halt.set()
            await runtime.shield(runtime.wait([task.finished]))
        if task.error:
            raise task.error
        if task.value:
            self._base_objection = printable(fit(task.value, _QUOTED))
            logger.warning(
                "a validator fails already, so work will stop if two jobs in a row run out of "
                "rounds: %s",
                self._base_objection,
            )

    def are_on(self) -> bool:
        """Say whether to wait before the next job. Raises `BadInput` if none should be taken."""
        while self.done:
            self._count_fault(row := self.done.popleft())
            self._count_host_fault(row)
        return time.monotonic() < self._resume_at

    def _count_fault(self, row: Row) -> None:
        if row.reason in HOLDS and not row.outcome:
            return  # no job was spent, and the other workers need not wait
        if row.reason in _FAULTS:
            self._faults += 1
        elif row.outcome == "success" or row.reason == "limit":
            self._faults = self._resume_at = 0
        if row.reason in _FAULTS and self._faults >= _FAULTS_ALLOWED:
            pause = doubled(1, self._faults - _FAULTS_ALLOWED, _LONGEST_PAUSE)
            self._resume_at = time.monotonic() + pause
            message = "%d faults in a row, the last %s; slowing down: the next job is taken in %s"
            logger.warning(message, self._faults, row.reason, duration(pause))

    def _count_host_fault(self, row: Row) -> None:
        if why := self._why_host_is_at_fault(row):
            self._spent.append(row.id)
        elif row.outcome == "success" or row.reason == "limit":
            self._spent.clear()
        if len(self._spent) >= _HOST_FAULTS_ALLOWED:
            raise BadInput(
                f"stopped to keep the queue, since jobs {' and '.join(self._spent)} failed in a "
                f"row. Mend the cause, and retry them. The last {why}"
            )

    def _why_host_is_at_fault(self, row: Row) -> str | None:
        if row.reason in _HOST_FAULTS:
            return f"was {row.reason}: {printable(fit(row.detail or '', _QUOTED))}"
        if reason_in_words(row) != OUT_OF_ROUNDS:
            return None
        if (memo := memo_of(row)).get("is_refused"):
            return f"ran out of rounds on a hook: {printable(fit(memo['objection'], _QUOTED))}"
        return self._base_objection and f"ran out of rounds, and {self._base_objection}"
