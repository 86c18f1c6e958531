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
from mam_fsm.registry import Entry, Job, Transition, log, rules
from mam_fsm.registry.ownership import Ownership
from mam_fsm.registry.rows import Row, as_job
from mam_fsm.running import turn_records
from mam_fsm.running.adapters import as_agent, extras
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
    """A handler's answer, with all that `Registry.send` takes beside the event."""

    event: str
    reason: str | None = None
    detail: str | None = None
    data: Mapping[str, object] | None = None
    within: float | None = None


@attrs.define(slots=False, eq=False)
class Stay:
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
        return await runtime.call(lambda: core.read(lambda tx: log.entries(tx, self.row)))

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
            seat=f"{self.row.state} {role} {extras(agent).label()}",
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
    def __init__(self, stay: Stay, runtime: Runtime, allow_async: bool) -> None:
        self._stay, self._runtime, self._allow_async = stay, runtime, allow_async

    @property
    def job(self) -> Job:
        """The job, as it entered the state."""
        return self._stay.job

    @property
    def state(self) -> str:
        return self._stay.row.state

    @property
    def number(self) -> int:
        """The visits to this state so far, from 1, whoever ran them."""
        return self._stay.number

    @property
    def entered_by(self) -> Transition | None:
        """The step that began this visit. None at the job's start."""
        return self._stay.entered_by

    @property
    def stop(self) -> threading.Event:
        """Set once the visit is over, as when a clock or someone else has moved the job."""
        return self._stay.stop

    def __repr__(self) -> str:
        return f"<Visit {self.number} of job {self._stay.row.id} to {self.state}>"

    async def _ask(self, agent: object, prompt: str, role: Role) -> Report:
        return await self._stay.ask(
            self._runtime, agent, prompt, role, allow_async=self._allow_async
        )

    def _beat(self) -> None:
        if not self.stop.is_set():
            turn_records.beat(self._stay.ownership, self._stay.row.version)

    def _spend(self, usage: Usage) -> None:
        self._stay.ownership.core.spend(self._stay.row.id, usage)


class Visit(BaseVisit):
    """What a handler is given. It can act on the job only until the job has moved on."""

    def ask(self, agent: AgentLike, prompt: str, role: Role = "worker") -> Report:
        """Give an agent one turn, and return its report. It sends no event.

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
        return await self._ask(agent, prompt, role)

    async def beat(self) -> None:
        await self._runtime.call(self._beat)

    async def spend(self, usage: Usage) -> None:
        await self._runtime.call(lambda: self._spend(usage))
