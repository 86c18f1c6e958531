"""The standard handlers. Each reads what it needs from the store, so any owner can go on."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import attrs

from mam_fsm.agents.turn import Report, Turn
from mam_fsm.delegation.asking import result_data
from mam_fsm.delegation.prompts import Brief
from mam_fsm.delegation.states import known_states
from mam_fsm.delegation.team import Team
from mam_fsm.delegation.validator import Validator
from mam_fsm.errors import AgentError
from mam_fsm.machine import Spec
from mam_fsm.registry import Entry, Transition, reviews
from mam_fsm.registry.rows import Row
from mam_fsm.running.adapters import extras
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
from mam_fsm.running.visit import Stay, Step

#: How long a job is paused at a usage limit that tells no time.
UNTOLD_RESET = 900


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

    async def moved(self, runtime: Runtime, row: Row, step: Transition | None) -> None:
        is_next_part = step is not None and step.event in ("inject", "delivered", "revise")
        if not (is_next_part and row.state in self._known.working & self._standard):
            await self.close(runtime)

    async def close(self, runtime: Runtime) -> None:
        turn, self._turn = self._turn, None
        await stop_all(runtime, [turn] if turn else [])

    async def _go_on(self, runtime: Runtime, stay: Stay) -> str:
        return "continue"

    async def _watch_dialog(self, runtime: Runtime, stay: Stay) -> str | None:
        extras(self._team.worker).wait_until_unblocked(Turn("", job_id=stay.row.id, stop=stay.stop))
        return None if stay.stop.is_set() else "continue"

    async def _work_or_review(self, runtime: Runtime, stay: Stay) -> object:
        state, came_by = stay.row.state, stay.entered_by.event if stay.entered_by else None
        is_review = came_by == "review" or state not in self._known.working
        try:
            if state in self._known.reviewing and is_review:
                return await self._review(runtime, stay)
            return await self._work(runtime, stay, came_by)
        except AgentError as error:
            if error.reason == "usage_limit" and error.retry_in is None:
                error.retry_in = UNTOLD_RESET
            raise

    async def _work(self, runtime: Runtime, stay: Stay, came_by: str | None) -> object:
        """Take the worker's turn as far as this state's event."""
        past = await stay.entries(runtime)
        round, last = reviews.round_of(past), Past.of(past, "worker")
        if "inject" in stay.events and came_by not in ("inject", "delivered"):
            stage, event = Stage.RESERVED, "inject"
        elif "delivered" in stay.events and came_by != "delivered":
            stage, event = Stage.DELIVERED, "delivered"
        else:
            stage, event = Stage.REPORTED, self._known.finish
            # The last owner may have died between the report and the step.
            ended = last.end if came_by == "continue" and last.turn.get("round") == round else None
            if ended and ended.kind == "report":
                return self._after_work(stay, Report(ended.facts["verdict"], ended.text))
        if self._turn is None or self._turn.request.round != round:
            await self._start_worker(runtime, stay, past, self._brief(stay, past))
        turn = self._turn
        assert turn is not None
        if not await turn.advance(runtime, stage, stay.row.version, stay.stop):
            return None
        if stage is not Stage.REPORTED:
            return event
        self._turn = None
        return self._after_work(stay, turn.report)

    def _after_work(self, stay: Stay, report: Report) -> object:
        result = result_data(stay.row, report.text)
        if report.verdict == "failed":
            return fault(stay, "agent_failed", reported_failure("worker", report).detail, result)
        return Step(self._known.finish, detail=report.text or None, data=result)

    async def _start_worker(
        self, runtime: Runtime, stay: Stay, past: Sequence[Entry], brief: Brief
    ) -> None:
        await self.close(runtime)
        team = self._team
        folder = self.folder or await runtime.call(extras(team.worker).folder)
        prompt = await runtime.call(lambda: team.worker_prompt(attrs.evolve(brief, folder=folder)))
        if stay.stop.is_set():
            await stay.raise_over(runtime)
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
        self._turn = AgentTurn(runtime, stay.ownership, request, past)

    async def _review(self, runtime: Runtime, stay: Stay) -> Step | None:
        past = await stay.entries(runtime)
        brief = self._brief(stay, past)
        # The worker may have changed its folder during its turn, or be another host's pane.
        folder = self.folder or await runtime.call(lambda: self._folder_of_the_work(past))
        brief = attrs.evolve(brief, folder=folder)
        prompt = await runtime.call(lambda: self._team.reviewer_prompt(brief))
        got: dict[str, Report] = {}
        for panel in self._team.panels:
            turns = [
                AgentTurn(
                    runtime,
                    stay.ownership,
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
            if not await self._hear(runtime, stay, turns, got):
                return None
            if objections := tuple(r.text for r in got.values() if r.verdict != "approve"):
                again = attrs.evolve(brief, round=brief.round + 1, objections=objections)
                await self._reserve_for_revision(runtime, stay, past, again)
                return Step("revise", detail=transcript(got))
        return Step("approve", detail=transcript(got))

    async def _hear(
        self, runtime: Runtime, stay: Stay, turns: list[AgentTurn], got: dict[str, Report]
    ) -> bool:
        """Add the reports of parallel turns to `got`. The first fault stops them all."""
        stay.turns += turns
        waiting = list(turns)
        try:
            for turn in turns:
                turn.allow(Stage.REPORTED, stay.row.version)
            while waiting:
                if (done := await first_to_finish(runtime, waiting, stay.stop)) is None:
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
        self, runtime: Runtime, stay: Stay, past: Sequence[Entry], brief: Brief
    ) -> None:
        # The worker's pane may be reviewing another job. That is waited for here, since the next
        # state allows only as long as a delivery takes.
        if stay.state_after("revise") in self._known.working & self._standard:
            await self._start_worker(runtime, stay, past, brief)
            assert self._turn is not None
            with suppress(AgentError):  # the next visit meets it again
                await self._turn.advance(runtime, Stage.RESERVED, stay.row.version, stay.stop)

    def _folder_of_the_work(self, past: Sequence[Entry]) -> Path | None:
        worker, turn = extras(self._team.worker), Past.of(past, "worker").turn
        is_same_pane = turn.get("address") and turn["address"] == worker.address()
        if turn.get("folder") and not is_same_pane and Path(turn["folder"]).is_dir():
            return Path(turn["folder"])
        return worker.folder()

    def _brief(self, stay: Stay, past: Sequence[Entry]) -> Brief:
        data, last = stay.job.data, Past.of(past, "worker").end
        has_report = last is not None and last.kind == "report"
        result = last.text if last and has_report else data.get("result")
        from_before = data.get("objections") if "retry_of" in data else None
        return Brief(
            self._task,
            reviews.round_of(past),
            result if isinstance(result, str) and stay.row.version else "",
            reviews.last_objections(past) or tuple(map(str, from_before or ())),
            base=self.base,
        )
