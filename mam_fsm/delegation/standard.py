"""The standard handlers: a worker's turn, its review, and the wait for a dialog.

They are ordinary handlers, written with public names alone, so you can copy them. Each reads what
it needs from the job's log, and so any owner can go on.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import attrs

from mam_fsm.agents.turn import Report, Turn
from mam_fsm.delegation.briefs import (
    Brief,
    last_objections,
    last_result,
    last_worker_turn,
    result_data,
    round_of,
)
from mam_fsm.delegation.team import Team
from mam_fsm.errors import AgentError
from mam_fsm.registry import Entry
from mam_fsm.running import AgentFailed, AsyncVisit, Step, Visit


@attrs.define
class StandardHandlers:
    """A team at work on one job."""

    team: Team
    task: str
    #: The event that a worker's good report leads to: "review" or "complete".
    finish: str
    #: What an earlier try at this task was last told to change.
    earlier_objections: tuple[str, ...] = ()
    #: The job's own folder, if it has one, and the commit that the job started from there.
    folder: Path | None = None
    base: str | None = None

    async def work(self, visit: AsyncVisit) -> Step:
        """One turn of the worker, which takes the job from `pending` to the end of `running`."""
        return await self._ask_worker(visit, self._brief(visit, await visit.log()), "inject")

    async def review(self, visit: AsyncVisit) -> Step:
        """The validators, then the reviewers, and then the worker again if any of them objects."""
        log = await visit.log()
        folder = self.folder or await visit.call(lambda: self._folder_of_the_work(log))
        brief = attrs.evolve(self._brief(visit, log), folder=folder)
        prompt = await visit.call(lambda: self.team.reviewer_prompt(brief))
        reports: dict[str, Report] = {}
        for panel in self.team.panels:
            reports |= await visit.ask_all(
                panel,
                prompt,
                "reviewer",
                key=f"round {brief.round}",
                round=brief.round,
                folder=folder,
            )
            if objections := tuple(r.text for r in reports.values() if r.verdict != "approve"):
                # The worker's pane may be reviewing another job, which takes longer than the next
                # state allows. So "revise" is sent only once the worker is free.
                revise = Step("revise", detail=_transcript(reports))
                again = attrs.evolve(brief, round=brief.round + 1, objections=objections)
                return await self._ask_worker(visit, again, revise)
        return Step("approve", detail=_transcript(reports))

    def wait_for_person(self, visit: Visit) -> str | None:
        """Watch a dialog in the worker's pane, until a person has answered it."""
        self.team.worker_base.wait_until_unblocked(Turn("", job_id=visit.job.id, stop=visit.stop))
        return None if visit.stop.is_set() else "continue"

    async def _ask_worker(self, visit: AsyncVisit, brief: Brief, on_free: str | Step) -> Step:
        folder = self.folder or await visit.call(self.team.worker_base.folder)
        brief = attrs.evolve(brief, folder=folder)
        try:
            report = await visit.ask(
                self.team.worker,
                await visit.call(lambda: self.team.worker_prompt(brief)),
                session="worker",
                key=f"round {brief.round}",
                round=brief.round,
                folder=folder,
                on_free=on_free,
                on_delivered="delivered",
            )
        except AgentFailed as failure:
            result = result_data(visit.job.data, failure.report.text)
            raise AgentError(failure.reason, failure.detail, data=result) from failure
        result = result_data(visit.job.data, report.text)
        return Step(self.finish, detail=report.text or None, data=result)

    def _brief(self, visit: AsyncVisit, log: Sequence[Entry]) -> Brief:
        objections = last_objections(log) or self.earlier_objections
        return Brief(
            self.task, round_of(log), last_result(visit.job, log), objections, base=self.base
        )

    def _folder_of_the_work(self, log: Sequence[Entry]) -> Path | None:
        """The worker may have changed its folder during its turn, or be another host's pane."""
        worker, turn = self.team.worker_base, last_worker_turn(log)
        is_same_pane = turn.get("address") and turn["address"] == worker.address()
        if turn.get("folder") and not is_same_pane and Path(turn["folder"]).is_dir():
            return Path(turn["folder"])
        return worker.folder()


def _transcript(reports: Mapping[str, Report]) -> str:
    """Reports as people read them in a step's detail. Objections come first."""
    ordered = sorted(reports.items(), key=lambda named: named[1].verdict != "revise")
    return "\n\n".join(f"{name}: {r.verdict}\n{r.text}".rstrip() for name, r in ordered)
