"""The agents that `work` gives no job, since their provider has just refused a turn."""

import logging
from collections import Counter, deque
from contextlib import suppress

import attrs

from mam_fsm.agents.turn import Agent
from mam_fsm.errors import JobNotFound
from mam_fsm.machine.clocks import doubled
from mam_fsm.registry import held, log
from mam_fsm.registry.core import Core
from mam_fsm.registry.rows import DamagedJob, Row, read_clocks
from mam_fsm.specs import BACKOFF, HOLDS
from mam_fsm.text import duration

logger = logging.getLogger("mam_fsm")

#: The least seconds that an agent is held for, if its job has no pause to go by.
_WITHOUT_A_PAUSE = 60


@attrs.define(eq=False)
class Hold:
    #: None for a reviewer, whom every job needs.
    worker: Agent | None
    #: The end of its pause; and its own end, which is later while another worker can go on.
    earliest: float
    until: float
    #: The job that is paused with it. The hold lasts at least until that job moves on, so that no
    #: other job is claimed in between.
    paused: Row | None


class Holds:
    def __init__(self, core: Core, workers: int) -> None:
        self._core, self._workers = core, workers
        #: How often in a row each worker has been held, by its `id`.
        self._streaks: Counter[int] = Counter()
        #: The jobs that have been let go, each with its worker, and have yet to be looked at.
        self.done: deque[tuple[Row, Agent]] = deque()
        self.current: list[Hold] = []

    def update(self) -> None:
        while self.done:
            with suppress(DamagedJob):
                self._add(*self.done[0])
            self.done.popleft()
        if any(self._was_lifted(hold) for hold in self.current):
            self.current, self._streaks = [], Counter()
        now = self._core.now()
        self.current = [hold for hold in self.current if hold.paused or now < hold.until]
        self._free_one_if_all_are_held(now)

    def _free_one_if_all_are_held(self, now: float) -> None:
        """Once no job is paused, the worker that has been held longest gets the next try."""
        held_workers = {id(hold.worker) for hold in self.current}
        if len(held_workers) < self._workers or any(hold.paused for hold in self.current):
            return
        if oldest := next((hold for hold in self.current if hold.earliest <= now), None):
            self.current.remove(oldest)

    def until(self, worker: Agent) -> float:
        """Return the soonest that this worker could be given a job, or 0 if it can be now."""
        its = (hold for hold in self.current if hold.worker is None or hold.worker is worker)
        return max((hold.earliest for hold in its), default=0)

    def _add(self, row: Row, worker: Agent) -> None:
        fault = self._core.read(held.cause, row)
        if not fault or fault.role != "worker":
            self._streaks.pop(id(worker), None)
        if not fault:
            return
        pause = self._end_of_pause(row)
        until = earliest = pause or max(row.entered_at + _WITHOUT_A_PAUSE, fault.resets_at or 0)
        whom = worker if fault.role == "worker" else None
        if whom is not None and self._workers > 1:
            until = max(until, row.entered_at + self._backoff(row, worker))
        self.current.append(Hold(whom, earliest, until, row if pause else None))
        long = duration(until - row.entered_at)
        logger.warning("%s %s, so it gets no job for %s", fault.agent, HOLDS[fault.reason], long)

    def _backoff(self, row: Row, worker: Agent) -> float:
        """Return a hold that doubles with the worker's refusals in a row, or with the job's.

        Each refusal spends one of a job's `waits`, which are counted for one worker. So the
        longest hold grows with the number of workers that take turns.
        """
        if not any(hold.worker is worker for hold in self.current):
            self._streaks[id(worker)] += 1
        refusals = max(self._streaks[id(worker)], len(self._core.read(held.turns, row)))
        first, longest = BACKOFF
        return doubled(first, refusals - 1, longest * self._workers)

    def _end_of_pause(self, row: Row) -> float | None:
        """A state is a pause if its own clock lets the job go on."""
        spec = self._core.spec(row)
        edge = None if row.outcome else spec.table.edges[row.state].get("timeout")
        if edge is None or spec.state(edge.dst).outcome:
            return None
        return next((clock.due for clock in read_clocks(row) if clock.kind == "state"), None)

    def _was_lifted(self, hold: Hold) -> bool:
        """Forget a pause that is over, and say whether a person ended it before its clock did."""
        if (paused := hold.paused) is None:
            return False
        with suppress(JobNotFound, DamagedJob):
            row = self._core.current(paused.id)
            if row.version == paused.version:
                return False
            # The job may have gone further by now, so the step that ended the pause is read.
            step = self._core.read(log.steps, row, paused.version)[0]
            if not step.outcome and step.reason != "timeout":
                return True
        hold.paused = None
        return False
