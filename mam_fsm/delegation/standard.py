"""The standard handlers. Each reads what it needs from the store, so any owner can go on.

They find their states by the events that those have, never by the states' names.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import attrs

from mam_fsm.agents.turn import Report, Turn
from mam_fsm.delegation import briefs
from mam_fsm.delegation.asking import result_data
from mam_fsm.delegation.briefs import Brief
from mam_fsm.delegation.team import Team, Validator
from mam_fsm.errors import AgentError, BadInput, SpecError
from mam_fsm.machine import Spec
from mam_fsm.registry import Entry, Transition, changes, creating, log, turns
from mam_fsm.registry.core import Core
from mam_fsm.registry.rows import Row, read_data, read_memo
from mam_fsm.running.adapters import as_base_agent
from mam_fsm.running.handlers import Action, Program
from mam_fsm.running.runner import fault
from mam_fsm.running.runtime import Runtime
from mam_fsm.running.turn_records import Past, transcript
from mam_fsm.running.turns import (
    AgentTurn,
    Request,
    Stage,
    first_to_finish,
    reported_failure,
    stop_all,
)
from mam_fsm.running.visit import Step, VisitState
from mam_fsm.text import fit, one_line


class KnownStates(NamedTuple):
    #: The event that a worker's good report leads to: "review" or "complete".
    finish: str
    #: Where the worker is reserved, prompted or waited for.
    working: frozenset[str]
    reviewing: frozenset[str]
    #: Where a dialog is watched.
    blocked: frozenset[str]
    #: Where a job whose owner has died waits for the next.
    taken_over: frozenset[str]


def known_states(
    spec: Spec, has_checks: bool, handled: Collection[str] = (), start: str | None = None
) -> KnownStates:
    """`handled` are the states that have the caller's own handlers. Raises if no job could be run.

    A state is not known merely for having `complete` or `approve`: it may be there for a person.
    """
    edges = spec.table.edges

    def entered_by(*events: str, sources: Collection[str] = edges) -> set[str]:
        return {
            e.dst for s in sources for e in edges[s].values() if e.event in events or not events
        }

    def having(*events: str) -> frozenset[str]:
        return frozenset(state for state in edges if all(event in edges[state] for event in events))

    handled = [state for state in handled if state in edges]
    is_reviewed = has_checks or not entered_by("review").isdisjoint(handled)
    finish = "review" if is_reviewed else "complete"
    first = start or spec.initial
    before_work = {
        first,
        *entered_by("inject", "delivered", "revise"),
        *entered_by(sources=handled),
    }
    known = KnownStates(
        finish,
        working=having("inject") | having("delivered") | (having(finish) & before_work),
        reviewing=having("approve", "revise") & entered_by("review") if has_checks else frozenset(),
        blocked=having("continue") & entered_by("agent_blocked"),
        taken_over=having("continue") & entered_by("owner_lost") - entered_by("agent_blocked"),
    )

    state = first
    for event in ("inject", "delivered"):
        state = edges[state][event].dst if event in edges[state] else state
    if state in handled or (state == first and state not in known.working and known.working):
        return known
    needed = [(state, finish)]
    if (
        finish in edges[state]
        and has_checks
        and (review := edges[state][finish].dst) not in handled
    ):
        needed += [(review, "approve"), (review, "revise")]
    for state, event in needed:
        if event not in edges[state]:
            raise SpecError(
                f'spec "{spec.name}" has no "{event}" in {state}, so delegate cannot run it; '
                "give that state a handler, or use run"
            )
    return known


#: How long a job is paused at a usage limit that tells no time.
UNTOLD_RESET = 900
#: How many bytes of an earlier try's objections a retry is given.
_OBJECTIONS_KEPT = 64 * 1024


class Delegation(Program):
    """A team at work on one job. `own` are the caller's handlers, where None is a `WAIT`."""

    def __init__(
        self,
        spec: Spec,
        team: Team,
        task: str,
        own: Mapping[str, Action | None],
        start: str | None = None,
    ) -> None:
        self._team, self._task = team, task
        self._known = known = known_states(spec, bool(team.panels), own, start)
        #: Set by whatever gives the job a folder of its own, with the commit that it starts from.
        self.folder: Path | None = None
        self.base: str | None = None
        self.gives_worktree = False
        #: The worker's turn. It is reserved, delivered and collected in three visits.
        self._turn: AgentTurn | None = None
        standard = {
            **dict.fromkeys(known.taken_over, Action(self._go_on)),
            **dict.fromkeys(known.blocked, Action(self._watch_dialog, blocks=True)),
            **dict.fromkeys(
                known.working | known.reviewing, Action(self._work_or_review, raises=True)
            ),
        }
        self._standard = standard.keys() - own.keys()
        super().__init__(spec, {**standard, **own})

    def check_stored(self, row: Row) -> None:
        data = read_data(row)
        # A live job with no task, such as a governor's spawn, gets this one when work begins.
        stored = data.get("task", None if row.outcome else self._task)
        if not isinstance(stored, str) or stored.strip() != self._task.strip():
            raise creating.is_another(row, f"its task is {one_line(repr(stored), 80)}")
        if problem := briefs.why_not_to_start(row, self.gives_worktree):
            raise BadInput(f"job {row.id}: {problem}")

    def obstacle(self, core: Core, row: Row) -> str | None:
        panes = core.read(turns.open_addresses, row)
        if self._team.has_panes_of(panes):
            return None
        return f"is in the middle of a turn in {', '.join(panes.values())}; give that pane"

    async def moved(self, runtime: Runtime, row: Row, step: Transition | None) -> None:
        is_next_part = step is not None and step.event in ("inject", "delivered", "revise")
        if not (is_next_part and row.state in self._known.working & self._standard):
            await self.close(runtime)

    async def close(self, runtime: Runtime) -> None:
        turn, self._turn = self._turn, None
        await stop_all(runtime, [turn] if turn else [])

    async def _go_on(self, runtime: Runtime, visit: VisitState) -> str:
        return "continue"

    async def _watch_dialog(self, runtime: Runtime, visit: VisitState) -> str | None:
        as_base_agent(self._team.worker).wait_until_unblocked(
            Turn("", job_id=visit.row.id, stop=visit.stop)
        )
        return None if visit.stop.is_set() else "continue"

    async def _work_or_review(self, runtime: Runtime, visit: VisitState) -> object:
        state, came_by = visit.row.state, visit.entered_by.event if visit.entered_by else None
        is_review = came_by == "review" or state not in self._known.working
        try:
            if state in self._known.reviewing and is_review:
                return await self._review(runtime, visit)
            return await self._work(runtime, visit, came_by)
        except AgentError as error:
            if error.reason == "usage_limit" and error.retry_in is None:
                error.retry_in = UNTOLD_RESET
            raise

    async def _work(self, runtime: Runtime, visit: VisitState, came_by: str | None) -> object:
        """Take the worker's turn as far as this state's event."""
        past = await visit.entries(runtime)
        round, last = briefs.round_of(past), Past.of(past, "worker")
        if not last.turn and ("task" not in visit.job.data or visit.row.retry_of):
            await runtime.call(lambda: self._store_brief(visit))
        if "inject" in visit.events and came_by not in ("inject", "delivered"):
            stage, event = Stage.RESERVED, "inject"
        elif "delivered" in visit.events and came_by != "delivered":
            stage, event = Stage.DELIVERED, "delivered"
        else:
            stage, event = Stage.REPORTED, self._known.finish
            # The last owner may have died between the report and the step.
            ended = last.end if came_by == "continue" and last.turn.get("round") == round else None
            if ended and ended.kind == "report":
                return self._after_work(visit, Report(ended.facts["verdict"], ended.text))
        if self._turn is None or self._turn.request.round != round:
            await self._start_worker(runtime, visit, past, self._brief(visit, past))
        turn = self._turn
        assert turn is not None
        if not await turn.advance(runtime, stage, visit.row.version, visit.stop):
            return None
        if stage is not Stage.REPORTED:
            return event
        self._turn = None
        return self._after_work(visit, turn.report)

    def _store_brief(self, visit: VisitState) -> None:
        """Store what a later owner or a retry will need: the task, and earlier objections."""
        core, row = visit.ownership.core, visit.row
        if "task" not in visit.job.data:
            visit.add_data(task=self._task)
        logs = (core.read(log.entries, old) for old in core.read(creating.earlier_tries, row))
        if objections := next(filter(None, map(briefs.last_objections, logs)), None):
            memo = {"objections": [fit(t, _OBJECTIONS_KEPT // len(objections)) for t in objections]}
            held = (visit.ownership.token, row.version)
            visit.row = core.change(row.id, changes.add_memo, *held, memo)

    def _after_work(self, visit: VisitState, report: Report) -> object:
        result = result_data(visit.row, report.text)
        if report.verdict == "failed":
            return fault(visit, "agent_failed", reported_failure("worker", report).detail, result)
        return Step(self._known.finish, detail=report.text or None, data=result)

    async def _start_worker(
        self, runtime: Runtime, visit: VisitState, past: Sequence[Entry], brief: Brief
    ) -> None:
        await self.close(runtime)
        team = self._team
        folder = self.folder or await runtime.call(as_base_agent(team.worker).folder)
        prompt = await runtime.call(lambda: team.worker_prompt(attrs.evolve(brief, folder=folder)))
        if visit.stop.is_set():
            await visit.raise_over(runtime)
        request = Request(
            team.worker,
            prompt,
            "worker",
            brief.round,
            seat="worker",
            name="worker",
            key=f"round {brief.round}",
            folder=folder,
            can_block=bool(self._known.blocked),
        )
        self._turn = AgentTurn(runtime, visit.ownership, request, past)

    async def _review(self, runtime: Runtime, visit: VisitState) -> Step | None:
        past = await visit.entries(runtime)
        brief = self._brief(visit, past)
        # The worker may have changed its folder during its turn, or be another host's pane.
        folder = self.folder or await runtime.call(lambda: self._folder_of_the_work(past))
        brief = attrs.evolve(brief, folder=folder)
        prompt = await runtime.call(lambda: self._team.reviewer_prompt(brief))
        got: dict[str, Report] = {}
        for panel in self._team.panels:
            asked = [
                AgentTurn(
                    runtime,
                    visit.ownership,
                    Request(
                        agent,
                        prompt,
                        "reviewer",
                        brief.round,
                        seat,
                        name=seat,
                        key=f"round {brief.round}",
                        folder=folder,
                        is_agent=not isinstance(agent, Validator),
                    ),
                    past,
                )
                for seat, agent in panel.items()
            ]
            if not await self._hear(runtime, visit, asked, got):
                return None
            if objections := tuple(r.text for r in got.values() if r.verdict != "approve"):
                again = attrs.evolve(brief, round=brief.round + 1, objections=objections)
                await self._reserve_for_revision(runtime, visit, past, again)
                return Step("revise", detail=transcript(got))
        return Step("approve", detail=transcript(got))

    async def _hear(
        self, runtime: Runtime, visit: VisitState, turns: list[AgentTurn], got: dict[str, Report]
    ) -> bool:
        """Add the reports of parallel turns to `got`. The first fault stops them all."""
        visit.turns += turns
        waiting = list(turns)
        try:
            for turn in turns:
                turn.allow(Stage.REPORTED, visit.row.version)
            while waiting:
                if (done := await first_to_finish(runtime, waiting, visit.stop)) is None:
                    return False
                waiting.remove(done)
                if isinstance(error := done.task.error, AgentError):
                    heard = got | {t.request.seat: t.task.value for t in turns if t.task.value}
                    detail = f"{error.detail}\n\n{transcript(heard)}".rstrip()
                    raise AgentError(error.reason, detail, error.retry_in) from error
                if error is not None:
                    raise error
        finally:
            await stop_all(runtime, turns)
        got |= {turn.request.seat: turn.report for turn in turns}
        return True

    async def _reserve_for_revision(
        self, runtime: Runtime, visit: VisitState, past: Sequence[Entry], brief: Brief
    ) -> None:
        # The worker's pane may be reviewing another job. That is waited for here, since the next
        # state allows only as long as a delivery takes.
        if visit.state_after("revise") in self._known.working & self._standard:
            await self._start_worker(runtime, visit, past, brief)
            assert self._turn is not None
            with suppress(AgentError):  # the next visit meets it again
                await self._turn.advance(runtime, Stage.RESERVED, visit.row.version, visit.stop)

    def _folder_of_the_work(self, past: Sequence[Entry]) -> Path | None:
        worker, turn = as_base_agent(self._team.worker), Past.of(past, "worker").turn
        is_same_pane = turn.get("address") and turn["address"] == worker.address()
        if turn.get("folder") and not is_same_pane and Path(turn["folder"]).is_dir():
            return Path(turn["folder"])
        return worker.folder()

    def _brief(self, visit: VisitState, past: Sequence[Entry]) -> Brief:
        data, last = visit.job.data, Past.of(past, "worker").end
        has_report = last is not None and last.kind == "report"
        result = last.text if last and has_report else data.get("result")
        from_before = read_memo(visit.row).get("objections")
        return Brief(
            self._task,
            briefs.round_of(past),
            result if isinstance(result, str) and visit.row.version else "",
            briefs.last_objections(past) or tuple(map(str, from_before or ())),
            base=self.base,
        )
