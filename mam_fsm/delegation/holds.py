"""The agents that `work` gives no job, since their provider has just refused a turn."""

import logging
from collections import deque
from contextlib import suppress

import attrs

from mam_fsm.agents.turn import Agent
from mam_fsm.errors import JobNotFound
from mam_fsm.registry import held
from mam_fsm.registry.core import Core
from mam_fsm.registry.rows import DamagedJob, Row, read_clocks
from mam_fsm.specs import HOLDS
from mam_fsm.text import duration

logger = logging.getLogger("mam_fsm")

#: The least seconds that an agent is held for, if its job has no pause to go by.
_WITHOUT_A_PAUSE = 60


@attrs.define(eq=False)
class Hold:
    #: None for a reviewer, whom every job needs.
    worker: Agent | None
    until: float
    #: The job that is paused with it. The hold then ends as that job moves on, and not by `until`,
    #: so that no other job is claimed in between.
    paused: Row | None


class Holds:
    def __init__(self, core: Core) -> None:
        self._core = core
        #: The jobs that have been let go, each with its worker, and have yet to be looked at.
        self.done: deque[tuple[Row, Agent]] = deque()
        self.current: list[Hold] = []

    def update(self) -> None:
        while self.done:
            with suppress(DamagedJob):
                self._add(*self.done[0])
            self.done.popleft()
        self.current = [hold for hold in self.current if self._is_on(hold)]

    def until(self, worker: Agent) -> float:
        """Return when a job could next be claimed for this worker, or 0 if one can be now."""
        its = (hold for hold in self.current if hold.worker is None or hold.worker is worker)
        return max((hold.until for hold in its), default=0)

    def _add(self, row: Row, worker: Agent) -> None:
        if not (fault := self._core.read(held.cause, row)):
            return
        pause = self._end_of_pause(row)
        until = pause or max(row.entered_at + _WITHOUT_A_PAUSE, fault.resets_at or 0)
        whom = worker if fault.role == "worker" else None
        self.current.append(Hold(whom, until, row if pause else None))
        long = duration(until - row.entered_at)
        logger.warning("%s %s, so it gets no job for %s", fault.agent, HOLDS[fault.reason], long)

    def _end_of_pause(self, row: Row) -> float | None:
        """A state is a pause if its own clock lets the job go on."""
        spec = self._core.spec(row)
        edge = None if row.outcome else spec.table.edges[row.state].get("timeout")
        if edge is None or spec.state(edge.dst).outcome:
            return None
        return next((clock.due for clock in read_clocks(row) if clock.kind == "state"), None)

    def _is_on(self, hold: Hold) -> bool:
        if hold.paused:
            with suppress(JobNotFound, DamagedJob):
                row = self._core.current(hold.paused.id)
                if row.outcome is None:
                    return row.version == hold.paused.version
            hold.paused = None
        return self._core.now() < hold.until
