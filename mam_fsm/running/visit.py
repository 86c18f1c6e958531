"""A visit: one stay of a job in one state, and what its handler may do during it."""

import hashlib
import threading
from collections.abc import Mapping
from enum import Enum
from functools import cached_property
from typing import Final, NoReturn

import attrs
import orjson

from mam_fsm.agents.turn import AgentLike, AnyAgent, Report, Role
from mam_fsm.errors import StaleVersion
from mam_fsm.machine import Spec
from mam_fsm.registry import Entry, Job, Transition, changes, log, rules
from mam_fsm.registry.ownership import Ownership
from mam_fsm.registry.rows import Row, as_job
from mam_fsm.running.adapters import as_agent, as_base_agent
from mam_fsm.running.runtime import Flag, Runtime, drive
from mam_fsm.running.turns import (
    AgentTurn,
    Request,
    Stage,
    check_request,
    reported_failure,
    stop_all,
)
from mam_fsm.usage import Usage


class Waiting(Enum):
    WAIT = "WAIT"

    def __repr__(self) -> str:
        return "WAIT"


#: In place of a handler: a clock, or someone else, moves the job on.
WAIT: Final = Waiting.WAIT


@attrs.frozen
class Step:
    """A handler's answer, where the event alone is not enough.

    `reason` is why, in a word, and `detail` the rest. `data` is merged into the job's data. With
    `within`, the state that is entered times out after that many seconds at the latest.
    """

    event: str
    reason: str | None = None
    detail: str | None = None
    data: Mapping[str, object] | None = None
    within: float | None = None


@attrs.define(slots=False, eq=False)
class VisitState:
    """The runner's side of a visit. Users' handlers see it through a `Visit`."""

    ownership: Ownership
    spec: Spec
    #: The job as it entered the state. A worktree adds to its data.
    row: Row
    number: int
    entered_by: Transition | None
    stop: Flag = attrs.Factory(Flag)
    #: The turns that end with this visit.
    turns: list[AgentTurn] = attrs.Factory(list)

    @cached_property
    def job(self) -> Job:
        return as_job(self.row)

    @property
    def events(self) -> Mapping[str, object]:
        return self.spec.table.edges[self.row.state]

    def state_after(self, event: str) -> str:
        at = self.spec.position(self.row.state, orjson.loads(self.row.edges_used))
        return self.spec.step(at, event).state

    async def entries(self, runtime: Runtime) -> list[Entry]:
        core = self.ownership.core
        return await runtime.call(lambda: core.read(log.entries, self.row))

    def add_data(self, **data: str) -> None:
        """Merge into the job's data with no step. It is refused once the visit is over."""
        core, owner = self.ownership.core, self.ownership.token
        self.row = core.change(self.row.id, changes.add_data, owner, self.row.version, data)
        self.job.data.update(data)

    async def ask(
        self, runtime: Runtime, given: object, prompt: str, role: Role, *, allow_async: bool
    ) -> Report:
        agent = as_agent(given, allow_async=allow_async)
        check_request(prompt, role)
        past = await self.entries(runtime)
        if self.stop.is_set():
            await self.raise_over(runtime)
        request = Request(
            agent,
            prompt,
            role,
            self.number,
            # So one agent keeps its conversation from one visit of a state to the next.
            seat=f"{self.row.state} {role} {as_base_agent(agent).label()}",
            name=role,
            key=hashlib.sha256(prompt.encode(errors="replace")).hexdigest()[:16],
            can_block="agent_blocked" in self.events,
        )
        self.turns.append(turn := AgentTurn(runtime, self.ownership, request, past))
        try:
            has_reported = await turn.advance(runtime, Stage.REPORTED, self.row.version, self.stop)
        finally:
            await stop_all(runtime, [turn])
            self.turns.remove(turn)
        if not has_reported:
            await self.raise_over(runtime)
        if turn.report.verdict == "failed":
            raise reported_failure(role, turn.report)
        return turn.report

    async def raise_over(self, runtime: Runtime) -> NoReturn:
        rules.check_live(await runtime.call(self.ownership.refresh), "ask")
        raise StaleVersion(f"job {self.row.id}: cannot ask; its visit to {self.row.state} is over")


class BaseVisit:
    def __init__(self, visit: VisitState, runtime: Runtime, allow_async: bool) -> None:
        self._state, self._runtime, self._allow_async = visit, runtime, allow_async

    @property
    def job(self) -> Job:
        """The job, as it entered the state."""
        return self._state.job

    @property
    def state(self) -> str:
        """The state that is being visited."""
        return self._state.row.state

    @property
    def number(self) -> int:
        """The visits to this state so far, from 1, whoever ran them."""
        return self._state.number

    @property
    def entered_by(self) -> Transition | None:
        """The step that began this visit. None at the job's start."""
        return self._state.entered_by

    @property
    def stop(self) -> threading.Event:
        """Set once the visit is over, as when a clock or someone else has moved the job."""
        return self._state.stop

    def __repr__(self) -> str:
        return f"<Visit {self.number} of job {self._state.row.id} to {self.state}>"

    async def _ask(self, agent: object, prompt: str, role: Role) -> Report:
        return await self._state.ask(
            self._runtime, agent, prompt, role, allow_async=self._allow_async
        )

    def _beat(self) -> None:
        if not self.stop.is_set():
            self._state.ownership.beat(self._state.row.version)

    def _spend(self, usage: Usage) -> None:
        self._state.ownership.core.spend(self._state.row.id, usage)


class Visit(BaseVisit):
    """What a handler is given. It can act on the job only until the job has moved on."""

    def ask(self, agent: AgentLike, prompt: str, role: Role = "worker") -> Report:
        """Give `agent` one turn with `prompt`, and return its report. It sends no event.

        The `role` is "worker", who says done or failed, or "reviewer", who says approve or revise.
        A fault, a worker's `failed` included, raises `AgentError`. Once the visit is over, the
        agent is interrupted and `InvalidTransition` is raised.
        """
        return drive(self._ask(agent, prompt, role))

    def beat(self) -> None:
        """Show that work goes on. After the visit it does nothing."""
        self._beat()

    def spend(self, usage: Usage) -> None:
        """Count tokens and money against the job, even after the visit."""
        self._spend(usage)


class AsyncVisit(BaseVisit):
    """`mam_fsm.Visit`, awaited: what an `async def` handler is given."""

    async def ask(self, agent: AnyAgent, prompt: str, role: Role = "worker") -> Report:
        """`mam_fsm.Visit.ask`, awaited. The agent may be a coroutine function."""
        return await self._ask(agent, prompt, role)

    async def beat(self) -> None:
        """`mam_fsm.Visit.beat`, awaited."""
        await self._runtime.call(self._beat)

    async def spend(self, usage: Usage) -> None:
        """`mam_fsm.Visit.spend`, awaited."""
        await self._runtime.call(lambda: self._spend(usage))
